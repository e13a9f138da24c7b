"""`tokenizer.json`, version 1.0 as tokenizers 0.23 reads it and version 2.0 as tokenizers 1.0 does."""

import contextlib
import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from operator import add, itemgetter
from typing import Any

import numpy as np

from gputok import spec as specs
from gputok.errors import FormatError, UnsupportedError
from gputok.formats import hf_spelling, hf_steps, hf_version2
from gputok.formats.checks import check_ids, check_texts, field, parse_json
from gputok.formats.format import Format
from gputok.formats.hf_scores import read_scores
from gputok.limits import MAX_MERGES
from gputok.spec import AddedToken, Source, Spec

FLAGS = "special", "normalized", "single_word", "lstrip", "rstrip"
_BAD_MERGE = KeyError, ValueError, TypeError, AttributeError
_PARTS = *hf_steps.PARTS, "piece_normalizer"
_LENGTHS = "padding", "truncation"


class TokenizerJson(Format):
    """`Spec.parts` has the file's parts, and for version 2.0 also "version" and the model's "byte_level"."""

    file_name, holds_template = "tokenizer.json", True

    def read(self, source: Source) -> Spec:
        return read_tokenizer_json(source.data, source.exact_floats)

    def write(self, spec: Spec) -> Source:
        """The model is the file's own, since no edit touches it."""
        root = _parse(spec.source.data)
        entries = {entry["content"]: entry for entry in field(root, "added_tokens", list, [])}
        required = {"control": False} if hf_version2.is_version2(root) else {}
        for token in (changed := [token for token in spec.added_tokens if not _says(entries, token)]):
            entries[token.content] = required | entries.get(token.content, {}) | token_entry(token)
        if changed:
            root["added_tokens"] = list(entries.values())
        root |= {name: part for name, part in spec.parts.items() if name in _PARTS}
        return replace(spec.source, data=_dump(root))

    def with_tokens(self, spec: Spec, tokens: Sequence[AddedToken]) -> Spec:
        merged = {token.content: token for token in (*spec.added_tokens, *tokens)}
        return _with_steps(spec.changed(added_tokens=_numbered(merged.values(), spec.model)))

    def with_parts(self, spec: Spec, parts: Mapping[str, Any]) -> Spec:
        return _with_steps(spec.changed(parts=hf_spelling.with_spelt_parts(spec.parts, parts)))

    def with_template(self, spec: Spec, before: Mapping[str, int], after: Mapping[str, int]) -> Spec:
        return self.with_parts(spec, {"post_processor": hf_spelling.template_part(before, after)})

    def with_prefix_space(self, spec: Spec, wanted: bool) -> Spec:
        return _with_steps(spec.changed(parts=hf_spelling.with_spelt_prefix_space(spec.parts, wanted)))


def _parse(data: bytes) -> dict[str, Any]:
    """A float stays as the bytes of its digits, on which the reference's reading of a score depends."""
    return parse_json(data, parse_float=str.encode)


def _dump(root: dict[str, Any]) -> bytes:
    """The inverse of `_parse`."""
    tag = uuid.uuid4().hex
    text = json.dumps(root, ensure_ascii=False, default=lambda digits: tag + digits.decode())
    return re.sub(f'"{tag}([^"]*)"', r"\1", text).encode(errors="backslashreplace")


def without_padding_and_truncation(data: bytes) -> bytes:
    return _dump(_parse(data) | {"truncation": None, "padding": None})


def token_entry(token: AddedToken) -> dict[str, Any]:
    """The token as a `tokenizer.json` writes it."""
    return {key: getattr(token, key) for key in ("id", "content", *FLAGS)}


def _says(entries: Mapping[str, dict[str, Any]], token: AddedToken) -> bool:
    entry = entries.get(token.content, {})
    return all(entry.get(flag) == getattr(token, flag) for flag in FLAGS)


def read_tokenizer_json(data: bytes, exact_floats: bool = False) -> Spec:
    root = _parse(data)
    if "model" not in root:
        raise FormatError(
            'This JSON has no "model", so it is not a tokenizer.json. Load a folder with from_pretrained.'
        )
    version2, node = hf_version2.is_version2(root), field(root, "model", dict)
    parts = {name: root[name] for name in _PARTS if name in root}
    if version2:
        parts |= {"version": root["version"], "byte_level": hf_version2.is_byte_level(node)}
        # tokenizers 1.0 writes each score so that its own reading gives that score back.
        node, exact_floats = hf_version2.model_node(node), False
    model, tokens = _model(node, exact_floats)
    roles = (("unk_token", unk),) if (unk := _unknown_token(model, tokens)) else ()
    read = Spec(
        tokens=tokens,
        model=model,
        added_tokens=_numbered(map(_added_token, field(root, "added_tokens", list, [])), model),
        roles=roles + (hf_version2.roles(root) if version2 else ()),
        config_defaults=_config_defaults(root),
        parts=parts,
    )
    return _with_steps(read)


def _with_steps(read: Spec) -> Spec:
    """With the steps that `read.parts` spells."""
    if hf_version2.is_version2(read.parts):
        return hf_version2.with_steps(read)
    return read.changed(**hf_steps.read_parts({name: read.parts.get(name) for name in hf_steps.PARTS}))


def _config_defaults(root: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    padding, truncation = (part if isinstance(part := root.get(key), dict) else {} for key in _LENGTHS)
    sides = {"padding_side": padding.get("direction"), "truncation_side": truncation.get("direction")}
    found = [(name, side.lower()) for name, side in sides.items() if side in ("Left", "Right")]
    pad_token = field(padding, "pad_token", str, None)
    return (*found, ("pad_token", pad_token)) if pad_token else tuple(found)


def _unknown_token(model: specs.Model, tokens: Mapping[int, str]) -> str | None:
    if isinstance(model, specs.UnigramModel):
        return None if model.unk_id is None else tokens[model.unk_id]
    return model.unk_token if model.unk_token in model.vocab else None


def _model(node: dict[str, Any], exact_floats: bool) -> tuple[specs.Model, dict[int, str]]:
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
        return specs.WordLevelModel(vocab, unk, vocab.get(unk)), tokens
    prefix, most = (
        field(node, "continuing_subword_prefix", str),
        field(node, "max_input_chars_per_word", int),
    )
    return specs.WordPieceModel(vocab, unk, prefix, most), tokens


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


def _bpe(node: dict[str, Any], vocab: dict[str, int]) -> specs.BpeModel:
    prefix = field(node, "continuing_subword_prefix", str, None)
    dropout = field(node, "dropout", bytes | int, None)
    dropout = float(dropout) if isinstance(dropout, bytes) else dropout
    if not 0 <= (dropout or 0) <= 1:
        raise FormatError(f"The dropout must be between 0 and 1, not {dropout}.")
    return specs.BpeModel(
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


def _unigram(node: dict[str, Any], exact_floats: bool) -> tuple[specs.Model, dict[int, str]]:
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
    model = specs.UnigramModel(vocab, scores.tolist(), float(scores.min()), unk_id, _byte_ids(node, vocab))
    return model, dict(zip(ids, tokens))


def _added_token(node: Any) -> AddedToken:
    return AddedToken(0, field(node, "content", str), **{name: field(node, name, bool) for name in FLAGS})


def _numbered(tokens: Iterable[AddedToken], model: specs.Model) -> tuple[AddedToken, ...]:
    """The reference ignores the ids in the file: a new token gets the next one free."""
    following = len(model.scores if isinstance(model, specs.UnigramModel) else model.vocab)
    found: dict[str, AddedToken] = {}
    for token in (token for token in tokens if token.content):
        earlier = found.get(token.content)
        index = earlier.id if earlier else model.vocab.get(token.content)
        if index is None:
            index, following = following, following + 1
        special = token.special or bool(earlier and earlier.special)
        found[token.content] = replace(token, id=index, special=special)
    check_texts(found)
    check_ids([following - 1] if following else [])
    return tuple(found.values())
