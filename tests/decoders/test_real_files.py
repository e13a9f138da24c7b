"""Published vocabularies, on both back ends."""

import gzip
import json
import random

import pytest
import sentencepiece
import tokenizers

from benchmarks.gpu_model import read
from gputok import Tokenizer
from tests.decoders.drawn import padded
from tests.helpers import assert_rows, on

pytestmark = pytest.mark.slow


def load(data, name):
    (path,) = (data / "tokenizers").glob(f"{name}*")
    content = read(path)
    if name.endswith(".model"):
        return Tokenizer.from_bytes(content, "cpu"), sentencepiece.SentencePieceProcessor(model_proto=content)
    return Tokenizer.from_bytes(content, "cpu"), tokenizers.Tokenizer.from_buffer(content)


def texts_of(data):
    lines = gzip.decompress((data / "corpus/multilingual.jsonl.gz").read_bytes()).splitlines()
    return [json.loads(line)["text"][:300] for line in lines[::60]]


@pytest.mark.parametrize(
    "name",
    [
        *(f"{name}/tokenizer.json" for name in ("qwen3", "mistral-v1", "bert-base-uncased", "clip")),
        "llama2/tokenizer.model",
    ],
)
def test_rows_that_are_cut_anywhere_and_every_id(data, name):
    (tok, reference), rng = load(data, name), random.Random(0)
    rows = [row[rng.randrange(5) : -rng.randrange(1, 5)] for row in tok.encode_batch(texts_of(data)).tolist()]
    every = rng.sample(range(len(tok)), len(tok))
    rows += [every[at : at + 200] for at in range(0, len(every), 200)]
    keep = {} if name.endswith(".model") else {"skip_special_tokens": False}
    expected, given = [reference.decode(row, **keep) for row in rows], padded(rows, rng)
    for backend in ("cpu", "simulated"):
        assert_rows(rows, on(backend, tok).decode_to_text(*given).tolist(), expected, "texts")


def test_groups_cover_the_same_text(data):
    (source, decoder), (target, reference) = (
        load(data, f"{name}/tokenizer.json") for name in ("mistral-v1", "qwen3")
    )
    rows = source.encode_batch(texts_of(data))
    texts = decoder.decode_batch(rows.tolist())
    found, tables = (
        target.retokenize(rows, source, return_alignment=True),
        (source.token_bytes(), target.token_bytes()),
    )
    assert found.tolist() == [encoding.ids for encoding in reference.encode_batch(texts)]
    for k in range(len(rows)):
        sides = (rows[k], found.source_group_ids[k]), (found[k], found[[k]].group_ids)
        spelt = [{}, {}]
        for groups, table, side in zip(spelt, tables, sides):
            for index, group in zip(*(part.tolist() for part in side)):
                groups[group] = groups.get(group, b"") + table[index]
        ours, theirs = (
            [target.normalize(text.decode()).normalized for g, text in groups.items() if g > 0]
            for groups in spelt
        )
        assert ours == theirs and len(ours) > 3
