"""What LLVM's NVPTX back end emits, against what the same IR gives on the CPU."""

import ctypes
import random

import llvmlite.binding as llvm
import numpy as np
import pytest

from tools.ptxsim import Module

from .kernels import REJOINS

THREADS, WORDS = 64, 32
EDGES = [
    0,
    1,
    2,
    7,
    8,
    31,
    32,
    255,
    *(2**bits - less for bits in (7, 15, 31, 63) for less in (0, 1)),
    2**64 - 1,
]
GPU_ENTRY = f"""define ptx_kernel void @test(ptr noalias %words) "nvvm.maxntid"="{THREADS}" {{
    %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
    %own = getelementptr [{WORDS} x i64], ptr %words, i32 %thread
    call void @body(ptr %own, i32 %thread)
    ret void
}}"""


def compiled(triple, cpu, features, ir):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=3)
    module = llvm.parse_assembly(ir)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return machine, module


def ptx_of(body, outside=""):
    """`body` is a function's IR, in which %p points at the thread's own words and %t is its number."""
    function = f"define internal void @body(ptr %p, i32 %t) alwaysinline {{\n{body}\nret void }}"
    ir = f"{outside}\n{function}\n{GPU_ENTRY}"
    machine, module = compiled("nvptx64-nvidia-cuda", "sm_75", "+ptx70", ir)
    return machine.emit_assembly(module)


def random_words(seed=0):
    rng = random.Random(seed)
    values = [
        rng.choice(EDGES) if rng.random() < 0.3 else rng.getrandbits(64) for _ in range(THREADS * WORDS)
    ]
    return np.array(values, np.uint64).reshape(THREADS, WORDS)


def compare(body, outside="", seed=0):
    """Runs a body in which threads do not meet, on the simulator and on the CPU. Returns its PTX."""
    ptx, found, expected = ptx_of(body, outside), random_words(seed), random_words(seed)
    Module(ptx).launch("test", 1, THREADS, [found])
    ir = f"{outside}\ndefine void @body(ptr %p, i32 %t) {{\n{body}\nret void }}"
    machine, module = compiled(llvm.get_process_triple(), "", "", ir)
    with llvm.create_mcjit_compiler(module, machine) as engine:
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(engine.get_function_address("body"))
        for thread in range(THREADS):
            function(expected[thread].ctypes.data, thread)
    assert (found == expected).all(), f"{body}\n{ptx}"
    return ptx


def random_step(rng, n, a, b, c, out):
    """IR that sets `out` from three values of `n` bits, and is defined for all of them."""
    t, k, pick = f"i{n}", rng.randrange(1, n), rng.choice
    b = pick([b, b, k, rng.getrandbits(n - 1) + 1, (1 << k) - 1])
    other, narrow, extend = f"{out}.x", f"i{pick([1, 4, n // 2])}", pick(["sext", "zext"])
    relation = pick(["eq", "ne", "ult", "ule", "ugt", "slt", "sge", "sgt"])
    real, sign = pick(["float", "double"]), pick("su")
    mask = (1 << rng.randrange(1, n)) - 1
    steps = [
        f"{out} = {pick(['add', 'sub', 'mul', 'and', 'or', 'xor'])} {t} {a}, {b}",
        f"{other} = and {t} {b}, {n - 1}; {out} = {pick(['shl', 'lshr', 'ashr'])} {t} {a}, {other}",
        f"{other} = {pick(['lshr', 'ashr'])} {t} {a}, {k}; {out} = and {t} {other}, {mask}",
        f"{other} = lshr {t} {b}, 1; {other}1 = or {t} {other}, 1;"
        f"{out} = {sign}{pick(['div', 'rem'])} {t} {a}, {other}1",
        f"{other} = icmp {relation} {t} {a}, {b}; {out} = select i1 {other}, {t} {c}, {t} {b}",
        f"{other} = trunc {t} {a} to {narrow}; {out} = {extend} {narrow} {other} to {t}",
        f"{out} = call {t} @llvm.{sign}{pick(['min', 'max', 'add.sat', 'sub.sat'])}({t} {a}, {t} {b})",
        f"{out} = call {t} @llvm.{pick(['ctlz', 'cttz', 'abs'])}({t} {a}, i1 0)",
        f"{out} = call {t} @llvm.{pick(['ctpop', 'bitreverse', 'bswap'][: 2 + (n > 8)])}({t} {a})",
        f"{out} = call {t} @llvm.fsh{pick('lr')}({t} {a}, {t} {pick([a, c])}, {t} {b})",
        f"{other} = {extend} {t} {a} to i{2 * n}; {other}1 = {extend} {t} {b} to i{2 * n};"
        f"{other}2 = mul i{2 * n} {other}, {other}1; {other}3 = lshr i{2 * n} {other}2, {pick([k, n])};"
        f"{out} = trunc i{2 * n} {other}3 to {t}",
        f"{other} = {sign}itofp {t} {a} to {real}; {other}1 = {sign}itofp {t} {c} to {real};"
        f"{other}2 = {pick(['fadd', 'fsub'])} {real} {other}, {other}1;"
        f"{other}3 = fcmp {pick(['olt', 'oge', 'ugt', 'une'])} {real} {other}2, {other};"
        f"{other}4 = call {t} @llvm.fpto{sign}i.sat({real} {other}2);"
        f"{out} = select i1 {other}3, {t} {other}4, {t} {b}",
    ]
    for bits in (bits for bits in (8, 16, 32) if bits < n):
        count = n // bits
        vector = f"<{count} x i{bits}>"
        order = f"<{count} x i32> <{', '.join(f'i32 {rng.randrange(2 * count)}' for _ in range(count))}>"
        steps.append(
            f"{other} = bitcast {t} {a} to {vector}; {other}1 = bitcast {t} {c} to {vector};"
            f"{other}2 = shufflevector {vector} {other}, {vector} {other}1, {order};"
            f"{other}3 = {pick(['add', 'xor'])} {vector} {other}2, {other};"
            f"{out} = bitcast {vector} {other}3 to {t}"
        )
    return pick(steps).replace(";", "\n")


def random_body(rng):
    """Three chains, each of its own width, read the thread's first words and fill the others."""
    lines, places = (
        [f"%at{k} = getelementptr i64, ptr %p, i32 {k}" for k in range(WORDS)],
        iter(range(3, WORDS)),
    )
    for n in rng.sample([8, 16, 32, 64], 3):
        values = [f"%v{n}.{k}" for k in range(3)]
        lines += [f"{value} = load i{n}, ptr %at{k}, align 8" for k, value in enumerate(values)]
        for k in range(3, 12):
            lines.append(random_step(rng, n, *rng.choices(values, k=3), f"%v{n}.{k}"))
            values.append(f"%v{n}.{k}")
        lines += [f"store i{n} {value}, ptr %at{next(places)}, align 8" for value in values[3:]]
    return "\n".join(lines)


def test_random_arithmetic():
    ptx = "".join(compare(random_body(random.Random(seed)), seed=seed) for seed in range(40))
    opcodes = ["shf.", "prmt.", "bfe.", "brev.", "clz.", "popc.", "mul.hi", "mul.wide", "%rs", "cvt.rn.f"]
    assert [opcode for opcode in opcodes if opcode not in ptx] == []


@pytest.mark.parametrize(
    "kind", ["<4 x i8>", "<16 x i8>", "<8 x i16>", "<2 x i32>", "<4 x i32>", "<2 x i64>"]
)
def test_vectors_in_global_and_shared_memory(kind):
    ptx = compare(
        f"""%slot = getelementptr i128, ptr addrspace(3) @shared, i32 %t
        %out = getelementptr i8, ptr %p, i32 32
        %a = load {kind}, ptr %p
        store volatile {kind} %a, ptr addrspace(3) %slot
        %b = load volatile {kind}, ptr addrspace(3) %slot
        %c = mul {kind} %a, %b
        store {kind} %c, ptr %out""",
        f"@shared = internal addrspace(3) global [{THREADS} x i128] undef, align 16",
    )
    assert "ld.volatile.shared" in ptx


@pytest.mark.parametrize("kind", ["i32", "i64"])
@pytest.mark.parametrize("place", ["ptr %p", "ptr addrspace(3) %slot"])
def test_atomics(kind, place):
    names = ["add", "sub", "and", "or", "xor", "nand", "min", "max", "umin", "umax", "xchg", "uinc_wrap"]
    lines = ["%slot = getelementptr i64, ptr addrspace(3) @shared, i32 %t"]
    lines += [f"store atomic {kind} 5, {place} monotonic, align 8"]
    for k, name in enumerate([*names, "udec_wrap"], 1):
        lines += [f"%at{k} = getelementptr i64, ptr %p, i32 {k}", f"%a{k} = load {kind}, ptr %at{k}"]
        lines += [
            f"%b{k} = atomicrmw {name} {place}, {kind} %a{k} monotonic",
            f"store {kind} %b{k}, ptr %at{k}",
        ]
    lines += [f"%old = load atomic {kind}, {place} acquire, align 8", "fence seq_cst"]
    lines += [f"%c = cmpxchg {place}, {kind} %old, {kind} %b2 seq_cst seq_cst"]
    lines += [f"%new = load atomic {kind}, {place} monotonic, align 8", f"store {kind} %new, ptr %p"]
    outside = f"@shared = internal addrspace(3) global [{THREADS} x i64] undef, align 8"
    assert ".cas." in compare("\n".join(lines), outside)


def test_a_jump_table_in_a_loop_with_local_and_constant_memory():
    cases = range(12)
    ptx = compare(
        f"""entry: %own = alloca [16 x i32]
        call void @llvm.memcpy(ptr %own, ptr %p, i64 64, i1 0)
        br label %loop
        loop: %k = phi i32 [0, %entry], [%next, %join]
        %index = and i32 %k, 15
        %at = getelementptr i32, ptr %own, i32 %index
        %a = load i32, ptr %at
        %low = and i32 %a, 15
        switch i32 %low, label %join [{" ".join(f"i32 {k}, label %case{k}" for k in cases)}]
        {" ".join(f"case{k}: %b{k} = udiv i32 %a, {k + 3} br label %join" for k in cases)}
        join: %b = phi i32 [%k, %loop], {", ".join(f"[%b{k}, %case{k}]" for k in cases)}
        %entry.at = getelementptr i8, ptr @table, i32 %low
        %byte = load i8, ptr %entry.at
        %wide = sext i8 %byte to i32
        %sum = add i32 %b, %wide
        store i32 %sum, ptr %at
        %next = add i32 %k, 1
        %more = icmp ult i32 %k, %t
        br i1 %more, label %loop, label %end, !llvm.loop !0
        end: call void @llvm.memcpy(ptr %p, ptr %own, i64 64, i1 0)""",
        r"""@table = internal constant [16 x i8] c"\F1\80 some letters\00"
        !0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}""",
    )
    assert [part for part in ("brx.idx", ".local", ".pragma", ".maxntid", ".nc") if part not in ptx] == []


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("vote.ballot.sync(i32 -1, i1 %odd)", lambda t: 0xAAAAAAAA),
        ("shfl.sync.bfly.i32(i32 -1, i32 %t, i32 3, i32 31)", lambda t: t ^ 3),
        ("shfl.sync.up.i32(i32 -1, i32 %t, i32 1, i32 0)", lambda t: t - (t % 32 > 0)),
        ("match.any.sync.i32(i32 -1, i32 %half)", lambda t: 3 << (t & 30)),
        ("barrier.cta.red.popc.aligned.all(i32 0, i1 %odd)", lambda t: THREADS // 2),
        ("read.ptx.sreg.lanemask.lt()", lambda t: 2 ** (t % 32) - 1),
        ("read.ptx.sreg.ntid.x()", lambda t: THREADS),
        ("prmt(i32 %t, i32 -1, i32 u0x4001)", lambda t: 0xFF000000 | t << 16 | t << 8),
        ("flo.u.i32(i32 %t, i1 0)", lambda t: (t.bit_length() - 1) % 2**32),
        ("idp4a.u.u(i32 %t, i32 3, i32 1)", lambda t: 3 * t + 1),
    ],
)
def test_intrinsics(call, expected):
    module = Module(
        ptx_of(f"""%odd = trunc i32 %t to i1
        %half = lshr i32 %t, 1
        %result = call i32 @llvm.nvvm.{call}
        call void @llvm.nvvm.bar.warp.sync(i32 -1)
        call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)
        %wide = zext i32 %result to i64
        store i64 %wide, ptr %p""")
    )
    for rejoin in REJOINS:
        words = random_words()
        module.launch("test", 1, THREADS, [words], rejoin=rejoin)
        assert words[:, 0].tolist() == [expected(thread) for thread in range(THREADS)]
