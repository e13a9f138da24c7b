"""`gputok.train`."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch

from gputok.backends.devices import resolve_device
from gputok.backends.program import Launcher
from gputok.backends.request import BadText
from gputok.errors import InvalidTypeError, InvalidValueError, UnsupportedError, check_count
from gputok.formats.checks import StrPath
from gputok.formats.edits import Token
from gputok.formats.settings import Loaded
from gputok.formats.source import read
from gputok.limits import MAX_TOKEN_BYTES, MAX_TOKEN_ID
from gputok.runtime import threads
from gputok.spec import Source
from gputok.tokenizer import Tokenizer
from gputok.training import counting
from gputok.training.alphabet import encode_pieces, spell_out
from gputok.training.cells import SymbolCells, cells_of
from gputok.training.merging import Learnt, learn_merges
from gputok.training.piece_counts import Pieces
from gputok.training.progress import progress_bar
from gputok.training.recipe import Recipe, recipe_like
from gputok.training.texts import batches_of, check_unicode
from gputok.unicode.byte_chars import BYTE_CHARS

LAUNCHER = Launcher()
_CHUNKS_PER_THREAD = 8  # In a batch. With fewer, threads spend longer waiting for its last chunk.


class HasVocabulary(Protocol):
    """A tokenizer of transformers or of tokenizers."""

    def get_vocab(self) -> dict[str, int]: ...


def train(
    texts: Iterable[str] | Iterable[Sequence[str]],
    vocab_size: int,
    like: Tokenizer | StrPath | HasVocabulary | None = None,
    superwords_from: int | None = None,
    special_tokens: Sequence[Token] | None = None,
    min_frequency: int = 0,
    *,
    device: torch.device | str | int | None = None,
    show_progress: bool | None = None,
) -> Tokenizer:
    """Trains BPE on texts that it reads once, to the vocabulary and merges of tokenizers' `BpeTrainer`.

    `like` is a tokenizer, or the name or path of one. It lends its pipeline, its byte fallback and its
    added tokens, of which `special_tokens` replaces the special ones. The default is byte-level. From
    `superwords_from` tokens on, merges may cross spaces, as in SuperBPE.

    Training runs on the CPU. `device` is where the new tokenizer lives; by default, where `like` does.
    """
    sizes = _stage_sizes(vocab_size, superwords_from)
    min_frequency = check_count("min_frequency", min_frequency)
    device = resolve_device(like.device if device is None and isinstance(like, Tokenizer) else device)
    first = (Recipe() if like is None else recipe_like(_as_tokenizer(like))).with_specials(special_tokens)
    last = first if superwords_from is None else first.for_superwords()
    learnt = Learnt(first.model.continuing_subword_prefix or "", has_byte_fallback=first.has_byte_fallback)
    learnt.add_all(first.first_tokens)
    _check_size(sizes, len({*learnt.tokens, *_required_chars(first)}), first)

    counted = _count(texts, [first, last][: len(sizes)], show_progress)
    with progress_bar("Merging", "tokens", vocab_size, show_progress) as report:
        for stage, size in enumerate(sizes.values()):
            # The pieces are most of the memory, so each form of them is let go once the next is made.
            if stage == 0:
                cells = _first_cells(counted.pop(0), learnt, first)
                _check_size(sizes, len(learnt.tokens), first)
            else:
                cells = cells_of(encode_pieces(counted.pop(0), learnt), LAUNCHER)
            learn_merges(learnt, cells, size, min_frequency, LAUNCHER, report)
            del cells
        report(len(learnt.tokens))
    _warn_of_surprises(learnt, sizes["vocab_size"], min_frequency)
    source = Source("tokenizers", last.tokenizer_json(learnt), "The trained tokenizer")
    del learnt  # Loading makes its own copy.
    return Tokenizer._load(Loaded(read(source), last.settings), device, {})


def _stage_sizes(vocab_size: int, superwords_from: int | None) -> dict[str, int]:
    """The size at which each stage stops, by the name of its argument."""
    sizes = {"vocab_size": check_count("vocab_size", vocab_size, least=1)}
    if vocab_size > MAX_TOKEN_ID:
        raise UnsupportedError(f"vocab_size must be at most {MAX_TOKEN_ID:,}, not {vocab_size:,}.")
    if superwords_from is None:
        return sizes
    if (start := check_count("superwords_from", superwords_from, least=1)) > vocab_size:
        raise InvalidValueError(f"superwords_from={start} must not be more than vocab_size={vocab_size}.")
    return {"superwords_from": start} | sizes


def _as_tokenizer(like: object) -> Tokenizer:
    if isinstance(like, Tokenizer):
        return like
    if isinstance(like, str | os.PathLike):
        return Tokenizer.from_pretrained(like, "cpu")
    if not hasattr(like, "get_vocab"):
        raise InvalidTypeError(
            f"like must be a tokenizer, or the name or path of one, not {type(like).__name__}."
        )
    return Tokenizer.from_transformers(like, "cpu")


def _required_chars(recipe: Recipe) -> str:
    return BYTE_CHARS if recipe.is_byte_level else ""


def _check_size(sizes: dict[str, int], needed: int, recipe: Recipe) -> None:
    others = ", the 256 byte tokens" * recipe.has_byte_fallback
    others += f", like's {len(recipe.plain_tokens):,} other added tokens" * bool(recipe.plain_tokens)
    for name, size in reversed(sizes.items()):
        if size < needed:
            raise InvalidValueError(
                f"{name}={size} is too small: the alphabet{others} and {len(recipe.specials)} special tokens "
                f"take {needed:,}."
            )


def _count(texts: Any, recipes: list[Recipe], show_progress: bool | None) -> list[Pieces]:
    """The distinct pieces that each recipe makes of the texts, in one pass."""
    counters = [
        counting.PieceCounter(r.normalizers, r.pre_tokenizers[: -1 if r.ends_in_bytes else None], LAUNCHER)
        for r in recipes
    ]
    rows = chars = 0
    with progress_bar("Counting", "characters", None, show_progress) as report:
        for batch in batches_of(texts, _CHUNKS_PER_THREAD * threads.count() * counting.CHUNK_WEIGHT):
            try:
                for counter in counters:
                    counter.add(batch)
            except BadText:
                check_unicode(batch, rows)
                raise
            rows, chars = rows + len(batch), chars + sum(map(len, batch))
            report(chars)
    counted = [counter.finish() for counter in counters]
    if not len(counted[0].counts):
        cause = (
            "the pipeline removes all of it" if chars else "every text is empty" if rows else "texts is empty"
        )
        raise InvalidValueError(f"There is no text to train on: {cause}.")
    return counted


def _first_cells(text: Pieces, learnt: Learnt, recipe: Recipe) -> SymbolCells:
    suffix = recipe.model.end_of_word_suffix or ""
    pieces = spell_out(text, learnt, _required_chars(recipe), suffix, recipe.ends_in_bytes, LAUNCHER)
    return cells_of(pieces, LAUNCHER)


def _warn_of_surprises(learnt: Learnt, vocab_size: int, min_frequency: int) -> None:
    if len(learnt.tokens) < vocab_size:
        often = f" that occurs min_frequency={min_frequency} times" * (min_frequency > 1)
        warnings.warn(
            f"The vocabulary has {len(learnt.tokens):,} tokens, not vocab_size={vocab_size:,}: "
            f"the corpus is too small, and has no other pair{often} to merge.",
            stacklevel=3,
        )
    if learnt.too_long:
        warnings.warn(
            f"Left out merges that would make tokens of over {MAX_TOKEN_BYTES:,} characters.", stacklevel=3
        )
