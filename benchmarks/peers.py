"""Each library's fastest calls, behind one interface. No special tokens are added anywhere."""

import base64
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.data import tokenizer_bytes

THREADS = int(os.environ.get("RAYON_NUM_THREADS", "2"))


class Peer(NamedTuple):
    encode: Callable[[list[str]], Any]  # To whatever the library makes fastest.
    flatten: Callable[[Any], Any]  # That result as one array, for checking. Not timed.
    pad: Callable[[list[str], int], tuple[torch.Tensor, torch.Tensor]]  # int64 ids and mask.


def _joined(rows: Any) -> np.ndarray:
    return np.concatenate([np.asarray(row, np.int64) for row in rows])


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

    return Peer(encode, lambda rows: rows.ids.cpu().numpy(), pad)


def gigatoken(data: Path, name: str) -> Peer:
    import awkward
    from gigatoken import Tokenizer

    content = tokenizer_bytes(data, name)
    tok = Tokenizer.from_sentencepiece(content) if name == "llama2" else Tokenizer.from_json(content)
    return Peer(
        tok.encode_batch,
        lambda rows: awkward.flatten(rows).to_numpy(),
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

    return Peer(lambda texts: tok.encode_batch(texts, add_special_tokens=False), lambda rows: rows.ids, pad)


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
        lambda rows: _joined(row.ids for row in rows),
        pad,
    )


def tokenizers_0(data: Path, name: str) -> Peer:
    from tokenizers import Tokenizer

    tok = Tokenizer.from_str(tokenizer_bytes(data, name).decode())

    def encode(texts: list[str]) -> Any:
        return tok.encode_batch_fast(texts, add_special_tokens=False)

    def pad(texts: list[str], longest: int) -> tuple[torch.Tensor, torch.Tensor]:
        tok.enable_truncation(longest)
        return _pad_rows([row.ids for row in encode(texts)], longest)

    return Peer(encode, lambda rows: _joined(row.ids for row in rows), pad)


def sentencepiece(data: Path, name: str) -> Peer:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=tokenizer_bytes(data, name), num_threads=THREADS)
    return Peer(model.encode_as_numpy, _joined, lambda texts, n: _pad_rows(model.encode_as_numpy(texts), n))


def tiktoken(data: Path, name: str) -> Peer:
    from tiktoken import Encoding

    lines = (line.split() for line in tokenizer_bytes(data, f"{name}/tokenizer.model").splitlines())
    settings = json.loads(tokenizer_bytes(data, f"{name}/encoding.json"))
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    encoding = Encoding(name, pat_str=settings["pat_str"], mergeable_ranks=ranks, special_tokens={})

    def encode(texts: list[str]) -> Any:
        if sum(map(len, texts)) < 1000 * len(texts):  # Its thread pool costs more than short texts do.
            return list(map(encoding.encode_ordinary, texts))
        return encoding.encode_ordinary_batch(texts, num_threads=THREADS)

    return Peer(encode, _joined, lambda texts, longest: _pad_rows(encode(texts), longest))


_JSON = ("gpt2", "llama3", "bert", "t5")
# Each peer and what it can load. The first that can load a tokenizer is its reference.
PEERS: dict[str, tuple[Callable[[Path, str], Peer], tuple[str, ...]]] = {
    "tokenizers 0.23": (tokenizers_0, _JSON),
    "sentencepiece": (sentencepiece, ("llama2", "t5.model")),
    "tiktoken": (tiktoken, ("llama3",)),
    "tokenizers 1.0": (tokenizers_1, _JSON),
    "gigatoken": (gigatoken, ("gpt2", "llama3", "llama2")),
    "nanotoken": (nanotoken, ("bert",)),
    "gputok": (gputok, (*_JSON, "llama2", "t5.model")),
    "gputok CUDA": (lambda data, name: gputok(data, name, "cuda"), (*_JSON, "llama2", "t5.model")),
}
