"""Runs a script in a Python of its own."""

import os
import subprocess
import sys
from pathlib import Path


def run_python(script, *arguments, **environment):
    """What it printed. The time limit is only there to turn a hang into a failure."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    settings = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parent.parent, env=settings, timeout=600
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.strip()
