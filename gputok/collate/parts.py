"""Rows that are built from text, trusted markup and ready ids."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias, TypedDict

import numpy as np
import torch

from gputok.collate.encoder import Encoder
from gputok.collate.options import Context, Plan, check_keywords
from gputok.errors import GputokError, InvalidTypeError, InvalidValueError, UnsupportedError, renumbering
from gputok.inputs.text import Text, TrustedText
from gputok.ragged import Ragged, flat_ids
from gputok.spec import Spec
from gputok.structures.tensors import ends_of


class PartsOptions(TypedDict, total=False):
    """The keywords of `encode_batch` that say how text is read, and not what becomes of the tokens."""

    errors: Literal["strict", "replace"]
    dropout: float | None
    alpha: float | None
    generator: torch.Generator | None
    dtype: torch.dtype


READING_OPTIONS = tuple(PartsOptions.__annotations__)


class Markup(str):
    """Text that you trust: in `encode_parts`, it can make special tokens.

    Joining or formatting it gives an ordinary string, so trust never spreads to other text.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return f"Markup({super().__repr__()})"


Part: TypeAlias = str | Sequence[int] | np.ndarray | torch.Tensor
Span: TypeAlias = tuple[int, int]  # A start and an end, in code points.


class Encodes(Protocol):
    """What parts and chats need of a `Tokenizer`, which builds on them."""

    _state: tuple[Context, Any]
    _encoder: Encoder

    def _plan(self, options: Mapping[str, Any], known: Mapping[str, Any]) -> Plan: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def vocab_size(self) -> int: ...
    def encode_batch(self, texts: Any, *arguments: Any, **options: Any) -> Ragged: ...
    def decode(self, ids: Any, *arguments: Any, **options: Any) -> str: ...
    def token_bytes(self) -> list[bytes]: ...
    def _edited(self, spec: Spec) -> Self: ...


class Ready(NamedTuple):
    """Ids that take the place of a span of a row's text. The text on each side is tokenized apart."""

    span: Span
    ids: np.ndarray
    offsets: np.ndarray | None = None  # [tokens, 2] in the row. By default each token has the whole span.


class Row(NamedTuple):
    text: str
    trusted: Sequence[Span] | None = None  # The only places for special tokens. None: they may lie anywhere.
    ready: Sequence[Ready] = ()


@functools.lru_cache(maxsize=32)
def token_pattern(tokens: tuple[str, ...], unfinished: str | None = None) -> str:
    """A regex for the longest of these tokens, or for the start of one that `unfinished` follows.

    It is shaped like a trie, as in `<(?:s>|/s>)`, since `re` would try a thousand alternatives in turn.
    """

    def pattern(rests: Collection[str], is_inside: bool) -> str:
        choices = []
        for first, group in groupby(sorted(filter(None, rests)), key=lambda rest: rest[0]):
            choices.append(re.escape(first) + pattern([rest[1:] for rest in group], True))
        if "" in rests:
            choices.append("")
        elif is_inside and unfinished:
            choices.append(unfinished)
        return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"

    return pattern(tokens, False) if tokens else "(?!)"


def normalizes_into(spec: Spec, tokens: Collection[str]) -> bool:
    """Whether a normaliser could turn harmless text into one of these added tokens."""
    return bool(spec.normalizers) and any(t.normalized and t.content in tokens for t in spec.added_tokens)


def as_parts(given: object) -> list[str | np.ndarray]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidTypeError(f"Expected a list of parts, not {type(given).__name__}.")
    parts = list(given)
    for number, part in enumerate(parts):
        if isinstance(part, str):
            continue
        if not isinstance(part, list | tuple | range) and getattr(part, "ndim", None) != 1:
            raise InvalidTypeError(
                f"Part {number} must be a string, Markup or a list of ids, not {type(part).__name__}."
            )
        parts[number] = flat_ids(part)
    return parts


def check_ids(ids: np.ndarray, vocab_size: int) -> None:
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise InvalidValueError(f"The id {outside[0]} is not in this vocabulary of size {vocab_size}.")


def encode_parts(tok: Encodes, given: Iterable[Iterable[Part]], options: Mapping[str, object]) -> Ragged:
    check_keywords(options, READING_OPTIONS)
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InvalidTypeError(f"Expected rows, each a list of parts, not {type(given).__name__}.")
    spec = tok._state[0].spec
    specials = tuple(token.content for token in spec.added_tokens if token.special)
    pattern, is_wary = re.compile(token_pattern(specials)), normalizes_into(spec, set(specials))
    rows, sizes = [], []
    for number, row in enumerate(given):
        try:
            parts = as_parts(row)
            rows.append(_row_of(parts, pattern, is_wary, tok.vocab_size))
        except GputokError as error:
            raise type(error)(f"Row {{row}}: {error}", row=number) from None
        sizes.append([len(part) if isinstance(part, str) else 1 for part in parts])
    encoded = encode_rows(tok, rows, {**options, "return_offsets_mapping": True})

    # With the rows end to end, a token belongs to the part that holds its last character.
    part_ends = np.cumsum([size for row in sizes for size in row], dtype=np.int64)
    numbers = np.array([number for row in sizes for number in range(len(row))], np.int64)
    last_chars = spans_end_to_end(tok, encoded, [len(row.text) for row in rows])[1] - 1
    part_ids = torch.from_numpy(numbers[part_ends.searchsorted(last_chars, "right")])
    return Ragged(encoded.ids, encoded.offsets, part_ids=part_ids.to(encoded.ids))


def _row_of(parts: list[str | np.ndarray], specials: re.Pattern[str], is_wary: bool, vocab_size: int) -> Row:
    """Ready ids stand in the text as one null character."""
    pieces = [part if isinstance(part, str) else "\0" for part in parts]
    text, edges = "".join(pieces), [0, *accumulate(map(len, pieces))]
    ready, markup = [], [(0, 0)]
    for part, (start, end) in zip(parts, pairwise(edges)):
        if isinstance(part, Markup):
            markup.append((markup.pop()[0] if markup[-1][1] == start else start, end))
        elif not isinstance(part, str):
            check_ids(part, vocab_size)
            ready.append(Ready((start, end), part))
    trusted = [found.span() for start, end in markup for found in specials.finditer(text, start, end)]
    is_harmless = not is_wary and trusted == [found.span() for found in specials.finditer(text)]
    return Row(text, None if is_harmless else trusted, ready)


def spans_end_to_end(tok: Encodes, encoded: Ragged, sizes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each token's start and end, as if rows of these sizes were joined. No span is empty."""
    assert encoded.offset_mapping is not None
    starts, ends = encoded.offset_mapping.cpu().numpy().T
    counts, edges = encoded.lengths.cpu().numpy(), ends_of(sizes)
    shifts = edges[:-1].repeat(counts)
    starts, ends = starts + shifts, ends + shifts
    if len(empty := np.flatnonzero(starts == ends)):
        # Spaces that were trimmed to nothing lie before their place. A prefix goes with the text after it.
        rows = counts.cumsum().searchsorted(empty, "right")
        chars = starts[empty] - bool(tok._state[0].spec.templates.trims)
        starts[empty] = chars.clip(edges[rows], edges[rows + 1] - 1)
        ends[empty] = starts[empty] + 1
    return starts, ends


def encode_rows(tok: Encodes, rows: Sequence[Row], options: Mapping[str, object]) -> Ragged:
    """The rows' tokens, whole and with no template. `options` are for `encode_batch`."""
    if not any(row.ready for row in rows):
        return _encode_texts(tok, rows, options)
    if options.get("return_word_ids"):
        raise UnsupportedError("A row that holds ready ids has no word ids.")
    # Each row becomes text, ready ids, text and so on. The two kinds are encoded apart, then interleaved.
    texts, text_starts, owners, ready = [], [], [], [part for row in rows for part in row.ready]
    for number, row in enumerate(rows):
        edges = [0, *(edge for part in row.ready for edge in part.span), len(row.text)]
        for start, end in zip(edges[::2], edges[1::2]):
            trusted = row.trusted and [
                (a - start, b - start) for a, b in row.trusted if start <= a < b <= end
            ]
            texts.append(Row(row.text[start:end], trusted))
            text_starts.append(start)
            owners.append(number)
    with renumbering(owners):
        encoded = _encode_texts(tok, texts, options)
    ready_ids = torch.from_numpy(np.concatenate([part.ids for part in ready])).to(encoded.ids)
    ready_ends = torch.from_numpy(ends_of([len(part.ids) for part in ready])[1:]).to(encoded.offsets)
    both = Ragged(
        torch.cat([encoded.ids, ready_ids]), torch.cat([encoded.offsets, ready_ends + len(encoded.ids)])
    )
    if (offsets := encoded.offset_mapping) is not None:
        shifts = offsets.new_tensor(text_starts).repeat_interleave(encoded.lengths)
        spans = [np.tile(p.span, (len(p.ids), 1)) if p.offsets is None else p.offsets for p in ready]
        ready_offsets = torch.from_numpy(np.concatenate(spans)).to(offsets)
        both.offset_mapping = torch.cat([offsets + shifts[:, None], ready_offsets])
    ready_starts = [(number, part.span[0], 1) for number, row in enumerate(rows) for part in row.ready]
    places = [(number, start, 0) for number, start in zip(owners, text_starts)] + ready_starts
    joined = both[sorted(range(len(places)), key=places.__getitem__)]
    firsts = torch.from_numpy(ends_of([2 * len(row.ready) + 1 for row in rows])).to(joined.device)
    return Ragged(joined.ids, joined.offsets[firsts], **joined.columns)


def _encode_texts(tok: Encodes, rows: Sequence[Row], options: Mapping[str, object]) -> Ragged:
    options = {"split_special_tokens": False, **options, "add_special_tokens": False}
    texts = [row.text for row in rows]
    if all(row.trusted is None for row in rows):
        return tok.encode_batch(texts, **options)
    packed = Text.from_strings(texts, errors=str(options.get("errors", "strict")))
    flags = np.ones(len(packed.data), np.uint8)
    for row, (first, last) in zip(rows, pairwise(packed.offsets.tolist())):
        if row.trusted is not None:
            flags[first:last] = _trusted_bytes(row.text, row.trusted)
    text = TrustedText(packed.data, packed.offsets)
    text.trusted = torch.from_numpy(flags)
    return tok.encode_batch(text, **options)


def _trusted_bytes(text: str, trusted: Sequence[Span]) -> np.ndarray:
    edges = [0, *(edge for span in trusted for edge in span), len(text)]
    sizes = [len(text[start:end].encode(errors="surrogatepass")) for start, end in pairwise(edges)]
    return np.repeat(np.arange(len(sizes), dtype=np.uint8) % 2, sizes)
