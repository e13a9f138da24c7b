"""Loads PTX, and launches its entries on host memory."""

import ctypes
import functools
import math
import struct
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from . import cost, flow, native
from .counters import Counters
from .decode import LAUNCH_REGISTERS, Decoder
from .parser import PtxError, Variable, parse

Rejoin = Literal["earliest", "post_dominator", "never"]
Shape = int | tuple[int, ...]
_MAX_SHARED = 227 << 10
_running = threading.Lock()  # The core has one set of globals, which also hold its answer.


class Line(NamedTuple):
    """What one line of PTX did in a launch."""

    number: int
    text: str
    warp_instructions: int
    thread_instructions: int
    sectors: int
    bank_conflicts: int


class Result:
    """What a launch did. It unpacks as `counters, lines`."""

    def __init__(self, counters: Counters, tallies: bytes, text: list[str]) -> None:
        self.counters, self._tallies, self._text = counters, tallies, text

    @functools.cached_property
    def lines(self) -> list[Line]:
        """The lines that ran, in order. They take longer to list than a small launch takes to run."""
        tallies = struct.iter_unpack(f"{len(native.Tally._fields_)}q", self._tallies)
        return sorted(Line(number, _line(self._text, number), *counts) for number, *counts in tallies)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.counters, self.lines))


@dataclass
class _Kernel:
    code: Any
    initial: Any  # Each row's first value.
    shape_rows: list[int]  # Where the grid's and the block's sizes go.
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
            code = native.pack(flow.arrange(decoder.code))
            params = [(symbols[v.name][1], v.size) for v in entry.variables if v.space == "param"]
            shape_rows = [decoder.rows.get(register, native.C["SINK"]) for register in LAUNCH_REGISTERS]
            self._kernels[name] = _Kernel(code, _words(decoder.initial), shape_rows, params, sizes)

    def launch(
        self,
        entry: str,
        grid: Shape,
        block: Shape,
        params: Sequence[Any],
        buffers: Iterable[Any] = (),
        *,
        read_only: Iterable[Any] = (),
        check_races: bool = True,
        shared_bytes: int = 0,
        rejoin: Rejoin = "earliest",
        seed: int = 0,
        limit: int = 10**9,
        gpu: cost.Gpu = cost.H100,
    ) -> Result:
        """A parameter is an int, a float, the bytes of a struct, or a buffer, which stands for its address.

        A buffer is a contiguous CPU tensor, or anything writable with the buffer protocol. Global
        memory is those among `params`, `buffers` and `read_only`. A store to one in `read_only` is an
        error, and loads from those are quicker. `check_races=False` turns off the checks for races and
        for reads of unwritten shared memory. `limit` is the most instructions for one warp.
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
        packed = bytearray(sizes.get("param", 0))
        for (at, size), value in zip(kernel.params, params):
            memoryview(packed)[at : at + size] = _bytes_of(value, size)
        passed = [value for value in params if not isinstance(value, (int, float, bytes))]
        fixed = [*map(_extent, read_only)]
        extents = [*map(_extent, [*passed, *buffers, self._memory["global"]]), *fixed]
        ranges, fixed_ranges = _words(_merged(extents)), _words(_merged(fixed))

        launch, totals = native.Launch(), native.Totals()
        launch.code, launch.code_size = ctypes.addressof(kernel.code), len(kernel.code)
        launch.initial, launch.rows = _address(kernel.initial), len(kernel.initial)
        launch.params, launch.constants = _address(packed), ctypes.addressof(self._memory["const"])
        launch.ranges, launch.range_count = _address(ranges), len(ranges) // 2
        launch.read_only, launch.read_only_count = _address(fixed_ranges), len(fixed_ranges) // 2
        launch.grid[:], launch.block[:], launch.check_races = shapes[:3], shapes[3:], check_races
        launch.seed, launch.rejoin, launch.limit = seed, native.C[rejoin.upper()], limit
        launch.sms, launch.miss_latency = gpu.sms, gpu.l2_latency - cost.L1_LATENCY
        for space, size in sizes.items():
            launch.sizes[native.C[space.upper()]] = size
        with _running:
            for row, value in zip(kernel.shape_rows, shapes):
                kernel.initial[row] = value
            if problem := native.library().run(ctypes.byref(launch), ctypes.byref(totals)):
                line, other = launch.lines
                message = f"{entry}, line {line}: {problem.decode()}: {_line(self._text, line)}"
                raise PtxError(message + (f" (line {other}: {_line(self._text, other)})" if other else ""))
            tallies = ctypes.string_at(launch.tallies, launch.tally_count * ctypes.sizeof(native.Tally))
        counters = Counters(**{name: getattr(totals, name) for name, *_ in totals._fields_})
        return Result(counters, tallies, self._text)


def _line(text: list[str], number: int) -> str:
    return " ".join(text[number - 1].split())


def allocate(size: int) -> Any:
    """Zeroed bytes, aligned as the driver aligns them, with a gap after them that no other buffer has."""
    memory = bytearray(size + 1024)
    return (ctypes.c_ubyte * size).from_buffer(memory, -_address(memory) % 512)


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
    return array("Q", values)


def _address(buffer: Any) -> int:
    return ctypes.addressof((ctypes.c_ubyte * 0).from_buffer(buffer))


def _extent(buffer: Any) -> tuple[int, int]:
    if hasattr(buffer, "data_ptr"):
        if not (buffer.is_cpu and buffer.is_contiguous()):
            raise PtxError("A tensor must be contiguous, and on the CPU.")
        return (start := buffer.data_ptr()), start + buffer.nbytes
    start = _address(buffer)
    return start, start + memoryview(buffer).nbytes


def _merged(extents: list[tuple[int, int]]) -> list[int]:
    """Starts and ends in order, with overlapping views joined."""
    edges = [0, 0]
    for start, end in sorted(extents):
        if start == end:
            continue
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
