"""Runs PTX on the CPU with warps in lockstep, and counts what bounds a GPU's time."""

from .buffers import allocate
from .cost import H100, Estimate, Gpu, estimate
from .counters import Counters
from .module import Line, Module, Rejoin, Result
from .native import has_compiler
from .parser import PtxError

__all__ = [
    "H100",
    "Counters",
    "Estimate",
    "Gpu",
    "Line",
    "Module",
    "PtxError",
    "Rejoin",
    "Result",
    "allocate",
    "estimate",
    "has_compiler",
]
