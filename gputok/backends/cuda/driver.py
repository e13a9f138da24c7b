"""Loads and launches PTX with the CUDA driver's own calls."""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from gputok.errors import DeviceError


@functools.cache
def library() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"The CUDA driver could not be loaded: {error}") from error


class NodeParameters(ctypes.Structure):
    """`CUDA_KERNEL_NODE_PARAMS_v1`, which the entry points with no version in their names take."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("extra", c_void_p),
    )


class Call:
    """A loaded kernel with its shape and its arguments. The driver copies these when it is given them."""

    def __init__(self, function: c_void_p, blocks: int, threads: int, words: Sequence[int]) -> None:
        self._values = (c_int64 * len(words))(*words)
        first = ctypes.addressof(self._values)
        self.pointers = (c_void_p * len(words))(*range(first, first + 8 * len(words), 8))
        self.node = NodeParameters(
            function, (blocks, 1, 1), (threads, 1, 1), 0, ctypes.addressof(self.pointers)
        )


class Context:
    """The context that torch uses on one device."""

    def __init__(self, index: int, driver: Any) -> None:
        self._driver, self._handle, device = driver, c_void_p(), c_int()
        self.call("cuInit", c_uint(0))
        self.call("cuDeviceGet", byref(device), c_int(index))
        self.call("cuDevicePrimaryCtxRetain", byref(self._handle), device)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            reason = c_char_p()
            self._driver.cuGetErrorString(status, byref(reason))
            raise DeviceError(f"{name} failed with code {status}: {(reason.value or b'').decode()}")

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def load(self, ptx: bytes, name: str) -> c_void_p:
        module, function = c_void_p(), c_void_p()
        with self.current():
            self.call("cuModuleLoadData", byref(module), c_char_p(ptx))
            self.call("cuModuleGetFunction", byref(function), module, name.encode())
        return function

    def launch(self, calls: Sequence[Call], stream: int) -> None:
        with self.current():
            for call in calls:
                node, shape = call.node, (*call.node.grid, *call.node.block)
                self.call(
                    "cuLaunchKernel",
                    c_void_p(node.function),
                    *shape,
                    0,
                    c_void_p(stream),
                    call.pointers,
                    None,
                )


class Graph:
    """Calls in a chain, which one launch replays."""

    def __init__(self, context: Context, calls: Sequence[Call]) -> None:
        self._context, graph, self._executable = context, c_void_p(), c_void_p()
        self._nodes = [c_void_p() for _ in calls]
        with context.current():
            context.call("cuGraphCreate", byref(graph), c_uint(0))
            for k, call in enumerate(calls):
                after = (byref(self._nodes[k - 1]), c_size_t(1)) if k else (None, c_size_t(0))
                context.call("cuGraphAddKernelNode", byref(self._nodes[k]), graph, *after, byref(call.node))
            context.call("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_uint64(0))
        weakref.finalize(self, _destroy, context, self._executable, graph).atexit = False

    def replay(self, changed: dict[int, Call], stream: int) -> None:
        """Some calls, by their index, take new arguments first. Replays already under way keep the old."""
        context = self._context
        with context.current():
            for index, call in changed.items():
                context.call(
                    "cuGraphExecKernelNodeSetParams", self._executable, self._nodes[index], byref(call.node)
                )
            context.call("cuGraphLaunch", self._executable, c_void_p(stream))


def _destroy(context: Context, executable: c_void_p, graph: c_void_p) -> None:
    with contextlib.suppress(DeviceError):  # In a forked process there is nothing to free.
        context.call("cuGraphExecDestroy", executable)
        context.call("cuGraphDestroy", graph)
