"""Conversations, from files to shards."""

import json

import pyarrow as pa
import pytest

from gputok import CorpusDataset, GputokError, tokenize_corpus
from tests import trained
from tests.corpus.helpers import contents, jsonl, parquet, written
from tests.corpus.readers.test_delimited import table
from tests.texts import sentences

CHATS = [
    [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    for texts in [["Is </s> an end?", "<s>No."], *(sentences(60)[k : k + 2 + k % 4] for k in range(50))]
]
RECORDS = [{"messages": chat} for chat in CHATS]
FILES = {
    "a.jsonl": lambda: jsonl(RECORDS),
    "a.json": lambda: json.dumps(RECORDS, indent=1).encode(),
    "a.parquet": lambda: parquet(pa.Table.from_pylist(RECORDS), row_group_size=20),
    "a.csv": lambda: table([["messages"], *([json.dumps(chat)] for chat in CHATS)]),
}


@pytest.fixture
def tok(tok):
    tok.chat_template, tok.padding_side, tok.model_max_length = trained.CHAT_TEMPLATE, "left", 8
    return tok


def stored(path, tok, out="out", **options):
    tokenize_corpus(path, path.parent / out, tok, field="messages", chat=True, **options)
    corpus = CorpusDataset(path.parent / out, verify=True)
    return [(corpus[k].tolist(), corpus.labels(k).tolist()) for k in range(len(corpus))]


def one_by_one(tok, records=RECORDS):
    batches = (
        tok.apply_chat_template(r["messages"], tools=r.get("tools"), return_labels="assistant")
        for r in records
    )
    return [(batch.input_ids[0].tolist(), batch.labels[0].tolist()) for batch in batches]


@pytest.mark.parametrize("name", FILES)
def test_conversations_keep_their_labels_and_their_text_stays_text(name, tok, tmp_path):
    found = stored(written(tmp_path / name, FILES[name]()), tok, shard_bytes=4000)
    assert found == one_by_one(tok)
    ids, labels = found[0]
    assert (ids.count(tok.eos_token_id), tok.decode([k for k in labels if k >= 0])) == (2, "<s>No.</s>")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tools_and_keys_that_only_some_messages_have(name, tok, tmp_path):
    tok.chat_template = "{{ tools | tojson }}" + trained.CHAT_TEMPLATE.replace(
        "\n{{ m.content }}", "\n{{ m.content }}{% if 'name' in m %} from {{ m.name }}{% endif %}"
    )
    records = [{"messages": [dict(m) for m in chat], "tools": None} for chat in CHATS[:5]]
    records[1]["tools"], records[3]["messages"][0]["name"] = [{"name": "search"}], "Ann"
    records[2]["messages"][1]["score"] = 0
    data = jsonl(records) if name == "a.jsonl" else parquet(pa.Table.from_pylist(records))
    assert stored(written(tmp_path / name, data), tok) == one_by_one(tok, records)


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ("Hello", "not a list"),
        ([], "not a list"),
        ([{"speaker": "human", "text": "Hi"}], "message 1 has no 'role'"),
        ([{"role": "user", "content": None}], "message 1 has no text"),
        ([{"role": "assistant", "content": "\ud800"}], "surrogate"),
        ([{"role": "user", "content": "Hi"}], "no turn of the assistant"),
        ([{"role": "system", "content": "Hi"}], "No system role"),
    ],
)
def test_a_bad_conversation_is_named_or_skipped(messages, problem, tok, tmp_path):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    tok.chat_template = refusal + trained.CHAT_TEMPLATE
    path = written(tmp_path / "a.jsonl", jsonl([*RECORDS[:3], {"messages": messages}, *RECORDS[3:6]]))
    with pytest.raises(GputokError, match=f"a.jsonl, line 4: .*{problem}"):
        stored(path, tok)
    assert stored(path, tok, skip_bad=True) == one_by_one(tok, RECORDS[:6])
    assert CorpusDataset(tmp_path / "out").manifest["skipped"] == 1


def test_a_run_resumes_only_with_the_same_template(tok, tmp_path):
    stored(path := written(tmp_path / "a.jsonl", jsonl(RECORDS)), tok, shard_bytes=4000)
    before = contents(tmp_path / "out")
    (tmp_path / "out/shard-0000001.mask").unlink()
    stored(path, tok, shard_bytes=4000)
    assert contents(tmp_path / "out") == before
    tok.chat_template += " "
    with pytest.raises(GputokError, match="chat_template was"):
        stored(path, tok, shard_bytes=4000)


def test_a_missing_template_or_flag_is_named(tok, tmp_path):
    path = written(tmp_path / "a.jsonl", jsonl(RECORDS))
    with pytest.raises(GputokError, match="pass --chat"):
        tokenize_corpus(path, tmp_path / "out", tok, field="messages", skip_bad=True)
    with pytest.raises(GputokError, match="no chat template"):
        stored(path, trained.load("gpt2"))


def test_megatron_reads_the_ids(tok, tmp_path):
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    found = stored(written(tmp_path / "a.jsonl", jsonl(RECORDS)), tok)
    shard = indexed.IndexedDataset(str(tmp_path / "out/shard-0000000"))
    assert [shard[k].tolist() for k in range(len(shard))] == [ids for ids, _ in found]
