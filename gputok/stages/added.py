"""Finds added tokens, leftmost and longest, and takes them out of the text.

    text    a  ␣  ␣  <  m  a  s  k  >  b
    marks      ADDED················        with `lstrip`; SKIP too, and START on the first
                     LITERAL········        EVENT on the first

The bytes stay where they are, and the model stage reads the id back from them. There are two
passes, before the normalisers and after.

Later stages change the spaces around a token, so in a stream with origins a pass notes each token's
extent at once. The origin of its EVENT byte becomes the index of that note.
"""

from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from gputok.runtime.language import I32, U8, atomic_add, device
from gputok.spec import AddedToken
from gputok.stages import utf8
from gputok.stages.stream import ADDED, EVENT, EXTENTS, NOTE_A, NOTE_B, SKIP, START, TRUSTED, Stream
from gputok.structures.char_table import CharTable, build_char_table, membership
from gputok.structures.key_index import MISSING
from gputok.structures.tensors import table
from gputok.structures.trie import Trie, build_trie
from gputok.unicode.tables import char_class

LITERAL, LATE = NOTE_A, NOTE_B  # LATE: found by the second pass.
MATCH_SPECIAL, SPLIT_SPECIAL, TRUST_SPECIAL = range(3)  # How a call treats special tokens.
# An extent: the origins of a token's first and last bytes, and the blanks at its start and end.
FIRST_ORIGIN, LAST_ORIGIN, START_TRIM, END_TRIM, EXTENT_WORDS = range(5)
_SPECIAL, _SINGLE_WORD, _LSTRIP, _RSTRIP = 1, 2, 4, 8
_SPACE, _WORD = 1, 2
_BYTE_CHAR_SPACE = 0x120
Matched = list[tuple[str, AddedToken]]  # Added tokens, each with the text that it matches.


class Extents(NamedTuple):
    """A run that has as many added tokens as `capacity` has lost some, and must not locate them."""

    cells: I32  # [token, EXTENT_WORDS]
    capacity: int


class Search(Protocol):
    def next_candidate(self, stream: Stream, at: int, stop: int) -> int:
        """A back end's way to the next byte that may start a token."""


class AddedTokens(NamedTuple):
    trie: Trie  # A root for each pass. Values index `ids` and `flags`.
    ids: I32
    flags: I32
    kinds: CharTable  # _SPACE, _WORD or 0.

    @device
    def id_at(self, stream: Stream, at: int) -> int:
        """The id of the token whose EVENT is at `at`."""
        end = at + 1
        while stream.marks[end] & (ADDED | LITERAL | EVENT) == ADDED | LITERAL:
            end += 1
        return self.ids[self.trie.longest_key(int(stream.marks[at] & LATE != 0), stream.text, at, end)[0]]

    @device
    def kind_at(self, stream: Stream, at: int, own: int) -> int:
        """The kind of the character that holds a byte, if the pass marking `own` can see it."""
        if _is_hidden(stream, at, own):
            return 0
        return self.kinds.get(utf8.decode(stream.text, utf8.char_start(stream.text, at))[0])

    @device
    def skip_spaces(self, stream: Stream, at: int, own: int) -> int:
        while self.kind_at(stream, at, own) == _SPACE:
            at += 1
        return at

    @device
    def trims(self, text: U8, start: int, end: int) -> tuple[int, int]:
        """How many characters a post-processor would trim from the start, and from the end."""
        return self.count_blanks(text, start, end, 1), self.count_blanks(text, end - 1, start - 1, -1)

    @device
    def count_blanks(self, text: U8, at: int, stop: int, step: int) -> int:
        count = 0
        while at != stop:
            if not utf8.is_continuation(text[at]):
                code = utf8.decode(text, at)[0]
                if code != _BYTE_CHAR_SPACE and self.kinds.get(code) != _SPACE:
                    break
                count += 1
            at += step
        return count


@device
def _is_hidden(stream: Stream, at: int, own: int) -> bool:
    """Whether a byte was taken out of the text before this pass, whose own mark is `own`, began."""
    return stream.marks[at] & (SKIP | own) == SKIP


class Finder(NamedTuple):
    """One pass."""

    tokens: AddedTokens
    first_bytes: U8  # 1 for each byte that starts a token.
    inner_pairs: U8  # A bit for each two bytes that stand side by side in a token.
    late: int
    strips: int

    @device
    def own_mark(self) -> int:
        return LATE if self.late else ADDED

    @device
    def match_at(self, stream: Stream, at: int) -> tuple[int, int]:
        """The index and end of the longest token that starts at `at`, or MISSING."""
        found, end, node = MISSING, at, self.tokens.trie.root(self.late)
        while node != MISSING and not _is_hidden(stream, at, self.own_mark()):
            node, token = self.tokens.trie.step(node, stream.text[at])
            at += 1
            if token != MISSING:
                found, end = token, at
        return found, end

    @device
    def restarts(self, stream: Stream, at: int) -> bool:
        """Whether a search may begin here: no token can match, or strip spaces, across this place."""
        pair = stream.text[at - 1] << 8 | stream.text[at]
        if self.inner_pairs[pair >> 3] >> (pair & 7) & 1:
            return False
        return not (self.strips and self.touches_space(stream, at))

    @device
    def touches_space(self, stream: Stream, at: int) -> bool:
        before = self.tokens.kind_at(stream, at - 1, self.own_mark())
        return (before | self.tokens.kind_at(stream, at, self.own_mark())) & _SPACE != 0

    @device
    def accepts(self, stream: Stream, token: int, start: int, end: int, mode: int) -> bool:
        flags = self.tokens.flags[token]
        if flags & _SPECIAL and mode != MATCH_SPECIAL:
            last = stream.marks[utf8.char_start(stream.text, end - 1)]
            if mode == SPLIT_SPECIAL or not last & TRUSTED:
                return False
        if not flags & _SINGLE_WORD:
            return True
        before = self.tokens.kind_at(stream, start - 1, self.own_mark())
        return (before | self.tokens.kind_at(stream, end, self.own_mark())) & _WORD == 0

    @device
    def claim(self, stream: Stream, start: int, end: int, extra: int) -> None:
        for at in range(start, end):
            kept = stream.marks[at] & ~(LITERAL | LATE)
            stream.marks[at] = kept | SKIP | ADDED | self.own_mark() | extra

    @device
    def note_extent(self, stream: Stream, extents: Extents, event: int, start: int, end: int) -> None:
        number = min(atomic_add(stream.state, EXTENTS, 1), extents.capacity - 1)
        cells, row = extents.cells, EXTENT_WORDS * number
        if number < extents.capacity - 1:
            cells[row + FIRST_ORIGIN], cells[row + LAST_ORIGIN] = stream.origin[start], stream.origin[end - 1]
            cells[row + START_TRIM], cells[row + END_TRIM] = self.tokens.trims(stream.text, start, end)
        stream.origin[event] = number


@device
def take_tokens(
    finder: Finder, search: Search, stream: Stream, extents: Extents, mode: int, at: int, stop: int
) -> None:
    """Takes every token out of the text from one restart, `at`, to another."""
    tokens, own = finder.tokens, finder.own_mark()
    literal_end = taken = at  # The last token's own end, and its end with stripped spaces.
    while True:
        start = search.next_candidate(stream, at, stop)
        if start >= stop:
            break
        token, at = finder.match_at(stream, start)
        if token == MISSING:
            at = start + 1
            continue
        if not finder.accepts(stream, token, start, at, mode):
            continue
        first, flags = start, tokens.flags[token]
        if flags & _LSTRIP:
            if at <= taken:
                continue
            while first > taken and tokens.kind_at(stream, first - 1, own) == _SPACE:
                first -= 1
        finder.claim(stream, literal_end, min(taken, start), 0)
        finder.claim(stream, first, start, 0)
        finder.claim(stream, start, at, LITERAL)
        stream.marks[first] |= START
        stream.marks[start] |= EVENT
        if flags & _LSTRIP:  # Its extent leaves out the spaces that the last token took.
            first = max(first, taken)
        literal_end = at
        taken = tokens.skip_spaces(stream, max(at, taken), own) if flags & _RSTRIP else at
        if stream.has_origins:
            finder.note_extent(stream, extents, start, first, taken)
    finder.claim(stream, literal_end, taken, 0)


def build_added(early: Matched, late: Matched) -> tuple[AddedTokens, Finder | None, Finder | None]:
    """The tokens and their two passes, from the text that each token matches."""
    every = [token for _, token in (*early, *late)]
    flags = [
        _SPECIAL * t.special | _SINGLE_WORD * t.single_word | _LSTRIP * t.lstrip | _RSTRIP * t.rstrip
        for t in every
    ]
    roots = [
        {text.encode(): first + k for k, (text, _) in enumerate(group) if text}
        for first, group in ((0, early), (len(early), late))
    ]
    kinds = _SPACE * membership(char_class("White_Space")) + _WORD * membership(char_class("rust word"))
    tokens = AddedTokens(
        build_trie(*roots), table([t.id for t in every]), table(flags), build_char_table(kinds)
    )

    def finder(is_late: int) -> Finder | None:
        keys = roots[is_late]
        if not keys:
            return None
        strips = any(flags[index] & (_LSTRIP | _RSTRIP) for index in keys.values())
        first_bytes, inner_pairs = np.zeros(1 << 8, bool), np.zeros(1 << 16, bool)
        first_bytes[[key[0] for key in keys]] = True
        inner_pairs[list({a << 8 | b for key in keys for a, b in pairwise(key)})] = True
        bitmap = np.packbits(inner_pairs, bitorder="little")
        return Finder(tokens, table(first_bytes, np.uint8), table(bitmap, np.uint8), is_late, strips)

    return tokens, finder(0), finder(1)
