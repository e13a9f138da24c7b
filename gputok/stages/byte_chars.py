"""Writes each byte as a printable character. Byte-level BPE skips this, and reads the bytes."""

from typing import NamedTuple

from gputok.runtime.language import I32, U8, device
from gputok.stages import utf8
from gputok.stages.rewrite import Job, build_ascii_map
from gputok.stages.stream import START, Stream
from gputok.structures.tensors import table
from gputok.unicode.byte_chars import BYTE_CHARS


class ByteCharMap(NamedTuple):
    codes: I32
    ascii_map: U8

    @device
    def restarts(self, source: Stream, at: int) -> bool:
        return True

    @device
    def rewrite(self, job: Job, at: int, stop: int, out: int) -> tuple[int, int]:
        mark, end = job.source.inherited(at), at + utf8.char_size(job.source.text[at])
        for byte in range(at, end):
            word, size = utf8.encode(self.codes[job.source.text[byte]])
            out, mark = job.put(out, word, size, mark, at), mark & ~START
        return end, out


def build_byte_char_map() -> ByteCharMap:
    return ByteCharMap(
        table([ord(char) for char in BYTE_CHARS]), build_ascii_map(dict(enumerate(BYTE_CHARS)))
    )
