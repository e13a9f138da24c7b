"""`tokenizer.json`, version 1.0 as tokenizers 0.23 reads it and version 2.0 as tokenizers 1.0 does."""

import contextlib
from collections.abc import Mapping
from itertools import chain
from operator import add, itemgetter
from typing import Any

import numpy as np

from gputok import spec
from gputok.errors import FormatError, UnsupportedError
from gputok.formats import hf_steps, hf_version2
from gputok.formats.checks import check_ids, check_texts, field, parse_json
from gputok.formats.hf_scores import read_scores
from gputok.limits import MAX_MERGES
from gputok.spec import AddedToken, Spec

FLAGS = "special", "normalized", "single_word", "lstrip", "rstrip"
_BAD_MERGE = KeyError, ValueError, TypeError, AttributeError
_LENGTHS = "padding", "truncation"


def read_tokenizer_json(data: bytes, exact_floats: bool = False) -> Spec:
    root = parse_json(data, parse_float=str.encode)  # A float stays as its digits, for `read_scores`.
    if "model" not in root:
        raise FormatError(
            'This JSON has no "model", so it is not a tokenizer.json. Load a folder with from_pretrained.'
        )
    if not hf_version2.is_version2(root):
        return _spec(root, exact_floats)
    hf_version2.fill_defaults(root)
    # tokenizers 1.0 writes each score so that its own reading gives that score back.
    return hf_version2.with_version2_parts(_spec(root, exact_floats=False), root)


def _spec(root: dict[str, Any], exact_floats: bool) -> Spec:
    model, tokens = _model(field(root, "model", dict), exact_floats)
    return Spec(
        tokens=tokens,
        model=model,
        added_tokens=_added_tokens(field(root, "added_tokens", list, []), model),
        **hf_steps.read_parts({name: root.get(name) for name in hf_steps.PARTS}),
        roles=(("unk_token", unk),) if (unk := _unknown_token(model, tokens)) else (),
        config_defaults=_config_defaults(root),
    )


def _config_defaults(root: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    padding, truncation = (part if isinstance(part := root.get(key), dict) else {} for key in _LENGTHS)
    sides = {"padding_side": padding.get("direction"), "truncation_side": truncation.get("direction")}
    found = [(name, side.lower()) for name, side in sides.items() if side in ("Left", "Right")]
    pad_token = field(padding, "pad_token", str, None)
    return (*found, ("pad_token", pad_token)) if pad_token else tuple(found)


def _unknown_token(model: spec.Model, tokens: Mapping[int, str]) -> str | None:
    if isinstance(model, spec.UnigramModel):
        return None if model.unk_id is None else tokens[model.unk_id]
    return model.unk_token if model.unk_token in model.vocab else None


def _model(node: dict[str, Any], exact_floats: bool) -> tuple[spec.Model, dict[int, str]]:
    kind = field(node, "type", str, None) or _guess_model(node)
    if kind == "Unigram":
        return _unigram(node, exact_floats)
    if kind not in ("BPE", "WordPiece", "WordLevel"):
        raise UnsupportedError(f"The model {kind!r} is not supported.")
    vocab = field(node, "vocab", dict)
    check_texts(vocab)
    check_ids(vocab.values())
    tokens = dict(zip(vocab.values(), vocab))
    if kind == "BPE":
        return _bpe(node, vocab), tokens
    unk = field(node, "unk_token", str)
    if kind == "WordLevel":
        return spec.WordLevelModel(vocab, unk, vocab.get(unk)), tokens
    prefix, most = (
        field(node, "continuing_subword_prefix", str),
        field(node, "max_input_chars_per_word", int),
    )
    return spec.WordPieceModel(vocab, unk, prefix, most), tokens


def _guess_model(node: dict[str, Any]) -> str:
    """Older files do not say."""
    if "merges" in node:
        return "BPE"
    if isinstance(node.get("vocab"), list):
        return "Unigram"
    return "WordPiece" if "max_input_chars_per_word" in node else "WordLevel"


def _byte_ids(node: dict[str, Any], vocab: Mapping[str, int]) -> list[int] | None:
    wanted = field(node, "byte_fallback", bool, False)
    return [vocab.get(f"<0x{byte:02X}>", -1) for byte in range(256)] if wanted else None


def _bpe(node: dict[str, Any], vocab: dict[str, int]) -> spec.BpeModel:
    prefix = field(node, "continuing_subword_prefix", str, None)
    dropout = field(node, "dropout", bytes | int, None)
    dropout = float(dropout) if isinstance(dropout, bytes) else dropout
    if not 0 <= (dropout or 0) <= 1:
        raise FormatError(f"The dropout must be between 0 and 1, not {dropout}.")
    return spec.BpeModel(
        vocab=vocab,
        merges=_merges(field(node, "merges", list), vocab, prefix or ""),
        unk_token=field(node, "unk_token", str, None),
        fuse_unk=field(node, "fuse_unk", bool, False),
        byte_ids=_byte_ids(node, vocab),
        continuing_subword_prefix=prefix,
        end_of_word_suffix=field(node, "end_of_word_suffix", str, None),
        ignore_merges=field(node, "ignore_merges", bool, False),
        dropout=dropout,
    )


def _merges(entries: list[Any], vocab: dict[str, int], prefix: str) -> np.ndarray:
    """A merge is a pair of tokens, or in older files one string with a space between them."""
    if len(entries) > MAX_MERGES:
        raise UnsupportedError(f"There are more than {MAX_MERGES:,} merges.")
    with contextlib.suppress(*_BAD_MERGE):
        return _merge_table(entries, vocab, prefix)
    rank, end = 0, len(entries)
    while end - rank > 1:  # Finds the first bad merge by halving.
        middle = (rank + end) // 2
        try:
            _merge_table(entries[rank:middle], vocab, prefix)
            rank = middle
        except _BAD_MERGE:
            end = middle
    try:
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            _merge_table(entries[rank:end], vocab, prefix)
    except KeyError as error:
        raise FormatError(
            f"Merge {rank}, {entries[rank]!r:.80}, needs {error}, which is not in the vocabulary."
        ) from None
    raise FormatError(f"Merge {rank} is not a pair of tokens: {entries[rank]!r:.80}.")


def _merge_table(entries: list[Any], vocab: dict[str, int], prefix: str) -> np.ndarray:
    """There can be half a million merges, so for the usual file every loop here runs in C."""
    if set(map(type, entries)) - {list}:
        entries = [
            entry if type(entry) is list else entry.split(" ")
            for entry in entries
            if type(entry) is list or not entry.startswith("#version")
        ]
    if set(map(len, entries)) - {2}:
        raise ValueError
    tokens, count = list(chain.from_iterable(entries)), len(entries)
    lefts, rights = tokens[::2], tokens[1::2]
    if skipped := len(prefix.encode()):
        rights = [right.encode()[skipped:].decode() for right in rights]
    table = np.empty((count, 4), np.int64)
    table[:, :2] = np.fromiter(map(vocab.__getitem__, tokens), np.int64, 2 * count).reshape(count, 2)
    table[:, 2] = np.arange(count)
    table[:, 3] = np.fromiter(map(vocab.__getitem__, map(add, lefts, rights)), np.int64, count)
    return table


def _unigram(node: dict[str, Any], exact_floats: bool) -> tuple[spec.Model, dict[int, str]]:
    entries = field(node, "vocab", list)
    try:
        if set(map(len, entries)) != {2}:
            raise ValueError
        tokens, written = (list(map(itemgetter(column), entries)) for column in (0, 1))
        scores = read_scores(written, exact_floats)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise FormatError("Unigram's vocabulary must be a list of [token, score] pairs.") from None
    check_texts(tokens)
    check_ids([len(tokens) - 1])
    unk_id = field(node, "unk_id", int, None)
    if (unk_id or 0) >= len(tokens) or not (np.abs(scores) < 1e100).all():
        raise FormatError("Unigram's unk_id is not in its vocabulary, or a score is out of range.")
    vocab = dict(zip(tokens, ids := list(range(len(tokens)))))
    model = spec.UnigramModel(vocab, scores.tolist(), float(scores.min()), unk_id, _byte_ids(node, vocab))
    return model, dict(zip(ids, tokens))


def _added_tokens(nodes: list[Any], model: spec.Model) -> tuple[AddedToken, ...]:
    """The reference ignores the ids in the file: a new token gets the next one free."""
    following = len(model.scores if isinstance(model, spec.UnigramModel) else model.vocab)
    found: dict[str, AddedToken] = {}
    for node in nodes:
        content, flags = (field(node, "content", str), {name: field(node, name, bool) for name in FLAGS})
        if not content:
            continue
        index = found[content].id if content in found else model.vocab.get(content)
        if index is None:
            index, following = following, following + 1
        flags["special"] |= content in found and found[content].special
        found[content] = AddedToken(index, content, **flags)
    check_texts(found)
    check_ids([following - 1] if following else [])
    return tuple(found.values())
