"""A decoder's steps on tokens that no table can hold, because an earlier step made them.

Such a token is a run of byte tokens, or a whole row after `Fuse`. `decoders/steps.py` says what each
step means. Here an edit is a NamedTuple whose `write(job, token, out)` gives one token's new bytes, and
returns their end. An `EditJob` runs it twice: first to count, and then to write.
"""

from typing import NamedTuple, Protocol

import numpy as np

from gputok.runtime.language import I16, I64, U8, device
from gputok.stages import utf8
from gputok.structures.tensors import byte_table, table
from gputok.unicode.byte_chars import BYTE_CHARS

_SPACE, _CLOSING, _PLUS = b" >+"
BYTE_TOKEN_SIZE = len("<0x0A>")


class Edit(Protocol):
    def write(self, job: "EditJob", token: int, out: int) -> int: ...


class Needle(NamedTuple):
    """Some bytes to look for, or to write."""

    data: U8
    size: int

    @device
    def is_at(self, text: U8, at: int, stop: int) -> bool:
        if at + self.size > stop:
            return False
        for k in range(self.size):
            if text[at + k] != self.data[k]:
                return False
        return True


def needle(data: bytes) -> Needle:
    return Needle(byte_table(data), len(data))


class EditJob(NamedTuple):
    edit: Edit
    data: U8
    offsets: I64  # Of each token in `data`.
    opens_row: U8  # For each token, and set for the one after the last.
    new_data: U8
    new_offsets: I64  # Counting leaves each token's size here, after a zero.
    origins: I64  # If `has_origins`: for each new byte, the place in `data` that it stands for.
    writes: int
    has_origins: int

    @device
    def run(self, token: int) -> None:
        end = self.edit.write(self, token, self.new_offsets[token] if self.writes else 0)
        if not self.writes:
            self.new_offsets[token + 1] = end

    @device
    def bounds(self, token: int) -> tuple[int, int]:
        return self.offsets[token], self.offsets[token + 1]

    @device
    def put(self, out: int, byte: int, origin: int) -> int:
        if self.writes:
            self.new_data[out] = byte
            if self.has_origins:
                self.origins[out] = origin
        return out + 1

    @device
    def copy(self, out: int, start: int, stop: int) -> int:
        for at in range(start, stop):
            out = self.put(out, self.data[at], at)
        return out


class ReplaceString(NamedTuple):
    """As `str.replace`. In the first token or in the last, the string may be removed instead."""

    old: Needle
    new: Needle
    removes_in_first: int
    removes_in_last: int

    @device
    def write(self, job: EditJob, token: int, out: int) -> int:
        at, stop = job.bounds(token)
        is_first, is_last = job.opens_row[token], job.opens_row[token + 1]
        size = 0 if (self.removes_in_first & is_first) | (self.removes_in_last & is_last) else self.new.size
        while at <= stop:
            # An empty string is found before each character, and at the end.
            if self.old.is_at(job.data, at, stop) and (at == stop or not utf8.is_continuation(job.data[at])):
                for k in range(size):
                    out = job.put(out, self.new.data[k], min(at, stop - 1))
                if self.old.size:
                    at += self.old.size
                    continue
            at, out = at + 1, job.copy(out, at, min(at + 1, stop))
        return out


class SpaceWords(NamedTuple):
    """Each token but the first loses the prefix that continues a word, or else gains a space."""

    prefix: Needle

    @device
    def write(self, job: EditJob, token: int, out: int) -> int:
        at, stop = job.bounds(token)
        if job.opens_row[token]:
            return job.copy(out, at, stop)
        if self.prefix.is_at(job.data, at, stop):
            return job.copy(out, at + self.prefix.size, stop)
        return job.copy(job.put(out, _SPACE, min(at, stop - 1)), at, stop)


class StripEnds(NamedTuple):
    char: Needle
    left: int  # How many at most.
    right: int

    @device
    def write(self, job: EditJob, token: int, out: int) -> int:
        (start, stop), size = job.bounds(token), self.char.size
        at, end, left, right = start, stop, self.left, self.right
        while left and self.char.is_at(job.data, at, stop):
            at, left = at + size, left - 1
        while right and end - size >= start and self.char.is_at(job.data, end - size, stop):
            end, right = end - size, right - 1
        return job.copy(out, at, end)


class EmptyRepeats(NamedTuple):
    """A token that equals the one before it in its row gives nothing."""

    unused: int = 0  # A kernel's argument needs a field.

    @device
    def write(self, job: EditJob, token: int, out: int) -> int:
        start, stop = job.bounds(token)
        if job.opens_row[token] or start - job.offsets[token - 1] != stop - start:
            return job.copy(out, start, stop)
        for at in range(start, stop):
            if job.data[at] != job.data[at - (stop - start)]:
                return job.copy(out, start, stop)
        return out


class ReadByteChars(NamedTuple):
    """A token that is spelt as GPT-2 spells bytes becomes those bytes."""

    values: I16  # By code point, up to `codes`: its byte, or -1.
    codes: int

    @device
    def write(self, job: EditJob, token: int, out: int) -> int:
        start, stop = job.bounds(token)
        for at in range(start, stop):
            if not utf8.is_continuation(job.data[at]) and self._value(job.data, at) < 0:
                return job.copy(out, start, stop)
        for at in range(start, stop):
            if not utf8.is_continuation(job.data[at]):
                out = job.put(out, self._value(job.data, at), at)
        return out

    @device
    def _value(self, data: U8, at: int) -> int:
        code = data[at]
        if code >= 0xE0:  # They all have one byte or two.
            return -1
        if code >= 0x80:
            code = ((code & 0x1F) << 6) | (data[at + 1] & 0x3F)
        return self.values[code] if code < self.codes else -1


def build_read_byte_chars() -> ReadByteChars:
    values = [BYTE_CHARS.find(chr(code)) for code in range(ord(max(BYTE_CHARS)) + 1)]
    return ReadByteChars(table(values, np.int16), len(values))


class ReadByteTokens(NamedTuple):
    """A token such as <0x0A> becomes its byte. The reference also reads <0x+A> that way."""

    opening: Needle
    digits: I16  # By byte: its value as a hexadecimal digit, or -1.

    @device
    def write(self, job: EditJob, token: int, out: int) -> int:
        at, stop = job.bounds(token)
        data = job.data
        if stop - at == BYTE_TOKEN_SIZE and self.opening.is_at(data, at, stop) and data[at + 5] == _CLOSING:
            high, low = (0 if data[at + 3] == _PLUS else self.digits[data[at + 3]]), self.digits[data[at + 4]]
            if high >= 0 and low >= 0:
                return job.put(out, 16 * high + low, at)
        return job.copy(out, at, stop)


def build_read_byte_tokens() -> ReadByteTokens:
    digits = [b"0123456789abcdef".find(bytes([byte]).lower()) for byte in range(256)]
    return ReadByteTokens(needle(b"<0x"), table(digits, np.int16))
