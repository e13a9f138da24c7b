"""Loads PTX, and launches its entries on host memory."""

import ctypes
import functools
import math
import struct
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

from . import cost, flow, native
from .buffers import address, allocate, bytes_of, describe, extent, is_buffer, merged
from .counters import Counters
from .decode import LAUNCH_REGISTERS, Decoder, Symbols
from .parser import Entry, PtxError, Variable, parse

Rejoin = Literal["earliest", "post_dominator", "never"]
Shape = int | tuple[int, ...]
_MAX_SHARED = 227 << 10
_REJOINS = {name: native.C[name.upper()] for name in get_args(Rejoin)}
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
    """What a launch did. It unpacks as `counters, lines`.

    Both are made when they are first asked for, since that takes longer than a small launch does.
    """

    def __init__(self, totals: Any, tallies: bytes, text: list[str]) -> None:
        self._totals, self._tallies, self._text = totals, tallies, text

    @functools.cached_property
    def counters(self) -> Counters:
        return Counters(**{name: getattr(self._totals, name) for name, *_ in self._totals._fields_})

    @functools.cached_property
    def lines(self) -> list[Line]:
        """The lines that ran, in order."""
        tallies = struct.iter_unpack(f"{len(native.Tally._fields_)}q", self._tallies)
        return sorted(Line(number, _line(self._text, number), *counts) for number, *counts in tallies)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.counters, self.lines))


class _Kernel:
    """An entry, decoded. `launch` holds the fields of the core's Launch that never change."""

    def __init__(self, name: str, entry: Entry, outer: list[Variable], fixed: Symbols) -> None:
        symbols, sizes = _placed(entry.variables + [v for v in outer if v.name not in fixed])
        decoder = Decoder(name, entry, fixed | symbols)
        self.name, self.bounds, self.shared_bytes = name, entry.bounds, sizes.get("shared", 0)
        self.code = native.pack(flow.arrange(decoder.code))
        self.initial = array("Q", decoder.initial)  # Each row's first value.
        self.shape_rows = [decoder.rows.get(register, native.C["SINK"]) for register in LAUNCH_REGISTERS]
        self.params = [(symbols[v.name][1], v.size) for v in entry.variables if v.space == "param"]
        self.param_bytes = sizes.get("param", 0)
        self.launch = launch = native.Launch()
        launch.code, launch.code_size = ctypes.addressof(self.code), len(self.code)
        launch.initial, launch.rows = address(self.initial), len(self.initial)
        for space, size in sizes.items():
            launch.sizes[native.C[space.upper()]] = size

    def check_shape(self, grid: tuple[int, ...], block: tuple[int, ...], shared_bytes: int) -> None:
        """Refuses what a driver would."""
        shared = self.shared_bytes + shared_bytes
        if min(grid + block) < 1 or math.prod(block) > 1024 or shared_bytes < 0 or shared > _MAX_SHARED:
            raise PtxError(f"{self.name} cannot have grid {grid}, block {block} and {shared} shared bytes.")
        for bound, shape in self.bounds.items():
            if math.prod(block) > math.prod(shape) or (bound == "reqntid" and block != _three(shape)):
                raise PtxError(f"{self.name} has .{bound} {shape}, so it cannot have block {block}.")

    def pack(self, params: Sequence[Any]) -> bytearray:
        if len(params) != len(self.params):
            raise PtxError(f"{self.name} takes {len(self.params)} parameters, not {len(params)}.")
        packed = bytearray(self.param_bytes)
        for (at, size), value in zip(self.params, params):
            packed[at : at + size] = bytes_of(value, size)
        return packed


class Module:
    """Every entry is decoded at once, so anything unknown is reported here and not at a launch."""

    def __init__(self, ptx: str | bytes) -> None:
        text = ptx.decode() if isinstance(ptx, bytes) else ptx
        self._text = text.split("\n")
        entries, outer = parse(text)
        fixed, sizes = _placed([v for v in outer if v.space in ("global", "const")])
        self._memory = {space: allocate(sizes.get(space, 0)) for space in ("global", "const")}
        for variable in (v for v in outer if v.name in fixed):
            space, at = fixed[variable.name]
            self._memory[space][at : at + len(variable.initial)] = variable.initial
            if space == "global":
                fixed[variable.name] = space, at + ctypes.addressof(self._memory[space])
        self._variables = extent(self._memory["global"])
        self._kernels = {name: _Kernel(name, entry, outer, fixed) for name, entry in entries.items()}
        for kernel in self._kernels.values():
            kernel.launch.constants = ctypes.addressof(self._memory["const"])
            kernel.launch.sizes[native.C["CONST"]] = len(self._memory["const"])

    def shared_bytes(self, entry: str) -> int:
        """The static shared memory of each block, which limits how many blocks fit on an SM."""
        return self._kernel(entry).shared_bytes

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

        A buffer is a contiguous CPU tensor, or anything with the buffer protocol. Global memory is
        those among `params`, `buffers` and `read_only`. A store to one in `read_only` is an error, and
        loads from those are quicker. `check_races=False` turns off the checks for races and for reads
        of unwritten memory. `shared_bytes` is dynamic shared memory. `limit` is the most instructions
        for one warp.
        """
        kernel, grid, block = self._kernel(entry), _three(grid), _three(block)
        kernel.check_shape(grid, block, shared_bytes)
        if rejoin not in _REJOINS:
            raise PtxError(f"rejoin must be one of {', '.join(_REJOINS)}, not {rejoin!r}.")
        packed, buffers, read_only = kernel.pack(params), [*buffers], [*read_only]
        fixed = {id(buffer): extent(buffer, is_written=False) for buffer in read_only}
        others = [
            extent(buffer) for buffer in (*filter(is_buffer, params), *buffers) if id(buffer) not in fixed
        ]
        ranges = array("Q", merged([self._variables, *others, *fixed.values()]))
        fixed_ranges = array("Q", merged([*fixed.values()]))

        launch, totals = native.Launch.from_buffer_copy(kernel.launch), native.Totals()
        launch.params, launch.check_races = address(packed), check_races
        launch.ranges, launch.range_count = address(ranges), len(ranges) // 2
        launch.read_only, launch.read_only_count = address(fixed_ranges), len(fixed_ranges) // 2
        launch.grid, launch.block = grid, block
        launch.seed, launch.rejoin, launch.limit = seed, _REJOINS[rejoin], limit
        launch.sms, launch.miss_latency = gpu.sms, gpu.l2_latency - cost.L1_LATENCY
        launch.sizes[native.C["SHARED"]] += shared_bytes
        with _running:
            for row, value in zip(kernel.shape_rows, grid + block):
                kernel.initial[row] = value
            if problem := native.library().run(ctypes.byref(launch), ctypes.byref(totals)):
                line, other = launch.lines
                message = f"{entry}, line {line}: {problem.decode()}: {_line(self._text, line)}"
                message += f" (line {other}: {_line(self._text, other)})" if other else ""
                groups = {"params": [*params], "buffers": buffers, "read_only": read_only}
                raise PtxError(message + (describe(launch.address, groups) if launch.address else ""))
            tallies = ctypes.string_at(launch.tallies, launch.tally_count * ctypes.sizeof(native.Tally))
        return Result(totals, tallies, self._text)

    def _kernel(self, entry: str) -> _Kernel:
        if entry not in self._kernels:
            raise PtxError(f"There is no entry {entry}, only {', '.join(self._kernels)}.")
        return self._kernels[entry]


def _line(text: list[str], number: int) -> str:
    return " ".join(text[number - 1].split())


def _placed(variables: list[Variable]) -> tuple[Symbols, dict[str, int]]:
    """Each variable's space and offset, and each space's size. Dynamic shared memory comes last."""
    symbols, sizes = {}, dict[str, int]()
    for variable in sorted(variables, key=lambda variable: not variable.size):
        at = -(-sizes.get(variable.space, 0) // variable.align) * variable.align
        symbols[variable.name], sizes[variable.space] = (variable.space, at), at + variable.size
    return symbols, sizes


def _three(shape: Shape) -> tuple[int, ...]:
    return (shape, 1, 1) if isinstance(shape, int) else (*shape, 1, 1)[:3]
