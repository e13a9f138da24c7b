"""Reads a tokenizer's folder, in the layouts that transformers has saved."""

import importlib.util
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gputok.errors import NotFoundError
from gputok.formats import classes, declared, vocab_files
from gputok.formats.checks import decode_text, naming, parse_json
from gputok.formats.classes import TokenizerClass
from gputok.formats.converted import convert
from gputok.formats.editing import EDGES, with_added_tokens, with_bos_and_eos
from gputok.formats.hub import Folder
from gputok.formats.saved import (
    CONFIG,
    FINDS_SPECIALS,
    JSON,
    NAMED_TEMPLATES,
    SPECIALS,
    TEKKEN,
    TEMPLATE,
    saved_source,
)
from gputok.formats.settings import Settings, settings_from
from gputok.formats.source import Source, source_of
from gputok.spec import AddedToken, ByteChars, Spec

_MODEL_CONFIG, _ADDED = "config.json", "added_tokens.json"
_MODELS = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "spm.model")
# The classes that leave a `.model`'s ids as they are, so that the file itself can be followed.
_KEEP_IDS = ("", classes.GENERIC.name, "LlamaTokenizer", "GemmaTokenizer", "T5Tokenizer")
# These models were trained with bos before each text, which their oldest configs do not say.
_START_WITH_BOS = ("llama", "mistral", "mixtral")


class Loaded(NamedTuple):
    source: Source
    spec: Spec  # What the source reads as.
    settings: Settings


def read_folder(folder: Folder, edges: Mapping[str, bool]) -> Loaded:
    """`edges` is the caller's `add_bos_token` and `add_eos_token`, where given."""
    return _Reader(folder, edges).read()


class _Reader:
    def __init__(self, folder: Folder, edges: Mapping[str, bool]) -> None:
        named = folder.matching(NAMED_TEMPLATES, "tool_use", "rag")
        self.folder, self.edges, self.config_name = folder, edges, f"{folder.name}/{CONFIG}"
        self.files = folder.read([JSON, CONFIG, SPECIALS, _ADDED, _MODEL_CONFIG, TEMPLATE, *named])
        config, specials = self.parsed(CONFIG), self.parsed(SPECIALS)
        with naming(folder.name):
            self.config = declared.with_special_tokens_map(config, specials)
        templates = {
            "default" if name == TEMPLATE else Path(name).stem: self.parsed(name, _template_text)
            for name in (TEMPLATE, *named)
            if name in self.files
        }
        if templates:
            self.config["chat_template"] = (
                templates["default"] if list(templates) == ["default"] else templates
            )
        self.model_config = self.parsed(_MODEL_CONFIG)
        self.family = classes.family_of(self.config, self.model_config)
        self.kind = classes.class_of(self.config, self.model_config)

    def parsed(self, name: str, parse: Callable[[bytes], Any] = parse_json) -> Any:
        with naming(f"{self.folder.name}/{name}"):
            return parse(self.files[name]) if name in self.files else {}

    def read(self) -> Loaded:
        with naming(self.config_name):
            source = saved_source(self.folder, self.config, self.files.get(JSON))
        if source:
            return self.read_saved(source)
        if JSON in self.files:
            return self.read_json()
        models = list(dict.fromkeys([*_MODELS, *self.folder.matching("*.model")]))
        tekkens = list(dict.fromkeys([TEKKEN, *self.folder.matching("tekken*.json")]))
        self.files |= self.folder.read([*models, *tekkens, "vocab.txt", "vocab.json", "merges.txt"])
        if name := next((name for name in models if name in self.files), None):
            return self.read_model(name)
        if "vocab.txt" in self.files or self.files.keys() >= {"vocab.json", "merges.txt"}:
            return self.read_vocab_files()
        if name := next((name for name in tekkens if name in self.files), None):
            return self.read_tekken(name)
        raise NotFoundError(f"No tokenizer at {self.folder.name!r}: {self.folder.explain_absence()}.")

    def source_in(self, name: str) -> Source:
        return source_of(self.files[name], f"{self.folder.name}/{name}")

    def read_saved(self, source: Source) -> Loaded:
        """What gputok saved is complete. Only a token that was written into the config since is added."""
        spec = source.read()
        kind = TokenizerClass(self.kind.name, sets_template=self.kind.sets_template)
        edges = {**self.config, **self.edges} if self.edges and source.kind != "tokenizers" else self.edges
        loaded = self.finish(source, spec, kind, _new(self.tokens(spec, kind), spec), edges)
        return _finding_specials(loaded) if self.config["gputok"].get(FINDS_SPECIALS) else loaded

    def read_json(self) -> Loaded:
        source = self.source_in(JSON)
        spec = source.read()
        kind = classes.class_of(self.config, self.model_config, ByteChars() in spec.pre_tokenizers)
        stored = {name: v for name, v in spec.config_defaults if name != "pad_token" or not kind.rebuilds}
        kind = kind._replace(defaults={**kind.defaults, **stored})
        # As in transformers, the file's own template outranks the config's `add_bos_token`.
        return self.finish(source, spec, kind, self.tokens(spec, kind), self.edges)

    def read_model(self, name: str) -> Loaded:
        source = self.source_in(name)
        spec = source.read()
        if self.kind.name not in _KEEP_IDS:
            return self.converted({"vocab_file": name})
        is_known = classes.is_known(self.config, self.model_config)
        if not is_known:
            warnings.warn(
                f"{self.folder.name} names a tokenizer class whose code gputok does not run. The ids are "
                f"sentencepiece's for {name}, without any change that the class would make.",
                stacklevel=5,
            )
        has_sentinels = self.kind.name == "T5Tokenizer"
        if has_sentinels:
            with naming(self.config_name):
                source = with_added_tokens(source, declared.sentinel_tokens(spec, self.config))
            spec = source.read()
        tokens = _new(self.tokens(spec, TokenizerClass(self.kind.name)), spec)
        # A model has no way to say how the spaces around an added token are handled.
        if tokens and self.kind.name and is_known and importlib.util.find_spec("transformers"):
            return self.converted({"vocab_file": name})
        edges = {"add_bos_token": self.family in _START_WITH_BOS, **self.config, **self.edges}
        if has_sentinels:
            edges = {"add_eos_token": True}
        loaded = self.finish(source, spec, self.kind._replace(sets_template=False), tokens, edges)
        return _finding_specials(loaded) if tokens or has_sentinels else loaded

    def read_vocab_files(self) -> Loaded:
        is_wordpiece = "vocab.txt" in self.files
        family = self.family or ("bert" if is_wordpiece else "gpt2")
        if family not in (vocab_files.WORDPIECE_FAMILIES if is_wordpiece else vocab_files.BPE_FAMILIES):
            names = {"vocab_file": "vocab.json", "merges_file": "merges.txt"}
            return self.converted({"vocab_file": "vocab.txt"} if is_wordpiece else names)
        kind = self.kind if self.family else classes.class_of({}, {"model_type": family})
        config = {**kind.defaults, **self.config}
        with naming(self.folder.name):
            if is_wordpiece:
                data = vocab_files.wordpiece_json(self.files["vocab.txt"], config)
            else:
                data = vocab_files.byte_level_json(
                    self.files["vocab.json"], self.files["merges.txt"], config, family
                )
        source = Source("tokenizers", data, self.folder.name)
        spec = source.read()
        return self.finish(source, spec, kind, self.tokens(spec, kind), {**self.config, **self.edges})

    def read_tekken(self, name: str) -> Loaded:
        source, kind = self.source_in(name), classes.UNNAMED
        spec = source.read()
        tokens = _new(self.tokens(spec, kind), spec)
        loaded = self.finish(source, spec, kind, tokens, {**self.config, **self.edges})
        return _finding_specials(loaded) if tokens else loaded

    def converted(self, vocabulary: Mapping[str, str]) -> Loaded:
        """`vocabulary` maps transformers' name for each file to the name that it has here."""
        configs = {name: self.files[name] for name in (CONFIG, SPECIALS, _ADDED) if name in self.files}
        with naming(self.folder.name):
            name = self.kind.name if classes.is_known(self.config, self.model_config) else ""
            source, settings = convert(
                name, {k: self.files[v] for k, v in vocabulary.items()}, configs, self.edges
            )
            settings = settings._replace(chat_template=settings_from(self.config).chat_template)
        source = replace(source, name=self.folder.name, config=self.kept_config(self.kind))
        return Loaded(source, source.read(), settings)

    def tokens(self, spec: Spec, kind: TokenizerClass) -> list[AddedToken]:
        if declared.DECODER in self.config:
            with naming(self.config_name):
                numbered = declared.numbered_tokens(self.config)
        else:
            older = [self.parsed(name) for name in (_ADDED, CONFIG, SPECIALS)]
            with naming(f"{self.folder.name}/{_ADDED}"):
                numbered = declared.listed_tokens(*older)
            numbered |= {token.id: token for token in spec.added_tokens if JSON in self.files}
        with naming(self.config_name):
            return declared.declared_tokens(spec, self.config, numbered, kind)

    def kept_config(self, kind: TokenizerClass) -> dict[str, Any]:
        """The config to save again. It names its class, as `config.json` may not be saved with it."""
        config = {key: value for key, value in self.config.items() if key != "gputok"} | dict(self.edges)
        name = classes.named_class(self.config, self.model_config) or kind.name
        return config | {"tokenizer_class": name} if name else config

    def finish(
        self,
        source: Source,
        spec: Spec,
        kind: TokenizerClass,
        tokens: list[AddedToken],
        edges: Mapping[str, Any],
    ) -> Loaded:
        """Applies what the config adds to a source, whose spec is `spec`."""
        config = {**kind.defaults, **self.config}
        with naming(self.config_name):
            settings = settings_from(config)
        if tokens:
            source = with_added_tokens(source, tokens)
            spec = source.read()
        wanted = {name: edges[name] for name in EDGES if name in edges}
        if wanted and not kind.sets_template:
            with naming(self.config_name):
                framed = with_bos_and_eos(source, spec, settings._asdict() | wanted)
            source, spec = framed, spec if framed == source else framed.read()
        return Loaded(replace(source, config=self.kept_config(kind)), spec, settings)


def _finding_specials(loaded: Loaded) -> Loaded:
    """sentencepiece never looks for special tokens in a text, but a config adds them to be found."""
    splits = bool(loaded.settings.split_special_tokens)
    return loaded._replace(settings=loaded.settings._replace(split_special_tokens=splits))


def _template_text(data: bytes) -> str:
    return decode_text(data).replace("\r\n", "\n")


def _new(tokens: list[AddedToken], spec: Spec) -> list[AddedToken]:
    """Those that the vocabulary lacks."""
    size = spec.vocab_size if tokens else 0
    return [token for token in tokens if token.id >= size]
