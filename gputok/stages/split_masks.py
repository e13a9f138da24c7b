"""Splits by a pattern of the usual shape (see `patterns/shapes.py`), on masks of 64 bytes. For the CPU.

    text         S  a  y  ␣  h  i  !  !  ␣  ␣  x
    letters      1  1  1  0  1  1  0  0  0  0  1
    spaces       0  0  0  1  0  0  0  0  1  1  0
    run starts   1  0  0  1  1  0  1  0  1  0  1      where a class begins
    pieces       1  0  0  1  0  0  1  0  1  1  0      the last space is lent to the word after it

Every byte of a character has that character's class. What depends on later text is found first, going
backward over the blocks, and the rest going forward. A *wall* is where an earlier stage began a piece:
nothing is seen across it.
"""

import functools
from typing import NamedTuple

import numpy as np

from gputok.patterns.shapes import Shape
from gputok.runtime.language import (
    BLOCK,
    I64,
    LANES,
    U8,
    block_between,
    block_has,
    device,
    lanes_of,
    load_lanes,
    low_bits,
    lowest_bit,
    outlined,
    shift_right,
    store_lanes,
    translate,
    without_lowest_bit,
    wrapping_add,
)
from gputok.stages.stream import SKIP, START, Stream
from gputok.structures.char_table import Utf8Table, build_utf8_table, membership
from gputok.structures.key_index import MISSING
from gputok.structures.tensors import table
from gputok.structures.trie import Trie, build_trie

_UPPER, _LOWER, _PREFIX, _NUMBER, _PUNCTUATION, _SPACE, _NEWLINE, _APART = (1 << bit for bit in range(8))
_LETTER = _UPPER | _LOWER
_APOSTROPHE, _BLANK, _NO_BYTE = ord("'"), ord(" "), 0xFE
# What the backward pass leaves for each block: the bytes that are text; the walls; the spaces that reach
# a newline; the last character of a run, where it parts from the run; and the capitals that end a word.
_TEXT, _WALLS, _TO_NEWLINE, _PARTED, _LAST_CAPITALS, NOTES = range(6)


@device
def _after(mask: int, before: int) -> int:
    """The bytes that follow one of a mask. `before` is the same mask for the block before."""
    return (mask << 1) | shift_right(before, BLOCK - 1)


@device
def _ahead_of(mask: int, following: int) -> int:
    """The bytes that come just before one of a mask. `following` is that mask for the next block."""
    return shift_right(mask, 1) | (following << (BLOCK - 1))


@device
def _run_on(seeds: int, through: int, before: int) -> int:
    """The seeds, and the bytes of `through` that run on from them. A carry runs along each run."""
    entered = _after(seeds, before) & through
    return seeds | entered | ((wrapping_add(entered, through) ^ through) & through)


@device
def _run_back(seeds: int, through: int, following: int) -> int:
    """The same toward the start. No carry runs that way, so the steps double."""
    seeds |= (following << (BLOCK - 1)) & through
    for step in (1, 2, 4, 8, 16, 32):
        seeds |= shift_right(seeds, step) & through
        through &= shift_right(through, step)
    return seeds


class _Block(NamedTuple):
    """The masks that the forward pass needs of the block before."""

    letters: int  # Those in words.
    small: int  # The end of a word, from its first small letter on.
    ascii_word: int
    signs: int  # Punctuation, with any marks that it has taken.
    in_run: int  # Those that are sure to be in a match of punctuation, and not a prefix.
    tail: int
    spaces: int  # But for a tail's.
    to_newline: int
    blanks: int
    numbers: int
    others: int
    lent: int  # A character that starts a piece, and may be a word's prefix.
    ascii_signs: int  # Those that start a piece.
    contracted: int
    spilt: int  # The part of a contraction that lies in the next block.
    digits: int  # In the last number's last piece.


class MaskSplitter(NamedTuple):
    ascii_classes: U8
    classes: Utf8Table
    contractions: Trie
    contractions_are_suffixes: int
    digits: int
    numbers_take_blank: int
    numbers_are_apart: int
    has_apart: int
    has_cases: int
    has_tail: int
    tail_byte: int  # The one that a tail may hold beside newlines.
    keeps_last_spaces: int
    has_ascii_words: int

    @device
    def mark(self, stream: Stream, classes: U8, notes: I64) -> None:
        self.classify(stream, classes)
        self.look_ahead(stream, classes, notes)
        last = _Block(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
        for block in range(0, stream.length(), BLOCK):
            starts, last = self.starts_in(stream, classes, notes, block, last)
            for lane in range(0, BLOCK, LANES):
                marks = load_lanes(stream.marks, block + lane)
                store_lanes(stream.marks, block + lane, marks | (lanes_of(starts >> lane) & START))

    @outlined
    def classify(self, stream: Stream, classes: U8) -> None:
        text, length = stream.text, stream.length()
        for at in range(0, (length + BLOCK - 1) & -BLOCK, LANES):
            store_lanes(classes, at, translate(self.ascii_classes, load_lanes(text, at)))
        for block in range(0, length, BLOCK):
            leads = block_between(text, block, 0xC2, 0xF4) & low_bits(length - block)
            while leads:
                at, leads = block + lowest_bit(leads), without_lowest_bit(leads)
                kind, last = self.classes.at(text, at), at + 1 + (text[at] >= 0xE0) + (text[at] >= 0xF0)
                classes[at] = classes[at + 1] = classes[last - 1] = classes[last] = kind

    @outlined
    def look_ahead(self, stream: Stream, classes: U8, notes: I64) -> None:
        """Each `next_` is a mask of the block that follows."""
        next_open = next_solid = next_letters = next_inner = next_to_newline = next_parted = next_capitals = 0
        for block in range((stream.length() - 1) & -BLOCK, -1, -BLOCK):
            text = ~block_has(stream.marks, block, SKIP) & low_bits(stream.length() - block)
            walls = block_has(stream.marks, block, START) | self.class_walls(classes, block)
            is_open, inner = text & ~walls, block_between(stream.text, block, 0x80, 0xBF)
            goes_on = _ahead_of(is_open, next_open)
            spaces, letters = (
                block_has(classes, block, _SPACE) & text,
                block_has(classes, block, _LETTER) & text,
            )
            before_letter = _ahead_of(letters, next_letters) & goes_on

            seeds = block_has(classes, block, _NEWLINE) | (~goes_on if self.keeps_last_spaces else 0)
            to_newline = _run_back(seeds & spaces, spaces & goes_on, next_to_newline)
            others = text & ~block_has(classes, block, _LETTER | _NUMBER | _PUNCTUATION | _SPACE)
            parted = (spaces & _ahead_of(~spaces, next_solid) & goes_on) | (others & before_letter)
            if (inner != 0) | (next_inner & 1 != 0):
                parted = _run_back(parted, _ahead_of(inner, next_inner), next_parted)
            capitals = 0
            if self.has_cases:
                capitals = letters & ~block_has(classes, block, _LOWER)
                capitals = _run_back(capitals & ~before_letter, capitals & goes_on, next_capitals)

            note = NOTES * (block >> 6)
            notes[note + _TEXT], notes[note + _WALLS], notes[note + _TO_NEWLINE] = text, walls, to_newline
            notes[note + _PARTED], notes[note + _LAST_CAPITALS] = parted & ~inner, capitals
            next_open, next_solid, next_letters, next_inner = is_open, ~spaces, letters, inner
            next_to_newline, next_parted, next_capitals = to_newline, parted, capitals

    @device
    def class_walls(self, classes: U8, block: int) -> int:
        """Where the runs that earlier Splits would have set apart begin and end."""
        walls, before = 0, classes[max(block - 1, 0)]
        if self.has_apart:
            apart = block_has(classes, block, _APART)
            walls = apart ^ ((apart << 1) | (before & _APART != 0))
        if self.numbers_are_apart:
            numbers = block_has(classes, block, _NUMBER)
            walls |= numbers ^ ((numbers << 1) | (before & _NUMBER != 0))
        return walls

    @device
    def starts_in(
        self, stream: Stream, classes: U8, notes: I64, block: int, last: _Block
    ) -> tuple[int, _Block]:
        note = NOTES * (block >> 6)
        text, inner = notes[note + _TEXT], block_between(stream.text, block, 0x80, 0xBF)
        is_open, chars = text & ~notes[note + _WALLS], text & ~inner
        letters = block_has(classes, block, _LETTER) & text
        blanks = block_between(stream.text, block, _BLANK, _BLANK) & text
        after_blank = _after(blanks, last.blanks) & is_open

        signs, in_run, tail = self.signs_and_tail(
            stream, classes, block, text, is_open, letters, after_blank, last
        )
        starts = signs & ~(_after(signs, last.signs) & is_open) & ~after_blank

        spaces, to_newline = block_has(classes, block, _SPACE) & text & ~tail, notes[note + _TO_NEWLINE]
        starts |= spaces & ~(_after(spaces, last.spaces) & is_open)
        starts |= (spaces & _after(to_newline, last.to_newline) | notes[note + _PARTED]) & ~to_newline

        numbers = block_has(classes, block, _NUMBER) & text
        firsts = numbers & ~(_after(numbers, last.numbers) & is_open)
        groups, digits = self.digit_groups(numbers, chars, firsts, last.digits)
        starts |= groups | (firsts & ~after_blank if self.numbers_take_blank else firsts)

        others = text & ~block_has(classes, block, _LETTER | _NUMBER | _PUNCTUATION | _SPACE)
        starts = (starts | (others & ~(_after(others, last.others) & is_open))) & chars

        letters &= ~signs
        contracted, spilt, apostrophes = self.find_contractions(stream, block, starts, letters, is_open, last)
        starts &= ~apostrophes if self.contractions_are_suffixes else -1
        letters &= ~contracted
        lent = _run_on(starts & block_has(classes, block, _PREFIX), inner, last.lent)
        in_word = letters & _after(letters, last.letters) & is_open
        word_starts = letters & ~in_word & ~(_after(lent, last.lent) & is_open)

        small = ascii_word = ascii_signs = 0
        if self.has_cases:
            lower, capitals = letters & block_has(classes, block, _LOWER), notes[note + _LAST_CAPITALS]
            small = _run_on(lower & ~block_has(classes, block, _UPPER), lower & is_open, last.small)
            after_lower = _after(lower, -(classes[max(block - 1, 0)] & _LOWER))
            word_starts |= in_word & ~lower & (_after(small, last.small) | (capitals & after_lower))
        if self.has_ascii_words:
            is_ascii = ~block_has(stream.text, block, 0x80)
            ascii_signs, plain = starts & signs & is_ascii, letters & is_ascii & is_open
            ascii_word = _run_on(plain & _after(ascii_signs, last.ascii_signs), plain, last.ascii_word)
            word_starts = (word_starts | (letters & _after(ascii_word, last.ascii_word))) & ~ascii_word
        state = _Block(
            letters,
            small,
            ascii_word,
            signs,
            in_run,
            tail,
            spaces,
            to_newline,
            blanks,
            numbers,
            others,
            lent,
            ascii_signs,
            contracted,
            spilt,
            digits,
        )
        return (starts | word_starts | notes[note + _WALLS]) & chars, state

    @device
    def signs_and_tail(
        self,
        stream: Stream,
        classes: U8,
        block: int,
        text: int,
        is_open: int,
        letters: int,
        after_blank: int,
        last: _Block,
    ) -> tuple[int, int, int]:
        """The masks `signs`, `in_run` and `tail`.

        A lone sign before a mark is a word's prefix, but a run takes the mark. A tail may take a sign,
        which can change what follows, so the two are worked out in turn until they agree.
        """
        punctuation, taken = block_has(classes, block, _PUNCTUATION) & text, 0
        chars = ~block_between(stream.text, block, 0x80, 0xBF)
        extras = block_between(stream.text, block, self.tail_byte, self.tail_byte) & is_open
        newlines = block_has(classes, block, _NEWLINE) & is_open if self.has_tail else 0
        while True:
            signs = punctuation & ~letters & ~taken
            in_run = signs & chars & (after_blank | (_after(signs, last.signs) & is_open))
            in_run = _run_on(in_run, punctuation & is_open & ~taken, last.in_run)
            signs |= in_run
            tail = _run_on(newlines & _after(signs, last.signs), newlines | extras, last.tail)
            if tail & extras == taken:
                return signs, in_run, tail
            taken = tail & extras

    @device
    def digit_groups(self, numbers: int, chars: int, firsts: int, count: int) -> tuple[int, int]:
        """Where a number's later pieces start; and, if it reaches the block's end, the digits in its last."""
        if self.digits <= 1:
            return numbers if self.digits else 0, 0
        later, groups = numbers & ~firsts, 0
        is_long = later & (later >> 1) & (later >> 2) if self.digits >= 3 else later
        digits = numbers & chars if (is_long | (later & 1) != 0) | (numbers < 0) else 0
        while digits:
            bit, digits = digits & ~without_lowest_bit(digits), without_lowest_bit(digits)
            count = 1 if (bit & firsts != 0) | (count == self.digits) else count + 1
            groups |= bit if count == 1 else 0
        return groups, count

    @device
    def find_contractions(
        self, stream: Stream, block: int, starts: int, letters: int, is_open: int, last: _Block
    ) -> tuple[int, int, int]:
        """Their letters in this block and in the next, and their apostrophes."""
        found, contracted, spilt = 0, last.spilt, 0
        apostrophes = block_between(stream.text, block, _APOSTROPHE, _APOSTROPHE) & starts
        while apostrophes:
            lane, apostrophes = lowest_bit(apostrophes), without_lowest_bit(apostrophes)
            after_word = _after(letters & ~contracted, last.letters) & is_open
            if self.contractions_are_suffixes and not (after_word >> lane) & 1:
                continue
            match, end = self.contractions.longest_key(0, stream.text, block + lane, stream.length())
            if match != MISSING and stream.piece_end(block + lane, end) == end:
                found |= 1 << lane
                contracted, spilt = (
                    contracted | (low_bits(end - block) & (-2 << lane)),
                    low_bits(end - block - BLOCK),
                )
        return contracted, spilt, found


@functools.lru_cache(maxsize=16)
def build_mask_splitter(shape: Shape) -> MaskSplitter:
    sets = (
        shape.upper,
        shape.lower,
        shape.prefix,
        shape.numbers,
        shape.punctuation,
        shape.spaces,
        shape.newlines,
        shape.apart,
    )
    classes = sum(membership(chars) << bit for bit, chars in enumerate(sets))
    assert isinstance(classes, np.ndarray)
    return MaskSplitter(
        ascii_classes=table(classes[:0x80], np.uint8),
        classes=build_utf8_table(classes),
        contractions=build_trie({spelling.encode(): 0 for spelling in shape.contractions}),
        contractions_are_suffixes=shape.contractions_are_suffixes,
        digits=shape.digits,
        numbers_take_blank=shape.numbers_take_blank,
        numbers_are_apart=shape.numbers_are_apart,
        has_apart=bool(shape.apart),
        has_cases=shape.upper != shape.lower,
        has_tail=bool(shape.tail),
        tail_byte=next((shape.tail & ~shape.newlines).codes(), _NO_BYTE),
        keeps_last_spaces=shape.keeps_last_spaces,
        has_ascii_words=shape.has_ascii_words,
    )
