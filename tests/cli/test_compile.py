import contextlib
import itertools

import pytest
import torch
from typer.testing import CliRunner

from gputok import Text, pad_sequences
from gputok.cli import ahead_of_time, app
from gputok.collate.options import CALL_OPTIONS, ENCODING_OPTIONS
from gputok.errors import InvalidValueError, StorageError
from gputok.runtime.kernel import Kernel
from tests import trained
from tests.helpers import on
from tests.processes import run_python
from tests.texts import sentences

# For each option, a value other than its default, with whatever other options that value needs.
VALUES = {
    "max_length": {"max_length": 12},
    "truncation": {"truncation": True, "max_length": 12},
    "truncation_side": {"truncation_side": "left", "max_length": 12},
    "add_bos": {"add_bos": False},
    "add_eos": {"add_eos": False},
    "dtype": {"dtype": torch.int32},
    "dropout": {"dropout": 0.3},
    "alpha": {"alpha": 0.3},
    "generator": {"generator": torch.Generator()},
    "errors": {"errors": "replace"},
    "padding": {"padding": "max_length", "max_length": 12},
    "padding_side": {"padding_side": "left"},
    "pad_to_multiple_of": {"pad_to_multiple_of": 8},
    "stride": {"stride": 2, "max_length": 12, "return_overflowing_tokens": True},
    "return_tensors": {"return_tensors": "np"},
    "return_overflowing_tokens": {"return_overflowing_tokens": True, "max_length": 12},
}


def use_every_option(tok, batches):
    """Written apart from the command's own list of calls, and from the list of options itself."""
    for texts, dtype, (name, default) in itertools.product(
        batches, (torch.int64, torch.int32), CALL_OPTIONS.items()
    ):
        options = {"dtype": dtype} | VALUES.get(name, {name: not default})
        rows = [text.split() for text in texts] if name == "is_split_into_words" else texts
        with (
            contextlib.suppress(InvalidValueError)
            if name in ("dropout", "alpha")
            else contextlib.nullcontext()
        ):
            tok(rows, **options), tok(rows, rows, **options)
            if rows is texts:
                tok(Text.from_strings(texts), **options)
            if options.keys() <= ENCODING_OPTIONS.keys():
                tok.encode_batch(rows, **options), tok.count(rows, **options), tok.pack(rows, **options)


def use_everything(tok):
    use_every_option(tok, [sentences(3)])
    many = sentences(1500)
    for texts, options in itertools.product(
        (many, [" ".join(many) * 9, "x" * 5000]), ({}, {"max_length": 9})
    ):
        tok.encode_batch(texts, **options), tok(texts[-400:], return_offsets_mapping=True, **options)
    ids = tok.encode(many[0])
    tok.decode(ids), tok.batch_decode(torch.tensor([ids], dtype=torch.int32), skip_special_tokens=True)
    tok.decode_stream(ids).step(ids[1]), tok.decode_streams([ids]).step(ids[1:2]), tok.token_bytes()
    tok.tokenize(many[0]), tok.normalize(many[0]), tok.chunk(many[:3], max_tokens=12)
    rows = tok.encode_batch(many[:9], many[:9], return_word_ids=True, return_offsets_mapping=True)
    pad_sequences(rows, 0), tok.decode_to_text(rows), tok.find_stops(rows, ["the"])
    tok.retokenize(rows, tok, return_alignment=True)
    tok.apply_chat_template([{"role": "user", "content": "Hi"}], chat_template="{{ messages[0].content }}")


@pytest.fixture
def used(monkeypatch):
    """Each kernel that is asked for, with its target and its signature."""
    found = set()

    def noting(method):
        def noted(kernel, signature, *rest):
            found.add((kernel, method.__name__, signature))
            return method(kernel, signature, *rest)

        return noted

    for name in ("on_host", "ptx"):
        monkeypatch.setattr(Kernel, name, noting(getattr(Kernel, name)))
    return found


def names(builds):
    return sorted(f"{kernel.function.__module__}.{kernel.name}" for kernel, *_ in builds)


@pytest.mark.parametrize("family", ["bert", "t5", "llama", "spm unigram"])
@pytest.mark.slow
def test_its_calls_reach_every_kernel_that_other_calls_do(family, used):
    ahead_of_time.build_kernels(trained.load(family), cuda=False)
    compiled = set(used)
    use_everything(trained.load(family))
    assert names(used - compiled) == []


def test_its_ptx_is_what_a_gpu_asks_for(used):
    ahead_of_time.build_kernels(trained.load("llama"), cuda=True)
    compiled = set(used)
    used.clear()
    tok = on("simulated", trained.load("llama"), check_races=False)
    for dtype, options in itertools.product((torch.int64, torch.int32), ("dropout", "padding", "stride")):
        tok(Text.from_strings(["a b"]), dtype=dtype, **VALUES[options])
        tok(["a b"], ["c"], dtype=dtype, return_offsets_mapping=True), tok.encode_batch(["a b"], dtype=dtype)
    assert sum(target == "ptx" for _, target, _ in used) > 10
    assert names(used - compiled) == []


_LATER = """
import sys
from gputok import Tokenizer
from gputok.runtime import host
from tests.cli.test_compile import use_everything

if sys.argv[2] == "another machine":
    other = host.portable_processor()._replace(name="generic")
    host.processor = lambda: other
use_everything(Tokenizer.from_file(sys.argv[1], "cpu"))
print("gputok.runtime.compiler" in sys.modules)
"""


@pytest.mark.slow
def test_no_later_call_compiles(tmp_path):
    file, folder = tmp_path / "tokenizer.json", tmp_path / "cache"
    file.write_bytes(trained.source("roberta") + b" " * (1 << 17))  # Large enough to have its tables kept.
    command = "from gputok.cli import main; main()"
    assert str(folder) in run_python(
        command, "compile", "--tokenizer", file, "--no-cuda", GPUTOK_CACHE=folder
    )
    stored = set(folder.iterdir())
    assert run_python(_LATER, file, "this machine", GPUTOK_CACHE=folder) == "False"
    assert set(folder.iterdir()) == stored and list(folder.glob("cpu-ids-*.tables"))
    assert run_python(_LATER, file, "another machine", GPUTOK_CACHE=folder, GPUTOK_CACHE_MB=0) == "False"


def test_a_cache_that_cannot_be_written_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPUTOK_CACHE", str(tmp_path / "file"))
    error = CliRunner().invoke(app, ["compile"]).exception
    assert isinstance(error, StorageError) and "Set GPUTOK_CACHE" in str(error)
