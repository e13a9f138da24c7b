"""The command that estimates a GPU's time."""

import json
import sys

import pytest

from benchmarks import gpu_model
from benchmarks.gpu_host import host_time, instant
from gputok import Text
from tests import trained
from tests.texts import sentences
from tools import ptxsim

pytestmark = pytest.mark.skipif(not ptxsim.has_compiler(), reason="ptxsim needs a C compiler")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(family, *flags):
        (tmp_path / "tokenizer").write_bytes(trained.source(family))
        (tmp_path / "texts.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in sentences(99))
        )
        files = ["--tokenizer", str(tmp_path / "tokenizer"), "--texts", str(tmp_path / "texts.jsonl")]
        monkeypatch.setattr(
            sys, "argv", ["gpu_model", *files, "--bytes", "30000", "--host-bytes", "100000", *flags]
        )
        return gpu_model.main(), capsys.readouterr().out

    return run


@pytest.mark.parametrize("family", ["gpt2", "spm bpe"])
@pytest.mark.slow
def test_json(run, family):
    failed, printed = run(family, "--json")
    figures = json.loads(printed)
    assert list(figures)[:5] == ["exact", "gb_per_s", "batch_us", "launches", "scratch_per_byte"]
    for case in ("text", "offsets", "short_rows", "strings", "short_strings", "batch"):
        assert figures[f"{case}_end_to_end_ms"] > figures[f"{case}_device_ms"]
        assert figures[f"{case}_serial_ms"] <= figures[f"{case}_host_ms"]
    assert not failed
    assert all(value > 0 for value in figures.values())


def test_wrong_ids_are_reported_under_the_table(run, monkeypatch):
    monkeypatch.setattr(gpu_model, "reference_ids", lambda *_: [])
    failed, printed = run("gpt2")
    assert failed
    assert all(
        words in printed for words in ("| look_up |", "| short_strings |", "ESTIMATES", "'exact': False")
    )


def test_the_host_is_measured_on_many_rows_that_have_a_template():
    tok, text = instant(trained.load("bert")), Text.from_strings(["a"] * 9000)
    tok._encoder.backend.slice_weight = 7000
    seconds, serial = host_time(lambda: tok.encode_batch(text, **gpu_model.POSITIONS), rounds=1)
    assert seconds == serial > 0
