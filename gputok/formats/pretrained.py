"""Reads a tokenizer's folder, in the layouts that transformers has saved."""

import importlib.util
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gputok.errors import NotFoundError, UnsupportedError
from gputok.formats import classes, declared, edits, kimi, mistral, vocab_files
from gputok.formats.checks import decode_text, field, naming, parse_json
from gputok.formats.classes import TokenizerClass
from gputok.formats.converted import WAY_OUT, convert
from gputok.formats.edits import BOS_AND_EOS
from gputok.formats.hub import Folder
from gputok.formats.saved import (
    CONFIG,
    FINDS_SPECIALS,
    JSON,
    NAMED_TEMPLATES,
    SPECIALS,
    TEMPLATE,
    saved_source,
)
from gputok.formats.settings import Loaded, settings_from
from gputok.formats.source import format_of, read, source_of
from gputok.formats.tekken import Tekken
from gputok.spec import AddedToken, ByteChars, Source, Spec

_MODEL_CONFIG, _ADDED = "config.json", "added_tokens.json"
_MODELS = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "spm.model")
_VOCAB_FILES = "vocab.txt", "vocab.json", "merges.txt"
# The classes that leave a `.model`'s ids as they are, so that the file itself can be followed.
_KEEP_IDS = ("", classes.GENERIC.name, "LlamaTokenizer", "GemmaTokenizer", "T5Tokenizer")
# These models were trained with bos before each text, which their oldest configs do not say.
_START_WITH_BOS = ("llama", "mistral", "mixtral")


def read_folder(folder: Folder, keywords: Mapping[str, bool]) -> Loaded:
    """`keywords` has the caller's `add_bos_token`, `add_eos_token` and `fix_mistral_regex`, where given."""
    return _Reader(folder, keywords).read()


class _Reader:
    def __init__(self, folder: Folder, keywords: Mapping[str, bool]) -> None:
        self.folder, self.keywords, self.config_name = folder, keywords, f"{folder.name}/{CONFIG}"
        self.files = folder.read([JSON, CONFIG, SPECIALS, _ADDED, _MODEL_CONFIG, TEMPLATE])
        folder.check_complete(CONFIG)  # Without it, the rest would load as another tokenizer.
        self.files |= folder.read(named := folder.matching(NAMED_TEMPLATES))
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
        if kimi.is_kimi(self.config) and self.first_of(kimi.Kimi.file_name):
            return self.read_kimi()
        if name := self.first_of(*_MODELS) or self.first_of(*self.folder.matching("*.model")):
            return self.read_model(name)
        self.files |= self.folder.read(_VOCAB_FILES)
        if "vocab.txt" in self.files or self.files.keys() >= {"vocab.json", "merges.txt"}:
            return self.read_vocab_files()
        if name := self.first_of(Tekken.file_name) or self.first_of(*self.folder.matching("*tekken*.json")):
            return self.read_tekken(name)
        if name := self.first_of(*mistral.newest_models(self.folder.matching("*.model.v*"))):
            return self.read_model(name)
        raise NotFoundError(f"No tokenizer at {self.folder.name!r}: {self.folder.explain_absence()}.")

    def first_of(self, *names: str) -> str | None:
        """Reads those of the files that exist, and gives the first one's name."""
        self.files |= self.folder.read(names)
        return next((name for name in names if name in self.files), None)

    def spec_in(self, name: str) -> Spec:
        return read(source_of(self.files[name], f"{self.folder.name}/{name}"))

    def read_saved(self, source: Source) -> Loaded:
        """What gputok saved is complete. Only a token that was written into the config since is added."""
        spec = read(source)
        kind = TokenizerClass(self.kind.name, sets_template=self.kind.sets_template)
        is_in_config = self.keywords and not format_of(spec).holds_template
        framing = {**self.config, **self.keywords} if is_in_config else self.keywords
        loaded = self.finish(spec, kind, _new(self.tokens(spec, kind), spec), framing)._replace(
            default_roles={}
        )
        return _finding_specials(loaded) if self.config["gputok"].get(FINDS_SPECIALS) else loaded

    def read_json(self) -> Loaded:
        spec = self.spec_in(JSON)
        kind = classes.class_of(self.config, self.model_config, ByteChars() in spec.pre_tokenizers)
        stored = {name: v for name, v in spec.config_defaults if name != "pad_token" or not kind.rebuilds}
        kind = kind._replace(defaults={**kind.defaults, **stored})
        # As in transformers, the file's own template outranks the config's `add_bos_token`.
        loaded = self.finish(spec, kind, self.tokens(spec, kind), self.keywords)
        spec = edits.with_implied_specials(
            loaded.spec, declared.implied_specials(loaded.spec, self.config, kind)
        )
        with naming(self.config_name):
            wants_fix = field({**self.config, **self.keywords}, mistral.FIX_REGEX, bool, False)
        if wants_fix and _MODEL_CONFIG in self.files:
            spec = mistral.with_fixed_regex(spec, self.model_config)
        # A model's unknown token has no role unless the config or the class gives it one.
        roles = {role: token for role, token in spec.roles if role != "unk_token"}
        return Loaded(spec, loaded.settings, roles)

    def read_model(self, name: str) -> Loaded:
        self.refuse_unknown_class(name)
        spec = self.spec_in(name)
        if self.kind.name not in _KEEP_IDS:
            return self.converted({"vocab_file": name})
        if has_sentinels := self.kind.name == "T5Tokenizer":
            with naming(self.config_name):
                sentinels = declared.sentinel_tokens(spec, self.config)
            spec = edits.with_added_tokens(spec, sentinels)
        tokens = _new(self.tokens(spec, TokenizerClass(self.kind.name)), spec)
        # A model has no way to say how the spaces around an added token are handled.
        if tokens and self.kind.name and importlib.util.find_spec("transformers"):
            return self.converted({"vocab_file": name})
        starts_with_bos = self.family in _START_WITH_BOS or bool(mistral.newest_models([name]))
        framing = {"add_bos_token": starts_with_bos, **self.config, **self.keywords}
        if has_sentinels:
            framing = {"add_eos_token": True}
        loaded = self.finish(spec, self.kind._replace(sets_template=False), tokens, framing)
        return _finding_specials(loaded) if tokens or has_sentinels else loaded

    def read_vocab_files(self) -> Loaded:
        is_wordpiece = "vocab.txt" in self.files
        self.refuse_unknown_class("vocab.txt" if is_wordpiece else "vocab.json")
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
        spec = read(Source("tokenizers", data, self.folder.name))
        return self.finish(spec, kind, self.tokens(spec, kind), {**self.config, **self.keywords})

    def read_tekken(self, name: str) -> Loaded:
        spec, kind = self.spec_in(name), mistral.CLASS
        tokens = _new(self.tokens(spec, kind), spec)
        loaded = self.finish(spec, kind, tokens, {"add_bos_token": True, **self.config, **self.keywords})
        return _finding_specials(loaded) if tokens else loaded

    def read_kimi(self) -> Loaded:
        name, kind = kimi.Kimi.file_name, kimi.CLASS
        spec = read(Source("kimi", self.files[name], f"{self.folder.name}/{name}", pattern=kimi.PATTERN))
        with naming(self.config_name):
            reserved = kimi.reserved_tokens(spec.vocab_size, declared.numbered_tokens(self.config))
        spec = edits.with_added_tokens(spec, reserved)
        return self.finish(spec, kind, self.tokens(spec, kind), {})

    def refuse_unknown_class(self, file: str) -> None:
        """Only a `tokenizer.json` says all that its class does to a text."""
        if not classes.is_known(self.config, self.model_config):
            name = classes.named_class(self.config, self.model_config) or "its tokenizer class"
            raise UnsupportedError(
                f"{self.folder.name}: {name} is remote code, which gputok never runs, and which may change "
                f"the ids of {file}. {WAY_OUT}"
            )

    def converted(self, vocabulary: Mapping[str, str]) -> Loaded:
        """`vocabulary` maps transformers' name for each file to the name that it has here."""
        files = {role: self.files[name] for role, name in vocabulary.items()}
        configs = {name: self.files[name] for name in (CONFIG, SPECIALS, _ADDED) if name in self.files}
        with naming(self.folder.name):
            spec, settings, roles = convert(self.kind.name, files, configs, self.keywords)
            settings = settings._replace(chat_template=settings_from(self.config).chat_template)
        return Loaded(edits.with_config(spec, self.kept_config(self.kind)), settings, roles)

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
        config = {key: value for key, value in self.config.items() if key != "gputok"} | dict(self.keywords)
        name = classes.named_class(self.config, self.model_config) or kind.name
        return config | {"tokenizer_class": name} if name else config

    def finish(
        self, spec: Spec, kind: TokenizerClass, tokens: list[AddedToken], framing: Mapping[str, Any]
    ) -> Loaded:
        """Applies what the config adds. `framing` may have `add_bos_token` and `add_eos_token`."""
        with naming(self.config_name):
            settings = settings_from({**kind.defaults, **self.config})
            wanted = {
                name: field(dict(framing), name, bool, False) for name in BOS_AND_EOS if name in framing
            }
        spec = edits.with_added_tokens(spec, tokens)
        if wanted and not kind.sets_template:
            spec = edits.with_bos_and_eos(spec, settings._asdict() | wanted)
        return Loaded(edits.with_config(spec, self.kept_config(kind)), settings)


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
