"""Builds the C core on first use, and mirrors its enums and structs."""

import ctypes
import functools
import hashlib
import operator
import os
import platform
import re
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
_DECLARATIONS = (_HERE / "state.h").read_text()
_FLAGS = ["-O3", "-march=native", "-fno-strict-aliasing", "-ffp-contract=off", "-frounding-math"]


def _constants() -> dict[str, int]:
    found = {}
    for body in re.findall(r"enum \w+ \{(.*?)\}", _DECLARATIONS, re.S):
        value = -1
        for name, given in re.findall(r"(\w+)(?: = (\d+))?", body):
            found[name] = value = int(given) if given else value + 1
    return found


def _structure(name: str) -> type[ctypes.Structure]:
    body = re.findall(rf"typedef struct \{{([^}}]*)\}} {name};", _DECLARATIONS)[0].replace("i64", "")
    members = re.findall(r"(\w+)(?:\[(\d+)\])?", body)
    fields = [(field, ctypes.c_int64 * int(size) if size else ctypes.c_int64) for field, size in members]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


C = _constants()
Instruction, Tally, Totals, Launch = map(_structure, ("Instruction", "Tally", "Totals", "Launch"))


@dataclass(slots=True)
class Step:
    """An Instruction while it is decoded, which is far quicker to make than a ctypes struct.

    `d` are the rows of its results and `s` of its sources. Until they are set, results are thrown
    away and sources are zero.
    """

    op: int
    line: int = 0
    counted: int = 0
    guard: int = 0
    negated: int = 0
    bits: int = 0
    is_signed: int = 0
    to_bits: int = 0
    to_signed: int = 0
    mode: int = 0
    flags: int = 0
    space: int = 0
    count: int = 0
    offset: int = 0
    target: int = 0
    join: int = 0
    clocks: int = 0
    latency: int = 0
    d: tuple[int, ...] = (C["SINK"],) * 4
    s: tuple[int, ...] = (C["ZERO"],) * 5


def pack(steps: list[Step]) -> Any:
    """An array of the core's Instruction."""
    scalars = operator.attrgetter(
        *(name for name, kind, *_ in Instruction._fields_ if kind is ctypes.c_int64)
    )
    layout = struct.Struct(f"{ctypes.sizeof(Instruction) // 8}q")
    packed = bytearray().join([layout.pack(*scalars(step), *step.d, *step.s) for step in steps])
    return (Instruction * len(steps)).from_buffer(packed)


def _compiler() -> str | None:
    return shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")


def has_compiler() -> bool:
    """Whether there is a C compiler to build the core with. A launch needs one; parsing does not."""
    return _compiler() is not None


@functools.cache
def library() -> ctypes.PyDLL:
    """A PyDLL keeps the interpreter's lock, which the core's globals rely on."""
    cpu = Path("/proc/cpuinfo")
    features = re.findall(r"(?:flags|Features).*", cpu.read_text())[:1] if cpu.exists() else []
    sources = [path.read_text() for path in sorted(_HERE.glob("*.[ch]"))]
    key = hashlib.sha256(repr((sources, _FLAGS, platform.machine(), features)).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ptxsim").expanduser()
    path = folder / f"core-{key[:16]}.so"
    if not path.exists():
        if not (compiler := _compiler()):
            raise RuntimeError("ptxsim needs a C compiler: cc, gcc or clang.")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            draft = Path(private, path.name)
            subprocess.run(
                [compiler, *_FLAGS, "-shared", "-fPIC", _HERE / "core.c", "-o", draft, "-lm"], check=True
            )
            draft.replace(path)
    core = ctypes.PyDLL(str(path))
    core.run.restype = ctypes.c_char_p
    return core
