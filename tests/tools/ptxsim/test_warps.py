"""Branches, and the instructions that lanes and warps do together."""

import pytest

from tools.ptxsim import PtxError

from .kernels import FULL, REJOINS, run


def test_lanes_part_and_rejoin_wherever_the_blocks_are_written():
    body = """and.b32 %r1, %r0, 1; setp.eq.u32 %p1, %r1, 1; @%p1 bra ODD; activemask.b32 %r2;
        JOIN: activemask.b32 %r3; st.global.v2.b32 [%rd0], {%r2, %r3}; ret;
        ODD: activemask.b32 %r2; bra JOIN;"""
    for rejoin in ("earliest", "post_dominator"):
        found, counters = run(body, rejoin=rejoin)
        assert found == [FULL << 32 | 0x55555555 << lane % 2 for lane in range(32)]
        assert (counters.warp_instructions, counters.thread_instructions) == (13, 10 * 32 + 3 * 16)


def test_a_loop_lasts_as_long_as_its_slowest_lane():
    body = """mov.u32 %r1, 0; AGAIN: add.u32 %r1, %r1, 1; setp.le.u32 %p1, %r1, %r0; @%p1 bra AGAIN;
        activemask.b32 %r2; st.global.v2.b32 [%rd0], {%r1, %r2};"""
    for rejoin in ("earliest", "post_dominator"):
        found, counters = run(body, rejoin=rejoin)
        assert found == [FULL << 32 | lane + 1 for lane in range(32)]
        assert counters.warp_instructions == 8 + 3 * 32
        assert counters.thread_instructions == 8 * 32 + 3 * sum(range(33))


def test_a_shared_block_before_the_post_dominator():
    body = """setp.lt.u32 %p1, %r0, 8; @%p1 bra BOTH; setp.lt.u32 %p1, %r0, 16; @%p1 bra END;
        BOTH: activemask.b32 %r1; st.global.b32 [%rd0], %r1; END:"""
    assert run(body)[0][::8] == [0xFFFF00FF, 0, 0xFFFF00FF, 0xFFFF00FF]
    assert run(body, rejoin="post_dominator")[0][::8] == [0xFF, 0, 0xFFFF0000, 0xFFFF0000]


def test_a_jump_table():
    body = """rem.u32 %r1, %r0, 3; TABLE: .branchtargets B, A, B; brx.idx %r1, TABLE;
        A: add.u32 %r1, %r1, 10; B: st.global.b32 [%rd0], %r1;"""
    assert run(body)[0] == [(0, 11, 2)[lane % 3] for lane in range(32)]


def test_shuffles_and_ballots():
    for body, expected in {
        "shfl.sync.up.b32 %r1, %r0, 3, 0, -1;": lambda k: k - 3 * (k >= 3),
        "shfl.sync.down.b32 %r1, %r0, 3, 31, -1;": lambda k: k + 3 * (k < 29),
        "shfl.sync.bfly.b32 %r1, %r0, 5, 31, -1;": lambda k: k ^ 5,
        "shfl.sync.idx.b32 %r1, %r0, 2, 0x181f, -1;": lambda k: k // 8 * 8 + 2,
        "shfl.sync.up.b32 _|%p1, %r0, 3, 0, -1; selp.b32 %r1, 1, 0, %p1;": lambda k: k >= 3,
        "setp.lt.u32 %p1, %r0, 5; vote.sync.ballot.b32 %r1, !%p1, -1;": lambda k: FULL - 31,
        "shr.u32 %r2, %r0, 2; match.any.sync.b32 %r1, %r2, -1;": lambda k: 15 << k // 4 * 4,
        "mov.b64 %rd1, {0, %r0}; match.any.sync.b64 %r1, %rd1, -1;": lambda k: 1 << k,
        "match.all.sync.b32 %r1, %r0, -1;": lambda k: 0,
        "match.all.sync.b32 %r1, %ntid.x, -1;": lambda k: FULL,
        "setp.lt.u32 %p1, %r0, 5; vote.sync.uni.pred %p1, %p1, -1; selp.b32 %r1, 1, 2, %p1;": lambda k: 2,
        "redux.sync.add.u32 %r1, %r0, -1;": lambda k: sum(range(32)),
    }.items():
        for rejoin in REJOINS:
            found, _ = run(body + "st.global.b32 [%rd0], %r1;", rejoin=rejoin)
            assert found == [expected(lane) for lane in range(32)], body


def test_atomics():
    found, counters = run("atom.global.add.u32 %r1, [%rd8+8], 1; st.global.u32 [%rd0], %r1;", 100)
    assert sorted(found) == [*range(100)]
    assert (counters.atomic_requests, counters.atomic_lanes, counters.hottest_atomic) == (4, 100, 4)
    assert run("red.global.max.s32 [%rd8], %r0;", 100)[0][0] == 99
    assert run("atom.global.inc.u32 %r1, [%rd8], 6;", 100)[0][0] == 100 % 7
    found, _ = run("atom.global.cas.b32 %r1, [%rd8+8], 0, 7; st.global.u32 [%rd0], %r1;", 100)
    assert sorted(found) == [0] + [7] * 99


@pytest.mark.parametrize("rejoin", REJOINS)
def test_a_barrier_counts_votes(rejoin):
    body = """setp.lt.u32 %p1, %r0, 41; bar.red.popc.u32 %r1, 0, %p1; bar.red.or.pred %p2, 0, %p1;
        bar.red.and.pred %p3, 0, %p1; @%p2 add.u32 %r1, %r1, 100; @%p3 add.u32 %r1, %r1, 1000;
        st.global.u32 [%rd0], %r1;"""
    assert run(body, 100, rejoin=rejoin)[0] == [141] * 100


@pytest.mark.parametrize("rejoin", REJOINS)
def test_nothing_waits_for_a_thread_that_has_ended(rejoin):
    body = """setp.ge.u32 %p1, %r0, 5; @%p1 ret; vote.sync.ballot.b32 %r1, !%p1, -1; bar.warp.sync -1;
        bar.sync 0; st.global.u32 [%rd0], %r1;"""
    assert run(body, 64, rejoin=rejoin)[0] == [31] * 5 + [0] * 59


@pytest.mark.parametrize("rejoin", REJOINS)
@pytest.mark.parametrize(
    "instruction",
    [
        "shfl.sync.idx.b32 %r1, %r0, 0, 31, -1",
        "vote.sync.ballot.b32 %r1, %p1, -1",
        "match.any.sync.b32 %r1, %r0, -1",
        "bar.warp.sync -1",
    ],
)
def test_a_sync_that_a_lane_never_reaches(instruction, rejoin):
    body = f"setp.eq.u32 %p1, %r0, 4; @%p1 bra SKIP;\n{instruction};\nSKIP: bar.sync 0;"
    message = (
        f"test, line 8: lanes 0x10 of mask 0xffffffff never arrive for thread 0, in block 0: {instruction}"
    )
    with pytest.raises(PtxError, match=message):
        run(body, rejoin=rejoin)


@pytest.mark.parametrize("rejoin", REJOINS)
@pytest.mark.parametrize("count", [1, 32])
def test_a_barrier_that_some_threads_skip(count, rejoin):
    body = f"setp.lt.u32 %p1, %r0, {count}; @%p1 bar.sync 0;\nbar.sync 0;"
    message = f"line 8: barrier deadlock: thread {count} waits here, but thread 0 at line 7"
    with pytest.raises(PtxError, match=message):
        run(body, 64, rejoin=rejoin)
