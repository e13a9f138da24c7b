"""An ESTIMATE of a launch's time. No figure here has been checked against a GPU: see README.md."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .counters import Counters
from .native import C

ALU_LATENCY, L1_LATENCY, SECTOR = 4, 30, 32


@dataclass(frozen=True)
class Gpu:
    sms: int = 132
    issue_slots: int = 4  # For each SM and clock.
    hertz: float = 1.75e9
    dram_bytes_per_second: float = 3e12
    l2_bytes_per_second: float = 5.5e12
    l2_latency: int = 260  # Clocks.
    launch_seconds: float = 3e-6


H100 = Gpu()  # The SXM card.


class Estimate(NamedTuple):
    seconds: float  # The greatest bound, and the launch itself.
    bound: str  # "launch" if that takes longer than any bound.
    bounds: dict[str, float]


def estimate(counters: Counters, gpu: Gpu = H100, resident_warps: int = 64) -> Estimate:
    """`resident_warps` is how many fit on an SM at once, which registers and shared memory decide."""
    c = counters
    bounds = {
        "issue": c.issue_slots / (gpu.sms * gpu.issue_slots) / gpu.hertz,
        "L1 lines": max(c.l1_clocks / gpu.sms, c.busiest_block_l1_clocks) / gpu.hertz,
        # Stores and atomics always go through to L2.
        "L2 sectors": (c.l1_misses + c.store_sectors + c.atomic_sectors) * SECTOR / gpu.l2_bytes_per_second,
        "DRAM sectors": c.distinct_sectors * SECTOR / gpu.dram_bytes_per_second,
        "hot atomic": c.hottest_atomic / gpu.hertz,
        "longest warp": c.longest_clocks / gpu.hertz,
        "occupancy": c.warp_clocks / (gpu.sms * resident_warps) / gpu.hertz,
    }
    name = max(bounds, key=bounds.__getitem__)
    return Estimate(
        bounds[name] + gpu.launch_seconds, name if bounds[name] > gpu.launch_seconds else "launch", bounds
    )


def weigh(op: str, step: Any) -> tuple[int, int]:
    """Roughly the machine instructions that one of PTX becomes, and the clocks until its result."""
    wide = step.bits == 64
    if op in ("MOV", "PACK", "UNPACK") or (op == "CVT" and step.to_bits >= 32 and not step.is_signed):
        return 0, 0  # Registers are renamed.
    if op in ("LD", "ST", "ATOM"):
        return (0, 0) if step.space == C["PARAM"] else (1, L1_LATENCY)
    if op in ("SHFL", "MATCH", "REDUX"):
        return 1, L1_LATENCY
    if op in ("DIV", "REM", "FDIV", "SQRT", "RCP"):
        slots = 70 if wide else 20
    elif op in ("MAD", "MAD_HI"):
        slots = 4 if wide else 1
    else:
        slots = 2 if wide and C[op] < C["FADD"] else 1
    return slots, ALU_LATENCY * slots
