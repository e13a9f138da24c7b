"""GPT-2's spelling of bytes: printable ones stand for themselves, the rest move up past 255."""

import codecs

_printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_spare = iter(range(0x100, 0x200))
BYTE_CHARS = "".join(chr(byte if byte in _printable else next(_spare)) for byte in range(256))
_BYTES = {ord(char): byte for byte, char in enumerate(BYTE_CHARS)}


def bytes_to_chars(data: bytes) -> str:
    return codecs.charmap_decode(data, "strict", BYTE_CHARS)[0]


def chars_to_bytes(token: str) -> bytes | None:
    """The bytes that a token spells, or None if it has other characters."""
    try:
        return codecs.charmap_encode(token, "strict", _BYTES)[0]
    except UnicodeEncodeError:
        return None
