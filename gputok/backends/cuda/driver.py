"""Loads and launches PTX through NVIDIA's bindings of the CUDA driver."""

import contextlib
import functools
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeAlias

from gputok.errors import DeviceError

Handle: TypeAlias = Any  # One of the bindings' opaque objects: a function, a graph or a node.


@functools.cache
def bindings() -> ModuleType:
    """Imported on first use, since that takes a tenth of a second."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(f"CUDA needs the package cuda-bindings: {error}") from error
    return driver


class KernelCall:
    """A loaded kernel with its grid and its arguments. The driver copies these when it is given them."""

    def __init__(self, function: Handle, blocks: int, threads: int, words: Sequence[int]) -> None:
        self.function, self.blocks, self.threads, self.words = function, blocks, threads, array("q", words)
        first = self.words.buffer_info()[0]
        self._pointers = array("q", range(first, first + 8 * len(words), 8))
        self.address = self._pointers.buffer_info()[0]

    @functools.cached_property
    def node(self) -> Handle:
        """The same, as a graph takes it."""
        node = bindings().CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = self.function, self.address
        node.gridDimX, node.gridDimY, node.gridDimZ = self.blocks, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = self.threads, 1, 1
        return node


class DriverContext:
    """The context that torch uses on one device. `api` is the bindings, or a stand-in for them."""

    def __init__(self, index: int, api: Any) -> None:
        self.api = api
        self._retired: list[tuple[Handle, Handle]] = []  # Graphs that are no longer used.
        try:
            self.call(api.cuInit, 0)
        except RuntimeError as error:  # This is where the bindings look for the driver's library.
            raise DeviceError(f"The CUDA driver could not be started: {error}") from error
        self._handle = self.call(api.cuDevicePrimaryCtxRetain, self.call(api.cuDeviceGet, index))

    def call(self, function: Callable[..., tuple[Any, ...]], *arguments: object) -> Handle:
        """The bindings return a status, and then any result."""
        returned = function(*arguments)
        if status := returned[0]:
            reason = self.api.cuGetErrorString(status)[1] or b""
            raise DeviceError(f"{function.__name__} failed with code {int(status)}: {reason.decode()}")
        return returned[-1]

    def __enter__(self) -> None:
        self.call(self.api.cuCtxPushCurrent, self._handle)

    def __exit__(self, *_: object) -> None:
        self.call(self.api.cuCtxPopCurrent)

    @contextlib.contextmanager
    def relaxed_capture(self) -> Iterator[None]:
        """Lets this thread allocate and wait while a graph is being captured, without invalidating it."""
        exchange = self.api.cuThreadExchangeStreamCaptureMode
        before = self.call(exchange, bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            self.call(exchange, before)

    def load(self, ptx: bytes, name: str) -> Handle:
        with self, self.relaxed_capture():
            module = self.call(self.api.cuModuleLoadData, ptx)
            return self.call(self.api.cuModuleGetFunction, module, name.encode())

    def launch(self, calls: Sequence[KernelCall], stream: int) -> None:
        with self:
            for call in calls:
                shape = call.blocks, 1, 1, call.threads, 1, 1
                self.call(self.api.cuLaunchKernel, call.function, *shape, 0, stream, call.address, 0)

    def new_graph(self, calls: Sequence[KernelCall]) -> "Graph":
        """Must not be called while this thread is capturing.

        Old graphs are destroyed here. Their finalizers could run in the middle of a caller's capture.
        """
        api, nodes = self.api, list[Handle]()
        with self, self.relaxed_capture():
            with contextlib.suppress(IndexError):
                while True:
                    executable, chain = self._retired.pop()
                    self.call(api.cuGraphExecDestroy, executable)
                    self.call(api.cuGraphDestroy, chain)
            chain = self.call(api.cuGraphCreate, 0)
            for call in calls:
                after = nodes[-1:]
                nodes.append(self.call(api.cuGraphAddKernelNode, chain, after, len(after), call.node))
            executable = self.call(api.cuGraphInstantiate, chain, 0)
        graph = Graph(self, executable, nodes)
        weakref.finalize(graph, self._retired.append, (executable, chain))
        return graph


class Graph:
    """Calls in a chain, which one launch replays."""

    def __init__(self, context: DriverContext, executable: Handle, nodes: list[Handle]) -> None:
        self._context, self._executable, self._nodes = context, executable, nodes
        self._last_set: dict[int, tuple[int, bytes]] = {}

    def replay(self, varying: dict[int, KernelCall], stream: int) -> None:
        """Some calls, by their index, take new arguments first. Replays already under way keep the old."""
        context, api = self._context, self._context.api
        with context:
            for index, call in varying.items():
                if self._last_set.get(index) != (values := (call.blocks, call.words.tobytes())):
                    node = self._nodes[index]
                    context.call(api.cuGraphExecKernelNodeSetParams, self._executable, node, call.node)
                    self._last_set[index] = values
            context.call(api.cuGraphLaunch, self._executable, stream)
