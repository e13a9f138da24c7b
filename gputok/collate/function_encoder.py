"""Encodes with a normaliser that is a Python function, which has to run on the host.

The reference takes added tokens out of the raw text, and normalises the stretches between them.
So does this. A short marker then stands for each token, and the kernels do the rest in one run:

    text        "Hello <s>ÉTÉ"
    stretches   "Hello ", <s>, "ÉTÉ"    found by a tokenizer that has only the added tokens
    rewritten   "hello ⟦1⟧été"          where ⟦1⟧ is an added token with the id of <s>

Markers are special tokens that match only where they are flagged as trusted, as a chat template's
do, so no text can pass for one. Last, offsets are mapped from the rewritten text to the original.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from gputok.backends import batches
from gputok.backends.interface import Backend
from gputok.backends.request import BLANKS, NO_LIMIT, OFFSETS, WORD_IDS, Frame, Joined, Request, Tokens
from gputok.collate.encoder import Encoder, encoder_for
from gputok.inputs import containers
from gputok.inputs.text import Text, TrustedText
from gputok.normalized import after_function, normalized_by, spans_of
from gputok.spec import AddedToken, Prepend, Spec, WordLevelModel
from gputok.stages.added import MATCH_SPECIAL, TRUST_SPECIAL
from gputok.structures.tensors import CPU

_OPEN, _CLOSE = "\U0010fffe", "\U0010ffff"  # Two noncharacters, around a marker's number.
_STRETCH = 0  # The finder's id for the text between added tokens, whose own ids count from 1.
# The place of a character of rewritten text: its offsets in the original, its kind, and a marker's blanks.
_START, _END, _KIND, _LEADING, _COLUMNS = 0, 1, 2, 3, 5
_TEXT, _MARKER, _GAP = range(3)


def _marker(number: int) -> str:
    return f"{_OPEN}{number}{_CLOSE}"


class FunctionEncoder(Encoder):
    prepares_on_host = True

    def __init__(self, spec: Spec, device: torch.device, like: Encoder | None = None) -> None:
        self._function, rest = spec.normalizers[:1], after_function(spec)
        raw = [token for token in rest.added_tokens if not token.normalized and not token.verbatim]
        late = [token for token in rest.added_tokens if token.normalized or token.verbatim]
        numbered = tuple(replace(token, id=number) for number, token in enumerate(raw, 1))
        whole = WordLevelModel({_OPEN: _STRETCH}, _OPEN, _STRETCH)
        finder = Spec({_STRETCH: _OPEN}, whole, added_tokens=numbered, templates=spec.templates)
        self._finder = encoder_for(finder, CPU).backend

        # Marker 0 is a gap: it stands for characters that the function removed from the start of a
        # text, since Metaspace's "first" adds its mark only if the very first character is there.
        ids = [0, *(token.id for token in raw)]
        markers = [AddedToken(index, _marker(number), special=True) for number, index in enumerate(ids)]
        self._needs_gaps = any(isinstance(step, Prepend) and step.first_only for step in spec.pre_tokenizers)
        super().__init__(
            encoder_for(replace(rest, added_tokens=(*markers, *late)), device, like).backend, device
        )

    def tokens_of(self, backend: Backend, texts: Any, request: Request) -> Tokens:
        search = Request(request.specials, offsets=True, replace_errors=request.replace_errors)
        texts = texts if isinstance(texts, Text) or containers.is_arrow(texts) else containers.as_list(texts)
        found = batches.encode_joined(self._finder, texts, search, Frame(), torch.int32)
        rows, places = self._rewritten(_strings(texts), found)
        sizes = np.array([len(row) for row in rows], np.int64)
        text = _with_trust(rows, places, sizes, texts, request.specials)

        locates = request.offsets or request.word_ids or self._needs_gaps
        inner = request._replace(specials=TRUST_SPECIAL, limit=NO_LIMIT, offsets=locates)
        joined = batches.encode_joined(backend, text, inner, Frame(), torch.int32)
        return (_in_original(joined, places, sizes, request.offsets) if locates else joined).as_tokens()

    def _rewritten(self, texts: list[str], found: Joined) -> tuple[list[str], np.ndarray]:
        """The rows for the kernels, and the place in its original of each of their characters."""
        numbers, locations = found.ids.tolist(), np.zeros((len(found.ids), _COLUMNS), np.int32)
        locations[:, :_KIND] = found.columns[OFFSETS].numpy()
        if BLANKS in found.columns:
            locations[:, _LEADING:] = found.columns[BLANKS].numpy()
        rows, places = [], [np.zeros((0, _COLUMNS), np.int32)]
        for row, (text, (first, last)) in enumerate(zip(texts, pairwise(found.offsets.tolist()))):
            parts = []
            for number, location in zip(numbers[first:last], locations[first:last]):
                if number != _STRETCH:
                    parts.append(_marker_part(number, location, _MARKER))
                    continue
                try:
                    stretch, place = self._normalized_part(text, location[_START], location[_END])
                except Exception as error:
                    error.add_note(f"The normaliser raised this in row {row}.")
                    raise
                if self._needs_gaps and not parts and stretch and place[0, _START]:
                    parts.append(_marker_part(0, location, _GAP))
                parts.append((stretch, place))
            rows.append("".join(part for part, _ in parts))
            places += [place for _, place in parts]
        return rows, np.concatenate(places)

    def _normalized_part(self, text: str, start: int, end: int) -> tuple[str, np.ndarray]:
        string = normalized_by(self._function, text[start:end])
        place = np.zeros((len(string), _COLUMNS), np.int32)
        place[:, [_START, _END]] = np.array(spans_of(string), np.int32).reshape(-1, 2) + start
        return string.normalized, place


def _marker_part(number: int, location: np.ndarray, kind: int) -> tuple[str, np.ndarray]:
    place = np.tile(location, (len(marker := _marker(number)), 1))
    place[:, _KIND] = kind
    return marker, place


def _strings(texts: Any) -> list[str]:
    """The finder has already raised for any row that is not Unicode, unless it is to be mended."""
    if containers.is_arrow(texts):
        texts = Text(*containers.arrow_buffers(texts))
    rows = containers.byte_rows(texts.data, texts.offsets) if isinstance(texts, Text) else texts
    return containers.repaired(rows, replace=True)


def _with_trust(
    rows: list[str], places: np.ndarray, sizes: np.ndarray, given: Any, specials: int
) -> TrustedText:
    """Markers are trusted, and so is any text in which the call would match a normalised special token."""
    packed = Text.from_strings(rows)
    is_trusted = np.full(len(places), specials == MATCH_SPECIAL)
    if specials == TRUST_SPECIAL and len(places):
        starts_char = _starts_char(given.data.cpu().numpy())
        chars_before = np.append(0, starts_char.cumsum())[given.offsets.cpu().numpy()[:-1]]
        sources = chars_before.repeat(sizes) + places[:, _START]
        is_trusted = given.trusted.cpu().numpy()[starts_char].take(sources, mode="clip") != 0
    is_close = np.frombuffer("".join(rows).encode("utf-32-le"), np.uint32) == ord(_CLOSE)
    is_trusted = (places[:, _KIND] != _TEXT) | (is_trusted & ~is_close)
    text = TrustedText(packed.data, packed.offsets)
    char_at = _starts_char(packed.data.numpy()).cumsum() - 1
    text.trusted = torch.from_numpy(is_trusted[char_at].astype(np.uint8))
    return text


def _starts_char(utf8: np.ndarray) -> np.ndarray:
    return utf8 & 0xC0 != 0x80


def _in_original(joined: Joined, places: np.ndarray, sizes: np.ndarray, keeps_offsets: bool) -> Joined:
    """Moves the tokens' positions from the rewritten rows to the original ones, and drops the gaps."""
    offsets = joined.offsets.cpu().numpy().copy()
    columns = {name: values.cpu().numpy() for name, values in joined.columns.items()}
    row, spans = np.arange(len(sizes)).repeat(np.diff(offsets)), columns.pop(OFFSETS)
    base, last_char = (sizes.cumsum() - sizes)[row], sizes[row] - 1
    first, last = (places[base + chars.clip(0, last_char)] for chars in (spans[:, 0], spans[:, 1] - 1))
    blanks = columns.pop(BLANKS, None)
    if keeps_offsets:
        columns[OFFSETS] = np.column_stack([first[:, _START], last[:, _END]])
    if keeps_offsets and blanks is not None:
        columns[BLANKS] = np.where(first[:, [_KIND]] == _MARKER, first[:, _LEADING:], blanks)

    is_gap = first[:, _KIND] == _GAP
    gaps = np.bincount(row[is_gap], minlength=len(sizes))
    if WORD_IDS in columns:
        columns[WORD_IDS] -= gaps[row]
    offsets[1:] -= gaps.cumsum()
    device = joined.ids.device
    kept = {name: torch.from_numpy(values[~is_gap]).to(device) for name, values in columns.items()}
    return Joined(
        joined.ids[torch.from_numpy(~is_gap).to(device)], torch.from_numpy(offsets).to(device), kept
    )
