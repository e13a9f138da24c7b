"""`torch.ops.gputok.encode_padded`: from a `Text` on the device to padded ids, with no read-back.

It can be captured in a CUDA graph, and traced by `torch.compile(fullgraph=True)`.
"""

import itertools
import weakref
from typing import Any

import torch

from gputok.backends.devices import CudaBackend
from gputok.backends.interface import Backend
from gputok.backends.layout import Matrix
from gputok.backends.request import Frame, Padding
from gputok.batch import Batch
from gputok.errors import InvalidValueError
from gputok.inputs.text import Text
from gputok.spec import Slot

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]

_library = torch.library.Library("gputok", "DEF")
_library.define(
    "encode_padded(Tensor data, Tensor offsets, int engine, int specials, int[] slots, int width, "
    "int limit, bool keep_end, int pad_id, bool pad_left, bool has_types, ScalarType dtype, "
    "bool returns_status=False) "
    "-> (Tensor ids, Tensor mask, Tensor types, Tensor status)",
    # Inductor's own graphs forbid a warm-up call to keep memory, as our workspaces do.
    tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [],
)
_backends: weakref.WeakValueDictionary[int, Backend] = weakref.WeakValueDictionary()
_handles = itertools.count()


def register(backend: Backend) -> int:
    """The number by which the operator knows a back end, for as long as that lives."""
    handle = next(_handles)
    _backends[handle] = backend
    return handle


def encode_padded(
    backend: Backend,
    handle: int,
    text: Text,
    specials: int,
    frame: Frame,
    padding: Padding,
    returns_status: bool,
) -> tuple[Matrix, torch.Tensor | None]:
    """Bad input is an error, which on CUDA is an assertion on the device; unless it `returns_status`.

    Only a call that is being traced goes through torch's dispatcher, which takes longer than the rest.
    """
    if not torch.compiler.is_compiling():
        return _run(backend, text, specials, frame, padding, returns_status)
    width, pad_id, pad_left, has_types, dtype = padding
    slots = [value for slot in frame.slots for value in slot]
    layout = slots, width, frame.limit, frame.keep_end, pad_id, pad_left, has_types, dtype
    ids, mask, types, status = torch.ops.gputok.encode_padded(
        text.data, text.offsets, handle, specials, *layout, returns_status
    )
    return Matrix(ids, mask, types, has_types, width, pad_id, pad_left), status if returns_status else None


def _run(
    backend: Backend, text: Text, specials: int, frame: Frame, padding: Padding, returns_status: bool
) -> tuple[Matrix, torch.Tensor | None]:
    backend.check_process()
    if returns_status:
        return backend.encode_padded(text, specials, frame, padding)
    if isinstance(backend, CudaBackend):
        return backend.encode_padded(text, specials, frame, padding, asserts=True)[0], None
    batch = Batch()
    matrix, batch.status = backend.encode_padded(text, specials, frame, padding)
    batch.raise_for_status()
    return matrix, None


def _encode_padded(
    data: torch.Tensor,
    offsets: torch.Tensor,
    handle: int,
    specials: int,
    slots: list[int],
    width: int,
    limit: int,
    keep_end: bool,
    pad_id: int,
    pad_left: bool,
    has_types: bool,
    dtype: torch.dtype,
    returns_status: bool = False,
) -> Tensors:
    backend, text = _backends.get(handle), Text(data, offsets)
    frame = Frame(tuple(map(Slot, slots[::2], slots[1::2])), limit, keep_end)
    texts = [slot.id for slot in frame.slots if slot.id < 0]
    if not backend or text.device != backend.device:
        raise InvalidValueError("The tokenizer no longer exists, or is on another device than the text.")
    if texts != [Frame().slots[0].id] or not 0 <= limit <= width - len(frame.slots) + 1:
        raise InvalidValueError(
            "The template must hold one text, and fit the width with `limit` tokens of it."
        )
    padding = Padding(width, pad_id, pad_left, has_types, dtype)
    matrix, status = _run(backend, text, specials, frame, padding, returns_status)
    types = matrix.kinds if has_types else matrix.ids.new_empty(0)
    return (
        matrix.ids,
        matrix.mask,
        types,
        offsets.new_empty(0, dtype=torch.int64) if status is None else status,
    )


def _shapes(data: torch.Tensor, offsets: torch.Tensor, *arguments: Any) -> Tensors:
    width, has_types, dtype = arguments[3], arguments[8], arguments[9]
    returns_status = any(arguments[10:])  # The dispatcher leaves a default out.
    shape = offsets.shape[0] - 1, width
    ids, mask, types = (
        data.new_empty(size, dtype=dtype) for size in (shape, shape, shape if has_types else (0,))
    )
    return ids, mask, types, offsets.new_empty(int(returns_status), dtype=torch.int64)


_library.impl("encode_padded", _encode_padded, "CompositeExplicitAutograd")
_library.impl("encode_padded", _shapes, "Meta")
