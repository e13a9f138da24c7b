"""Puts a tokenizer on a back end, and compares it with a reference."""

import pytest

from gputok import Tokenizer
from gputok.backends.cpu.backend import CpuBackend
from gputok.collate.encoder import Encoder
from gputok.structures.tensors import CPU
from tools import ptxsim
from tools.checked import CheckedLauncher
from tools.simulated_gpu import simulated


def on(backend, tok, chunk=None, **options):
    """A twin on "cpu", "checked" (the CPU, with every access checked), "simulated" (PTX) or "cuda"."""
    if backend == "simulated":
        if not ptxsim.has_compiler():
            pytest.skip("ptxsim needs a C compiler")
        twin = simulated(tok, **options)
    else:
        twin = tok.to("cuda" if backend == "cuda" else "cpu")
    if backend == "checked":
        twin._encoder = Encoder(CpuBackend(tok._encoder.backend.pipeline, CheckedLauncher()), CPU)
    if backend == "cuda":
        twin._encoder.backend.host_weight = 0  # Small batches must reach the GPU too.
    if chunk:
        twin._encoder.backend.chunk_weight = twin._encoder.backend.slice_weight = chunk
    return twin


def events(tok):
    """What a simulated tokenizer has launched and read back since this was last called."""
    log = tok._encoder.backend.gpu.events
    taken, log[:] = list(log), []
    return taken


def twin_of(reference, backend="cpu", **options):
    """Both sides read the same JSON, since writing it can change a score's last digit."""
    text = reference.to_str()
    return type(reference).from_str(text), on(backend, Tokenizer.from_bytes(text.encode(), "cpu"), **options)


def assert_rows(texts, found, expected, what="ids"):
    assert len(found) == len(expected)
    for text, ours, theirs in zip(texts, found, expected):
        if ours != theirs:
            at = next(
                (k for k, (a, b) in enumerate(zip(ours, theirs)) if a != b), min(len(ours), len(theirs))
            )
            near = slice(max(at - 3, 0), at + 6)
            pytest.fail(f"{what} differ at {at} for {text!r:.400}:\n{ours[near]!r}, not\n{theirs[near]!r}")


def unpadded(batch, name):
    return [row[mask != 0].tolist() for row, mask in zip(batch[name], batch["attention_mask"])]


def assert_like_tokenizers(tok, reference, texts, details=True):
    encodings = reference.encode_batch(texts)
    ids = [encoding.ids for encoding in encodings]
    assert_rows(texts, tok.encode_batch(texts).tolist(), ids)
    for skip in (False, True):
        expected = reference.decode_batch(ids, skip_special_tokens=skip)
        assert_rows(texts, tok.batch_decode(ids, skip_special_tokens=skip), expected, "decoded texts")
    by_length = sorted(zip(texts, encodings), key=lambda pair: len(pair[1]), reverse=True)
    for group in filter(None, (by_length[:20], by_length[20:]) if details else ()):  # Pads less.
        texts, encodings = zip(*group)
        batch = tok(texts, return_offsets_mapping=True, return_word_ids=True)
        assert_rows(texts, unpadded(batch, "input_ids"), [e.ids for e in encodings])
        assert_rows(
            texts,
            unpadded(batch, "offset_mapping"),
            [list(map(list, e.offsets)) for e in encodings],
            "offsets",
        )
        words = [[-1 if word is None else word for word in e.word_ids] for e in encodings]
        assert_rows(texts, unpadded(batch, "word_ids"), words, "word ids")


def assert_like_sentencepiece(tok, reference, texts):
    ids = reference.encode(texts)
    assert_rows(texts, tok.encode_batch(texts, add_special_tokens=False).tolist(), ids)
    assert_rows(texts, tok.batch_decode(ids), [reference.decode(row) for row in ids], "decoded texts")
