"""The ways to make a tokenizer, and to store one."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self, Unpack

import torch

from gputok.attributes import Attributes
from gputok.backends.devices import resolve_device
from gputok.collate.encoder import Encoder, encoder_for
from gputok.collate.function_encoder import FunctionEncoder
from gputok.collate.options import check_keywords
from gputok.decoders.decoder import Decoder
from gputok.errors import InvalidTypeError
from gputok.formats import edits, live, loading, saved
from gputok.formats.checks import StrPath, as_path, naming
from gputok.formats.fingerprint import fingerprint
from gputok.formats.hub import HubOptions
from gputok.formats.settings import Loaded, LoaderOptions, settled
from gputok.formats.source import write
from gputok.spec import Source, Spec
from gputok.vocabulary import Vocabulary

Device = torch.device | str | int | None


class Loadable(Attributes):
    """Every loader takes `device` (CUDA if torch has it, else the CPU), `add_prefix_space`, and
    any assignable attribute, such as `padding_side="left"`."""

    def __init__(self) -> None:
        raise InvalidTypeError("Make a Tokenizer with from_pretrained, from_file or another loader.")

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: StrPath,
        device: Device = None,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        cache_dir: StrPath | None = None,
        local_files_only: bool = False,
        add_bos_token: bool | None = None,
        add_eos_token: bool | None = None,
        fix_mistral_regex: bool | None = None,
        use_fast: bool | None = None,
        trust_remote_code: bool | None = None,
        **attributes: Unpack[LoaderOptions],
    ) -> Self:
        """A Hub repository or a folder, with the special tokens and settings in its config files.

        The keywords are `AutoTokenizer`'s. `use_fast` and `trust_remote_code` change nothing: no remote
        code is ever run.
        """
        hub = HubOptions(
            revision=revision,
            subfolder=subfolder,
            token=token,
            cache_dir=cache_dir,
            local_files_only=local_files_only,
        )
        keywords = {
            "add_bos_token": add_bos_token,
            "add_eos_token": add_eos_token,
            "fix_mistral_regex": fix_mistral_regex,
        }
        check_keywords(attributes, (*LoaderOptions.__annotations__, *hub, *keywords))
        return cls._load(loading.from_pretrained(name_or_folder, hub, keywords), device, attributes)

    @classmethod
    def from_file(cls, path: StrPath, device: Device = None, **attributes: Unpack[LoaderOptions]) -> Self:
        """A `tokenizer.json`, a SentencePiece `.model` or a `tekken.json`, told apart by content."""
        return cls._load(loading.from_file(path), device, attributes)

    @classmethod
    def from_bytes(cls, data: bytes, device: Device = None, **attributes: Unpack[LoaderOptions]) -> Self:
        """The content of a file that `from_file` would take."""
        return cls._load(loading.from_bytes(data), device, attributes)

    @classmethod
    def from_sentencepiece(
        cls, model: object, device: Device = None, **attributes: Unpack[LoaderOptions]
    ) -> Self:
        """A `SentencePieceProcessor` or a `ModelProto`."""
        return cls._load(live.from_sentencepiece(model), device, attributes)

    @classmethod
    def from_tiktoken(
        cls,
        encoding: object,
        pattern: str | None = None,
        special_tokens: Mapping[str, int] | None = None,
        device: Device = None,
        **attributes: Unpack[LoaderOptions],
    ) -> Self:
        """A `tiktoken.Encoding`, its name, or a rank file with its pattern. Gives `encode_ordinary`'s ids."""
        return cls._load(live.from_tiktoken(encoding, pattern, special_tokens), device, attributes)

    @classmethod
    def from_transformers(
        cls, tokenizer: object, device: Device = None, **attributes: Unpack[LoaderOptions]
    ) -> Self:
        """A live tokenizer of transformers or tokenizers, as it is now."""
        if isinstance(own := getattr(tokenizer, "gputok_tokenizer", None), Loadable):
            return cls._load(own._with_spec(own._vocabulary.spec), device, attributes)
        return cls._load(live.from_transformers(tokenizer), device, attributes)

    @classmethod
    def default(cls, device: Device = None, **attributes: Unpack[LoaderOptions]) -> Self:
        """The small SentencePiece BPE model inside the package. It adds bos and eos."""
        return cls._load(loading.default(), device, attributes)

    @classmethod
    def _load(cls, loaded: Loaded, device: Device, attributes: LoaderOptions) -> Self:
        check_keywords(attributes, tuple(LoaderOptions.__annotations__))
        if (prefix := attributes.pop("add_prefix_space", None)) is not None:
            loaded = loaded._replace(spec=edits.with_prefix_space(loaded.spec, bool(prefix)))
        tokenizer = cls.__new__(cls)._build(loaded, resolve_device(device))
        for name, value in attributes.items():
            setattr(tokenizer, name, value)
        return tokenizer

    def _build(self, loaded: Loaded, device: torch.device, like: Encoder | None = None) -> Self:
        """`like` is an encoder of the same model and pre-tokenizers, whose tables may be reused."""
        spec, settings, roles = loaded
        self._vocabulary = Vocabulary(spec)
        with naming(spec.source.name):
            self._encoder = (FunctionEncoder if spec.host_function else encoder_for)(spec, device, like)
            self._decoder = Decoder(spec, self._vocabulary)
        self._adopt(
            settled(settings, spec, self._vocabulary.id_of, dict(spec.roles) if roles is None else roles)
        )
        return self

    def _with_spec(self, spec: Spec) -> Loaded:
        return Loaded(spec, self._state[0].settings, {})

    def _edited(self, spec: Spec, device: torch.device | None = None) -> Self:
        """A new tokenizer with these settings. It shares the tables that the edit has left alone."""
        old = self._vocabulary.spec
        like = (
            self._encoder if spec.model is old.model and spec.pre_tokenizers == old.pre_tokenizers else None
        )
        return (
            type(self).__new__(type(self))._build(self._with_spec(spec), device or self._encoder.device, like)
        )

    def to(self, device: Device) -> Self:
        """A new tokenizer, with its tables on `device`."""
        return self._edited(self._vocabulary.spec, resolve_device(device))

    def with_tokens(self, tokens: edits.Token | Iterable[edits.Token], special: bool = False) -> Self:
        """A new tokenizer that also has these tokens. Those that are new get the next free ids.

        A token is a string, or an object like `tokenizers.AddedToken`, whose flags are kept.
        """
        return self._edited(edits.with_tokens(self._vocabulary.spec, tokens, special))

    def with_pipeline(self, **parts: Unpack[edits.Parts]) -> Self:
        """A new tokenizer with another `normalizer`, `pre_tokenizer`, `post_processor` or `decoder`.

        Each is a dict as in `tokenizer.json`, an object of tokenizers, or None to remove it.
        A normaliser may also be a function that edits a `NormalizedString` in place.
        """
        check_keywords(parts, tuple(edits.Parts.__annotations__))
        return self._edited(edits.with_parts(self._vocabulary.spec, parts))

    def save_pretrained(self, folder: StrPath) -> list[Path]:
        """Writes files that `from_pretrained` and the source's own library both load."""
        return saved.write_folder(as_path(folder), self._vocabulary.spec, self._state[0].settings)

    @property
    def _source(self) -> Source:
        """The file that would be saved."""
        return write(self._vocabulary.spec)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary, rules and template, but not of what can be assigned."""
        return fingerprint(self._vocabulary.spec)

    def __copy__(self) -> Self:
        return self._edited(self._vocabulary.spec)

    def __deepcopy__(self, memo: object) -> Self:
        return self._edited(self._vocabulary.spec)

    def __getstate__(self) -> dict[str, Any]:
        return saved.pickled(self._vocabulary.spec, self._state[0].settings) | {
            "device": self._encoder.device.type
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._build(saved.unpickled(state), resolve_device(state["device"]))
