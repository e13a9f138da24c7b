"""`tokenizer.json`, version 1.0 as tokenizers 0.23 reads it and version 2.0 as tokenizers 1.0 does."""

import math
from collections.abc import Mapping
from typing import Any

from gputok import spec
from gputok.errors import FormatError, UnsupportedError
from gputok.formats import hf_steps, hf_version2
from gputok.formats.checks import check_ids, check_texts, field, parse_json
from gputok.limits import MAX_MERGES
from gputok.spec import AddedToken, Spec

FLAGS = "special", "normalized", "single_word", "lstrip", "rstrip"
_LENGTHS = "padding", "truncation"


def reference_float(text: str) -> float:
    """A number as the reference parses it: its digits, divided by a power of ten.

    That is often one step from the nearest float, which is enough to change Unigram's ties.
    """
    number, _, written_exponent = text.lower().partition("e")
    whole, _, fraction = number.lstrip("-").partition(".")
    digits = (whole + fraction).lstrip("0") or "0"
    kept = digits[:20] if int(digits[:20]) < 1 << 64 else digits[:19]
    exponent = int(written_exponent or 0) - len(fraction) + len(digits) - len(kept)
    if abs(exponent) > 308:
        return float(text)
    scale = float(f"1e{abs(exponent)}")
    value = float(int(kept)) * scale if exponent >= 0 else float(int(kept)) / scale
    return -value if text.startswith("-") else value


def read_tokenizer_json(data: bytes, exact_floats: bool = False) -> Spec:
    root = parse_json(data, float if exact_floats else reference_float)
    if "model" not in root:
        raise FormatError(
            'This JSON has no "model", so it is not a tokenizer.json. Load a folder with from_pretrained.'
        )
    if not hf_version2.is_version2(root):
        return _spec(root)
    hf_version2.fill_defaults(root)
    return hf_version2.with_version2_parts(_spec(root), root)


def _spec(root: dict[str, Any]) -> Spec:
    model, tokens = _model(field(root, "model", dict))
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


def _model(node: dict[str, Any]) -> tuple[spec.Model, dict[int, str]]:
    kind = field(node, "type", str, None) or _guess_model(node)
    if kind == "Unigram":
        return _unigram(node)
    if kind not in ("BPE", "WordPiece", "WordLevel"):
        raise UnsupportedError(f"The model {kind!r} is not supported.")
    vocab = field(node, "vocab", dict)
    check_texts(vocab)
    check_ids(vocab.values())
    tokens = {index: token for token, index in vocab.items()}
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
    dropout = field(node, "dropout", float | int, None)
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


def _merges(entries: list[Any], vocab: dict[str, int], prefix: str) -> list[tuple[int, int, int, int]]:
    if len(entries) > MAX_MERGES:
        raise UnsupportedError(f"There are more than {MAX_MERGES:,} merges.")
    merges, skipped = [], len(prefix.encode())
    for rank, entry in enumerate(entries):
        try:
            if isinstance(entry, str) and entry.startswith("#version"):
                continue
            left, right = entry.split(" ") if isinstance(entry, str) else entry
            rest = right.encode()[skipped:].decode() if skipped else right
            merges.append((vocab[left], vocab[right], rank, vocab[left + rest]))
        except KeyError as error:
            raise FormatError(
                f"Merge {rank}, {entry!r:.80}, needs {error}, which is not in the vocabulary."
            ) from None
        except (ValueError, TypeError, AttributeError):
            raise FormatError(f"Merge {rank} is not a pair of tokens: {entry!r:.80}.") from None
    return merges


def _unigram(node: dict[str, Any]) -> tuple[spec.Model, dict[int, str]]:
    try:
        tokens, scores = zip(*((token, score + 0.0) for token, score in field(node, "vocab", list)))
    except (ValueError, TypeError, OverflowError):
        raise FormatError("Unigram's vocabulary must be a list of [token, score] pairs.") from None
    check_texts(tokens)
    check_ids([len(tokens) - 1])
    unk_id = field(node, "unk_id", int, None)
    if (unk_id or 0) >= len(tokens) or not all(
        abs(score) < 1e100 and not math.isnan(score) for score in scores
    ):
        raise FormatError("Unigram's unk_id is not in its vocabulary, or a score is out of range.")
    vocab = {token: index for index, token in enumerate(tokens)}
    return spec.UnigramModel(vocab, scores, min(scores), unk_id, _byte_ids(node, vocab)), dict(
        enumerate(tokens)
    )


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
