"""A prefix sum over all the threads of a launch, with no launch of its own.

In one kernel, each block notes its total, and adds that to its group's. In the next, a block adds
up the groups before its own, and the blocks before it in that group. No block waits for another.
"""

from typing import NamedTuple

from gputok.backends.cuda.tiles import THREADS, WARPS
from gputok.runtime.language import I64, atomic_add, device
from gputok.runtime.warp import WARP, barrier, shared_i64, warp_sum

GROUP = 256  # Blocks.


class Sums(NamedTuple):
    blocks: I64
    groups: I64  # Zero when the run starts.

    @device
    def add(self, item: int, warp_total: int) -> int:
        """Takes each warp's total from its last lane. Returns the sum over the warps before this one."""
        before, total = _over_warps(item, warp_total)
        if (item & (THREADS - 1)) == 0:
            self.blocks[item // THREADS] = total
            atomic_add(self.groups, item // THREADS // GROUP, total)
        return before

    @device
    def before_block(self, item: int) -> int:
        block, thread, total = item // THREADS, item & (THREADS - 1), 0
        for k in range(GROUP // THREADS):
            other = (block & -GROUP) + k * THREADS + thread
            total += self.blocks[other] if other < block else 0
        while thread < block // GROUP:
            total, thread = total + self.groups[thread], thread + THREADS
        return _over_warps(item, warp_sum(total, item & (WARP - 1)))[1]


@device
def _over_warps(item: int, value: int) -> tuple[int, int]:
    """Sums the last lanes' values: over the warps before this one, and over all. Once in a kernel."""
    values, own = shared_i64(WARPS), (item // WARP) & (WARPS - 1)
    if (item & (WARP - 1)) == WARP - 1:
        values[own] = value
    barrier()
    before = total = 0
    for warp in range(WARPS):
        before, total = before + (values[warp] if warp < own else 0), total + values[warp]
    return before, total
