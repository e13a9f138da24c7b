"""Assembles PTX, which needs no GPU, and reads what a kernel uses."""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int


def find_ptxas() -> str | None:
    from_wheel = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas")
    return shutil.which("ptxas") or next(map(str, from_wheel), None)


def assemble(ptx: bytes, gpu: str = "sm_90") -> Usage:
    command = [find_ptxas(), "-v", f"-arch={gpu}", "-o", os.devnull]
    with tempfile.NamedTemporaryFile(suffix=".ptx") as file:
        file.write(ptx)
        file.flush()
        done = subprocess.run([*command, file.name], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    report = done.stdout + done.stderr
    return Usage(
        *(int(re.search(pattern, report)[1]) for pattern in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    )
