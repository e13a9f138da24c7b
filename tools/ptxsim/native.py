"""Builds the C core on first use, and mirrors its enums and structs."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
_CORE = (_HERE / "core.c").read_text()
_FLAGS = ["-O3", "-march=native", "-fno-strict-aliasing", "-ffp-contract=off", "-frounding-math"]


def _constants() -> dict[str, int]:
    found = {}
    for body in re.findall(r"enum \w+ \{(.*?)\}", _CORE, re.S):
        value = -1
        for name, given in re.findall(r"(\w+)(?: = (\d+))?", body):
            found[name] = value = int(given) if given else value + 1
    return found


def _structure(name: str) -> type[ctypes.Structure]:
    body = re.findall(rf"typedef struct \{{([^}}]*)\}} {name};", _CORE)[0].replace("i64", "")
    members = re.findall(r"(\w+)(?:\[(\d+)\])?", body)
    fields = [(field, ctypes.c_int64 * int(size) if size else ctypes.c_int64) for field, size in members]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


C = _constants()
Instruction, Tally, Totals, Launch = map(_structure, ("Instruction", "Tally", "Totals", "Launch"))


def instruction(op: str, **fields: int) -> Any:
    """Its results are thrown away and its sources are zero, until they are set."""
    return Instruction(op=C[op], d=(C["SINK"],) * 4, **fields)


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
