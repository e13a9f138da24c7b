"""Makes one shard. Reading, tokenizing and writing each have a thread, and overlap."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gputok.corpus import indexed
from gputok.corpus.files import Part, describe
from gputok.corpus.manifest import Options, shard_name, writing
from gputok.corpus.reading import Block, read_part
from gputok.errors import InvalidValueError, StorageError
from gputok.runtime.background import ahead
from gputok.tokenizer import Tokenizer

Progress = Callable[[int], None]  # Takes bytes of input that have been finished with.


def encoding_options(options: Options) -> dict[str, Any]:
    chosen = {
        "add_special_tokens": options.add_special_tokens,
        "split_special_tokens": options.split_special_tokens,
    }
    return chosen | {"add_eos": True, "dropout": 0.0, "dtype": torch.int32}


def make_shard(
    tok: Tokenizer,
    options: Options,
    folder: Path,
    number: int,
    parts: Sequence[Part],
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Returns its entry for the manifest. A shard with no documents has no files."""
    name, dtype = shard_name(number), indexed.dtype_for(len(tok))

    def tokenized() -> Iterator[tuple[Block, np.ndarray, np.ndarray]]:
        with contextlib.closing(ahead(_blocks(parts, options), tok.device)) as blocks:
            for block in blocks:
                rows = tok.encode_batch(block.texts, **encoding_options(options)).to("cpu")
                yield block._replace(texts=None), rows.ids.numpy(), np.diff(rows.offsets.numpy())

    lengths, skipped, checksum = [np.zeros(0, np.int32)], 0, hashlib.sha256()
    binary, index = folder / f"{name}.bin", folder / f"{name}.idx"
    # The index is renamed last, so a shard that has one is whole.
    with (
        writing(index) as index_file,
        writing(binary) as file,
        contextlib.closing(ahead(tokenized(), tok.device)) as results,
    ):
        for block, ids, sizes in results:
            if sizes.max(initial=0) >= 1 << 31:
                raise InvalidValueError("A document has over 2**31 tokens, which the format cannot index.")
            data = ids.astype(dtype, copy=False).data
            file.write(data)
            checksum.update(data)
            lengths.append(sizes.astype(np.int32))
            skipped += block.skipped
            if progress:
                progress(block.progress)
        every = np.concatenate(lengths)
        index_file.write(table := indexed.index_bytes(every, dtype))
        index_file.flush()
        files = {
            binary.name: {"size": file.tell(), "sha256": checksum.hexdigest()},
            index.name: {"size": len(table), "sha256": hashlib.sha256(table).hexdigest()},
        }
    for path in () if len(every) else (index, binary):  # Nothing can map an empty file.
        path.unlink()
        del files[path.name]
    return {
        "name": name,
        "documents": len(every),
        "tokens": int(every.sum(dtype=np.int64)),
        "skipped": skipped,
        "files": files,
    }


def _blocks(parts: Sequence[Part], options: Options) -> Iterator[Block]:
    for part in parts:
        yield from read_part(part, options)
    for file in {part.file for part in parts}:
        if describe(file.path) != file:
            raise StorageError(f"{file.path} changed while it was being read.")
