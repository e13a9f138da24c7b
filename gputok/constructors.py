"""The ways to make a tokenizer, and to store one."""

import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any, Self

import torch

from gputok.attributes import ASSIGNABLE, Attributes
from gputok.backends.devices import resolve_device
from gputok.collate.encoder import Encoder, encoder_for
from gputok.collate.function_encoder import FunctionEncoder
from gputok.collate.options import check_keywords
from gputok.decoders.decoder import Decoder
from gputok.errors import InvalidTypeError, NotFoundError, UnsupportedError
from gputok.formats import live
from gputok.formats.checks import StrPath, as_path, naming, read_file
from gputok.formats.composing import with_parts
from gputok.formats.declared import with_extra_tokens
from gputok.formats.editing import EDGES, with_added_tokens, with_bos_and_eos, with_prefix_space
from gputok.formats.hf_steps import PARTS
from gputok.formats.hub import Folder, HubRepository
from gputok.formats.pretrained import read_folder
from gputok.formats.saved import write_folder
from gputok.formats.settings import ROLES, Settings
from gputok.formats.source import STORAGE_VERSION, Source, source_of
from gputok.normalized import has_function
from gputok.spec import Spec
from gputok.vocabulary import Vocabulary

_LOADER_KEYWORDS = "device", "add_prefix_space", *ASSIGNABLE
_IGNORED_KEYWORDS = "use_fast", "trust_remote_code"


class Loadable(Attributes):
    """Every loader takes `device` (CUDA if torch has it, else the CPU), `add_prefix_space`, and
    any assignable attribute, such as `padding_side="left"`."""

    def __init__(self) -> None:
        raise InvalidTypeError("Make a Tokenizer with from_pretrained, from_file or another loader.")

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: StrPath,
        device: Any = None,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        cache_dir: StrPath | None = None,
        local_files_only: bool = False,
        **attributes: Any,
    ) -> Self:
        """A Hub repository or a folder, with the special tokens and settings in its config files.

        It also takes `add_bos_token` and `add_eos_token`, as `AutoTokenizer` does. `use_fast` and
        `trust_remote_code` change nothing: no remote code is ever run.
        """
        if not isinstance(name_or_folder, str | os.PathLike):
            raise InvalidTypeError(f"Expected a name or a folder, not {type(name_or_folder).__name__}.")
        path, name = Path(name_or_folder).expanduser(), os.fspath(name_or_folder)
        check_keywords(attributes, (*_LOADER_KEYWORDS, *EDGES, *_IGNORED_KEYWORDS))
        given = {key: attributes.pop(key, None) for key in (*EDGES, *_IGNORED_KEYWORDS)}
        edges = {key: bool(given[key]) for key in EDGES if given[key] is not None}
        if os.path.isfile(path):
            source = source_of(read_file(path), str(path))
            source = with_bos_and_eos(source, source.read(), edges) if edges else source
            return cls._load(source, None, device, attributes)
        if os.path.isdir(path):
            folder = Folder(path / (subfolder or ""))
        elif isinstance(name_or_folder, str) and name.count("/") < 2 and name[:1] not in "/.~":
            options = {"revision": revision, "subfolder": subfolder, "token": token, "cache_dir": cache_dir}
            folder = HubRepository(name, options | {"local_files_only": local_files_only})
        else:
            raise NotFoundError(f"{name}: no such folder.")
        source, spec, settings = read_folder(folder, edges)
        return cls._load(source, settings, device, attributes, spec)

    @classmethod
    def from_file(cls, path: StrPath, device: Any = None, **attributes: Any) -> Self:
        """A `tokenizer.json`, a SentencePiece `.model` or a `tekken.json`, told apart by content."""
        return cls._load(source_of(read_file(path), str(path)), None, device, attributes)

    @classmethod
    def from_bytes(cls, data: bytes, device: Any = None, **attributes: Any) -> Self:
        """The content of a file that `from_file` would take."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InvalidTypeError(f"Expected bytes, not {type(data).__name__}.")
        return cls._load(source_of(bytes(data), "The tokenizer's bytes"), None, device, attributes)

    @classmethod
    def from_sentencepiece(cls, model: Any, device: Any = None, **attributes: Any) -> Self:
        """A `SentencePieceProcessor` or a `ModelProto`."""
        return cls._load(live.from_sentencepiece(model), None, device, attributes)

    @classmethod
    def from_tiktoken(
        cls,
        encoding: Any,
        pattern: str | None = None,
        special_tokens: Mapping[str, int] | None = None,
        device: Any = None,
        **attributes: Any,
    ) -> Self:
        """A `tiktoken.Encoding`, its name, or a rank file with its pattern. Gives `encode_ordinary`'s ids."""
        return cls._load(live.from_tiktoken(encoding, pattern, special_tokens), None, device, attributes)

    @classmethod
    def from_transformers(cls, tokenizer: Any, device: Any = None, **attributes: Any) -> Self:
        """A live tokenizer of transformers or tokenizers, as it is now."""
        if isinstance(own := getattr(tokenizer, "gputok_tokenizer", None), Loadable):
            return cls._load(own._source, own._state[0].settings, device, attributes)
        return cls._load(*live.from_transformers(tokenizer), device, attributes)

    @classmethod
    def default(cls, device: Any = None, **attributes: Any) -> Self:
        """The small SentencePiece BPE model inside the package. It adds bos and eos."""
        data = resources.files("gputok").joinpath("data/default.model").read_bytes()
        return cls._load(
            Source("sentencepiece", data, "The default model", before=[1], after=[2]),
            None,
            device,
            attributes,
        )

    @classmethod
    def _load(
        cls,
        source: Source,
        settings: Settings | None,
        device: Any,
        attributes: dict[str, Any],
        spec: Spec | None = None,
    ) -> Self:
        """`spec` is the source's, if that has been read already."""
        check_keywords(attributes, _LOADER_KEYWORDS)
        device = resolve_device(device)
        if (prefix := attributes.pop("add_prefix_space", None)) is not None:
            source, spec = with_prefix_space(source, bool(prefix)), None
        tokenizer = cls.__new__(cls)
        tokenizer._build(source, spec or source.read(), settings or Settings(), device, fills_roles=True)
        for name, value in attributes.items():
            setattr(tokenizer, name, value)
        return tokenizer

    def _build(
        self,
        source: Source,
        spec: Spec,
        settings: Settings,
        device: torch.device,
        like: Encoder | None = None,
        fills_roles: bool = False,
    ) -> None:
        """`like` is an encoder of the same model and pre-tokenizers, whose tables may be reused."""
        self._source, self._vocabulary = source, Vocabulary(spec)
        with naming(source.name):
            self._encoder = (FunctionEncoder if has_function(spec) else encoder_for)(spec, device, like)
            self._decoder = Decoder(spec, self._vocabulary)
        id_of, fallbacks = self._vocabulary.id_of, dict(spec.roles if fills_roles else ())
        roles: dict[str, Any] = {
            r: t if id_of(t := getattr(settings, r)) is not None else fallbacks.get(r) for r in ROLES
        }
        if settings.uses_type_ids is None:
            settings = settings._replace(uses_type_ids=_has_segments(spec))
        self._adopt(settings._replace(**roles))

    def to(self, device: Any) -> Self:
        """A new tokenizer, with its tables on `device`."""
        twin, spec = type(self).__new__(type(self)), self._vocabulary.spec
        twin._build(self._source, spec, self._state[0].settings, resolve_device(device), self._encoder)
        return twin

    def with_tokens(self, tokens: str | Iterable[Any], special: bool = False) -> Self:
        """A new tokenizer that also has these tokens. Those that are new get the next free ids.

        A token is a string, or an object like `tokenizers.AddedToken`, whose flags are kept.
        """
        added = self._vocabulary.additions(tokens, special, marks_spaces=self._source.kind == "sentencepiece")
        source = with_added_tokens(self._source, added) if added else self._source
        specials = [token.content for token in added if token.special]
        return self._edited(replace(source, config=with_extra_tokens(source.config, specials)))

    def with_pipeline(self, **parts: Any) -> Self:
        """A new tokenizer with another `normalizer`, `pre_tokenizer`, `post_processor` or `decoder`.

        Each is a dict as in `tokenizer.json`, an object of tokenizers, or None to remove it.
        A normaliser may also be a function that edits a `NormalizedString` in place.
        """
        check_keywords(parts, tuple(PARTS))
        source = with_parts(self._source, parts) if parts else self._source
        return self._edited(source, same_splits="pre_tokenizer" not in parts)

    def _edited(self, source: Source, same_splits: bool = True) -> Self:
        spec, twin = source.read(), type(self).__new__(type(self))
        # In a SentencePiece model added tokens are pieces, so its model's tables change too.
        like = self._encoder if same_splits and source.kind != "sentencepiece" else None
        twin._build(source, spec, self._state[0].settings, self._encoder.device, like)
        return twin

    def save_pretrained(self, folder: StrPath) -> list[Path]:
        """Writes files that `from_pretrained` and the source's own library both load."""
        return write_folder(as_path(folder), self._source, self._vocabulary.spec, self._state[0].settings)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the source: its vocabulary, rules and template, but not what can be assigned."""
        return self._source.digest()

    def __copy__(self) -> Self:
        return self.to(self._encoder.device)

    def __deepcopy__(self, memo: Any) -> Self:
        return self.to(self._encoder.device)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": self._source.version,
            "data": self._source.data,
            "source": self._source.settings(),
            "normalizer_function": self._source.normalizer_function,
            "config": dict(self._source.config),
            "settings": self._state[0].settings._asdict(),
            "device": self._encoder.device.type,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > STORAGE_VERSION:
            raise UnsupportedError(
                f"This tokenizer was pickled in format {state['version']}, by a newer gputok. Upgrade."
            )
        apart = {key: state[key] for key in ("data", "normalizer_function", "config") if key in state}
        source = Source(**apart, **state["source"])
        self._build(source, source.read(), Settings(**state["settings"]), resolve_device(state["device"]))


def _has_segments(spec: Spec) -> bool:
    """With no config to say so, a model takes type ids if it is framed as BERT frames pairs."""
    slots = spec.templates.pair
    separated = len(slots) == 5 and slots[0].id != slots[2].id == slots[4].id >= 0
    return separated and any(slot.type_id for slot in slots)
