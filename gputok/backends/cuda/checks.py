"""Compares a GPU's kernels with the CPU's on a sample, before a call relies on them."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import product, zip_longest

import torch

from gputok.backends.cuda.gpu import Gpu
from gputok.backends.cuda.rewrite import LONG_RUN_BYTES
from gputok.backends.cuda.workspace import FILLS_THE_DEVICE
from gputok.backends.interface import Backend, Collator
from gputok.backends.request import OFFSETS, Frame, Padding, Request, Tokens
from gputok.compile.schedule import Mode
from gputok.errors import DeviceError
from gputok.inputs.text import Text
from gputok.spec import FIRST_TEXT, Slot
from gputok.structures.tensors import CPU

# It has pieces of every class of size, and one that is merged in windows.
_SAMPLE = ["Hello, wörld!  It's 12345 o'clock.\n\n", "", "你好，世界 🙂 e\u0301" * 40, "ab" * 1200]
_SAMPLE += [" ".join("xyz" * (1 << k) for k in range(9))]
_LONG_RUNS = ["a" + "\u0301\u0323" * LONG_RUN_BYTES, "a" + " " * 2 * LONG_RUN_BYTES + "b"]
SLICE_WEIGHT = 2000  # So that the sample is cut.
_DTYPES = torch.int32, torch.int64
_FRAME = Frame((Slot(7), Slot(FIRST_TEXT, 1)), limit=6)


def passes(gpu: Gpu, found: Callable[[], object], expected: Callable[[], object]) -> bool:
    """Whether the GPU's kernels run, and give what the CPU's do. If not, `report_failure` is called.

    Results may be tensors, or tuples of them. Iterators are compared an item at a time, so that
    the GPU never goes on to work with results that are wrong.
    """
    gpu.synchronize()  # A fault of the caller's own must not be taken for one of these kernels'.
    try:
        pairs = zip_longest(*(_listed(results()) for results in (found, expected)))
        if all(ours == theirs for ours, theirs in pairs):
            return True
        problem = "they gave other results than the CPU's"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # The driver reports a fault at a launch, and torch when it waits.
        problem = str(error)
    try:
        gpu.synchronize()
    except RuntimeError:
        gpu.is_lost = True
        problem += "\nThe device can do no more work in this process, so results will stay on the CPU."
    report_failure(gpu.device, problem)
    return False


def report_failure(device: torch.device, problem: str) -> None:
    """Warns, or raises if GPUTOK_REQUIRE_CUDA is set."""
    if os.environ.get("GPUTOK_REQUIRE_CUDA"):
        raise DeviceError(f"gputok's kernels failed on {device}: {problem}")
    message = f"gputok's kernels failed on {device}, so they will run on the CPU: {problem}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _listed(results: object) -> Iterator[object]:
    return map(_plain, results if isinstance(results, Iterator) else [results])


def _plain(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(part) for name, part in value.items()}
    return [_plain(part) for part in value] if isinstance(value, tuple | list) else value


def layouts(collator: Collator) -> Iterator[object]:
    """The results of every kernel that joins or pads, for each type of id."""
    offsets = torch.arange(140, device=CPU).remainder(9).cumsum(0)
    size, offsets = int(offsets[-1]), offsets.to(collator.device)
    for given, dtype in product(_DTYPES, _DTYPES):
        ids = torch.arange(size, dtype=given, device=collator.device)
        tokens = Tokens(
            ids, offsets, offsets[1:], len(offsets) - 1, None, {OFFSETS: ids.repeat(2).view(-1, 2)}
        )
        padding = Padding(8, 3, True, True, dtype)
        yield collator.measure(tokens, _FRAME)
        yield collator.join(tokens, _FRAME, dtype)
        yield collator.pad(tokens, _FRAME, padding), collator.pad_column(tokens, _FRAME, padding, OFFSETS)


def encodings(backend: Backend, mode: Mode) -> Iterator[object]:
    """The results of every kernel that a mode can launch."""
    sampling = 0.25 if mode.output == "samples" else None
    request = Request(offsets=mode.positions, word_ids=mode.positions, sampling=sampling)
    on_cpu = Text.from_strings(_LONG_RUNS if mode.shares_long_runs else _SAMPLE)
    # Bytes that belong to no row make the kernels divide their work as they would for a large text.
    large = Text(torch.cat([on_cpu.data, on_cpu.data.new_zeros(FILLS_THE_DEVICE)]), on_cpu.offsets)
    text = on_cpu.to(backend.device)
    for each in (text, text, large.to(backend.device)):  # The second run replays a graph.
        with backend.encode(backend.source_of(each), request) as tokens:
            yield backend.collator.join(tokens, Frame(), torch.int32)
    if mode == Mode():
        yield backend.encode_in_parts(backend.source_of(text), request, Frame(_FRAME.slots), torch.int64)
        for dtype in _DTYPES:
            yield backend.encode_padded(text, request.specials, _FRAME, Padding(8, 3, False, True, dtype))
