"""The files of older tokenizers, as the `tokenizer.json` that transformers would make of them."""

import json
from typing import Any

from gputok.errors import FormatError
from gputok.formats.checks import decode_text, field, parse_json
from gputok.formats.settings import ROLES, token_text
from gputok.unicode.tables import char_class

WORDPIECE_FAMILIES = ("bert", "distilbert", "electra", "mobilebert", "convbert")
_ROBERTA_FAMILIES = ("roberta", "bart", "longformer")
BPE_FAMILIES = ("gpt2", "gptneo", "gptj", "codegen", *_ROBERTA_FAMILIES)
# What the reference trims from the end of a line. Python's own `rstrip` also takes U+001C to U+001F.
_WHITE_SPACE = "".join(map(chr, char_class("White_Space").codes()))


def _lines(data: bytes) -> list[str]:
    return decode_text(data).replace("\r\n", "\n").removesuffix("\n").split("\n")


def _document(model: dict[str, Any], config: dict[str, Any], **parts: Any) -> bytes:
    """The special tokens that the vocabulary has become added tokens."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = {}
    for role in ROLES:
        if (content := token_text(config.get(role))) in model["vocab"]:
            given = config[role] if isinstance(config[role], dict) else {}
            own = {k: given[k] for k in flags if k in given}
            added[content] = {
                "id": model["vocab"][content],
                "content": content,
                **flags,
                **own,
                "special": True,
            }
    return json.dumps(
        {"version": "1.0", "added_tokens": list(added.values()), "model": model, **parts}
    ).encode()


def _pair(role: str, config: dict[str, Any], vocab: dict[str, int]) -> list[Any]:
    if (token := token_text(config.get(role))) not in vocab:
        raise FormatError(f"The vocabulary lacks its {role}, {token!r}: is it truncated?")
    return [token, vocab[token]]


def wordpiece_json(vocab_txt: bytes, config: dict[str, Any]) -> bytes:
    vocab = {line.rstrip(_WHITE_SPACE): index for index, line in enumerate(_lines(vocab_txt))}
    unknown = _pair("unk_token", config, vocab)[0]
    return _document(
        {
            "type": "WordPiece",
            "vocab": vocab,
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        config,
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": field(config, "tokenize_chinese_chars", bool, True),
            "strip_accents": field(config, "strip_accents", bool, None),
            "lowercase": field(config, "do_lower_case", bool, True),
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor={
            "type": "BertProcessing",
            **{r: _pair(f"{r}_token", config, vocab) for r in ("cls", "sep")},
        },
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )


def byte_level_json(vocab_json: bytes, merges_txt: bytes, config: dict[str, Any], family: str) -> bytes:
    vocab, prefix = parse_json(vocab_json), field(config, "add_prefix_space", bool, False)
    merges = [line for line in _lines(merges_txt) if line and not line.startswith("#version")]
    made = {line.replace(" ", "") for line in merges}
    if sum(len(token) > 1 and token not in made for token in vocab) > len(vocab) // 10 + 64:
        raise FormatError("merges.txt makes too few of the tokens in vocab.json: is it truncated?")
    byte_level = {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True}
    processor = {**byte_level, "trim_offsets": False}
    if family in _ROBERTA_FAMILIES:
        processor = {
            **byte_level,
            "type": "RobertaProcessing",
            **{r: _pair(f"{r}_token", config, vocab) for r in ("cls", "sep")},
        }
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return _document(model, config, pre_tokenizer=byte_level, post_processor=processor, decoder=byte_level)
