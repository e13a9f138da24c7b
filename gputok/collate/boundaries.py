"""Where a reader would cut a text: after a paragraph, a line, a sentence, a word or a character."""

import re
import unicodedata

_LONG_WORD = 24  # Characters. A word up to this long is kept whole, even if that leaves a chunk emptier.
_LONG_CLUSTER = 32  # Code points in what is shown as one character.
_JOINER = "\u200d"
# Skin tones, the tags of a flag, and Hangul's vowels and final consonants.
_EXTENDERS = re.compile("[\u200c\u200d\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f\u1160-\u11ff]")
_FLAG_LETTERS = "".join(map(chr, range(0x1F1E6, 0x1F200)))
_WORD_START, _NEXT_WORD = re.compile(r"(?<=\s)\S"), re.compile(r"\s*\S+(?=\s)")


def _last(ending: str) -> re.Pattern[str]:
    """Matches up to the last such ending that has a character after it."""
    return re.compile(rf".*(?:{ending})(?=.)", re.DOTALL)


_PARAGRAPH = _last(r"\n[^\S\n]*\n|[\f\u2029]")
_LINE = _last(r"\n|\r(?!\n)|\u2028")
_SENTENCE = _last(r"""[.!?…؟۔।]["'”’»)\]]*[^\S\r]|[。！？]["”」』）]*(?![。！？”」』）])""")
_WORD = _last(r"[^\S\r]|\S(?=\s)|[，、；]")


def best_cut(text: str, start: int, halfway: int, furthest: int) -> int:
    """The last boundary of the best kind from `halfway` to `furthest`. It is always after `start`."""
    halfway = max(halfway, start)
    for kind in (_PARAGRAPH, _LINE, _SENTENCE):
        # An ending's own characters may lie before `halfway`.
        if (found := kind.match(text, max(halfway - 4, start), furthest + 1)) and found.end() >= halfway:
            return found.end()
    found = _WORD.match(text, max(min(halfway, furthest - _LONG_WORD), start), furthest + 1)
    cut = found.end() if found else furthest
    places = range(cut, max(cut - _LONG_CLUSTER, start), -1)
    return next((at for at in places if _starts_character(text, start, at)), cut)


def word_start(text: str, start: int, earliest: int, end: int) -> int:
    """The first place in a chunk, from `earliest`, where a word begins, or else a character, or `end`."""
    if found := _WORD_START.search(text, earliest, min(earliest + _LONG_WORD, end)):
        return found.start()
    return next((at for at in range(earliest, end) if _starts_character(text, start, at)), end)


def word_end(text: str, start: int) -> int:
    """The end of the next word, or `start` if that is a long way off."""
    found = _NEXT_WORD.match(text, start, start + _LONG_WORD)
    return found.end() if found else start


def _starts_character(text: str, start: int, at: int) -> bool:
    """False inside what is shown as one: a letter with its marks, an emoji, a flag, or CR LF.

    A flag is two letters, so they are counted from `start`, where a character is known to begin.
    """
    before, char = text[at - 1], text[at]
    if char in _FLAG_LETTERS:
        run = text[start:at]
        return (len(run) - len(run.rstrip(_FLAG_LETTERS))) % 2 == 0
    is_extender = unicodedata.category(char)[0] == "M" or _EXTENDERS.match(char)
    return not (is_extender or before == _JOINER or before + char == "\r\n")
