"""Keeps a tokenizer's spec and tables on disk, so that the next process neither parses nor builds them.

A file's key is the hash of the tokenizer's source, the edits made since, and the hash of all the
package's own files: any of them may have had a hand in a table. A spec that holds a user's function
has no key, since that may do something else tomorrow.
"""

import contextlib
import functools
import hashlib
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gputok.errors import InvalidValueError
from gputok.runtime import cache
from gputok.spec import Spec
from gputok.structures import packing
from gputok.version import VERSION

Built = TypeVar("Built")

SMALLEST_SOURCE = 1 << 17  # Bytes. A smaller tokenizer is built in a moment.
_USUAL_MEGABYTES = 1000

# Kept beside the specs and not in them, so that an edited copy of a spec never has the original's key.
_keys: weakref.WeakKeyDictionary[Spec, str] = weakref.WeakKeyDictionary()


def spec_of(size: int, identify: Callable[[], str], parse: Callable[[], Spec]) -> Spec:
    """The spec of a source of `size` bytes. `identify` gives all that `parse` depends on."""
    if size < SMALLEST_SOURCE or not _most_bytes():
        return parse()

    def measured() -> Spec:
        spec = parse()
        _ = spec.vocab_size  # It is then stored too, and is known without the vocabulary.
        return spec

    key = _builders() + identify()
    spec = _fetch(cache.Entry("spec", "tables", key), measured, ())
    _keys[spec] = key
    return spec


def derived(spec: Spec, original: Spec, edit: str = "") -> Spec:
    """Gives `spec` a key if `original` has one. `edit` says all that makes their tables differ."""
    if key := _keys.get(original):
        _keys[spec] = key + edit
    return spec


def tables_of(spec: Spec, name: str, build: Callable[[], Built], known: Sequence[Any] = ()) -> Built:
    """What `build` makes of a spec, from which alone it must follow. `known` is as for `packing.pack`."""
    key = _keys.get(spec)
    return _fetch(cache.Entry(name, "tables", key + name), build, known) if key else build()


def _fetch(entry: cache.Entry, build: Callable[[], Built], known: Sequence[Any]) -> Built:
    if stored := entry.read():
        with contextlib.suppress(packing.UnpackableError):
            return packing.unpack(stored, known)
    value = build()
    with contextlib.suppress(packing.UnpackableError):
        entry.write(packing.pack(value, known), _most_bytes())
    return value


def _most_bytes() -> int:
    given = os.environ.get("GPUTOK_CACHE_MB") or str(_USUAL_MEGABYTES)
    if not given.isdecimal():
        raise InvalidValueError(f"GPUTOK_CACHE_MB must be a whole number of megabytes, not {given!r}.")
    return int(given) * 10**6


@functools.cache
def _builders() -> str:
    """Python's version counts, since its own Unicode tables differ from one to the next."""
    hasher, package = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.glob("unicode/*.xz")]):
        hasher.update(path.read_bytes())
    return repr((VERSION, sys.version_info[:2], sys.byteorder, hasher.hexdigest()))
