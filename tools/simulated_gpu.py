"""A GPU for the CUDA back end whose driver is ptxsim, so that the real PTX runs on the CPU.

The back end's own calls into the CUDA driver all run, graphs included. A kernel may touch only the
tensors among its arguments, may not write a table, and finds its scratch poisoned.
"""

import ctypes
import functools
import itertools
import re
import threading
import weakref
from typing import Any, NamedTuple

import torch

from gputok.backends.cuda import driver
from gputok.backends.cuda.backend import CudaBackend
from gputok.backends.cuda.gpu import Gpu, Launch
from gputok.collate.encoder import Encoder
from gputok.structures.tensors import CPU
from tools import ptxsim
from tools.checked import poison


class Event(NamedTuple):
    """Something that a GPU was asked to do: a kernel, "graph", "upload" or "read back"."""

    name: str
    launch: Launch | None = None
    ptx: bytes = b""
    result: Any = None


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    for field in value if isinstance(value, tuple | list) else ():
        yield from tensors_in(field)


@functools.cache
def module_of(ptx):
    return ptxsim.Module(ptx)


def succeeds(method):
    """The bindings return a status, and then any result."""

    @functools.wraps(method)
    def call(*arguments):
        return 0, method(*arguments)

    return call


class SimulatedDriver:
    """Stands in for `cuda.bindings.driver`. A handle is an index into `_objects`."""

    def __init__(self, gpu):
        self._gpu, self._objects, self._thread = gpu, [None], threading.local()

    def _new(self, value):
        with self._gpu.lock:
            self._objects.append(value)
            return len(self._objects) - 1

    def _call(self, function, grid, block, address):
        """Copies a kernel's arguments, as the driver does."""
        assert self._thread.depth > 0, "There is no current context."
        ptx, name = self._objects[int(function)]
        count = len(re.findall(rb"\.param \.[ub]64", ptx[: ptx.index(b"{")]))
        words = [
            ctypes.c_int64.from_address(at).value for at in (ctypes.c_void_p * count).from_address(address)
        ]
        return functools.partial(
            self._gpu.execute, ptx, name, grid, block, words, self._gpu.launches[address]
        )

    def _node(self, node):
        grid = node.gridDimX, node.gridDimY, node.gridDimZ
        block = node.blockDimX, node.blockDimY, node.blockDimZ
        return self._call(node.func, grid, block, node.kernelParams)

    @property
    def capture_mode(self):
        """This thread's."""
        return getattr(self._thread, "capture_mode", 0)

    @succeeds
    def cuInit(self, flags): ...

    @succeeds
    def cuDeviceGet(self, index): ...

    @succeeds
    def cuDevicePrimaryCtxRetain(self, device): ...

    @succeeds
    def cuGetErrorString(self, status):
        return b"a simulated fault"

    @succeeds
    def cuCtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    @succeeds
    def cuCtxPopCurrent(self):
        self._thread.depth -= 1

    @succeeds
    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self._thread.capture_mode = self.capture_mode, mode
        return before

    @succeeds
    def cuModuleLoadData(self, ptx):
        return self._new(ptx)

    @succeeds
    def cuModuleGetFunction(self, module, name):
        return self._new((self._objects[module], name.decode()))

    @succeeds
    def cuLaunchKernel(self, function, *rest):
        self._call(function, rest[:3], rest[3:6], rest[8])()

    @succeeds
    def cuGraphCreate(self, flags):
        return self._new({})

    @succeeds
    def cuGraphAddKernelNode(self, graph, after, count, parameters):
        nodes, node = self._objects[graph], self._new(None)
        assert after[:count] == list(nodes)[-1:], "It is not a chain."
        nodes[node] = self._node(parameters)
        return node

    @succeeds
    def cuGraphInstantiate(self, graph, flags):
        return self._new(dict(self._objects[graph]))

    @succeeds
    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        self._objects[executable][node] = self._node(parameters)

    @succeeds
    def cuGraphLaunch(self, executable, stream):
        self._gpu.events.append(Event("graph"))
        for call in self._objects[executable].values():
            call()

    @succeeds
    def cuGraphExecDestroy(self, executable):
        self._gpu.events.append(Event("graph destroyed"))
        self._objects[executable] = None

    @succeeds
    def cuGraphDestroy(self, graph):
        self._objects[graph] = None


class SimulatedGpu(Gpu):
    def __init__(self, rejoin="earliest", seed=0, check_races=True):
        self.events, self.launches, self.lock = [], {}, threading.RLock()
        self._options, self._seeds = (
            {"rejoin": rejoin, "check_races": check_races},
            itertools.count(seed << 20),
        )
        self._tables = weakref.WeakValueDictionary()
        super().__init__(CPU, driver.DriverContext(0, SimulatedDriver(weakref.proxy(self))))

    def empty(self, shape, dtype):
        """Aligned as a device's memory is, with a gap after it."""
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        if not tensor.numel():
            return torch.empty(shape, dtype=dtype, device=CPU)
        poison(memory := torch.frombuffer(ptxsim.allocate(tensor.nbytes), dtype=dtype).view(tensor.shape))
        return memory

    pinned = empty

    def tables(self, value):
        if hasattr(value, "_fields"):
            return type(value)(*map(self.tables, value))
        if not isinstance(value, torch.Tensor):
            return value
        self._tables[value.data_ptr()] = value
        return value

    def stream(self):
        return 0

    def is_capturing(self):
        return False

    def prepare(self, launch):
        call = super().prepare(launch)
        self.launches[call.address] = [launch]
        weakref.finalize(call, self.launches.pop, call.address, None)
        return call

    def rebind(self, calls, *arguments):
        super().rebind(calls, *arguments)
        for held in (self.launches[call.address] for call in calls):
            held[0] = held[0]._replace(arguments=(*arguments, *held[0].arguments[len(arguments) :]))

    def synchronize(self):
        self.events.append(Event("read back"))

    def read(self, values):
        self.events.append(Event("read back"))
        return super().read(values)

    def start_upload(self, tensors):
        self.events.append(Event("upload"))
        return lambda: list(tensors)

    def execute(self, ptx, name, grid, block, words, held):
        launch = held[0]
        tensors = [tensor for tensor in tensors_in(launch.arguments) if tensor.numel()]
        tables = [tensor for tensor in tensors if tensor.data_ptr() in self._tables]
        if name == "start_run":  # What the last run left behind must not matter.
            poison(*(tensor for tensor in tensors_in(launch.arguments[1]) if tensor.numel()))
        result = module_of(ptx).launch(
            name, grid, block, words, tensors, read_only=tables, seed=next(self._seeds), **self._options
        )
        self.events.append(Event(name, launch._replace(arguments=_kinds(launch.arguments)), ptx, result))


def _kinds(arguments):
    """The arguments' classes, so that an event keeps no memory alive."""
    return tuple(map(type, arguments))


def on_gpu(tok, gpu):
    """A copy of a tokenizer whose every call, however small, takes the CUDA back end on this GPU."""
    copy = tok.to("cpu")
    backend = CudaBackend(gpu, copy._encoder.backend, is_checked=False)
    backend.host_weight = 0
    copy._encoder = Encoder(backend, CPU)
    return copy


def simulated(tok, **options):
    return on_gpu(tok, SimulatedGpu(**options))
