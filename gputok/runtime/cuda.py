"""Launches PTX with the driver's own calls. This is the only code that needs a GPU to run."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_uint, c_void_p
from typing import Any

import torch

from gputok.errors import DeviceError

THREADS_PER_BLOCK = 128


@functools.cache
def driver() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"The CUDA driver could not be loaded: {error}") from error


def _call(name: str, *arguments: Any) -> None:
    status = getattr(driver(), name)(*arguments)
    if status:
        reason = c_char_p()
        driver().cuGetErrorString(status, byref(reason))
        raise DeviceError(f"{name} failed with code {status}: {(reason.value or b'').decode()}")


@functools.cache
def _primary_context(index: int) -> c_void_p:
    """The context that torch uses on a device."""
    handle, context = c_int(), c_void_p()
    _call("cuInit", c_uint(0))
    _call("cuDeviceGet", byref(handle), c_int(index))
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


@contextlib.contextmanager
def _inside(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


class CudaFunction:
    """A kernel loaded on one device."""

    def __init__(self, ptx: bytes, name: str, index: int) -> None:
        self.index, self.module, self.handle = index, c_void_p(), c_void_p()
        with _inside(index):
            _call("cuModuleLoadData", byref(self.module), c_char_p(ptx))
            _call("cuModuleGetFunction", byref(self.handle), self.module, name.encode())


class CudaLaunch:
    """A function with its parameters. Calling it enqueues it on torch's current stream."""

    def __init__(self, function: CudaFunction, items: int, words: Sequence[int]) -> None:
        self.function = function
        self.blocks = -(-items // THREADS_PER_BLOCK)
        self.values = (c_int64 * (1 + len(words)))(items, *words)
        first = ctypes.addressof(self.values)
        self.parameters = (c_void_p * len(self.values))(*range(first, first + 8 * len(self.values), 8))

    def __call__(self) -> None:
        if not self.blocks:
            return
        function = self.function
        stream = c_void_p(torch.cuda.current_stream(function.index).cuda_stream)
        shape = self.blocks, 1, 1, THREADS_PER_BLOCK, 1, 1
        with _inside(function.index):
            _call("cuLaunchKernel", function.handle, *shape, 0, stream, self.parameters, None)
