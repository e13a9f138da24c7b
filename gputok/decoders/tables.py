"""Works out, for a whole vocabulary, as much of a decoder as depends on one token alone."""

from collections.abc import Collection
from typing import NamedTuple, cast

import numpy as np

from gputok.decoders import steps
from gputok.decoders.chains import PieceChain, StepChain
from gputok.spec import DecoderStep, Pattern, Step
from gputok.stages.decoding.edits import BYTE_TOKEN_SIZE
from gputok.stages.decoding.gather import (
    CONTINUES,
    EACH_BYTE,
    EACH_FRAGMENT,
    EACH_TOKEN_OF_RUN,
    PARTIAL,
    SPECIAL,
    STAYS_FIRST,
    UNKNOWN,
    Spelling,
    TokenTable,
    build_token_table,
)
from gputok.unicode.byte_chars import BYTE_CHARS, bytes_to_chars
from gputok.vocabulary import Vocabulary

_BETWEEN = "\udcff"  # It follows each token where they are joined. No token has it, and it encodes as 0xFF.
_BYTE_OF_CHAR = np.full(ord(max(BYTE_CHARS)) + 2, -1, np.int16)  # The last stands for all higher characters.
_BYTE_OF_CHAR[list(map(ord, BYTE_CHARS))] = range(256)


class Tabulated(NamedTuple):
    """A decoder as a table, and what is left to do with the text that the table gives."""

    table: TokenTable
    is_fused: bool  # Whether the steps that are left see a row as one token.
    steps_left: tuple[DecoderStep, ...] = ()
    denormalizer: tuple[Step, ...] = ()

    @property
    def is_complete(self) -> bool:
        return not (self.steps_left or self.denormalizer)


def tabulate(chain: StepChain | PieceChain, vocabulary: Vocabulary) -> Tabulated:
    tokens, flags = _tokens_and_flags(chain, vocabulary)
    if isinstance(chain, PieceChain):
        has_first = chain.decoder.strips != "nothing"
        places = [_spell_pieces(chain, tokens, first) for first in (False, True)[: 1 + has_first]]
        table = _table_of(places, flags, has_first, EACH_BYTE)
        return Tabulated(table, True, denormalizer=chain.decoder.denormalizer)

    singly, join, left = chain.parts
    has_first, has_last = any(map(steps.treats_first_apart, singly)), "word_suffix" in dict(singly)
    places = [
        _spell_tokens(singly, join, tokens, first, last)
        for last in (False, True)[: 1 + has_last]
        for first in (False, True)[: 1 + has_first]
    ]
    match left:
        # If every token has text, then the row's first character is its first token's.
        case [("strip", (str(char), 1, 0)), *others] if join and char.isascii():
            if all(place.sizes[flags != UNKNOWN].all() for place in places):
                pairs = zip(places[::2], places[1::2]) if has_first else zip(places, places)
                places = [place for inner, first in pairs for place in (inner, _stripped(first, ord(char)))]
                has_first, left = True, others
    replaces = EACH_TOKEN_OF_RUN if join and join.name == "byte_fallback" else EACH_FRAGMENT
    return Tabulated(_table_of(places, flags, has_first, replaces), join is not None, tuple(left))


def inner_table(chain: StepChain | PieceChain, vocabulary: Vocabulary) -> TokenTable:
    """What each id gives in the middle of a text, as `token_bytes` has it."""
    tokens, flags = _tokens_and_flags(chain, vocabulary)
    if isinstance(chain, StepChain):
        singly, join, left = chain.parts
        if join and all(step.name == "strip" for step in left):
            return _table_of([_spell_tokens(singly, join, tokens, False, False)], flags, False, EACH_BYTE)
    return _table_of([_spelling(chain.token_bytes(tokens))], flags, False, EACH_BYTE)


def table_of_bytes(replaces: int) -> TokenTable:
    """Each byte is its own id. Gathering any bytes with it makes them UTF-8."""
    values = np.arange(256, dtype=np.uint8)
    continues = (replaces == EACH_TOKEN_OF_RUN) | ((values & 0xC0) == 0x80)
    spelling = Spelling(values, np.ones(256, np.int64), PARTIAL | (CONTINUES * continues))
    return build_token_table([spelling], False, replaces)


def id_flags(chain: StepChain | PieceChain, vocabulary: Vocabulary) -> np.ndarray:
    """By id: SPECIAL, UNKNOWN or neither."""
    tokens, flags = vocabulary.tokens, np.zeros(vocabulary.size, np.int64)
    flags[vocabulary.special_ids] = SPECIAL
    flags[list(chain.control_ids)] = 0  # They have no text, but even when skipped they end a run of bytes.
    if not all(tokens):
        flags[[token is None for token in tokens]] = UNKNOWN
    return flags


def _tokens_and_flags(chain: StepChain | PieceChain, vocabulary: Vocabulary) -> tuple[list[str], np.ndarray]:
    tokens, flags = vocabulary.tokens, id_flags(chain, vocabulary)
    has_gaps = (flags == UNKNOWN).any()
    return [token or "" for token in tokens] if has_gaps else cast("list[str]", tokens), flags


def _table_of(places: list[Spelling], flags: np.ndarray, has_first: bool, replaces: int) -> TokenTable:
    known = flags != UNKNOWN
    places = [
        Spelling(data if known.all() else data[known.repeat(sizes)], sizes * known, (own * known) | flags)
        for data, sizes, own in places
    ]
    return build_token_table(places, has_first, replaces)


def _spelling(texts: list[bytes]) -> Spelling:
    sizes = np.fromiter(map(len, texts), np.int64, len(texts))
    return Spelling(np.frombuffer(b"".join(texts), np.uint8), sizes, np.zeros(len(texts), np.int64))


def _spell_tokens(
    singly: list[DecoderStep], join: DecoderStep | None, tokens: list[str], first: bool, last: bool
) -> Spelling:
    joined = _BETWEEN.join([*tokens, ""])
    for step in singly:
        joined = _each_changed(step, joined, first, last)
    if join and join.name == "byte_level":
        return _spell_byte_chars(joined, steps.verbatim_tokens(join))
    data = np.frombuffer(joined.encode(errors="surrogateescape"), np.uint8).copy()
    is_kept = data != 0xFF
    ends = np.flatnonzero(~is_kept)
    sizes, flags = np.diff(ends, prepend=-1) - 1, np.zeros(len(ends), np.int64)
    if join and join.name == "byte_fallback":
        for index in np.flatnonzero((sizes == BYTE_TOKEN_SIZE) & (data[ends - sizes] == ord("<"))).tolist():
            start, end = ends[index] - BYTE_TOKEN_SIZE, ends[index]
            if (byte := steps.byte_of(data[start:end].tobytes().decode())) is not None:
                data[start], is_kept[start + 1 : end], sizes[index] = byte, False, 1
                flags[index] = PARTIAL | CONTINUES
    return Spelling(data[is_kept], sizes, flags)


def _each_changed(step: DecoderStep, joined: str, first: bool, last: bool) -> str:
    """A step that only replaces strings takes all the tokens at once, since none matches across two."""
    change = steps.TOKENWISE[step.name]
    match step:
        case ("word_piece", (prefix, cleans)):
            if not first:  # Each token gains a space, and then those with the prefix lose both.
                spaced = f"{_BETWEEN}{joined}".replace(_BETWEEN, f"{_BETWEEN} ")[:-1]
                joined = spaced.replace(f"{_BETWEEN} {prefix}", _BETWEEN)[1:]
            return steps.clean_up(joined) if cleans else joined
        case ("metaspace" | "word_suffix", (old, *_)) | ("replace", (Pattern(old, "literal"), _)) if old:
            return change([joined], first, last, *step.arguments)[0]
    return _BETWEEN.join([*change(joined.split(_BETWEEN)[:-1], first, last, *step.arguments), ""])


def _spell_byte_chars(joined: str, verbatim: Collection[str]) -> Spelling:
    """`steps.bytes_of` for all tokens at once."""
    codes = np.array([joined or _BETWEEN]).view(np.uint32)[: len(joined)]
    is_kept = codes != ord(_BETWEEN)
    values, ends = _BYTE_OF_CHAR.take(codes, mode="clip"), np.flatnonzero(~is_kept)
    sizes = np.diff(ends, prepend=-1) - 1
    plain = set(ends.searchsorted(np.flatnonzero((values < 0) & is_kept)).tolist())
    if verbatim:
        plain.update(index for index, token in enumerate(joined.split(_BETWEEN)[:-1]) if token in verbatim)
    if plain:  # These stand for themselves, so they are spelt as their bytes.
        parts: list[str] = []
        done = 0
        for index in sorted(plain):
            start, end = ends[index] - sizes[index], ends[index]
            parts += joined[done:start], bytes_to_chars(joined[start:end].encode())
            done = end
        return _spell_byte_chars("".join([*parts, joined[done:]]), ())

    # Python finds the faults. A NUL keeps the tokens apart, and each faulty byte comes back as "?".
    apart = values.astype(np.uint8) * is_kept
    marked = apart.tobytes().decode(errors="surrogateescape").encode(errors="replace")
    flags = np.zeros(len(ends), np.int64)
    flags[ends.searchsorted(np.flatnonzero(apart != np.frombuffer(marked, np.uint8)))] = PARTIAL
    flags[((apart[ends - sizes] & 0xC0) == 0x80) | (sizes == 0)] = PARTIAL | CONTINUES
    return Spelling(apart[is_kept], sizes, flags)


def _spell_pieces(chain: PieceChain, tokens: list[str], first: bool) -> Spelling:
    spelling, decoder = _spelling(chain.token_bytes(tokens, first)), chain.decoder
    if first:
        stays = np.full(len(tokens), decoder.strips == "all spaces")
        stays[[*decoder.control, decoder.unk_id]] = True
        spelling.flags[stays & (spelling.sizes == 0)] = STAYS_FIRST
    for byte, index in enumerate(decoder.byte_ids):
        spelling.flags[index] = PARTIAL | (CONTINUES * ((byte & 0xC0) == 0x80))
    return spelling


def _stripped(spelling: Spelling, byte: int) -> Spelling:
    """Without this byte, where it begins a token."""
    data, sizes, flags = spelling
    starts = sizes.cumsum() - sizes
    begins = (sizes > 0) & (np.append(data, 0)[starts] == byte)
    return Spelling(np.delete(data, starts[begins]), sizes - begins, flags)
