"""What a tokenizer was made from: enough to build it again, to pickle it and to save it."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, Literal

from gputok.errors import FormatError
from gputok.formats.checks import BOM, check_ids, naming, reject_stand_ins
from gputok.formats.hf_json import read_tokenizer_json
from gputok.formats.hf_steps import read_parts
from gputok.formats.sentencepiece_model import read_sentencepiece
from gputok.formats.tekken import is_tekken, read_tekken
from gputok.formats.tiktoken_ranks import is_rank_file, read_ranks, spec_of_ranks
from gputok.garbage import collection_paused
from gputok.spec import FIRST_TEXT, PREFIX_SPACE, SECOND_TEXT, ByteChars, HostFunction, Slot, Spec, Templates
from gputok.structures.table_cache import spec_of

STORAGE_VERSION = 2  # The newest format of saved folders and of pickles.
_STORED_APART = "data", "name", "normalizer_function", "config"


@dataclass(frozen=True)
class Source:
    kind: Literal["tokenizers", "sentencepiece", "tiktoken", "tekken"]
    data: bytes
    name: str = "The tokenizer"  # For errors only.
    exact_floats: bool = False  # The JSON is a live object's, whose scores were parsed long ago.
    # For the formats that have no template: the ids that go before and after each text.
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    # What a rank file does not hold. A tekken file has its pattern and its own special tokens.
    pattern: str = ""
    special_tokens: Mapping[str, int] = field(default_factory=dict)
    plain_tokens: Sequence[str] = ()  # Those of `special_tokens` that are always matched.
    add_prefix_space: bool = False
    # For the formats that have no place for them: parts from `with_pipeline`, as in a tokenizer.json.
    parts: Mapping[str, Any] = field(default_factory=dict)
    normalizer_function: Callable[[Any], Any] | None = None  # It runs before any other normaliser.
    # The config of the folder that it came from. It changes no id, and is kept to be saved again.
    config: Mapping[str, Any] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks the newer fields, which get their defaults."""
        vars(self).update(vars(Source(**state)))

    def read(self) -> Spec:
        """From the cache, if an earlier process has read the same source."""
        # The digest sorts the settings, but the order of the special tokens matters too.
        return spec_of(len(self.data), lambda: self.digest() + json.dumps(self.settings()), self._parse)

    def _parse(self) -> Spec:
        with naming(self.name), collection_paused():
            spec = self._with_parts(self._read_data())
            check_ids([*self.before, *self.after])
        if self.normalizer_function:
            spec = replace(spec, normalizers=(HostFunction(self.normalizer_function), *spec.normalizers))
        if not self.before and not self.after:
            return spec
        single, second = (
            tuple(Slot(index, kind) for index in (*self.before, text, *self.after))
            for kind, text in enumerate((FIRST_TEXT, SECOND_TEXT))
        )
        return replace(spec, templates=Templates(single, single + second))

    def _read_data(self) -> Spec:
        if self.kind == "tokenizers":
            return read_tokenizer_json(self.data, self.exact_floats)
        if self.kind == "sentencepiece":
            return read_sentencepiece(self.data)
        additions = self.special_tokens, self.plain_tokens, self.add_prefix_space
        if self.kind == "tekken":
            return read_tekken(self.data, *additions)
        return spec_of_ranks(read_ranks(self.data), self.pattern, *additions)

    def _with_parts(self, spec: Spec) -> Spec:
        read = read_parts(self.parts)
        if (
            "normalizers" in read
        ):  # What a SentencePiece model does to spaces stays, since its pieces need it.
            read["normalizers"] += spec.normalizers
        if "pre_tokenizers" in read:  # Ranks are of bytes, however the text is split.
            steps = (*[PREFIX_SPACE] * self.add_prefix_space, *read["pre_tokenizers"])
            read["pre_tokenizers"] = steps if ByteChars() in steps else (*steps, ByteChars())
        return replace(spec, **read)

    def settings(self) -> dict[str, Any]:
        """The fields that are set, as JSON values, other than those that are stored apart."""
        chosen = {key: value for key, value in vars(self).items() if key not in _STORED_APART and value}
        return dict(json.loads(json.dumps(chosen)))

    @property
    def version(self) -> int:
        """The oldest format of folder or pickle that holds it, so that older releases open what they can."""
        return 2 if self.kind == "tekken" or self.parts or self.normalizer_function else 1

    def digest(self) -> str:
        """Stored in manifests and loader states, so it must never change for the same source."""
        settings = json.dumps(self.settings(), sort_keys=True).encode()
        function = _function_identity(self.normalizer_function) if self.normalizer_function else ""
        return hashlib.sha256(settings + function.encode() + self.data).hexdigest()


def _function_identity(function: Any) -> str:
    """Its name and its code, which are the same in every process. The values that it reads are left out."""
    function = getattr(function, "func", function)  # For functools.partial.
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return name + (_code_identity(code) if code else "")


def _code_identity(code: CodeType) -> str:
    def constant(value: Any) -> Any:
        if isinstance(value, frozenset):  # Its order changes from one process to the next.
            return sorted(map(repr, value))
        return _code_identity(value) if isinstance(value, CodeType) else value

    return repr((code.co_code, code.co_names, list(map(constant, code.co_consts))))


def source_of(data: bytes, name: str) -> Source:
    """A `tokenizer.json`, a `tekken.json` or a SentencePiece model, told apart by content."""
    with naming(name):
        reject_stand_ins(data)
    if is_rank_file(data):
        raise FormatError(
            f"{name} is a tiktoken rank file, which does not hold its pattern. "
            "Load it with Tokenizer.from_tiktoken(path, pattern=..., special_tokens=...)."
        )
    is_json = re.match(rb'\s*(\{\s*("|\}|$)|\[\s*["{\]])', data[:4096].removeprefix(BOM))
    if not is_json:
        return Source("sentencepiece", data, name)
    return Source("tekken" if is_tekken(data) else "tokenizers", data, name)
