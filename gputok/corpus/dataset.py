"""Reads shards back."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gputok.collate.extras import labels_of
from gputok.corpus.indexed import Shard
from gputok.corpus.manifest import read_manifest
from gputok.errors import FormatError, InvalidValueError, check_count, check_index
from gputok.formats.checks import StrPath, as_path
from gputok.structures.tensors import ends_of

_MOST_OPEN = 4096  # Shards. Linux allows a process about 65,000 maps.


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
        self._names = [shard["name"] for shard in shards]
        self._offsets = ends_of([shard["tokens" if seq_len else "documents"] for shard in shards])
        self._open: dict[int, Shard] = {}

    def __len__(self) -> int:
        return int(self._offsets[-1]) // (self._seq_len or 1)

    def __getitem__(self, index: int) -> torch.Tensor:
        parts = [shard.ids[span] for shard, span in self._spans(index)]
        return torch.from_numpy(np.concatenate(parts, dtype=np.int64))

    def labels(self, index: int) -> torch.Tensor:
        """The ids of an item, with -100 for those of a conversation that the assistant did not say."""
        masks = [shard.mask[span] for shard, span in self._spans(index) if shard.mask is not None]
        ids = self[index]
        return labels_of(ids, torch.from_numpy(np.concatenate(masks) != 0)) if masks else ids

    def _spans(self, index: int) -> Iterator[tuple[Shard, slice]]:
        """Where the ids of an item lie."""
        at = check_index("item", index, len(self)) * (self._seq_len or 1)
        if self._seq_len is None:
            shard, document = self._locate(at)
            yield shard, shard.span(document)
            return
        stop = at + self._seq_len
        while at < stop:
            shard, start = self._locate(at)
            yield shard, slice(start, start + stop - at)
            at += len(shard.ids) - start

    def _locate(self, at: int) -> tuple[Shard, int]:
        number = int(np.searchsorted(self._offsets, at, "right")) - 1
        return self._shard(number), at - int(self._offsets[number])

    def _shard(self, number: int) -> Shard:
        shard = self._open.get(number)
        if shard is None:
            if len(self._open) >= _MOST_OPEN:
                self._open.clear()
            has_mask = self.manifest.get("options", {}).get("chat", False)
            shard = self._open[number] = Shard(self._folder / self._names[number], has_mask)
        return shard

    def __repr__(self) -> str:
        return f"CorpusDataset({str(self._folder)!r})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}  # Pickling a map would copy the file.


def _check_file(path: Path, expected: dict[str, Any], verify: bool) -> None:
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
    return [corpus._shard(number) for number in range(len(corpus._names))]
