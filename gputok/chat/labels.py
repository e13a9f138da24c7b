"""Labels the tokens that lie in given spans of their rows' text.

Offsets say where each token lies, but cost more than the ids do. Most chat tokenizers have tokens that
spell their text exactly, and then the tokens' lengths say the same.
"""

import unicodedata
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from gputok import spec as specs
from gputok.backends.request import IGNORED_ID
from gputok.collate.parts import Encodes, Row, Span, encode_rows, spans_end_to_end
from gputok.ragged import Ragged
from gputok.structures.tensors import ends_of

Spans: TypeAlias = Sequence[Sequence[Span]]  # For each row, in order.
_FEWEST_CHARS = 1 << 14  # In less text, offsets cost too little to be worth avoiding.
_NFC = specs.UnicodeForm(compatible=False, composed=True)


class _Lengths(NamedTuple):
    """By id."""

    chars: torch.Tensor  # How many characters start in the token.
    starts_inside: np.ndarray  # Whether its first byte is not a character's first.


_lengths: weakref.WeakKeyDictionary[Encodes, _Lengths | None] = weakref.WeakKeyDictionary()


def labelled_rows(tok: Encodes, rows: Sequence[Row], spans: Spans, options: Mapping[str, object]) -> Ragged:
    """A token is labelled if any of it lies in a span. `options` are for `encode_batch`."""
    if (lengths := _lengths_for(tok, rows, options)) is None:
        encoded, is_labelled = _by_offsets(tok, rows, spans, options)
    else:
        encoded, is_labelled = _by_lengths(tok, rows, spans, options, lengths)
    labels = np.where(is_labelled, encoded.ids.cpu().numpy(), IGNORED_ID).astype(np.int64, copy=False)
    encoded.labels = torch.from_numpy(labels).to(encoded.device)
    return encoded


def _by_offsets(
    tok: Encodes, rows: Sequence[Row], spans: Spans, options: Mapping[str, object]
) -> tuple[Ragged, np.ndarray]:
    encoded = encode_rows(tok, rows, {**options, "return_offsets_mapping": True})
    sizes = [len(row.text) for row in rows]
    starts, ends = spans_end_to_end(tok, encoded, sizes)
    if not options.get("return_offsets_mapping"):
        encoded.offset_mapping = None
    span_starts, span_ends = _end_to_end(rows, spans, ends_of(sizes).tolist())
    return encoded, _flags(ends.searchsorted(span_starts, "right"), starts.searchsorted(span_ends), len(ends))


def _by_lengths(
    tok: Encodes, rows: Sequence[Row], spans: Spans, options: Mapping[str, object], lengths: _Lengths
) -> tuple[Ragged, np.ndarray]:
    """A row that is not spelt exactly, as when a token swallows spaces, is encoded again with offsets."""
    encoded = encode_rows(tok, rows, options)
    ids, edges = encoded.ids.numpy(), encoded.offsets.numpy()
    counted = np.zeros(len(ids) + 1, np.int64)  # The characters before each token.
    chars = lengths.chars.index_select(0, encoded.ids.long())
    torch.cumsum(chars, 0, dtype=torch.int64, out=torch.from_numpy(counted[1:]))
    row_starts, normalizes = counted[edges], _NFC in tok._state[0].spec.normalizers
    is_exact = [
        size == len(row.text) and (not normalizes or _is_nfc(row.text))
        for row, size in zip(rows, np.diff(row_starts).tolist())
    ]
    exact_spans = [of_row if exact else () for of_row, exact in zip(spans, is_exact)]
    span_starts, span_ends = _end_to_end(rows, exact_spans, row_starts.tolist())
    firsts, lasts = counted.searchsorted(span_starts, "right") - 1, counted.searchsorted(span_ends)
    for _ in range(3 if len(ids) else 0):  # A span's last character may go on in three more tokens.
        goes_on = lengths.starts_inside[ids.take(lasts, mode="clip")] & (counted[lasts] == span_ends)
        lasts += goes_on & (lasts < len(ids))
    is_labelled = _flags(firsts, lasts, len(ids))
    if others := [number for number, exact in enumerate(is_exact) if not exact]:
        _, flags = _by_offsets(tok, [rows[k] for k in others], [spans[k] for k in others], options)
        is_labelled[np.repeat(np.logical_not(is_exact), np.diff(edges))] = flags
    return encoded, is_labelled


def _is_nfc(text: str) -> bool:
    if len(text) >= _FEWEST_CHARS and not text.isascii():
        # Only characters from U+0300 on can change, each with the one before it, so the rest are left out.
        codes = np.frombuffer(text.encode("utf-16", "surrogatepass"), np.uint16)
        is_kept = codes >= 0x300
        is_kept[:-1] |= is_kept[1:]
        text = codes[is_kept].tobytes().decode("utf-16", "surrogatepass")
    return unicodedata.is_normalized("NFC", text)


def _end_to_end(
    rows: Sequence[Row], spans: Spans, row_starts: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The spans' starts and ends, as if the rows' texts were joined. A row that failed has none."""
    edges: list[int] = []
    for row, of_row, shift in zip(rows, spans, row_starts):
        for start, end in of_row if row.text else ():
            if start < end:
                edges += shift + start, shift + end
    return np.array(edges[::2], np.int64), np.array(edges[1::2], np.int64)


def _flags(firsts: np.ndarray, lasts: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` tokens, whether it is in one of these ranges. Two ranges may share a token."""
    edges = np.maximum.accumulate(np.stack([firsts, lasts], 1).ravel())
    return np.repeat(np.arange(len(edges) + 1) % 2 == 1, np.diff(edges, prepend=0, append=count))


def _lengths_for(tok: Encodes, rows: Sequence[Row], options: Mapping[str, object]) -> _Lengths | None:
    if tok.device.type != "cpu" or sum(len(row.text) for row in rows) < _FEWEST_CHARS:
        return None
    if options.get("return_offsets_mapping") or options.get("dropout") or any(row.ready for row in rows):
        return None
    if tok not in _lengths:
        _lengths[tok] = _measured(tok) if _never_adds_text(tok._state[0].spec) else None
    return _lengths[tok]


def _never_adds_text(spec: specs.Spec) -> bool:
    """Whether the tokens of text in NFC can only lose some of it. Then a row's total shows any loss."""
    model = spec.model
    if not isinstance(model, specs.BpeModel) or model.dropout or spec.templates.trims:
        return False
    if (
        model.continuing_subword_prefix
        or model.end_of_word_suffix
        or (model.unk_token and not model.byte_ids)
    ):
        return False
    marks_spaces = specs.Replace(specs.Pattern(" ", "literal"), specs.WORD_MARK)
    steps = *spec.normalizers, *spec.pre_tokenizers
    return all(
        isinstance(step, specs.Split | specs.ByteChars) or step in (_NFC, marks_spaces) for step in steps
    )


def _measured(tok: Encodes) -> _Lengths | None:
    """None if the decoder does not undo what the tokenizer does."""
    sample, spellings = " Some  text,\n and é.", list(tok.token_bytes())
    if b"".join(spellings[k] for k in encode_rows(tok, [Row(sample)], {}).ids.tolist()) != sample.encode():
        return None
    for token in tok._state[0].spec.added_tokens:
        spellings[token.id] = token.content.encode()
    is_inside = (np.frombuffer(b"".join(spellings) + b" ", np.uint8) & 0xC0) == 0x80
    edges = ends_of(list(map(len, spellings)))
    chars = np.diff(np.append(0, np.cumsum(~is_inside))[edges]).astype(np.int32)
    return _Lengths(torch.from_numpy(chars), is_inside[edges[:-1]])
