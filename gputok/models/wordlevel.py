"""A token for each word, or an unknown one."""

from typing import NamedTuple

from gputok.models.model import BuiltModel, Scratch, Unknowns, build_unknowns, encoded_keys
from gputok.runtime.language import device
from gputok.spec import WORD_MARK, WordLevelModel
from gputok.stages import utf8
from gputok.stages.stream import Stream
from gputok.structures.key_index import MISSING
from gputok.structures.trie import Trie, build_trie

_WORD_MARK = int.from_bytes(WORD_MARK.encode(), "little")


class WordLevel(NamedTuple):
    trie: Trie
    unknowns: Unknowns
    splits_at_word_marks: int  # Here, not in a matcher, as unknown words in a row are one token.

    @device
    def encode(self, stream: Stream, start: int, stop: int, scratch: Scratch, base: int) -> int:
        text, out, unknown_from = stream.text, base, start
        while start < stop:
            end = start + 1 if self.splits_at_word_marks else stop
            while end < stop and utf8.char_word(text, end)[0] != _WORD_MARK:
                end += 1
            token = self.trie.exact(text, start, end)
            if token != MISSING:
                if unknown_from < start:
                    out = self.unknowns.emit(text, unknown_from, start, scratch, out, False)
                out, unknown_from = scratch.push(out, token, end), end
            start = end
        if unknown_from < stop:
            out = self.unknowns.emit(text, unknown_from, stop, scratch, out, False)
        return out - base


def build_wordlevel(model: WordLevelModel) -> BuiltModel:
    pieces, unknowns = encoded_keys(model.vocab), build_unknowns(model.unk_id, model.byte_ids)
    tables = WordLevel(build_trie(pieces), unknowns, model.splits_at_word_marks)
    return BuiltModel(tables, pieces, can_fail=model.unk_id is None)
