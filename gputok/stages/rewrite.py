"""What every stage that changes the text has in common: it is a `Rule`, which writes through a `Job`."""

from typing import Protocol

from gputok.runtime.language import U8, device
from gputok.stages import utf8
from gputok.stages.quick_check import QuickCheck
from gputok.stages.stream import NOTE_A, SKIP, START, Stream

INSERTED = NOTE_A  # On each character but the first of what one character or key became.


class Job(Protocol):
    """What a rule writes with. Each back end has its own."""

    @property
    def source(self) -> Stream: ...

    @property
    def target(self) -> Stream: ...

    @property
    def limit(self) -> int:
        """Output from here on is counted, but not written."""

    def put(self, out: int, word: int, size: int, mark: int, origin: int) -> int:
        """Writes up to four bytes that come from the source's byte at `origin`. Returns their end."""

    def note_lag(self) -> None:
        """Says that the origins of a piece lag behind, so that the rule takes all the rest of it."""


class Rule(Protocol):
    """A NamedTuple of tables. A back end may divide the text at any restarts, a part to a thread."""

    def restarts(self, source: Stream, at: int) -> bool:
        """Whether work can begin at this character, in the middle of a piece."""

    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        """Writes what some text from `at` on becomes, and returns the new `at` and `out`."""

    def quick_check(self) -> QuickCheck:
        """What it leaves unchanged. This one runs on the host."""


@device
def put_char(job: Job, out: int, at: int, mark: int, origin: int) -> int:
    """Copies a character of the source."""
    word, size = utf8.char_word(job.source.text, at)
    return job.put(out, word, size, mark, origin)


@device
def put_text(job: Job, out: int, text: U8, start: int, stop: int, mark: int, origin: int) -> int:
    """Writes characters that all stand for one of the source."""
    if out >= job.limit:
        return out + stop - start
    while start < stop:
        word, size = utf8.char_word(text, start)
        out = job.put(out, word, size, mark, origin)
        start, mark = start + size, mark & ~START | INSERTED
    return out


@device
def is_restart(rule: Rule, source: Stream, at: int) -> bool:
    if source.marks[at] & SKIP or source.opens_piece(at):
        return True
    return not utf8.is_continuation(source.text[at]) and rule.restarts(source, at)


@device
def next_restart(rule: Rule, source: Stream, at: int, stop: int) -> int:
    while at < stop and not is_restart(rule, source, at):
        at += 1
    return at


@device
def run_rule(rule: Rule, job: Job, at: int, end: int, out: int) -> tuple[int, int]:
    """From one restart to another."""
    source = job.source
    while at < end:
        if source.marks[at] & SKIP:
            at, out = at + 1, job.put(out, source.text[at], 1, source.marks[at], at)
        else:
            at, out = rule.rewrite(job, at, end, out)
    return at, out
