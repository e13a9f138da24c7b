"""Makes torch behave as if it had one GPU, whose kernels run in the simulator.

Elsewhere the simulator's tensors are CPU tensors, so a host tensor among device ones goes unseen. A
`CudaTensor` has host memory too, but it reports `cuda:0`, refuses to be mixed with other tensors,
and counts each operation that would wait for a real device.
"""

import contextlib
import threading
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gputok.backends import devices
from gputok.backends.cuda.gpu import Gpu
from tools.simulated_gpu import SimulatedGpu, tensors_in

DEVICE = torch.device("cuda", 0)
_FACTS = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_WAITS = {"tolist", "item", "__int__", "__float__", "__bool__", "__index__", "equal", "allclose"}
_WAITS |= {"nonzero", "masked_select", "unique", "unique_consecutive", "bincount"}
syncs = []  # The name of each operation that has waited.


class CudaTensor(torch.Tensor):
    def record_stream(self, stream): ...

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        return _dispatch(function, arguments, dict(options or {}))


class _Factories(TorchFunctionMode):
    """Sees the calls that put something on the device, which the subclass cannot."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        return _dispatch(function, arguments, dict(options or {}))


def _dispatch(function, arguments, options):
    name = getattr(function, "__name__", "")
    tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
    is_here = any(isinstance(tensor, CudaTensor) for tensor in tensors)
    if str(function).startswith("gputok."):  # An operator, which is Python that works with tensors.
        from gputok.collate.operator import _encode_padded

        with _Factories():
            return _encode_padded(*arguments)
    with torch._C.DisableTorchFunction():
        if name == "__get__" and is_here and function.__self__.__name__ in _FACTS:
            return _FACTS[function.__self__.__name__]
        if name in ("to", "cpu", "cuda"):
            return _move(name, *arguments, **options)
        if name == "pin_memory":
            assert not is_here, "Only host memory can be pinned."
            return arguments[0].clone()
        options.pop("pin_memory", None)
        if options.get("device") is not None:
            was_here, is_here = is_here, torch.device(options["device"]).type == "cuda"
            options["device"] = "cpu" if is_here else options["device"]
            if name in ("tensor", "as_tensor") and is_here != was_here:
                syncs.append(name)
                return _placed(function(*arguments, **options).clone(), is_here)
        elif is_here:
            _check(name, arguments, options, tensors)
            is_here = name != "copy_" or isinstance(arguments[0], CudaTensor)
        result = function(*arguments, **options)
        if name == "tolist":
            return result
        return tree_map_only(torch.Tensor, lambda tensor: _placed(tensor, is_here), result)


def _placed(tensor, is_here):
    kind = CudaTensor if is_here else torch.Tensor
    return tensor if isinstance(tensor, CudaTensor) == is_here else tensor.as_subclass(kind)


def _check(name, arguments, options, tensors):
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy.")
    on_host = [tensor for tensor in tensors if not isinstance(tensor, CudaTensor) and tensor.dim()]
    is_indexing = name in ("__getitem__", "__setitem__") and isinstance(arguments[0], CudaTensor)
    if on_host and not is_indexing and name != "copy_":
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu.")
    indices = [leaf for leaf in tree_leaves(arguments[1:2]) if isinstance(leaf, torch.Tensor)]
    has_mask = is_indexing and any(index.dtype == torch.bool for index in indices)
    is_unsized = name == "repeat_interleave" and "output_size" not in options
    if name in _WAITS or has_mask or is_unsized or (on_host and not options.get("non_blocking")):
        syncs.append(name)


def _move(name, tensor, *arguments, copy=False, **options):
    arguments = arguments if name == "to" else (name,)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    was_here = isinstance(tensor, CudaTensor)
    if arguments and isinstance(arguments[0], CudaTensor):
        device = DEVICE
    if device and device.type == "meta":
        return tensor.as_subclass(torch.Tensor).to(device)
    is_here = was_here if device is None else device.type == "cuda"
    if is_here != was_here and not non_blocking:
        syncs.append(name)
    return _placed(tensor.to(dtype or tensor.dtype, copy=copy or is_here != was_here), is_here)


class _Stream:
    def __init__(self, device=None):
        self.cuda_stream = 0

    def synchronize(self):
        syncs.append("synchronize")

    def record_event(self): ...

    def wait_event(self, event): ...


class FakeGpu(SimulatedGpu):
    """All but its driver and its allocations are the real `Gpu`'s."""

    pinned, tables, stream, start_upload = Gpu.pinned, Gpu.tables, Gpu.stream, Gpu.start_upload
    is_capturing, synchronize = Gpu.is_capturing, Gpu.synchronize

    def __init__(self):
        super().__init__(check_races=False)
        self.device = DEVICE

    def empty(self, shape, dtype):
        with torch._C.DisableTorchFunction():
            return super().empty(shape, dtype).as_subclass(CudaTensor)

    def execute(self, ptx, name, grid, block, words, held):
        tensors = tensors_in(held[0].arguments)
        assert all(isinstance(tensor, CudaTensor) for tensor in tensors), f"{name} was given host memory."
        with torch._C.DisableTorchFunction():
            super().execute(ptx, name, grid, block, words, held)


@contextlib.contextmanager
def fake_cuda():
    """Gives the GPU, which is new each time, and has passed no check yet."""
    gpu, start = FakeGpu(), threading.Thread.start

    def start_in_mode(thread):
        def run(inner=thread.run):
            with _Factories():
                inner()

        thread.run = thread.run if thread.name == "gputok" else run  # The kernels' threads outlive this.
        start(thread)

    functions = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: syncs.append("synchronize"),
        "Stream": _Stream,
        "current_stream": _Stream,
        "stream": contextlib.nullcontext,
    }
    devices._checked_gpu.cache_clear()
    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.object(devices, "gpu_at", lambda device: gpu),
        mock.patch.object(threading.Thread, "start", start_in_mode),
        _Factories(),
    ):
        yield gpu
    devices._checked_gpu.cache_clear()
