"""The counters, and the estimate that is made from them."""

from tools.ptxsim import H100, Counters, allocate, estimate

from .kernels import module_of, run


def test_sectors_and_banks():
    for stride, sectors, conflicts in ((0, 1, 0), (4, 4, 0), (8, 8, 1), (64, 32, 15)):
        body = f"""mad.wide.u32 %rd1, %r0, {stride}, %rd8; ld.global.u32 %r1, [%rd1]; st.u32 [%rd1], %r1;
            mul.lo.u32 %r2, %r0, {stride}; ld.shared.u32 %r1, [%r2];"""
        c = run(body, check_races=False)[1]
        assert (c.load_requests, c.load_sectors, c.store_sectors) == (1, sectors, sectors)
        assert (c.distinct_sectors, c.bank_conflicts) == (sectors, conflicts)


def test_local_memory():
    body = ".local .b32 own[2]; st.local.u32 [own+4], %r0; ld.local.u32 %r1, [own+4]; st.u32 [%rd0], %r1;"
    found, counters = run(body)
    assert (found, counters.local_requests, counters.local_sectors) == ([*range(32)], 2, 8)


def test_dependent_loads():
    for address, chain in (("%rd0", 1), ("%rd2", 5)):
        load = f"add.u64 %rd2, %rd0, %rd1; ld.global.u64 %rd1, [{address}];"
        assert run("mov.u64 %rd1, 0;" + 5 * load + "st.u64 [%rd0], %rd1;")[1].longest_loads == chain


def test_the_estimate_takes_the_greatest_bound():
    counters = Counters(issue_slots=528 * 1750 * 10, longest_clocks=1750 * 20, store_sectors=10**6)
    for scale, micros, bound in ((1, 20, "longest warp"), (10, 100, "issue")):
        found = estimate(counters.scaled(scale))
        assert (round(1e6 * (found.seconds - H100.launch_seconds), 6), found.bound) == (micros, bound)


def test_each_line_has_its_own_counts():
    module = module_of("setp.lt.u32 %p1, %r0, 3; @!%p1 ret;\nst.global.u32 [%rd0], %r0;")
    counters, lines = module.launch("test", 1, 64, [allocate(4096)])
    assert [line for line in lines if line.sectors] == [(8, "st.global.u32 [%rd0], %r0;", 1, 3, 3, 0)]
    assert sum(line.warp_instructions for line in lines) == counters.warp_instructions


def test_checking_for_races_changes_no_count():
    body = "st.shared.u32 [%r8], %r0; bar.sync 0; ld.shared.u32 %r1, [shared]; red.add.u32 [%rd8], %r1;"
    assert run(body, 96, blocks=3)[1] == run(body, 96, blocks=3, check_races=False)[1]
