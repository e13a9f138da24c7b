import json

import pytest

from gputok import GputokError
from tests import trained
from tests.cli.test_commands import run
from tests.texts import sentences

TEXTS = [*sentences(20), "Hello 𝔘 ☃", "a ⁇ ☃☃"]
FAMILIES = "gpt2", "bert", "t5", "llama", "spm bpe", "spm unigram"


def reference_figures(family):
    reference = trained.reference(family)
    if family.startswith("spm"):
        rows, name = reference.encode(TEXTS), reference.id_to_piece
        decoded = reference.decode(rows)
    else:
        rows, name = (
            [e.ids for e in reference.encode_batch(TEXTS, add_special_tokens=False)],
            reference.id_to_token,
        )
        decoded = reference.decode_batch(rows, skip_special_tokens=False)
    tokens, size = [name(index) for row in rows for index in row], len("".join(TEXTS).encode())
    return {
        "texts": len(TEXTS),
        "bytes": size,
        "tokens": len(tokens),
        "bytes_per_token": size / len(tokens),
        "unknown_share": sum(token in ("<unk>", "[UNK]") for token in tokens) / len(tokens),
        "byte_fallback_share": sum(token.startswith("<0x") for token in tokens) / len(tokens),
        "round_trips": decoded == TEXTS,
        "changed_texts": sum(text != back for text, back in zip(TEXTS, decoded)),
    }


def test_the_figures_are_the_references(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    for family in FAMILIES:
        (tmp_path / family).write_bytes(trained.source(family))
    rows = json.loads(
        run("compare", "a.jsonl", *(f"--tokenizer={name}" for name in FAMILIES), "--json").stdout
    )
    assert rows == [{"file": "a.jsonl", "tokenizer": name, **reference_figures(name)} for name in FAMILIES]
    assert all(
        any(row[key] for row in rows) for key in ("unknown_share", "byte_fallback_share", "round_trips")
    )


def test_the_table_has_a_line_for_each_file_and_tokenizer(tmp_path):
    trained.load("gpt2", unk_token="<unk>").save_pretrained(tmp_path / "gpt2")
    trained.load("bert").save_pretrained(tmp_path / "bert")
    (tmp_path / "[red]a.txt").write_text("the")
    (tmp_path / "b.txt").write_text("<unk> ☃", encoding="utf-8")
    files = tmp_path / "[red]a.txt", tmp_path / "b.txt"
    lines = run("compare", *files, "-t", tmp_path / "gpt2", "-t", tmp_path / "bert").stdout.splitlines()
    assert lines[2].split() == [str(files[0]), str(tmp_path / "bert"), "1", "3.00", "0.00%", "0.00%", "yes"]
    assert lines[3].split()[-3:] == ["0.00%", "0.00%", "yes"]
    assert (len(lines), lines[4].rstrip().endswith("no, 1 of 1")) == (5, True)


def test_a_file_with_no_text(tmp_path):
    (tmp_path / "a.txt").touch()
    with pytest.raises(GputokError, match=r"a\.txt holds no text"):
        run("compare", tmp_path / "a.txt")
