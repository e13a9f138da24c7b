"""`gputok compile`: fills the cache for one tokenizer, so that no later call has to compile.

Which kernels a tokenizer needs, and for which types, is decided all over the back ends. So rather
than list them, this makes a call of every kind and keeps whatever those calls compiled.
"""

import contextlib
import dataclasses
import itertools
import os
from typing import Annotated, Any

import torch
import typer

from gputok.backends.cpu.building import compile_spec
from gputok.backends.devices import cuda_kernels
from gputok.cli.common import TokenizerOption, load
from gputok.collate.padding import pad_sequences
from gputok.compile.schedule import Mode
from gputok.errors import InvalidValueError, StorageError, UnsupportedError
from gputok.inputs.text import Text
from gputok.ragged import Ragged
from gputok.runtime import cache, host
from gputok.runtime.kernel import KERNELS
from gputok.tokenizer import Tokenizer

_SENTENCE = "The café has 12 chairs, and no table. "
_CHUNK_WEIGHT = 256  # So small that a short text is divided as a long one is.
_ENCODINGS: list[dict[str, Any]] = [
    {"dropout": 0.0},
    {"dropout": 0.0, "max_length": 16},
    {"dropout": 0.5},
    {"alpha": 0.5},
]
_LAYOUTS: list[dict[str, Any]] = [
    {},
    {"return_offsets_mapping": True, "return_word_ids": True, "return_sequence_ids": True},
    {"padding": "max_length", "max_length": 64},
    {"return_overflowing_tokens": True, "max_length": 64},
]


def compile(
    tokenizer: TokenizerOption = None,
    cuda: Annotated[
        bool | None,
        typer.Option(
            help="Also compile for CUDA. No GPU is needed.", show_default="if torch was built for it"
        ),
    ] = None,
) -> None:
    """Compile every kernel that a tokenizer can need, and build its tables, as for a Docker image."""
    _make_folder()
    use_kernels(load(tokenizer, "cpu"), bool(torch.version.cuda) if cuda is None else cuda)
    # An image is often built on one machine and run on another, hence the portable code.
    processors = host.processor(), host.portable_processor()
    entries = [entry for kernel in KERNELS for entry in kernel.store_builds(processors)]
    if not all(entry.read() for entry in entries):
        raise StorageError(f"The kernels could not be kept in {cache.folder()}. Is the disk full?")
    print(f"{len(entries)} compiled kernels are in {cache.folder()}.")


def _make_folder() -> None:
    """Every user trusts what root compiled, so a folder that root makes here is one that all can read."""
    is_root = os.name == "posix" and os.getuid() == 0
    with contextlib.suppress(OSError):
        cache.folder().mkdir(0o755 if is_root else 0o700, parents=True)
    if not (os.path.isdir(cache.folder()) and os.access(cache.folder(), os.W_OK)):
        raise StorageError(f"{cache.folder()} cannot be written to. Set GPUTOK_CACHE to another folder.")


def use_kernels(tok: Tokenizer, cuda: bool) -> None:
    """Asks for every build of a kernel that this tokenizer, which is on the CPU, can need."""
    _build_tables(tok)
    _decode_in_every_way(tok)
    _encode_in_every_way(tok.to("cpu"))
    if cuda:
        pipeline = tok._encoder.backend.pipeline
        can_sample = tok.model_details()["model_type"] in ("bpe", "unigram")
        for mode in itertools.product(("ids", "samples")[: 1 + can_sample], (False, True)):
            for kernel, signature in cuda_kernels(pipeline, Mode(*mode)):
                kernel.ptx(signature)


def _build_tables(tok: Tokenizer) -> None:
    """Building them runs kernels too, so it is done even if they are cached. A copy of a spec never is."""
    compiled = tok._encoder.backend.compiled
    for each in (compiled, compile_spec(dataclasses.replace(compiled.spec))):
        _ = each.aligned, each.cuts, each.blanks


def _encode_in_every_way(tok: Tokenizer) -> None:
    """Makes each kind of call whose kernels, or whose types in a kernel, are its own.

    It makes the tokenizer's chunks tiny, so it must be given a twin.
    """
    backend: Any = tok._encoder.backend
    backend.chunk_weight = backend.slice_weight = _CHUNK_WEIGHT
    # Large batches and long rows are divided. Empty rows go through even if the model refuses the sentence.
    batches = [""], [_SENTENCE, ""], [""] * 3 * _CHUNK_WEIGHT, [_SENTENCE * (_CHUNK_WEIGHT // 8)]
    for texts, dtype, encoding in itertools.product(batches, (torch.int64, torch.int32), _ENCODINGS):
        options = {"dtype": dtype, **encoding}
        _attempt(tok.encode_batch, texts, **options)
        _attempt(tok.encode_batch, [texts], is_split_into_words=True, **options)
        for layout in _LAYOUTS:
            for given in ([texts], [Text.from_strings(texts)], [texts, texts]):
                _attempt(tok, *given, **options | layout)
        pad_sequences(Ragged(torch.zeros(1, dtype=dtype), torch.tensor([0, 1])), pad_id=0)


def _decode_in_every_way(tok: Tokenizer) -> None:
    """Some decoders run a normaliser's kernels, which `normalize` runs one by one."""
    ids = range(min(len(tok), 500))
    tok.decode(list(ids), unknown_ids="skip")
    stream = tok.decode_stream(unknown_ids="skip")
    for index in ids:
        stream.step(index)
    stream.finish()
    tok.normalize(_SENTENCE)


def _attempt(call: Any, *texts: Any, **options: Any) -> None:
    """A call that this tokenizer refuses, such as dropout without BPE, will be refused later too."""
    with contextlib.suppress(InvalidValueError, UnsupportedError):
        call(*texts, **options)
