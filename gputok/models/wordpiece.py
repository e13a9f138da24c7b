"""WordPiece: the longest token, again and again, or one unknown token for the whole word.

unaffable  ->  un ##aff ##able
"""

from typing import NamedTuple

from gputok.models.model import NO_UNKNOWN_TOKEN, BuiltModel, Scratch, encoded_keys
from gputok.runtime.language import device
from gputok.spec import WordPieceModel
from gputok.stages import utf8
from gputok.stages.stream import Stream
from gputok.structures.key_index import MISSING
from gputok.structures.trie import Trie, build_trie


class WordPiece(NamedTuple):
    trie: Trie  # Root 0 starts a word. Root 1 continues one, and its keys have no prefix.
    unk_id: int
    max_chars: int

    @device
    def encode(self, stream: Stream, start: int, stop: int, scratch: Scratch, base: int) -> int:
        at, chars = start, 0
        while stop - start > self.max_chars and at < stop and chars <= self.max_chars:
            at, chars = at + utf8.char_size(stream.text[at]), chars + 1
        at, out = start, base
        while at < stop and chars <= self.max_chars:
            token, end = self.trie.longest_key(int(at > start), stream.text, at, stop)
            if token == MISSING:
                break
            at, out = end, scratch.push(out, token, end)
        return (out if at == stop else scratch.push(base, self.unk_id, stop)) - base


def build_wordpiece(model: WordPieceModel) -> BuiltModel:
    pieces, prefix = encoded_keys(model.vocab), model.continuing_subword_prefix.encode()
    continuing = {key[len(prefix) :]: index for key, index in pieces.items() if key.startswith(prefix)}
    unk_id = model.vocab.get(model.unk_token, NO_UNKNOWN_TOKEN)
    tables = WordPiece(build_trie(pieces, continuing), unk_id, model.max_input_chars_per_word)
    return BuiltModel(tables, pieces, can_fail=unk_id == NO_UNKNOWN_TOKEN)
