"""From a file to a `Spec`, and back."""

import dataclasses
import hashlib
import json
import re
import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from gputok.errors import FormatError
from gputok.formats.checks import BOM, naming, reject_stand_ins
from gputok.formats.format import Format
from gputok.formats.hf_json import TokenizerJson
from gputok.formats.kimi import Kimi
from gputok.formats.sentencepiece_model import SentencePiece
from gputok.formats.tekken import Tekken, is_tekken
from gputok.formats.tiktoken_ranks import Ranks, is_rank_file
from gputok.garbage import collection_paused
from gputok.spec import Source, Spec
from gputok.structures import table_cache

FORMATS: Mapping[str, Format] = {
    "tokenizers": TokenizerJson(),
    "sentencepiece": SentencePiece(),
    "tiktoken": Ranks(),
    "tekken": Tekken(),
    "kimi": Kimi(),
}
_written: weakref.WeakKeyDictionary[Spec, Source] = weakref.WeakKeyDictionary()


def format_of(spec: Spec) -> Format:
    return FORMATS[spec.source.kind]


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


def read(source: Source) -> Spec:
    """From the cache, if an earlier process has read the same source."""

    def parse() -> Spec:
        with naming(source.name), collection_paused():
            spec = FORMATS[source.kind].read(source).changed(source=Spec.source)  # The cache needs no copy.
        return marked_special(spec, source.implied_specials, True)

    def identify() -> str:
        return json.dumps(record_of(source)) + hashlib.sha256(source.data).hexdigest()

    spec = table_cache.spec_of(len(source.data), identify, parse)
    return table_cache.derived(spec.changed(source=source), spec)


def write(spec: Spec) -> Source:
    """A source that reads as `spec`, in the format that it came in, less any Python function."""
    if not spec.is_edited:
        return spec.source
    if spec not in _written:
        with naming(spec.source.name), collection_paused():
            _written[spec] = format_of(spec).write(marked_special(spec, spec.source.implied_specials, False))
    return _written[spec]


def marked_special(spec: Spec, contents: Collection[str], special: bool) -> Spec:
    if not contents:
        return spec
    tokens = (replace(t, special=special) if t.content in contents else t for t in spec.added_tokens)
    return spec.changed(added_tokens=tuple(tokens), vocab_size=spec.vocab_size)


def record_of(source: Source) -> dict[str, Any]:
    """What is stored beside the file: the fields that are set, as JSON values."""
    names = (field.name for field in dataclasses.fields(source) if field.name not in ("data", "name"))
    return dict(json.loads(json.dumps({name: value for name in names if (value := getattr(source, name))})))
