"""Chooses where kernels run, and checks a GPU against the CPU before trusting it."""

import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from gputok.backends import batches
from gputok.backends.cpu.backend import CpuBackend
from gputok.backends.cpu.collate import CpuCollator
from gputok.backends.cpu.program import Launcher
from gputok.backends.cuda.absent import AbsentGpu
from gputok.backends.cuda.backend import CudaBackend
from gputok.backends.cuda.collate import CudaCollator
from gputok.backends.cuda.gpu import gpu_at
from gputok.backends.interface import Backend, Collator
from gputok.backends.request import Frame, Padding, Request
from gputok.compile.compiled import Compiled
from gputok.errors import DeviceError, InvalidValueError
from gputok.structures.tensors import CPU

_SAMPLE = ["Hello, wörld!  It's 12345 o'clock.\n\n", "", "你好，世界 🙂 e\u0301" * 40, "ab" * 3000]
_SAMPLE_WIDTH = 64


def resolve_device(device: Any) -> torch.device:
    """CUDA when torch has it, for None; and a CUDA device always has its index."""
    try:
        chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise InvalidValueError(f"{device!r} is not a device here: {error}") from None
    if chosen.type != "cuda":
        return CPU if chosen.type == "cpu" else chosen
    if not torch.cuda.is_available() or (chosen.index or 0) >= torch.cuda.device_count():
        raise DeviceError(f'torch has no device {chosen}. Pass device="cpu".')
    if torch.cuda._is_in_bad_fork():
        raise DeviceError('CUDA cannot be used in a forked process. Pass device="cpu", or use "spawn".')
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def _runs_ptx(device: torch.device) -> bool:
    """ROCm builds of torch also call their devices "cuda", but cannot run PTX."""
    return device.type == "cuda" and not torch.version.hip


def collator_for(device: torch.device) -> Collator:
    return CudaCollator(gpu_at(device)) if _runs_ptx(device) else CpuCollator(Launcher())


def backend_for(compiled: Compiled, device: torch.device) -> Backend:
    """If the GPU fails its check, warns and uses the CPU; unless GPUTOK_REQUIRE_CUDA is set."""
    host = CpuBackend(compiled)
    if not _runs_ptx(device):
        return host
    try:
        backend, expected = CudaBackend(gpu_at(device), host), list(_sample_ids(host))
        runs = (_sample_ids(backend) for _ in range(2))  # The second replays a graph.
        if all(found == wanted for run in runs for found, wanted in zip(run, expected)):
            return backend
        problem = "they gave other ids than the CPU's"
    except DeviceError as error:
        problem = str(error)
    if os.environ.get("GPUTOK_REQUIRE_CUDA"):
        raise DeviceError(f"gputok's kernels failed on {device}: {problem}")
    warnings.warn(
        f"gputok's kernels failed on {device}, so they will run on the CPU: {problem}",
        RuntimeWarning,
        stacklevel=2,
    )
    return host


def absent_gpu_backend(host: Backend) -> Backend:
    """A CUDA back end with no GPU behind it, whose every call, however small, just compiles its PTX."""
    backend = CudaBackend(AbsentGpu(), host)
    backend.host_weight = 0
    return backend


def _sample_ids(backend: Backend) -> Iterator[Any]:
    """End to end, and then padded. They come one at a time, so that wrong rows are never padded."""
    try:
        with batches.encode(backend, _SAMPLE, Request()) as tokens:
            joined = backend.collator.join(tokens, Frame(), torch.int32)
            yield joined.ids.tolist(), joined.offsets.tolist()
            padding = Padding(_SAMPLE_WIDTH, 0, False, False, torch.int64)
            padded = backend.collator.pad(tokens, Frame(limit=_SAMPLE_WIDTH), padding)
            yield padded.ids.tolist(), padded.mask.tolist()
    except InvalidValueError as error:  # The model has no token for some of it.
        yield str(error)
