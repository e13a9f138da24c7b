"""Small right and wrong kernels for each thing that the race checker reports."""

import itertools
import random

import pytest

from tools.ptxsim import PtxError, allocate

from .kernels import REJOINS, module_of, run

ORDERS = [{"rejoin": rejoin, "seed": seed} for rejoin in REJOINS for seed in range(3)]


def passes(body, threads=32, **options):
    """The threads' words, which must be the same in every order."""
    first, *others = (run(body, threads, **order, **options)[0] for order in ORDERS)
    assert all(other == first for other in others)
    return first


def fails(message, body, threads=32, **options):
    for order in ORDERS:
        with pytest.raises(PtxError, match=message):
            run(body, threads, **order, **options)


def swap(space, between, flip):
    """Each thread writes its own word, and then reads the word of the thread `tid ^ flip`."""
    own, other = ("%r8", "%r2") if space == "shared" else ("%rd0+8", "%rd2+8")
    return f"""st.{space}.u32 [{own}], %r0;
        {between}; xor.b32 %r1, %r0, {flip}; mad.lo.u32 %r2, %r1, 4, shared; mad.wide.u32 %rd2, %r1, 64, %rd8;
        ld.{space}.u32 %r3, [{other}];
        st.global.u32 [%rd0], %r3;"""


@pytest.mark.parametrize("space", ["shared", "global"])
class TestBarriers:
    def test_a_block_barrier_orders_warps(self, space):
        assert passes(swap(space, "bar.sync 0", 127), 128) == [thread ^ 127 for thread in range(128)]

    def test_a_warp_barrier_orders_lanes(self, space):
        assert passes(swap(space, "bar.warp.sync -1", 31), 64) == [thread ^ 31 for thread in range(64)]

    def test_a_missing_block_barrier(self, space):
        fails(f"data race on {space} memory", swap(space, "bar.warp.sync -1", 127), 128)

    @pytest.mark.parametrize(
        "between", ["membar.gl", "shfl.sync.idx.b32 %r4, %r0, 0, 31, -1", "vote.sync.any.pred %p1, 1, -1"]
    )
    def test_a_missing_warp_barrier(self, space, between):
        fails(f"data race on {space} memory", swap(space, between, 1))

    def test_a_warp_barrier_orders_only_its_mask(self, space):
        halves = "and.b32 %r4, %r0, 16; shl.b32 %r4, 0xffff, %r4; bar.warp.sync %r4"
        assert passes(swap(space, halves, 15)) == [thread ^ 15 for thread in range(32)]
        fails("data race", swap(space, halves, 16))


def test_a_missing_barrier_before_a_buffer_is_reused():
    body = swap("shared", "bar.sync 0", 63) + "{}; st.shared.u32 [%r8], 0;"
    assert passes(body.format("bar.sync 0"), 64) == [thread ^ 63 for thread in range(64)]
    fails("data race on shared memory", body.format("membar.cta"), 64)


def test_a_race_names_its_kernel_lines_threads_and_address():
    body = """setp.eq.u32 %p1, %r0, 3; setp.eq.u32 %p2, %r0, 9;
        @%p1 st.global.u32 [%rd8+12], 1;
        @%p2 ld.global.u8 %r1, [%rd8+13];"""
    memory = allocate(64)
    with pytest.raises(PtxError) as caught:
        module_of(body).launch("test", 1, 32, [memory])
    start, _, rest = str(caught.value).partition(" at 0x")
    assert start == "test, line 9: data race on global memory"
    assert rest.partition(": ")[2] == (
        "a write at line 8 by thread 3 of block 0 is not ordered with a read by thread 9, in block 0: "
        "@%p2 ld.global.u8 %r1, [%rd8+13]; (line 8: @%p1 st.global.u32 [%rd8+12], 1;) "
        "The address is byte 13 of params[0], which has 64."
    )


def test_neighbouring_bytes_do_not_race():
    body = "mad.wide.u32 %rd1, %r0, 1, %rd8; st.global.u8 [%rd1], %r0;"
    assert passes(body)[0] == int.from_bytes(bytes(range(8)), "little")
    fails("data race", body + "and.b64 %rd1, %rd1, -2; ld.global.u16 %h1, [%rd1];")


def test_writes_of_the_same_value_race():
    fails("a write .* is not ordered with a write", "st.global.u32 [%rd8], 1;")


def test_blocks_are_never_ordered():
    body = "bar.sync 0; st.global.u32 [%rd0], 1; membar.gl; bar.sync 0;"
    assert passes(body) == [1] * 32
    fails(r"of block (\d) is not ordered .* in block (?!\1)", body, blocks=2)


def test_the_end_of_a_launch_orders_everything():
    module, memory = module_of("st.global.u32 [%rd8], %ntid.x;"), allocate(4)
    for seed in range(3):
        module.launch("test", 1, 1, [memory], seed=seed)
    assert memory[0] == 1


@pytest.mark.parametrize(
    "access",
    [
        "red.global.or.b32 [%rd8], 1",
        "atom.global.exch.b32 %r1, [%rd8], 1",
        "st.volatile.global.u32 [%rd8], 1",
        "st.relaxed.gpu.global.u32 [%rd8], 1",
    ],
)
def test_atomics_race_only_with_plain_accesses(access):
    body = f"{access}; ld.volatile.global.u32 %r1, [%rd8]; ld.relaxed.gpu.global.u32 %r1, [%rd8];"
    assert passes(body, 64, blocks=2)[0] == 1
    fails("an atomic write", body + "ld.global.u32 %r1, [%rd8];", 64)


@pytest.mark.parametrize(
    "read", ["ld.shared.u32 %r1, [%r8]", "ld.volatile.shared.u32 %r1, [%r8]", "red.shared.add.u32 [%r8], 1"]
)
def test_a_read_of_shared_memory_that_nothing_wrote(read):
    assert passes(f"st.shared.u32 [%r8], 0; {read};") == [0] * 32
    message = r"test, line 8: thread 5 reads shared memory at 0x16 that nothing wrote"
    body = f"st.shared.u16 [%r8], 0; setp.ne.u32 %p1, %r0, 5; @%p1 st.shared.u16 [%r8+2], 0;\n{read};"
    fails(message, body)


def test_a_block_does_not_inherit_shared_memory():
    """The first block to run takes ticket 0, and is the only one to write."""
    body = """atom.global.add.u32 %r1, [%rd8], 1; setp.eq.u32 %p1, %r1, 0; @%p1 st.shared.u32 [shared], 1;
        ld.shared.u32 %r1, [shared];"""
    assert passes(body, 1) == [1]
    fails("that nothing wrote", body, 1, blocks=2)


@pytest.mark.parametrize("write", ["st.global.u32 [%rd0], 1", "red.global.add.u32 [%rd0], 1"])
def test_a_noncoherent_load_of_what_the_launch_wrote(write):
    assert passes(f"{write}; ld.global.nc.u32 %r1, [%rd0+4];") == [1] * 32
    fails(r"with \.nc, but thread \d+ wrote it", f"{write}; bar.sync 0; ld.global.nc.u32 %r1, [%rd0];")


def test_the_checks_can_be_turned_off():
    assert run("ld.shared.u32 %r1, [%r8]; st.global.u32 [%rd8], %r1;", check_races=False)[0][0] == 0xA5A5A5A5


# ---- Random programs, against a checker that compares every pair of accesses ----

ACCESSES = {  # Whether each writes, and whether it is atomic.
    "ld": (False, False),
    "st": (True, False),
    "ld.volatile": (False, True),
    "st.volatile": (True, True),
}
THREADS = [0, 1, 2, 3, 32, 33, 64]


def random_program(rng, blocks):
    """Steps of (opcode, threads, block, first byte, size). Only the threads of that block do an access."""
    steps, opcodes = [], rng.choices([*ACCESSES], [6, 2, 2, 2], k=3)
    for _ in range(rng.randint(3, 12)):
        opcode, size = (
            rng.choice([*opcodes, "bar.sync", "bar.warp.sync", "bar.warp.sync"]),
            1 << rng.randrange(4),
        )
        threads = rng.sample(THREADS, 1 if opcode == "st" else rng.randint(1, 3))
        if opcode == "bar.warp.sync":
            threads = rng.choice([range(32), range(32, 64), *(rng.sample(range(4), k) for k in (2, 2, 3))])
        threads = range(96) if opcode == "bar.sync" else threads
        steps.append((opcode, threads, rng.randrange(blocks), rng.randrange(0, 8, size), size))
    return steps


def has_race(steps, space):
    before = {thread: set() for thread in range(96)}  # The accesses that are ordered before each thread.
    accesses = []
    for opcode, threads, block, at, size in steps:
        if opcode not in ACCESSES:
            known = set().union(*(before[thread] for thread in threads))
            before |= {thread: set(known) for thread in threads}
            continue
        for thread in threads:
            before[thread].add(len(accesses))
            accesses.append((*ACCESSES[opcode], block, {*range(at, at + size)}, set(before[thread])))
    for (index, earlier), (_, later) in itertools.combinations(enumerate(accesses), 2):
        writes, atomics, blocks, (these, those), (_, known) = zip(earlier, later)
        is_ordered = index in known if blocks[0] == blocks[1] else space == "shared"
        if any(writes) and not all(atomics) and these & those and not is_ordered:
            return True
    return False


def ptx_of(steps, space):
    lines = ["st.shared.u32 [%r8], 0; bar.sync 0;"]
    for opcode, threads, block, at, size in steps:
        masks = [sum(1 << thread % 32 for thread in threads if thread // 32 == warp) for warp in range(3)]
        lines += [f"setp.eq.u32 %p1, %warpid, {warp}; @%p1 mov.b32 %r1, {masks[warp]};" for warp in range(3)]
        lines += ["and.b32 %r2, %r1, %lanemask_eq; setp.ne.u32 %p1, %r2, 0;"]
        if opcode in ACCESSES:
            place = f"[{'shared' if space == 'shared' else '%rd8'}+{at}]"
            operands = f"%rd1, {place}" if opcode.startswith("ld") else f"{place}, %rd1"
            lines += [f"setp.eq.and.u32 %p1, %ctaid.x, {block}, %p1;"]
            lines += [f"@%p1 {opcode}.{space}.u{8 * size} {operands};"]
        else:
            lines += ["bar.sync 0;" if opcode == "bar.sync" else "@%p1 bar.warp.sync %r1;"]
    return "\n".join(lines)


@pytest.mark.parametrize("space", ["shared", "global"])
def test_random_programs_race_exactly_when_a_pair_of_accesses_does(space):
    outcomes, memory = [], allocate(8)
    for seed in range(300):
        blocks = 1 + (seed % 4 == 0)
        steps = random_program(random.Random(seed), blocks)
        module = module_of(ptx_of(steps, space))
        outcomes.append(has_race(steps, space))
        for order in ORDERS:
            if outcomes[-1]:
                with pytest.raises(PtxError, match="data race"):
                    module.launch("test", blocks, 96, [memory], **order)
            else:
                module.launch("test", blocks, 96, [memory], **order)
    assert 0.2 < sum(outcomes) / len(outcomes) < 0.8
