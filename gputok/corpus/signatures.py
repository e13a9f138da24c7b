"""Tells when a file that should hold UTF-8 text holds something else."""

import re

from gputok.corpus.kinds import InputFile
from gputok.corpus.records import wrong_kind

_NOT_UTF_8 = "Save it as UTF-8"
_SIGNATURES = {
    rb"\x1f\x8b": "it is compressed with gzip. Add .gz to its name, or unpack it",
    rb"\x28\xb5\x2f\xfd": "it is compressed with zstd. Add .zst to its name, or unpack it",
    rb"\xfd7zXZ\0": "it is compressed with xz. Add .xz to its name, or unpack it",
    rb"BZh\d1AY&SY": "it is compressed with bzip2. Add .bz2 to its name, or unpack it",
    rb"\x04\x22\x4d\x18|7z\xbc\xaf|Rar!\x1a|.{257}ustar *\0": "it is an archive. Unpack it",
    rb"PK\x03\x04": "it is a zip archive or an Office file. Unpack it, or export it as text",
    rb"PAR1\x15": "it is a Parquet file. End its name in .parquet",
    rb"ARROW1\0|\xff{4}..\0\0": "it is an Arrow file. End its name in .arrow",
    rb"%PDF-\d": "it is a PDF file. Extract its text",
    rb"version https://git-lfs\S+\s+oid ": "it is a Git LFS pointer, not the file. Run `git lfs pull`",
    rb"\xff\xfe\0\0|\0\0\xfe\xff|(..\0\0){4}|(\0\0..){4}": f"it is UTF-32, or binary. {_NOT_UTF_8}",
    rb"\xff\xfe|\xfe\xff": f"it is UTF-16. {_NOT_UTF_8}",
}


def check_is_text(file: InputFile, head: bytes, has_records: bool) -> None:
    """`head` is the start of the file, unpacked. A file with no records is itself one, and can be bad."""
    for signature, problem in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise wrong_kind(file.path, problem)
    if _is_unmarked_utf16(head):
        raise wrong_kind(file.path, f"it has a NUL in every other byte, as UTF-16 does. {_NOT_UTF_8}")
    if has_records and (line := _first_line_in_another_encoding(head)):
        raise wrong_kind(
            f"{file.path}, line {line}",
            f"it is not valid UTF-8, and seems to be in another encoding, such as Windows-1252. {_NOT_UTF_8}",
        )


def _is_unmarked_utf16(head: bytes) -> bool:
    """Each ASCII character has a NUL, always on the same side, and is valid UTF-8 as it stands."""
    fewer, more = sorted((head[::2].count(0), head[1::2].count(0)))
    return more >= max(4, len(head) // 50, 20 * fewer)


def _first_line_in_another_encoding(head: bytes) -> int | None:
    """In a damaged UTF-8 file, few lines are invalid. In another encoding, nearly all that are not ASCII."""
    lines = [] if head.isascii() else head.splitlines()
    invalid = [k for k, line in enumerate(lines, 1) if line.decode(errors="ignore").encode() != line]
    valid = sum(not line.isascii() for line in lines) - len(invalid)
    return invalid[0] if len(invalid) >= max(3, len(lines) // 10, 10 * valid) else None
