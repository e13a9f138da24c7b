"""Writes each byte as a printable character. Byte-level BPE skips this, and reads the bytes."""

from typing import NamedTuple

import numpy as np

from gputok.runtime.language import I32, device
from gputok.stages import utf8
from gputok.stages.quick_check import ALWAYS_CHANGES, TOP, QuickCheck, build_quick_check
from gputok.stages.rewrite import Job
from gputok.stages.stream import START, Stream
from gputok.structures.tensors import table
from gputok.unicode.byte_chars import BYTE_CHARS
from gputok.unicode.charset import CODE_POINTS


class ByteCharMap(NamedTuple):
    codes: I32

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

    def quick_check(self) -> QuickCheck:
        tolerances = np.where(np.arange(CODE_POINTS) < 0x80, TOP, ALWAYS_CHANGES)
        return build_quick_check(tolerances, replacements=dict(enumerate(BYTE_CHARS)))


def build_byte_char_map() -> ByteCharMap:
    return ByteCharMap(table([ord(char) for char in BYTE_CHARS]))
