"""Chooses where kernels run, and checks a GPU against the CPU before trusting it."""

import contextlib
import functools

import torch

from gputok.backends.cpu.backend import CpuBackend
from gputok.backends.cpu.collate import CpuCollator
from gputok.backends.cpu.decode import CpuDecodeDriver
from gputok.backends.cuda import checks
from gputok.backends.cuda.backend import CudaBackend
from gputok.backends.cuda.collate import CudaCollator
from gputok.backends.cuda.decode import CudaDecodeDriver
from gputok.backends.cuda.gpu import Gpu, gpu_at
from gputok.backends.cuda.runner import builds_for
from gputok.backends.decoding import DecodeDriver
from gputok.backends.interface import Backend, Collator
from gputok.backends.program import Launcher
from gputok.compile.pipeline import Pipeline
from gputok.compile.schedule import Mode
from gputok.errors import DeviceError, InvalidValueError
from gputok.structures.tensors import CPU

cuda_kernels = builds_for
_CPU_DECODING = CpuDecodeDriver()


def resolve_device(device: torch.device | str | int | None) -> torch.device:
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


@functools.cache
def _checked_gpu(device: torch.device) -> Gpu | None:
    try:
        gpu = gpu_at(device)
    except DeviceError as error:
        checks.report_failure(device, str(error))
        return None
    found = functools.partial(checks.layouts, CudaCollator(gpu))
    expected = functools.partial(checks.layouts, CpuCollator(Launcher()))
    return gpu if checks.passes(gpu, found, expected) else None


def gpu_for(device: torch.device) -> Gpu | None:
    """None unless the device is a GPU on which the kernels that need no tokenizer have passed their check."""
    gpu = _checked_gpu(device) if _runs_ptx(device) else None
    return None if gpu is None or gpu.is_lost else gpu


def collator_for(device: torch.device) -> Collator:
    gpu = gpu_for(device)
    return CudaCollator(gpu) if gpu else CpuCollator(Launcher())


def decode_driver_for(backend: Backend | None) -> DecodeDriver:
    """The CPU's, for None."""
    return CudaDecodeDriver(backend) if isinstance(backend, CudaBackend) else _CPU_DECODING


def backend_for(pipeline: Pipeline, device: torch.device) -> Backend:
    """If the GPU fails its check, warns and uses the CPU; unless GPUTOK_REQUIRE_CUDA is set."""
    host = CpuBackend(pipeline)
    if (gpu := gpu_for(device)) and (backend := CudaBackend(gpu, host)).passes_check(Mode()):
        return backend
    return host


def usable(device: torch.device) -> torch.device:
    """The device; or the CPU, if a fault in one of gputok's checks has left the device unable to work."""
    with contextlib.suppress(DeviceError):
        if _runs_ptx(device) and gpu_at(device).is_lost:
            return CPU
    return device


def background_work(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """For a thread that prepares data beside a training loop, which may be capturing a CUDA graph.

    On a GPU, the thread gets a stream of its own, and may allocate and wait during that capture.
    """
    with contextlib.suppress(DeviceError):
        if _runs_ptx(device):
            return gpu_at(device).in_background()
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext()
