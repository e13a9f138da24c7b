"""The formats of fine-tuning data, and the containers that they come in."""

import json
import multiprocessing

import pyarrow as pa
import pytest
import torch

from gputok import CorpusDataset, GputokError, tokenize_corpus
from gputok.corpus import shard
from gputok.corpus.workers import can_fork
from tests import trained
from tests.corpus.helpers import contents, jsonl, parquet, written
from tests.corpus.readers.test_delimited import table
from tests.corpus.test_encoding import RECORDS

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "<s>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


@pytest.fixture
def tok(tok):
    tok.chat_template = TEMPLATE
    return tok


def read(source, tok, out, **options):
    """Each conversation's text, and the text of its labels."""
    manifest = tokenize_corpus(source, out, tok, chat=True, **options)
    corpus = CorpusDataset(out, verify=True)
    labels = [corpus.labels(k) for k in range(len(corpus))]
    assert manifest["labelled_tokens"] == sum(int(row.ge(0).sum()) for row in labels)
    return list(zip(tok.batch_decode(list(corpus)), tok.batch_decode(labels)))


def turns(*texts):
    return [{"role": ("user", "assistant")[k % 2], "content": text} for k, text in enumerate(texts)]


def shared(**turns):
    return [{"from": speaker.rstrip("_"), "value": value} for speaker, value in turns.items()]


ASKED = "<s>user\nQ</s><s>assistant\n"
PLAIN = f"{ASKED}A</s>", "A</s>"
BRIEF = f"<s>system\nBrief</s>{PLAIN[0]}", "A</s>"
CALLED = f'{ASKED}f{{"x": 1}}</s><s>tool\n7</s><s>assistant\nA</s>', 'f{"x": 1}</s>A</s>'
CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"function": {"name": "f", "arguments": '{"x":1}'}}],
}
AFTER_CALL = [{"role": "tool", "content": "7"}, {"role": "assistant", "content": "A"}]
PARTS = [{"type": "text", "text": "Q"}, {"type": "text", "text": ""}]
FORMATS = [
    ({"messages": turns(PARTS, "A"), "prompt": "Q"}, PLAIN),
    ({"messages": [*turns("Q"), CALL, *AFTER_CALL]}, CALLED),
    ({"messages": turns("Q", "A"), "system": "Brief"}, BRIEF),
    ({"messages": turns("Q", "A"), "tools": '[{"a": 1}]'}, ('[{"a": 1}]' + PLAIN[0], PLAIN[1])),
    ({"messages": turns("Q", "A"), "chat_template_kwargs": {"mood": "!"}}, ("!" + PLAIN[0], PLAIN[1])),
    ({"conversations": shared(system="Brief", human="Q", gpt="A"), "system": "Brief"}, BRIEF),
    (
        {
            "conversations": shared(
                human="Q", function_call='{"name": "f", "arguments": {"x": 1}}', observation="7", gpt="A"
            )
        },
        CALLED,
    ),
    (
        {"prompt": turns("Q", "no", "Q"), "completion": turns("", "A")[1:]},
        (f"{ASKED}no</s>{PLAIN[0]}", "A</s>"),
    ),
    ({"prompt": turns("Q"), "completion": [CALL, *AFTER_CALL]}, CALLED),
    ({"prompt": "[1, 2]\n", "completion": "three"}, ("[1, 2]\nthree</s>", "three</s>")),
    ({"instruction": "Q", "input": "", "output": "A", "system": "Brief"}, BRIEF),
    ({"instruction": "Q", "input": "R", "output": "A"}, (PLAIN[0].replace("Q", "Q\n\nR"), "A</s>")),
    ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, (PLAIN[0] * 2, PLAIN[1] * 2)),
]


@pytest.mark.parametrize(("record", "expected"), FORMATS)
def test_each_format_is_told_by_its_fields(record, expected, tok, tmp_path):
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    for name, data in [("a.jsonl", jsonl([record])), ("a.csv", table([[*map(str.title, record)], cells]))]:
        assert read(written(tmp_path / name, data), tok, tmp_path / name[2:]) == [expected]


def test_one_file_may_mix_them(tok, tmp_path):
    path = written(tmp_path / "a.jsonl", jsonl(record for record, _ in FORMATS))
    assert read(path, tok, tmp_path / "out") == [expected for _, expected in FORMATS]


def test_a_text_completion_needs_no_template_and_is_tokenized_as_a_document(tmp_path):
    tok, pairs = trained.load("spm bpe"), [("the peo", "ple of"), ("", "the"), ("the", ""), ("a " * 99, "b")]
    path = written(tmp_path / "a.jsonl", jsonl({"prompt": p, "completion": c} for p, c in pairs))
    assert tokenize_corpus(path, tmp_path / "out", tok, chat=True, max_length=50)["too_long"] == 1
    corpus = CorpusDataset(tmp_path / "out")
    assert [ids.tolist() for ids in corpus] == [tok.encode("".join(p), add_eos=True) for p in pairs[:3]]
    assert tok.batch_decode([corpus.labels(k) for k in range(3)], skip_special_tokens=True) == [
        "people of",
        "the",
        "",
    ]


def test_rendered_prompts_need_a_choice_about_special_tokens(tok, tmp_path):
    path = written(tmp_path / "a.jsonl", jsonl([{"prompt": ASKED, "completion": "A"}]))
    with pytest.raises(GputokError, match="--match-special-tokens"):
        read(path, tok, tmp_path / "out")
    read(path, tok, tmp_path / "out", split_special_tokens=False)
    assert CorpusDataset(tmp_path / "out")[0].tolist() == tok.encode(PLAIN[0])


def call(**arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def test_the_same_records_give_the_same_ids_from_every_container(tok, tmp_path):
    datasets = pytest.importorskip("datasets")
    results = [{"role": "tool", "content": text} for text in ('{"ok": true}', "7", "[1]")]
    records = [
        {
            "messages": [*turns(PARTS), call(x=1), *results, AFTER_CALL[1]],
            "tools": [{"a": 1, "b": {"c": None}}],
        },
        {"messages": [*turns("Q"), call(y="a/é")], "tools": [{"b": {"c": None}, "a": 1}, {"d": []}]},
        {"messages": turns("Q", "A"), "tools": None},
    ]
    path = written(tmp_path / "a.jsonl", jsonl(records))
    expected = read(path, tok, tmp_path / "expected")
    assert [text[:9] for text, _ in expected[:2]] == ['[{"a": 1,', '[{"b": {"']
    json_type = datasets.List(datasets.Json())
    rows = datasets.Dataset.from_list(records, datasets.Features(messages=json_type, tools=json_type))
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    for k, source in enumerate([rows, tmp_path / "a.parquet", tmp_path / "saved"]):
        assert read(source, tok, tmp_path / str(k)) == expected

    messages = [*turns(PARTS, "A"), *({"role": "user", "content": r["content"]} for r in results)]
    uneven = datasets.Dataset.from_list([{"messages": messages}], on_mixed_types="use_json")
    assert isinstance(uneven.features["messages"].feature["content"], datasets.Json)
    path = written(tmp_path / "b.jsonl", jsonl([{"messages": messages}]))
    assert read(uneven, tok, tmp_path / "uneven") == read(path, tok, tmp_path / "plain")


@pytest.mark.parametrize(
    "arguments", [pa.map_(pa.string(), pa.int64()), pa.struct({"x": pa.int64(), "y": pa.int64()})]
)
def test_arrows_maps_and_padding_do_not_reach_the_template(arguments, tok, tmp_path):
    calls = pa.list_(pa.struct({"function": pa.struct({"name": pa.string(), "arguments": arguments})}))
    message = pa.struct({"role": pa.string(), "content": pa.string(), "tool_calls": calls})
    column = pa.array([[*turns("Q"), call(x=1)], [*turns("Q"), call(y=2)]], pa.list_(message))
    found = read(
        written(tmp_path / "a.parquet", parquet(pa.table({"messages": column}))), tok, tmp_path / "out"
    )
    assert [labels for _, labels in found] == ['f{"x": 1}</s>', 'f{"y": 2}</s>']


@pytest.mark.parametrize("roles", [("human", "assistant"), ("user", "bot"), ("user", "user")])
def test_roles_that_the_template_ignores_give_no_corpus(roles, tok, tmp_path):
    path = written(
        tmp_path / "a.jsonl", jsonl([{"messages": [{"role": r, "content": "Hi"} for r in roles]}] * 3)
    )
    with pytest.raises(GputokError, match=r"a\.jsonl, line 1: ") as raised:
        read(path, tok, tmp_path / "out")
    assert "--skip-bad" not in str(raised.value)
    with pytest.raises(GputokError, match="Every record"):
        read(path, tok, tmp_path / "out", skip_bad=True)


def test_conversations_are_fitted_by_turns_or_counted(tok, tmp_path):
    chats = turns("long " * 99, "A"), turns("old " * 99, "A", "Q", "A"), "bad", turns("Q", "A")
    path = written(tmp_path / "a.jsonl", jsonl({"messages": chat, "system": "Brief"} for chat in chats))
    assert read(path, tok, tmp_path / "out", max_length=50, skip_bad=True) == [BRIEF] * 2
    corpus = CorpusDataset(tmp_path / "out")
    assert (corpus.manifest["too_long"], corpus.manifest["skipped"]) == (1, 1)
    assert [corpus.source(k)[1] for k in range(2)] == [1, 3]


def test_other_fields_are_named_with_the_ways_to_read_them(tok, tmp_path):
    path = written(tmp_path / "a.jsonl", jsonl([{"question": "Q", "answer": "A"}]))
    with pytest.raises(GputokError, match=r"transform=.*question, answer\.$"):
        read(path, tok, tmp_path / "out", skip_bad=True)
    assert read(path, tok, tmp_path / "out", transform=lambda r: {"messages": turns(*r.values())}) == [PLAIN]


@pytest.mark.skipif(not can_fork(), reason="worker processes are forked, and only on Linux")
def test_each_thread_is_a_worker_process_and_changes_no_byte(tok, tmp_path, monkeypatch):
    path, encode = written(tmp_path / "a.jsonl", jsonl(RECORDS)), shard.encode_block
    both_work = multiprocessing.get_context("fork").Barrier(2)

    def meeting(*arguments):
        monkeypatch.setattr(shard, "encode_block", encode)
        both_work.wait(60)
        return encode(*arguments)

    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        read(path, tok, tmp_path / str(threads), shard_bytes=4000)
        monkeypatch.setattr(shard, "encode_block", meeting)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("name", ["value", "content"])
def test_uneven_arguments_keep_their_types_whatever_their_names(name, tok, tmp_path):
    datasets = pytest.importorskip("datasets")
    question = {"role": "user", "content": "Q", "tool_calls": None}
    calls = [call(**{"from": "a", "role": "b", name: value}) for value in (5, "on", [1, 2], True)]
    records = [{"messages": [question, {**each, "content": ""}]} for each in calls]
    expected = read(written(tmp_path / "a.jsonl", jsonl(records)), tok, tmp_path / "plain")
    assert (
        read(datasets.Dataset.from_list(records, on_mixed_types="use_json"), tok, tmp_path / "out")
        == expected
    )


def test_a_completion_that_reads_as_json_is_text_in_an_uneven_column(tok, tmp_path):
    datasets = pytest.importorskip("datasets")
    records = [
        {"prompt": "1+1=", "completion": "2"},
        {"prompt": turns("Q"), "completion": turns("Q", "A")[1:]},
    ]
    expected = read(written(tmp_path / "a.jsonl", jsonl(records)), tok, tmp_path / "plain")
    assert (
        read(datasets.Dataset.from_list(records, on_mixed_types="use_json"), tok, tmp_path / "out")
        == expected
    )


@pytest.mark.parametrize(("content", "shown"), [("m.content + ''", ""), ("m.content | default('-')", "-")])
def test_a_call_gets_an_empty_content_only_if_the_template_needs_one(content, shown, tok, tmp_path):
    tok.chat_template = TEMPLATE.replace("m.content", content)
    path = written(
        tmp_path / "a.jsonl", jsonl([{"messages": turns("Q", "A")}, {"messages": [*turns("Q"), CALL]}])
    )
    assert [labels for _, labels in read(path, tok, tmp_path / "out")] == ["A</s>", shown + 'f{"x": 1}</s>']


def test_functions_are_tools(tok, tmp_path):
    path = written(tmp_path / "a.jsonl", jsonl([{"messages": turns("Q", "A"), "functions": [{"name": "f"}]}]))
    ((text, _),) = read(path, tok, tmp_path / "out")
    assert text == '[{"type": "function", "function": {"name": "f"}}]' + PLAIN[0]


def test_an_input_of_zero_is_not_taken_for_none(tok, tmp_path):
    path = written(tmp_path / "a.jsonl", jsonl([{"instruction": "Square it.", "input": 0, "output": "0"}]))
    with pytest.raises(GputokError, match="'input' is not a string"):
        read(path, tok, tmp_path / "out")
