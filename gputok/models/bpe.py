"""Byte-pair encoding: a piece becomes symbols, which `Merges` then joins.

The three formats differ only in how they get their symbols, so each has a small alphabet:

    to_symbols(text, start, stop, scratch, base) -> count      before merging
    finish(text, start, scratch, base, count) -> count         after it
"""

from typing import NamedTuple

import numpy as np

from gputok.errors import UnsupportedError
from gputok.models.merging import Merges, build_merges
from gputok.models.model import NO_UNKNOWN_TOKEN, BuiltModel, Scratch, Unknowns, build_unknowns, encoded_keys
from gputok.models.ranked_pairs import build_ranked_pairs
from gputok.models.whole_chars import build_whole_chars
from gputok.runtime.language import I32, U8, device, outlined
from gputok.spec import BpeModel, SentencePieceBpeModel
from gputok.stages import utf8
from gputok.stages.stream import Stream
from gputok.structures.char_table import CharTable, build_char_table
from gputok.structures.key_index import MISSING, KeyIndex, build_key_index
from gputok.structures.tensors import table
from gputok.structures.trie import Trie, build_trie
from gputok.unicode.byte_chars import BYTE_CHARS, chars_to_bytes
from gputok.unicode.charset import CODE_POINTS

_CONTINUING, _FINAL = 1, 2
_UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]


class ByteAlphabet(NamedTuple):
    """Byte-level BPE. A byte that has no token is dropped."""

    ids: I32  # [_CONTINUING | _FINAL, byte]

    @device
    def to_symbols(self, text: U8, start: int, stop: int, scratch: Scratch, base: int) -> int:
        out = base
        for at in range(start, stop):
            token = self.ids[(_CONTINUING * (at > start) | _FINAL * (at + 1 == stop)) << 8 | text[at]]
            scratch.push(out, token, at + 1)
            out += token != MISSING
        return out - base

    @device
    def finish(self, text: U8, start: int, scratch: Scratch, base: int, count: int) -> int:
        return count


class CharAlphabet(NamedTuple):
    """tokenizers' BPE, which deals with unknown characters before merging.

    As there, ends are sums of the symbols' sizes, so they fall behind after a dropped character,
    and an unknown token waits for the next known one, so that fallback bytes overtake it.
    """

    symbols: KeyIndex  # Of `code << 2 | _CONTINUING | _FINAL`.
    ids: I32  # By symbol, plus one.
    unknowns: Unknowns
    drops: int
    fuses: int

    @device
    def to_symbols(self, text: U8, start: int, stop: int, scratch: Scratch, base: int) -> int:
        at, end, out, waiting = start, start, base, 0
        while at < stop:
            code, size = utf8.decode(text, at)
            key = code << 2 | _CONTINUING * (at > start) | _FINAL * (at + size == stop)
            token = self.ids[self.symbols.find(key) + 1]
            if token == MISSING and self.unknowns.has_bytes(text, at, at + size):
                for byte in range(at, at + size):
                    end, out = end + 1, scratch.push(out, self.unknowns.byte_ids[text[byte]], end + 1)
            elif token != MISSING or not self.drops:
                if waiting and (token != MISSING or not self.fuses):
                    end, waiting = end + waiting, 0
                    out = scratch.push(out, self.unknowns.unk_id, end)
                if token == MISSING:
                    waiting += size
                else:
                    end, out = end + size, scratch.push(out, token, end + size)
            at += size
        return (scratch.push(out, self.unknowns.unk_id, end + waiting) if waiting else out) - base

    @device
    def finish(self, text: U8, start: int, scratch: Scratch, base: int, count: int) -> int:
        return count


class PieceAlphabet(NamedTuple):
    """sentencepiece's BPE, which deals with them afterwards, and splits unused pieces back."""

    ids: CharTable
    unknowns: Unknowns
    splits: I32  # [id, 3]: left, right and the bytes in left; 0 bytes unless the id is unused.
    splittable: int  # Ids below this have a row in `splits`.
    hidden_from: int

    @device
    def to_symbols(self, text: U8, start: int, stop: int, scratch: Scratch, base: int) -> int:
        out = base
        while start < stop:
            code, size = utf8.decode(text, start)
            start += size
            out = scratch.push(out, self.ids.get(code), start)
        return out - base

    @device
    def finish(self, text: U8, start: int, scratch: Scratch, base: int, count: int) -> int:
        """Sets each token aside in the cell of its first byte, since there may be more to come."""
        shift = base - start
        for k in range(base, base + count):
            first = scratch.ends[k - 1] if k > base else start
            scratch.ranks[shift + first], scratch.links[shift + first] = scratch.ids[k], scratch.ends[k]
        at, stop, out, unknown_from = start, scratch.ends[base + count - 1], base, start
        while at < stop:
            token, end = scratch.ranks[shift + at], scratch.links[shift + at]
            if token < self.splittable and self.splits[3 * token + 2]:
                middle = at + self.splits[3 * token + 2]
                scratch.ranks[shift + at], scratch.links[shift + at] = self.splits[3 * token], middle
                scratch.ranks[shift + middle], scratch.links[shift + middle] = (
                    self.splits[3 * token + 1],
                    end,
                )
                continue
            if token < self.hidden_from:
                if unknown_from < at:
                    out = self.unknowns.emit(text, unknown_from, at, scratch, out, True)
                out, unknown_from = scratch.push(out, token, end), end
            at = end
        if unknown_from < stop:
            out = self.unknowns.emit(text, unknown_from, stop, scratch, out, True)
        return out - base


Alphabet = ByteAlphabet | CharAlphabet | PieceAlphabet


class Bpe(NamedTuple):
    alphabet: Alphabet
    merges: Merges
    unreachable: Trie  # With `ignore_merges`: the tokens that merging their own text does not give.

    @device
    def encode(self, stream: Stream, start: int, stop: int, scratch: Scratch, base: int) -> int:
        token = self.unreachable.exact(stream.text, start, stop)
        if token != MISSING:
            return scratch.push(base, token, stop) - base
        return self.merged(stream.text, start, stop, scratch, base)

    @outlined
    def merged(self, text: U8, start: int, stop: int, scratch: Scratch, base: int) -> int:
        count = self.alphabet.to_symbols(text, start, stop, scratch, base)
        count = self.merges.merge(scratch, base, count)
        return self.alphabet.finish(text, start, scratch, base, count)


def _symbols(model: BpeModel, chars: str) -> list[list[int]]:
    """The ids of each character, in each place in a word."""
    prefix, suffix = model.continuing_subword_prefix or "", model.end_of_word_suffix or ""
    forms = ("{1}", "{0}{1}", "{1}{2}", "{0}{1}{2}")
    return [[model.vocab.get(f.format(prefix, c, suffix), MISSING) for c in chars] for f in forms]


def has_every_byte(model: BpeModel) -> bool:
    return all(row[byte] != MISSING for row in _symbols(model, BYTE_CHARS) for byte in _UTF8_BYTES)


def has_affixes(model: BpeModel) -> bool:
    return bool(model.continuing_subword_prefix or model.end_of_word_suffix)


def is_local(model: BpeModel) -> bool:
    """Whether tokenizers' BPE can join only characters that are neighbours in some token."""
    keeps_order = MISSING not in model.byte_ids if model.byte_ids else model.unk_token is not None
    stand_ins = [*(model.byte_ids or ()), model.vocab.get(model.unk_token or "", MISSING)]
    merges_stand_ins = np.isin(np.reshape(model.merges, (-1, 4))[:, :2], stand_ins).any()
    return keeps_order and not (merges_stand_ins or model.ignore_merges or has_affixes(model))


def build_bpe(model: BpeModel, on_bytes: bool) -> BuiltModel:
    """With `on_bytes`, the tokens' characters are turned back into bytes, and the model reads those."""
    if model.byte_ids and has_affixes(model):
        raise UnsupportedError("BPE with both byte_fallback and a subword prefix or suffix.")
    alphabet: Alphabet
    if on_bytes:
        alphabet, drops = (ByteAlphabet(table(_symbols(model, BYTE_CHARS))), not has_every_byte(model))
        pieces = {data: index for t, index in model.vocab.items() if (data := chars_to_bytes(t))}
    else:
        late = isinstance(model, SentencePieceBpeModel)
        alphabet = (
            _piece_alphabet(model) if isinstance(model, SentencePieceBpeModel) else _char_alphabet(model)
        )
        pieces = encoded_keys(model.vocab)
        drops = not late and (MISSING in model.byte_ids if model.byte_ids else model.unk_token is None)
    longest = max(map(len, pieces), default=1)
    # Windows need symbols that do not depend on their neighbours, and tokens that are the merges'.
    cuttable = not (
        drops or has_affixes(model) or (isinstance(model, SentencePieceBpeModel) and model.unused)
    )
    merges = build_merges(model.merges)
    return BuiltModel(
        Bpe(alphabet, merges, build_trie({})),
        pieces,
        can_fail=model.unk_token is not None
        and model.unk_token not in model.vocab
        and not on_bytes
        and not isinstance(model, SentencePieceBpeModel),
        drops=bool(drops),
        whole_chars=build_whole_chars(pieces, merges) if on_bytes and cuttable else None,
        ranked_pairs=build_ranked_pairs(merges),
        longest=longest if cuttable else 0,
    )


def _char_alphabet(model: BpeModel) -> CharAlphabet:
    prefix, suffix = model.continuing_subword_prefix or "", model.end_of_word_suffix or ""
    short = (token for token in model.vocab if len(token) <= len(prefix) + 1 + len(suffix))
    chars = "".join({char for token in short for char in token})
    ids = np.array(_symbols(model, chars), np.int64)
    keys = np.array([ord(char) for char in chars], np.int64) << 2 | np.arange(4)[:, None]
    unk_id = model.vocab.get(model.unk_token or "")
    return CharAlphabet(
        symbols=build_key_index(keys[ids != MISSING]),
        ids=table(np.append(MISSING, ids[ids != MISSING])),
        unknowns=build_unknowns(unk_id, model.byte_ids),
        drops=model.unk_token is None,
        fuses=model.fuse_unk,
    )


def _piece_alphabet(model: SentencePieceBpeModel) -> PieceAlphabet:
    ids = np.full(CODE_POINTS, NO_UNKNOWN_TOKEN, np.int32)
    for token, index in model.vocab.items():
        if len(token) == 1:
            ids[ord(token)] = index
    splits = np.zeros((max((row[0] for row in model.unused), default=-1) + 1, 3), np.int32)
    for index, *split in model.unused:
        splits[index] = split
    unknowns = build_unknowns(model.unk_id, model.byte_ids)
    hidden_from = model.hidden_from or NO_UNKNOWN_TOKEN
    return PieceAlphabet(build_char_table(ids), unknowns, table(splits), len(splits), hidden_from)
