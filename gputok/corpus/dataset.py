"""Reads shards back."""

import bisect
import copy
import functools
import hashlib
import json
import numbers
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from gputok.batch import labels_of
from gputok.corpus.indexed import GAPS, Shard
from gputok.corpus.manifest import FileEntry, read_manifest
from gputok.corpus.mapping import map_file
from gputok.corpus.permutation import shuffled
from gputok.errors import FormatError, InvalidValueError, check_count, check_index, check_whole
from gputok.formats.checks import StrPath, as_path
from gputok.structures.tensors import ends_of

_MOST_OPEN = 4096  # Shards. Linux allows a process about 65,000 maps.


class _Side(NamedTuple):
    """One side of a split. Only the held-out documents are listed, since they are mostly few."""

    held_out: np.ndarray  # Their numbers in the corpus that was split, in order.
    others_before: np.ndarray | None  # On the other side: for each of them, how many others precede it.
    name: str

    def parent_numbers(self, documents: np.ndarray) -> np.ndarray:
        if self.others_before is None:
            return self.held_out[documents]
        return documents + np.searchsorted(self.others_before, documents, "right")


class CorpusDataset(torch.utils.data.Dataset[torch.Tensor]):
    """The documents in a folder of shards, each as an int64 tensor.

    With `seq_len`, an item is instead the next `seq_len` ids of all the documents end to end.
    `verify` checks every file's checksum first; sizes are always checked.
    """

    def __init__(self, folder: StrPath, seq_len: int | None = None, *, verify: bool = False) -> None:
        self._folder = as_path(folder).absolute()
        self.manifest = read_manifest(self._folder)
        if not self.manifest.get("complete"):
            raise InvalidValueError(f"{folder} is not finished. Run the same `gputok corpus` command again.")
        self._seq_len = None if seq_len is None else check_count("seq_len", seq_len, least=1)
        shards = [shard for shard in self.manifest["shards"] if shard["documents"]]
        for name, expected in (item for shard in shards for item in shard["files"].items()):
            _check_file(self._folder / name, expected, verify)
        self._entries = shards
        self._first_documents = ends_of([shard["documents"] for shard in shards])
        self._first_tokens = ends_of([shard["tokens"] for shard in shards])
        self._sides: tuple[_Side, ...] = ()  # The splits that led here, latest first.
        self._document_starts: np.ndarray | None = None  # Only for a side that is read with `seq_len`.
        self._open: dict[int, Shard] = {}

    def __len__(self) -> int:
        return self.manifest["tokens"] // self._seq_len if self._seq_len else self.manifest["documents"]

    def __getitem__(self, index: int) -> torch.Tensor:
        parts = [shard.ids[span] for shard, span in self._spans(index)]
        return torch.from_numpy(np.concatenate(parts, dtype=np.int64))

    def labels(self, index: int) -> torch.Tensor:
        """The ids of an item, with -100 for those of a conversation that the assistant did not say."""
        masks = [shard.mask[span] for shard, span in self._spans(index) if shard.mask is not None]
        ids = self[index]
        return labels_of(ids, torch.from_numpy(np.concatenate(masks) != 0)) if masks else ids

    def source(self, document: int) -> tuple[str, int]:
        """The path of the file that a document came from, and the number of its record there, from 0."""
        number, record = self._locate(check_index("document", document, self.manifest["documents"]))
        entry = self._entries[number]
        if (name := entry["name"] + GAPS) in entry["files"]:
            documents_before = map_file(self._folder / name).view("<i8")
            record += int(np.searchsorted(documents_before, record, "right"))
        for path, first, count in self._parts[entry["name"]]:
            if record < count:
                return path, first + record
            record -= count
        raise FormatError(f"{self._folder}: the manifest does not agree with {entry['name']}.")

    @functools.cached_property
    def _parts(self) -> dict[str, list[tuple[str, int, int]]]:
        """By shard: the path, the first record and the count of records of each part of an input."""
        manifest, parts, passed = self.manifest, defaultdict(list), Counter[int]()
        if manifest["version"] < 3 and (len(manifest["inputs"]) > 1 or manifest["skipped"]):
            raise InvalidValueError(
                f"{self._folder} is from a gputok that did not note where documents came from. Run the same "
                "`gputok corpus` command again, which adds that."
            )
        for shard in manifest["shards"]:
            sizes = [(part["input"], part["records"]) for part in shard.get("parts", ())]
            for number, count in sizes or [(0, shard["documents"])]:
                parts[shard["name"]].append((manifest["inputs"][number]["path"], passed[number], count))
                passed[number] += count
        return parts

    def split(self, fraction: float, seed: int = 0) -> tuple["CorpusDataset", "CorpusDataset"]:
        """`(rest, held_out)`, with that fraction of the documents held out at random, and at least one.

        Both keep the documents' order and share the shards. Their manifests have their own totals.
        """
        if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
            raise InvalidValueError(f"fraction must be between 0 and 1, not {fraction!r}.")
        if (count := self.manifest["documents"]) < 2:
            raise InvalidValueError(f"{self!r} has {count} documents, which is too few to split.")
        seed, size = check_whole("seed", seed), min(max(round(float(fraction) * count), 1), count - 1)
        chosen = np.sort(shuffled(count, ("held out", seed), 0, size))
        name = f".split({float(fraction)}, seed={seed})"
        rest = self._with_side(_Side(chosen, chosen - np.arange(size), f"{name}[0]"))
        held_out = self._with_side(_Side(chosen, None, f"{name}[1]"))
        held_out.manifest["documents"], rest.manifest["documents"] = size, count - size
        held_out.manifest["tokens"] = int(held_out._lengths().sum())
        rest.manifest["tokens"] -= held_out.manifest["tokens"]
        if "labelled_tokens" in self.manifest:
            held_out.manifest["labelled_tokens"] = held_out._count_labels()
            rest.manifest["labelled_tokens"] -= held_out.manifest["labelled_tokens"]
        return rest, held_out

    def _with_side(self, side: _Side) -> "CorpusDataset":
        view = copy.copy(self)
        view.manifest, view._sides, view._document_starts = self.manifest.copy(), (side, *self._sides), None
        return view

    def _by_shard(self) -> Iterator[tuple[Shard, np.ndarray]]:
        """Each shard, with the numbers within it of the documents that this corpus has."""
        documents = stored_numbers(self, np.arange(self.manifest["documents"]))
        for number, part in enumerate(
            np.split(documents, np.searchsorted(documents, self._first_documents[1:-1]))
        ):
            yield self._shard(number), part - self._first_documents[number]

    def _lengths(self) -> np.ndarray:
        return np.concatenate(
            [shard.lengths[documents] for shard, documents in self._by_shard()], dtype=np.int64
        )

    def _count_labels(self) -> int:
        return sum(shard.count_labels(documents) for shard, documents in self._by_shard())

    def _spans(self, index: int) -> Iterator[tuple[Shard, slice]]:
        """Where the ids of an item lie."""
        index = check_index("item", index, len(self))
        if self._seq_len is None:
            yield self._document_span(index)
            return
        at, stop = index * self._seq_len, (index + 1) * self._seq_len
        while at < stop:
            shard, span = self._span_from(at)
            yield shard, slice(span.start, min(span.stop, span.start + stop - at))
            at += span.stop - span.start

    def _span_from(self, token: int) -> tuple[Shard, slice]:
        """The ids that lie together from there on: to the end of the shard, or on a side, the document."""
        if not self._sides:
            shard = self._shard(number := bisect.bisect_right(self._first_tokens, token) - 1)
            return shard, slice(token - int(self._first_tokens[number]), len(shard.ids))
        if self._document_starts is None:
            self._document_starts = ends_of(self._lengths())
        shard, span = self._document_span(document := bisect.bisect_right(self._document_starts, token) - 1)
        return shard, slice(span.start + token - int(self._document_starts[document]), span.stop)

    def _document_span(self, document: int) -> tuple[Shard, slice]:
        number, within = self._locate(document)
        return (shard := self._shard(number)), shard.span(within)

    def _locate(self, document: int) -> tuple[int, int]:
        """The number of its shard, and its number within that."""
        stored = int(stored_numbers(self, np.array(document))) if self._sides else document
        number = bisect.bisect_right(self._first_documents, stored) - 1
        return number, stored - int(self._first_documents[number])

    def _shard(self, number: int) -> Shard:
        shard = self._open.get(number)
        if shard is None:
            if len(self._open) >= _MOST_OPEN:
                self._open.clear()
            has_mask = self.manifest["options"].get("chat", False)
            shard = self._open[number] = Shard(self._folder / self._entries[number]["name"], has_mask)
        return shard

    def __repr__(self) -> str:
        return f"CorpusDataset({str(self._folder)!r})" + "".join(side.name for side in reversed(self._sides))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_open": {}}  # Pickling a map would copy the file.


def _check_file(path: Path, expected: FileEntry, verify: bool) -> None:
    if not path.is_file() or path.stat().st_size != expected["size"]:
        raise FormatError(f"{path} is missing or truncated. Run the same `gputok corpus` command again.")
    if verify:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected["sha256"]:
                raise FormatError(
                    f"{path} is corrupt. Delete it, and run the same `gputok corpus` command again."
                )


def mapped_shards(corpus: CorpusDataset) -> list[Shard]:
    """All that have documents, for the loader."""
    return [corpus._shard(number) for number in range(len(corpus._entries))]


def stored_numbers(corpus: CorpusDataset, documents: np.ndarray) -> np.ndarray:
    """The numbers that these documents of a corpus have among all of its folder's."""
    for side in corpus._sides:
        documents = side.parent_numbers(documents)
    return documents


def checksum_of(corpus: CorpusDataset) -> str:
    """Of the documents and not their folder, which may move between runs. Loader states hold it."""
    files = [
        {name: file for name, file in shard["files"].items() if not name.endswith(GAPS)}
        for shard in corpus.manifest["shards"]
    ]
    described = json.dumps(files, sort_keys=True) + "".join(side.name for side in corpus._sides)
    return hashlib.sha256(described.encode()).hexdigest()[:16]
