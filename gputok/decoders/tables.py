"""Works out, for a whole vocabulary, as much of a decoder as depends on one token alone."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from gputok.decoders import steps
from gputok.decoders.chains import PieceChain, StepChain
from gputok.spec import DecoderStep, Step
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
    tokens, flags = [token or "" for token in vocabulary.tokens], id_flags(chain, vocabulary)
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
    tokens, flags = [token or "" for token in vocabulary.tokens], id_flags(chain, vocabulary)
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
    if None in tokens:
        flags[[token is None for token in tokens]] = UNKNOWN
    return flags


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
    for name, arguments in singly:
        tokens = steps.TOKENWISE[name](tokens, first, last, *arguments)
    if join and join.name == "byte_level":
        return _spell_byte_chars(tokens, steps.verbatim_tokens(join))
    texts, byte_ids = list(map(str.encode, tokens)), []
    if join and join.name == "byte_fallback":
        for index in [index for index, token in enumerate(tokens) if "<0x" in token]:
            if (byte := steps.byte_of(tokens[index])) is not None:
                texts[index] = bytes([byte])
                byte_ids.append(index)
    spelling = _spelling(texts)
    spelling.flags[byte_ids] = PARTIAL | CONTINUES
    return spelling


def _spell_byte_chars(tokens: list[str], verbatim: Collection[str] = ()) -> Spelling:
    """`steps.bytes_of` for all tokens at once."""
    sizes = np.fromiter(map(len, tokens), np.int64, len(tokens))
    codes = np.frombuffer("".join(tokens).encode("utf-32-le"), np.int32)
    values = _BYTE_OF_CHAR.take(codes, mode="clip")
    plain = set(sizes.cumsum().searchsorted(np.flatnonzero(values < 0), "right").tolist())
    plain.update(index for index, token in enumerate(tokens if verbatim else ()) if token in verbatim)
    if plain:
        tokens = tokens.copy()
        for index in plain:
            tokens[index] = bytes_to_chars(tokens[index].encode())
        return _spell_byte_chars(tokens)

    # Python finds the faults. A NUL keeps the tokens apart, and each faulty byte comes back as "?".
    data, ends = values.astype(np.uint8), sizes.cumsum()
    apart = np.insert(data, ends, 0)
    marked = apart.tobytes().decode(errors="surrogateescape").encode(errors="replace")
    faults = np.flatnonzero(apart != np.frombuffer(marked, np.uint8))
    flags = np.zeros(len(tokens), np.int64)
    flags[(ends + np.arange(len(ends))).searchsorted(faults)] = PARTIAL
    leads = apart[ends - sizes + np.arange(len(ends))]
    flags[((leads & 0xC0) == 0x80) | (sizes == 0)] = PARTIAL | CONTINUES
    return Spelling(data, sizes, flags)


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
