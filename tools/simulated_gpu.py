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


class SimulatedDriver:
    """Stands in for libcuda. A handle is an index into `_objects`."""

    def __init__(self, gpu):
        self._gpu, self._objects, self._thread = gpu, [None], threading.local()

    def _new(self, handle, value):
        with self._gpu.lock:
            self._objects.append(value)
            handle._obj.value = len(self._objects) - 1

    def _call(self, function, shape, pointers):
        """Copies a kernel's arguments, as the driver does."""
        assert self._thread.depth > 0, "There is no current context."
        ptx, name = self._objects[function]
        count = len(re.findall(rb"\.param \.[ub]64", ptx[: ptx.index(b"{")]))
        words = [
            ctypes.c_int64.from_address(at).value for at in (ctypes.c_void_p * count).from_address(pointers)
        ]
        return functools.partial(
            self._gpu.run, ptx, name, shape[:3], shape[3:], words, self._gpu.launches[pointers]
        )

    def _node(self, parameters):
        node = parameters._obj
        return self._call(node.function, (*node.grid, *node.block), node.arguments)

    def cuInit(self, flags): ...

    def cuDeviceGet(self, device, index): ...

    def cuDevicePrimaryCtxRetain(self, context, device): ...

    def cuCtxPushCurrent_v2(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def cuCtxPopCurrent_v2(self, context):
        self._thread.depth -= 1

    def cuModuleLoadData(self, module, ptx):
        self._new(module, ptx.value)

    def cuModuleGetFunction(self, function, module, name):
        self._new(function, (self._objects[module.value], name.decode()))

    def cuLaunchKernel(self, function, *rest):
        self._call(function.value, rest[:6], ctypes.addressof(rest[8]))()

    def cuGraphCreate(self, graph, flags):
        self._new(graph, {})

    def cuGraphAddKernelNode(self, node, graph, before, count, parameters):
        nodes = self._objects[graph.value]
        assert [before._obj.value] == list(nodes)[-1:] if count.value else not nodes, "It is not a chain."
        self._new(node, None)
        nodes[node._obj.value] = self._node(parameters)

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        self._new(executable, dict(self._objects[graph.value]))

    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        self._objects[executable.value][node.value] = self._node(parameters)

    def cuGraphLaunch(self, executable, stream):
        self._gpu.events.append(Event("graph"))
        for call in self._objects[executable.value].values():
            call()

    def cuGraphExecDestroy(self, executable):
        self._objects[executable.value] = None

    cuGraphDestroy = cuGraphExecDestroy


class SimulatedGpu(Gpu):
    def __init__(self, rejoin="earliest", seed=0, check_races=True):
        self.events, self.launches, self.lock = [], {}, threading.RLock()
        self._options, self._seeds = (
            {"rejoin": rejoin, "check_races": check_races},
            itertools.count(seed << 20),
        )
        self._tables = weakref.WeakValueDictionary()
        super().__init__(CPU, driver.Context(0, SimulatedDriver(weakref.proxy(self))))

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
        self.launches[call.node.arguments] = launch
        weakref.finalize(call, self.launches.pop, call.node.arguments, None)
        return call

    def read(self, values):
        self.events.append(Event("read back"))
        return super().read(values)

    def start_upload(self, tensors):
        self.events.append(Event("upload"))
        return lambda: list(tensors)

    def run(self, ptx, name, grid, block, words, launch):
        tensors = [tensor for tensor in tensors_in(launch.arguments) if tensor.numel()]
        tables = [tensor for tensor in tensors if tensor.data_ptr() in self._tables]
        if name == "start_run":  # What the last run left behind must not matter.
            poison(*(tensor for tensor in tensors_in(launch.arguments[2]) if tensor.numel()))
        result = module_of(ptx).launch(
            name, grid, block, words, tensors, read_only=tables, seed=next(self._seeds), **self._options
        )
        self.events.append(Event(name, launch._replace(arguments=_kinds(launch.arguments)), ptx, result))


def _kinds(arguments):
    """The arguments' classes, so that an event keeps no memory alive."""
    return tuple(map(type, arguments))


def simulated(tok, **options):
    """A twin of a tokenizer whose every call, however small, runs on the CUDA back end's PTX."""
    twin = tok.to("cpu")
    backend = CudaBackend(SimulatedGpu(**options), twin._encoder.backend)
    backend.host_weight = 0
    twin._encoder = Encoder(backend, CPU)
    return twin
