import gzip
import json
import re
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from gputok import GputokError, Tokenizer
from gputok.cli import app
from tests import trained
from tests.formats.test_hf_version2 import gpt2
from tests.processes import run_python
from tests.texts import TRICKY, sentences


def run(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.mark.parametrize("command", typer.main.get_command(app).commands.values(), ids=lambda each: each.name)
def test_help_shows_whole_flags_at_80_columns(command):
    shown = run(command.name, "--help", env={"COLUMNS": "80"}).stdout
    flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    assert {flag for flag in flags if flag[0] == "-"} <= set(re.split(r"[\s,]+", shown))


_SLOW_IMPORTS = """
import contextlib, sys
from gputok.cli import main
for arguments in (["--help"], ["corpus", "--help"], ["corpus"], ["encode", "--no-such-flag"]):
    sys.argv[1:] = arguments
    with contextlib.suppress(SystemExit):
        main()
print(sorted({"torch", "numpy", "llvmlite"} & set(sys.modules)))
"""


def test_help_and_usage_errors_import_nothing_slow():
    assert run_python(_SLOW_IMPORTS).splitlines()[-1] == "[]"


def test_a_repeated_field_is_refused():
    result = run("verify", "a.jsonl", "--field", "title", "--field=body")
    assert (result.exit_code, "only once" in result.output) == (2, True)


def test_encode_pipes_into_decode():
    text = "Hello, [bold]world[/]\n\n 你好\u2028 \n"
    for options in (["--json"], []):
        encoded = run("encode", *options, input=b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()).stdout
        assert run("decode", input=encoded).stdout == text
    tok = Tokenizer.default("cpu")
    assert json.loads(run("encode", "--json", "a b").stdout) == {
        "ids": tok.encode("a b"),
        "tokens": ["<s>", *tok.tokenize("a b"), "</s>"],
    }
    assert run("decode", *tok.encode("a b")).stdout == "a b\n"


def test_a_terminal_gets_colours_but_none_of_the_texts_escapes():
    shown = run(
        "encode", "a [red]\x1b[2J", env={"FORCE_COLOR": "1", "TERM": "xterm-256color", "NO_COLOR": None}
    ).stdout
    assert "\x1b[30;" in shown
    assert "\x1b[2J" not in shown


def test_inspect(tmp_path):
    trained.load("bert").save_pretrained(tmp_path)
    shown = run("inspect", "-t", tmp_path, "Héllo, [MASK]!").stdout
    assert all(part in shown for part in ("wordpiece", "KiB", "[CLS] $A [SEP]", "hello|,|[MASK]|!"))
    assert "Schedule for ids, on cpu" in shown and "two bytes to a step" in shown and "Locator" not in shown
    shown = run("inspect", "-t", tmp_path, "--offsets", "--cuda").stdout
    assert "Schedule for ids and positions, on cuda" in shown and "Locator" in shown


@pytest.mark.parametrize("family", ["gpt2", "spm unigram", "tiktoken"])
def test_verify(family, tmp_path, monkeypatch):
    tok = (
        Tokenizer.from_tiktoken(trained.tiktoken_encoding(), device="cpu")
        if family == "tiktoken"
        else trained.load(family)
    )
    tok.save_pretrained(tmp_path)
    (path := tmp_path / "texts.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in TRICKY)
    )
    result = run("verify", path, "-t", tmp_path)
    assert (result.exit_code, f"All {len(TRICKY)} texts" in result.stdout) == (0, True)
    encode_batch = Tokenizer.encode_batch
    monkeypatch.setattr(
        Tokenizer, "encode_batch", lambda *given, **options: encode_batch(*given, **options, max_length=3)
    )
    result = run("verify", path, "-t", tmp_path)
    assert (result.exit_code, "differs at token 3" in result.stdout) == (1, True)


def test_verify_reports_no_difference_that_a_replaced_part_explains(tmp_path):
    (path := tmp_path / "a.txt").write_text("Hello")
    trained.load("spm bpe").with_pipeline(decoder=None).save_pretrained(tmp_path)
    assert run("verify", path, "-t", tmp_path).exit_code == 0
    trained.load("spm bpe").with_pipeline(normalizer={"type": "Lowercase"}).save_pretrained(tmp_path)
    with pytest.raises(GputokError, match="with_pipeline, which sentencepiece cannot run"):
        run("verify", path, "-t", tmp_path)


def test_verify_names_the_tokenizers_that_reads_version_2(tmp_path):
    (tmp_path / "a.txt").write_text("Hello")
    (tmp_path / "a.json").write_text(json.dumps(gpt2()))
    with pytest.raises(GputokError, match=r"needs tokenizers 1\.0"):
        run("verify", tmp_path / "a.txt", "-t", tmp_path / "a.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(b"", mtime=0), "no text"),
        (b"", "a.txt.gz .* empty"),
        (gzip.compress(b"", mtime=0)[:10] + b"\xff" * 9, "a.txt.gz"),
    ],
)
def test_verify_does_not_pass_what_it_cannot_read(content, message, tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(content)
    with pytest.raises(GputokError, match=message):
        run("verify", tmp_path / "a.txt.gz")


def test_train(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(sentences(500)), encoding="utf-8")
    assert run("train", tmp_path / "a.txt", "--out", tmp_path / "a.model", "--vocab-size", 500).exit_code == 0
    tok = Tokenizer.from_file(tmp_path / "a.model", "cpu")
    assert (len(tok), tok.pad_token_id, tok.decode(tok.encode(" any  𝔘\n"))) == (500, 3, " any  𝔘\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["decode", "8000"], "size 8000"),
        (["decode", "x"], "Expected ids"),
        (["encode", "-t", "./absent.json", "a"], "no such file"),
    ],
)
def test_errors_are_one_line(arguments, message):
    done = subprocess.run([sys.executable, "-m", "gputok", *arguments], capture_output=True, text=True)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)
