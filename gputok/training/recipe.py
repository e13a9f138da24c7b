"""All that a trained tokenizer has besides its vocabulary and merges: what `like` lends, or the default."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gputok.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from gputok.formats import hf_steps
from gputok.formats.checks import check_texts
from gputok.formats.edits import Token
from gputok.formats.hf_json import FLAGS, token_entry
from gputok.formats.hf_version2 import is_version2
from gputok.formats.settings import ROLES, Settings
from gputok.formats.source import format_of
from gputok.spec import AddedToken, BpeModel, ByteChars, Prepend, Step
from gputok.tokenizer import Tokenizer
from gputok.training.merging import Learnt
from gputok.training.parts import BYTE_LEVEL, Component, parts_of, pre_tokenizer_of, sequence, split

# The pattern of OpenAI's o200k: words with their case and marks, digits in threes, punctuation, spaces.
WORD_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# SuperBPE's second stage sets apart only digits, runs of punctuation and runs of spaces. Unlike its
# authors' pattern, this does not take marks for punctuation, which would cut up Thai and Hindi words.
SUPERWORD_PATTERN = r"\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{2,}[\r\n/]*| +(?!\S)"


def _byte_level_parts() -> dict[str, Component | None]:
    splitter = sequence("pretokenizers", [split({"Regex": WORD_PATTERN}), BYTE_LEVEL])
    return dict.fromkeys(hf_steps.PARTS) | {"pre_tokenizer": splitter, "decoder": BYTE_LEVEL}


@dataclass(frozen=True)
class Recipe:
    parts: dict[str, Component | None] = field(default_factory=_byte_level_parts)  # As in a tokenizer.json.
    model: BpeModel = field(default_factory=lambda: BpeModel({}, []))  # Only its settings count.
    specials: Sequence[AddedToken] = ()
    plain_tokens: Sequence[AddedToken] = ()  # The added tokens that are not special.
    template_tokens: dict[int, str] = field(default_factory=dict)  # By their ids in the post-processor.
    settings: Settings = field(default_factory=Settings)

    @property
    def normalizers(self) -> tuple[Step, ...]:
        nodes = hf_steps.components(self.parts["normalizer"], "normalizers")
        return tuple(step for node in nodes for step in hf_steps.normalizer_steps(node))

    @property
    def pre_tokenizers(self) -> tuple[Step, ...]:
        nodes = hf_steps.components(self.parts["pre_tokenizer"], "pretokenizers")
        return tuple(step for node in nodes for step in hf_steps.pre_tokenizer_steps(node))

    @property
    def is_byte_level(self) -> bool:
        return ByteChars() in (*self.normalizers, *self.pre_tokenizers)

    @property
    def ends_in_bytes(self) -> bool:
        """Whether the last step only spells bytes as characters, so that training can read the bytes."""
        return self.pre_tokenizers[-1:] == (ByteChars(),)

    @property
    def has_byte_fallback(self) -> bool:
        return bool(self.model.byte_ids) and not self.is_byte_level

    @property
    def first_tokens(self) -> list[str]:
        """Those that the vocabulary has whatever the corpus, and that come before its alphabet."""
        byte_tokens = [f"<0x{byte:02X}>" for byte in range(256) if self.has_byte_fallback]
        return [*(t.content for t in self.specials), *byte_tokens, *(t.content for t in self.plain_tokens)]

    def with_specials(self, given: Iterable[Token] | None) -> "Recipe":
        """With these in place of its own, unless None, and then any that the pipeline cannot do without."""
        own = {token.content: token for token in self.specials}
        chosen = dict(own) if given is None else {t.content: t for t in _special_tokens(given, own)}
        plain = {token.content: token for token in self.plain_tokens if token.content not in chosen}
        for content in filter(None, (self.model.unk_token, *self.template_tokens.values())):
            if content not in plain:
                chosen.setdefault(content, own.get(content) or AddedToken(0, content, special=True))
        kept = chosen.keys() | plain.keys()
        roles: dict[str, Any] = {role: None for role in ROLES if getattr(self.settings, role) not in kept}
        settings = self.settings._replace(**roles)
        if not own.keys() <= chosen.keys():  # A chat template may write any of them.
            settings = settings._replace(chat_template=None, named_tokens=None, chat_control_tokens=None)
        return replace(
            self, specials=list(chosen.values()), plain_tokens=list(plain.values()), settings=settings
        )

    def for_superwords(self) -> "Recipe":
        """With a pre-tokenizer that no longer splits at spaces."""
        if not self.ends_in_bytes or self.model.continuing_subword_prefix or self.model.end_of_word_suffix:
            raise UnsupportedError(
                "superwords_from needs a `like` that is byte-level, with no subword prefix or suffix."
            )
        prefix = [pre_tokenizer_of(step) for step in self.pre_tokenizers[:1] if isinstance(step, Prepend)]
        splitter = sequence("pretokenizers", [*prefix, split({"Regex": SUPERWORD_PATTERN}), BYTE_LEVEL])
        # The second stage learns from what merging gives, so encoding must not take a shortcut past it.
        model = replace(self.model, ignore_merges=False)
        return replace(self, parts=self.parts | {"pre_tokenizer": splitter}, model=model)

    def tokenizer_json(self, learnt: Learnt) -> bytes:
        model, tokens = self.model, learnt.tokens
        new_ids = {index: learnt.ids[token] for index, token in self.template_tokens.items()}
        root = {
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": [
                token_entry(token) | {"id": learnt.ids[token.content]}
                for token in (*self.specials, *self.plain_tokens)
            ],
            **self.parts,
            "post_processor": _renumbered(self.parts["post_processor"], new_ids),
            "model": {
                "type": "BPE",
                "dropout": model.dropout,
                "unk_token": model.unk_token,
                "continuing_subword_prefix": model.continuing_subword_prefix,
                "end_of_word_suffix": model.end_of_word_suffix,
                "fuse_unk": model.fuse_unk,
                "byte_fallback": bool(model.byte_ids),
                "ignore_merges": model.ignore_merges,
                "vocab": learnt.ids,
                "merges": [(tokens[left], tokens[right]) for left, right in learnt.merges],
            },
        }
        return json.dumps(root, ensure_ascii=False, separators=(",", ":")).encode()


def recipe_like(like: Tokenizer) -> Recipe:
    spec = like._vocabulary.spec
    if not isinstance(spec.model, BpeModel):
        kind = like.model_details()["model_type"]
        raise InvalidValueError(f"like must be a BPE tokenizer, and this is a {kind} one.")
    if spec.host_function:
        raise UnsupportedError("like has a normaliser written in Python. Apply it to the texts instead.")
    is_version1 = format_of(spec).holds_template and not is_version2(spec.parts)
    names = dict(spec.tokens) | {token.id: token.content for token in spec.added_tokens}
    used = [slot.id for slot in (*spec.templates.single, *spec.templates.pair) if slot.id >= 0]
    if missing := [index for index in used if index not in names]:
        raise InvalidValueError(
            f"The template of like has the id {missing[0]}, which is not in its vocabulary."
        )
    added = sorted(spec.added_tokens, key=lambda token: token.id)
    return Recipe(
        parts={name: spec.parts.get(name) for name in hf_steps.PARTS}
        if is_version1
        else parts_of(spec, names),
        model=replace(spec.model, vocab={}, merges=[]),
        specials=[token for token in added if token.special],
        # A tokenizer.json's way to find a token in normalised text is to normalise the token too.
        plain_tokens=[replace(t, normalized=t.normalized or t.verbatim) for t in added if not t.special],
        template_tokens={index: names[index] for index in used},
        settings=like._state[0].settings,
    )


def _special_tokens(given: Any, own: dict[str, AddedToken]) -> Iterator[AddedToken]:
    """Each is a string, or an object like `tokenizers.AddedToken`, whose flags are kept."""
    if isinstance(given, set | frozenset):
        raise InvalidTypeError("special_tokens must be a list, not a set: their order decides their ids.")
    for token in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        content = getattr(token, "content", token)
        if not isinstance(content, str) or not content:
            raise InvalidValueError(f"A special token must be a string that is not empty, not {token!r:.60}.")
        check_texts([content])
        if token is content:
            yield own.get(content) or AddedToken(0, content, special=True)
        else:
            flags = {name: bool(getattr(token, name, False)) for name in FLAGS if name != "special"}
            yield AddedToken(0, content, special=True, **flags)


def _renumbered(post_processor: Component | None, new_ids: dict[int, int]) -> Component | None:
    """A copy that names its tokens by their new ids."""
    copy = json.loads(json.dumps(post_processor))
    for node in hf_steps.components(copy, "processors"):
        for name in node.keys() & {"cls", "sep"}:
            node[name][1] = new_ids[node[name][1]]
        if listed := node.get("special_tokens"):  # It may list tokens that its templates never use.
            node["special_tokens"] = {
                name: entry | {"ids": [new_ids[index] for index in entry["ids"]]}
                for name, entry in listed.items()
                if new_ids.keys() >= set(entry["ids"])
            }
    return copy
