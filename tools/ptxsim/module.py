"""Loads PTX, and launches its entries on host memory."""

import ctypes
import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from . import cost, flow, native
from .counters import Counters
from .decode import LAUNCH_REGISTERS, Decoder
from .parser import PtxError, Variable, parse

Rejoin = Literal["earliest", "post_dominator", "never"]
Shape = int | tuple[int, ...]
_MAX_SHARED = 227 << 10


class Line(NamedTuple):
    """What one line of PTX did in a launch."""

    number: int
    text: str
    warp_instructions: int
    thread_instructions: int
    sectors: int
    bank_conflicts: int


class Result(NamedTuple):
    counters: Counters
    lines: list[Line]


@dataclass
class _Kernel:
    decoder: Decoder
    code: Any
    params: list[tuple[int, int]]  # Offsets and sizes.
    sizes: dict[str, int]


class Module:
    """Every entry is decoded at once, so anything unknown is reported here and not at a launch."""

    def __init__(self, ptx: str | bytes) -> None:
        text = ptx.decode() if isinstance(ptx, bytes) else ptx
        self._text = text.split("\n")
        entries, outer = parse(text)
        self._kernels: dict[str, _Kernel] = {}
        self._memory: dict[str, Any] = {}
        fixed, sizes = _placed([v for v in outer if v.space in ("global", "const")])
        for space in ("global", "const"):
            self._memory[space] = allocate(sizes.get(space, 0))
        for variable in (v for v in outer if v.name in fixed):
            space, at = fixed[variable.name]
            self._memory[space][at : at + len(variable.initial)] = variable.initial
            if space == "global":
                fixed[variable.name] = space, at + ctypes.addressof(self._memory[space])
        for name, entry in entries.items():
            symbols, sizes = _placed(entry.variables + [v for v in outer if v.name not in fixed])
            decoder = Decoder(entry, fixed | symbols)
            code = flow.arrange(decoder.code)
            params = [(symbols[v.name][1], v.size) for v in entry.variables if v.space == "param"]
            self._kernels[name] = _Kernel(decoder, (native.Instruction * len(code))(*code), params, sizes)

    def launch(
        self,
        entry: str,
        grid: Shape,
        block: Shape,
        params: Sequence[Any],
        buffers: Iterable[Any] = (),
        *,
        shared_bytes: int = 0,
        rejoin: Rejoin = "earliest",
        seed: int = 0,
        limit: int = 10**9,
        gpu: cost.Gpu = cost.H100,
    ) -> Result:
        """A parameter is an int, a float, the bytes of a struct, or a buffer, which stands for its address.

        A buffer is a contiguous CPU tensor, or anything writable with the buffer protocol. Global
        memory is those among `params` and `buffers`. `limit` is the most instructions for one warp.
        """
        if entry not in self._kernels:
            raise PtxError(f"There is no entry {entry}, only {', '.join(self._kernels)}.")
        kernel, shapes = self._kernels[entry], [*_three(grid), *_three(block)]
        sizes = kernel.sizes | {"const": len(self._memory["const"])}
        sizes["shared"] = sizes.get("shared", 0) + shared_bytes
        if min(shapes) < 1 or math.prod(shapes[3:]) > 1024 or not 0 <= sizes["shared"] <= _MAX_SHARED:
            raise PtxError(
                f"{entry} cannot have grid {grid}, block {block} and {sizes['shared']} shared bytes."
            )
        if len(params) != len(kernel.params):
            raise PtxError(f"{entry} takes {len(kernel.params)} parameters, not {len(params)}.")
        packed = allocate(sizes.get("param", 0))
        for (at, size), value in zip(kernel.params, params):
            packed[at : at + size] = _bytes_of(value, size)
        passed = [value for value in params if not isinstance(value, int | float | bytes)]
        ranges = _words(_merged([*passed, *buffers, self._memory["global"]]))
        initial = _words(kernel.decoder.initial)
        for name, value in zip(LAUNCH_REGISTERS, shapes):
            initial[kernel.decoder.rows.get(name, native.C["SINK"])] = value
        tallies, totals, line = (native.Tally * len(kernel.code))(), native.Totals(), ctypes.c_int64()

        pointed = {"code": kernel.code, "tallies": tallies, "initial": initial, "ranges": ranges}
        pointed |= {"params": packed, "constants": self._memory["const"]}
        launch = native.Launch(**{name: ctypes.addressof(memory) for name, memory in pointed.items()})
        launch.grid[:], launch.block[:] = shapes[:3], shapes[3:]
        launch.rows, launch.range_count = len(initial), len(ranges) // 2
        launch.seed, launch.rejoin, launch.limit = seed, native.C[rejoin.upper()], limit
        launch.sms, launch.miss_latency = gpu.sms, gpu.l2_latency - cost.L1_LATENCY
        for space, size in sizes.items():
            launch.sizes[native.C[space.upper()]] = size
        if problem := native.library().run(*map(ctypes.byref, (launch, totals, line))):
            raise PtxError(f"{entry}, line {line.value}: {problem.decode()}: {self._line(line.value)}")

        ran = [(step, tally) for step, tally in zip(kernel.code, tallies) if tally.issued]
        lines = [
            Line(step.line, self._line(step.line), tally.issued, tally.lanes, tally.sectors, tally.conflicts)
            for step, tally in ran
            if step.counted
        ]
        counters = Counters(
            warp_instructions=sum(line.warp_instructions for line in lines),
            thread_instructions=sum(line.thread_instructions for line in lines),
            issue_slots=sum(step.clocks * tally.issued for step, tally in ran),
            **{name: getattr(totals, name) for name, *_ in totals._fields_},
        )
        return Result(counters, sorted(lines))

    def _line(self, number: int) -> str:
        return " ".join(self._text[number - 1].split())


def allocate(size: int) -> Any:
    """Zeroed bytes, aligned as the driver aligns them, with a gap after them that no other buffer has."""
    memory = ctypes.create_string_buffer(size + 1024)
    return (ctypes.c_ubyte * size).from_buffer(memory, -ctypes.addressof(memory) % 512)


def _placed(variables: list[Variable]) -> tuple[dict[str, tuple[str, int]], dict[str, int]]:
    """Each variable's space and offset, and each space's size. Dynamic shared memory comes last."""
    symbols, sizes = {}, dict[str, int]()
    for variable in sorted(variables, key=lambda variable: not variable.size):
        at = -(-sizes.get(variable.space, 0) // variable.align) * variable.align
        symbols[variable.name], sizes[variable.space] = (variable.space, at), at + variable.size
    return symbols, sizes


def _three(shape: Shape) -> tuple[int, ...]:
    return (shape, 1, 1) if isinstance(shape, int) else (*shape, 1, 1)[:3]


def _words(values: list[int]) -> Any:
    return (ctypes.c_uint64 * len(values))(*values)


def _extent(buffer: Any) -> tuple[int, int]:
    if hasattr(buffer, "data_ptr"):
        if not (buffer.is_cpu and buffer.is_contiguous()):
            raise PtxError("A tensor must be contiguous, and on the CPU.")
        return buffer.data_ptr(), buffer.data_ptr() + buffer.nbytes
    start = ctypes.addressof((ctypes.c_ubyte * 0).from_buffer(buffer))
    return start, start + memoryview(buffer).nbytes


def _merged(buffers: list[Any]) -> list[int]:
    """Starts and ends in order, with overlapping views joined."""
    edges = [0, 0]
    for start, end in sorted(map(_extent, buffers)):
        if start < edges[-1]:
            edges[-1] = max(edges[-1], end)
        else:
            edges += start, end
    return edges


def _bytes_of(value: Any, size: int) -> bytes:
    if isinstance(value, float):
        return struct.pack("<f" if size == 4 else "<d", value)
    if isinstance(value, bytes):
        return value
    number = value if isinstance(value, int) else _extent(value)[0]
    return number.to_bytes(size, "little", signed=number < 0)
