"""Where in the stream each token came from. Only an aligned run keeps this.

A span is a token's first byte and its end, and then the counts of blanks at its start and at its
end that a post-processor would trim. The counts are BY_ID where they depend on the token alone.
"""

from typing import NamedTuple

from gputok.models.model import Scratch
from gputok.runtime.language import I32, device
from gputok.stages.added import AddedTokens
from gputok.stages.stream import Stream

SPAN_START, SPAN_END, LEADING, TRAILING, SPAN_WORDS = range(5)
BY_ID = -1


class Spans(NamedTuple):
    rows: I32  # [token, SPAN_WORDS]
    added: AddedTokens
    # The string of Unigram's unknown token is the text that it matched, blanks and all. For other
    # models this is MISSING.
    verbatim_id: int

    @device
    def note(self, stream: Stream, index: int, token: int, start: int, end: int) -> None:
        leading = trailing = BY_ID
        if token == self.verbatim_id:
            leading, trailing = self.added.trims(stream.text, start, end)
        row = SPAN_WORDS * index
        self.rows[row + SPAN_START], self.rows[row + SPAN_END] = start, end
        self.rows[row + LEADING], self.rows[row + TRAILING] = leading, trailing

    @device
    def note_added(self, stream: Stream, index: int, event: int) -> None:
        """The origin of an added token's EVENT byte leads to its extent, which says the rest."""
        self.note(stream, index, self.verbatim_id - 1, event, event + 1)

    @device
    def note_piece(
        self, stream: Stream, index: int, start: int, scratch: Scratch, base: int, count: int
    ) -> None:
        """Notes the tokens that a model has left in `scratch`. Those that end together share a span."""
        for cell in range(base, base + count):
            if cell > base and scratch.ends[cell] != scratch.ends[cell - 1]:
                start = scratch.ends[cell - 1]
            self.note(stream, index + cell - base, scratch.ids[cell], start, scratch.ends[cell])
