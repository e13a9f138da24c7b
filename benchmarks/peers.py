"""Each library's fastest calls, behind one interface. No special tokens are added anywhere."""

import base64
import json
import os
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.data import TOKENIZERS, tokenizer_bytes, tokenizer_path
from gputok.structures.tensors import ends_of

THREADS = int(os.environ.get("RAYON_NUM_THREADS", "2"))


class Peer(NamedTuple):
    encode: Callable[[list[str]], Any]  # To whatever the library makes fastest.
    rows: Callable[[Any], Any]  # That result as each text's ids, for checking. Not timed.
    pad: Callable[[list[str], int], tuple[torch.Tensor, torch.Tensor]]  # int64 ids and mask.


def _split(ids: np.ndarray, offsets: np.ndarray) -> list[np.ndarray]:
    return [ids[start:end] for start, end in pairwise(offsets.tolist())]


def _pad_rows(rows: Any, longest: int) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = np.array([min(len(row), longest) for row in rows])
    ids = np.zeros((len(rows), lengths.max()), np.int64)
    for target, row, length in zip(ids, rows, lengths):
        target[:length] = row[:length]
    return _with_mask(ids, lengths)


def _with_mask(ids: np.ndarray, lengths: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    mask = (np.arange(ids.shape[1]) < lengths[:, None]).astype(np.int64)
    return torch.from_numpy(ids.astype(np.int64, copy=False)), torch.from_numpy(mask)


def gputok(data: Path, name: str, device: str = "cpu") -> Peer:
    from gputok import Tokenizer

    tok = Tokenizer.from_bytes(tokenizer_bytes(data, name), device)
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None

    def encode(texts: list[str]) -> Any:
        rows = tok.encode_batch(texts, add_special_tokens=False, dtype=torch.int32)
        finish()
        return rows

    def pad(texts: list[str], longest: int) -> tuple[torch.Tensor, torch.Tensor]:
        batch = tok(texts, max_length=longest, add_special_tokens=False, return_token_type_ids=False)
        finish()
        return batch["input_ids"], batch["attention_mask"]

    return Peer(encode, lambda rows: _split(rows.ids.cpu().numpy(), rows.offsets), pad)


def gigatoken(data: Path, name: str) -> Peer:
    import awkward
    from gigatoken import Tokenizer

    content = tokenizer_bytes(data, name)
    tok = Tokenizer.from_sentencepiece(content) if name == "llama2" else Tokenizer.from_json(content)
    return Peer(
        tok.encode_batch,
        lambda rows: _split(awkward.flatten(rows).to_numpy(), ends_of(awkward.num(rows).to_numpy())),
        lambda texts, longest: _with_mask(*tok.encode_batch_padded(texts, 0, longest, truncate=True)),
    )


def nanotoken(data: Path, name: str) -> Peer:
    from nanotoken import Tokenizer

    tok = Tokenizer.from_json(tokenizer_bytes(data, name))

    def pad(texts: list[str], longest: int) -> tuple[torch.Tensor, torch.Tensor]:
        batch = tok.encode_batch_padded(
            texts, max_length=longest, add_special_tokens=False, return_token_type_ids=False
        )
        return torch.from_numpy(batch["input_ids"]), torch.from_numpy(batch["attention_mask"])

    return Peer(
        lambda texts: tok.encode_batch(texts, add_special_tokens=False),
        lambda rows: _split(rows.ids, rows.offsets),
        pad,
    )


def _flat_peer(tok: Any, rows: Callable[[Any], Any]) -> Peer:
    """A library whose fastest call is `encode_batch_flat`."""

    def encode(texts: list[str]) -> Any:
        return tok.encode_batch_flat(texts, add_special_tokens=False)

    return Peer(encode, rows, lambda texts, longest: _pad_rows(rows(encode(texts)), longest))


def _rows_of_buffers(result: tuple[bytes, bytes]) -> list[np.ndarray]:
    return _split(np.frombuffer(result[0], np.uint32), np.frombuffer(result[1], np.uint64))


def fastokens(data: Path, name: str) -> Peer:
    from fastokens import Tokenizer

    return _flat_peer(Tokenizer.from_json_str(tokenizer_bytes(data, name).decode()), _rows_of_buffers)


def snaptokens(data: Path, name: str) -> Peer:
    from snaptokens import Tokenizer

    return _flat_peer(Tokenizer.from_json_str(tokenizer_bytes(data, name).decode()), _rows_of_buffers)


def tokie(data: Path, name: str) -> Peer:
    from tokie import Tokenizer

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokenizer.json")
        path.write_bytes(tokenizer_bytes(data, name))
        tok = Tokenizer.from_json(str(path))
    return _flat_peer(tok, lambda result: _split(result[0], ends_of(result[1])))


def tokenizers_1(data: Path, name: str) -> Peer:
    from tokenizers import Padding, Tokenizer, Truncation

    tok = Tokenizer.from_str(tokenizer_bytes(data, name).decode()).compile()

    def pad(texts: list[str], longest: int) -> tuple[torch.Tensor, torch.Tensor]:
        rows = tok.encode_batch(
            texts, add_special_tokens=False, padding=Padding(), truncation=Truncation(longest)
        )
        ids = np.array([np.from_dlpack(row.ids_dlpack) for row in rows], np.int64)
        mask = np.array([np.from_dlpack(row.attention_mask_dlpack) for row in rows], np.int64)
        return torch.from_numpy(ids), torch.from_numpy(mask)

    return Peer(
        lambda texts: tok.encode_batch(texts, add_special_tokens=False),
        lambda rows: [row.ids for row in rows],
        pad,
    )


def tokenizers_0(data: Path, name: str) -> Peer:
    from tokenizers import Tokenizer

    tok = Tokenizer.from_str(tokenizer_bytes(data, name).decode())

    def encode(texts: list[str]) -> Any:
        return tok.encode_batch_fast(texts, add_special_tokens=False)

    def pad(texts: list[str], longest: int) -> tuple[torch.Tensor, torch.Tensor]:
        tok.enable_truncation(longest)
        rows = [row.ids for row in encode(texts)]
        tok.no_truncation()
        return _pad_rows(rows, longest)

    return Peer(encode, lambda rows: [row.ids for row in rows], pad)


def sentencepiece(data: Path, name: str) -> Peer:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=tokenizer_bytes(data, name), num_threads=THREADS)
    return Peer(model.encode_as_numpy, list, lambda texts, n: _pad_rows(model.encode_as_numpy(texts), n))


def tiktoken(data: Path, name: str) -> Peer:
    from tiktoken import Encoding

    path = tokenizer_path(data, "llama3/tokenizer.model" if name == "llama3" else name)
    lines = (line.split() for line in path.read_bytes().splitlines())
    settings = json.loads(path.with_name("encoding.json").read_bytes())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    encoding = Encoding(name, pat_str=settings["pat_str"], mergeable_ranks=ranks, special_tokens={})

    def encode(texts: list[str]) -> Any:
        if sum(map(len, texts)) < 1000 * len(texts):  # Its thread pool costs more than short texts do.
            return list(map(encoding.encode_ordinary, texts))
        return encoding.encode_ordinary_batch(texts, num_threads=THREADS)

    return Peer(encode, list, lambda texts, longest: _pad_rows(encode(texts), longest))


_BYTE_LEVEL = ("gpt2", "llama3", "qwen3", "deepseek-v3", "o200k")
_JSON = (*_BYTE_LEVEL, "gemma3", "bert", "xlm-r", "t5")
# Each peer and what it can load. The first that can load a tokenizer is its reference.
PEERS: dict[str, tuple[Callable[[Path, str], Peer], tuple[str, ...]]] = {
    "tokenizers 0.23": (tokenizers_0, _JSON),
    "sentencepiece": (sentencepiece, ("llama2", "t5.model")),
    "gputok": (gputok, tuple(TOKENIZERS)),
    "gputok CUDA": (lambda data, name: gputok(data, name, "cuda"), tuple(TOKENIZERS)),
    "tiktoken": (tiktoken, ("llama3", "o200k")),
    "tokenizers 1.0": (tokenizers_1, _JSON),
    "gigatoken": (gigatoken, (*_BYTE_LEVEL, "gemma3", "llama2")),
    "nanotoken": (nanotoken, ("bert",)),
    "fastokens": (fastokens, (*_BYTE_LEVEL, "gemma3")),
    "snaptokens": (snaptokens, (*_BYTE_LEVEL, "gemma3")),
    "tokie": (tokie, _JSON),
}
