import copy
import json
import tempfile

import pyarrow as pa
import pyarrow.parquet

from gputok import CorpusDataset, tokenize_corpus
from tests import trained
from tests.texts import TRICKY, sentences

TEXTS = TRICKY + sentences(300)
CLEAN = b"".join(json.dumps({"text": text}).encode() + b"\n" for text in TEXTS)


def expected_ids(texts=TEXTS):
    """Special tokens that a document spells are text."""
    reference = copy.deepcopy(trained.reference("gpt2"))
    reference.encode_special_tokens = True
    return [[*encoding.ids, 2] for encoding in reference.encode_batch(texts)]


def documents(folder):
    return [ids.tolist() for ids in CorpusDataset(folder, verify=True)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def written(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def parquet(table, **options):
    pyarrow.parquet.write_table(table, sink := pa.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


def jsonl(records):
    return b"".join(json.dumps(record).encode() + b"\n" for record in records)


def tokenized(inputs, tok, **options):
    """The ids of each document."""
    with tempfile.TemporaryDirectory() as out:
        tokenize_corpus(inputs, out, tok, **options)
        return documents(out)
