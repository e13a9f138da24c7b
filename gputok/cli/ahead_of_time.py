"""Fills the cache for one tokenizer, so that no later call has to compile.

The schedules and the decoder list their kernels. What is left is the same for every tokenizer: the
kernels that read strings, divide batches and lay out rows on the host. A few small calls reach those.
"""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from gputok.backends.building import compile_spec
from gputok.backends.devices import CudaDecodeDriver, backend_for, cuda_kernels
from gputok.backends.interface import Collator
from gputok.backends.request import OFFSETS, Frame, Padding, Tokens
from gputok.compile.pipeline import Pipeline
from gputok.compile.schedule import Mode
from gputok.errors import InvalidValueError, StorageError, UnsupportedError
from gputok.inputs.packing import pack_short_strings
from gputok.inputs.text import Text
from gputok.runtime import cache, host
from gputok.runtime.kernel import KERNELS
from gputok.runtime.signature import flatten
from gputok.spec import BpeModel, UnigramModel
from gputok.structures.tensors import CPU
from gputok.tokenizer import Tokenizer

_SENTENCE = "The café has 12 chairs, and no table. "
_DTYPES = torch.int64, torch.int32
_CHUNK_WEIGHT = 256  # So small that a short text is divided as a long one is.


def writable_cache() -> Path:
    """Every user trusts what root compiled, so a folder that root makes here is one that all can read."""
    folder, is_root = cache.folder(), os.name == "posix" and os.getuid() == 0
    with contextlib.suppress(OSError):
        folder.mkdir(0o755 if is_root else 0o700, parents=True)
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise StorageError(f"{folder} cannot be written to. Set GPUTOK_CACHE to another folder.")
    return folder


def build_kernels(tok: Tokenizer, cuda: bool) -> None:
    """Asks for every build of a kernel that this tokenizer, which is on the CPU, can need."""
    pipeline = tok._encoder.backend.pipeline
    # Building tables runs kernels too, so it is done even if they are cached. A copy of a spec never is.
    for each in (pipeline, compile_spec(dataclasses.replace(pipeline.spec))):
        for mode in _modes(each):
            for kernel, signature in backend_for(each, CPU).kernels(mode):
                kernel.on_host(signature)
            for kernel, signature in cuda_kernels(each, mode) if cuda else ():
                kernel.ptx(signature)
    for kernel, arguments in tok._decoder.builds(None):
        kernel.on_host(flatten(arguments, []))
    for kernel, arguments in tok._decoder.builds_for(CudaDecodeDriver) if cuda else ():
        kernel.ptx(flatten(arguments, []))
    _run_host_kernels(tok.to("cpu"))
    _lay_out_rows(tok._encoder.backend.collator)


def store_kernels() -> int:
    """Returns their number. An image is often run on another machine, hence the portable code."""
    processors = host.processor(), host.portable_processor()
    entries = [entry for kernel in KERNELS for entry in kernel.store_builds(processors)]
    if not all(entry.read() for entry in entries):
        raise StorageError(f"The kernels could not be kept in {cache.folder()}. Is the disk full?")
    return len(entries)


def _modes(pipeline: Pipeline) -> Iterator[Mode]:
    for positions in (False, True):
        yield Mode("ids", positions)
        if isinstance(pipeline.spec.model, BpeModel | UnigramModel):
            yield Mode("samples", positions)


def _run_host_kernels(tok: Tokenizer) -> None:
    """It makes the tokenizer's chunks tiny, so it must be given a copy."""
    vars(tok._encoder.backend)["chunk_weight"] = _CHUNK_WEIGHT
    long_row = _SENTENCE * (_CHUNK_WEIGHT // 8)
    # Empty rows go through even if the model refuses the sentence.
    for texts, dtype, limit in itertools.product(([""], [long_row, ""]), _DTYPES, (None, 64)):
        for rows in ([texts], [Text.from_strings(texts)], [texts, texts]):
            with contextlib.suppress(InvalidValueError, UnsupportedError):
                tok(
                    *rows,
                    dtype=dtype,
                    max_length=limit,
                    return_offsets_mapping=True,
                    return_sequence_ids=True,
                )
                tok.encode_batch(*rows, dtype=dtype, max_length=limit)
                tok.encode_batch(*rows, dtype=dtype, max_length=limit, return_offsets_mapping=True)
    with contextlib.suppress(InvalidValueError):
        tok.chunk([long_row], max_tokens=64)
    pack_short_strings([_SENTENCE], 2 * len(_SENTENCE), lambda count, dtype: torch.empty(count, dtype=dtype))
    # `normalize` runs the normalisers one by one, and some decoders run a normaliser's kernels.
    tok.normalize(_SENTENCE)
    tok.batch_decode([range(min(len(tok), 500))], unknown_ids="skip")


def _lay_out_rows(collator: Collator) -> None:
    """Ids and their columns may also come from the caller, or from a chat, in either type."""
    offsets = torch.tensor([0, 1])
    for of_ids, of_column, dtype in itertools.product(_DTYPES, repeat=3):
        columns = {OFFSETS: torch.zeros(1, 2, dtype=of_column)}
        tokens = Tokens(torch.zeros(1, dtype=of_ids), offsets, offsets[1:], 1, None, columns)
        padding = Padding(1, 0, False, True, dtype)
        collator.join(tokens, Frame(), dtype)
        collator.pad(tokens, Frame(), padding)
        collator.pad_column(tokens, Frame(), padding, OFFSETS)
