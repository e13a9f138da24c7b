"""The compiler, its cache, and life inside other people's processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import pytest
import torch

from gputok import Text
from gputok.backends.cpu import collector
from gputok.runtime import compiler, host, kernel, signature
from gputok.runtime.kernel import KERNELS, Kernel
from gputok.runtime.language import LANES, device, load_lanes, load_word, store_lanes, translate
from gputok.stages import utf8
from tests import trained
from tests.helpers import on
from tests.processes import run_python
from tests.texts import EFFORT, sentences
from tools.checked import CheckedLauncher

AMOUNT = 1


@device
def amount():
    return AMOUNT


def add(item, values, index):
    values[0] = load_word(values, index) + amount()


def added():
    values = torch.tensor([0, 40])
    Kernel(add)(values, 1)
    return int(values[0])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUTOK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("index", [-1, 2, 1 << 50])
def test_the_checked_build_catches_stray_accesses(index):
    with pytest.raises(IndexError, match="out of bounds"):
        CheckedLauncher().launch(Kernel(add), 1, torch.tensor([0, 40]), index)


def test_the_cache_key_follows_callees_and_constants(monkeypatch):
    before = signature.digest(add, ())
    monkeypatch.setitem(globals(), "AMOUNT", 2)
    assert signature.digest(add, ()) != before


def shares_names_with_the_host(item, job):
    job.added[0] = job.torch.empty


def test_the_cache_key_is_the_same_in_every_process():
    """Those names also reach functions of the host, some of which print as their addresses."""
    script = (
        "from tests.runtime.test_kernel import *; print(signature.digest(shares_names_with_the_host, ()))"
    )
    assert run_python(script) == signature.digest(shares_names_with_the_host, ())


def size_of(item, values):
    values[0] = utf8.char_size(values[0])


def test_editing_a_callee_in_another_module_compiles_again(folder, monkeypatch):
    def run():
        Kernel(size_of)(values := torch.tensor([0xE4]))
        return int(values[0])

    def char_size(lead):
        return 7

    assert run() == 3
    char_size.__qualname__, char_size.__module__ = "char_size", utf8.__name__
    monkeypatch.setattr(utf8, "char_size", device(char_size))
    assert run() == 7


def test_another_version_of_gputok_compiles_again(folder, monkeypatch):
    added()
    monkeypatch.setattr(kernel, "VERSION", "99")
    monkeypatch.setattr(kernel, "_toolchain", kernel._toolchain.__wrapped__)
    assert added() == 41
    assert len(list(folder.iterdir())) == 2


def test_portable_code_serves_only_a_processor_that_can_run_it(folder, monkeypatch):
    Kernel(add)(torch.tensor([0, 40]), 1)
    KERNELS[-1].store_builds([host.portable_processor()])
    triple, _, features = host.portable_processor()
    monkeypatch.setattr(host, "processor", lambda: host.Processor(triple, "generic", f"{features},-avx512f"))
    assert added() == 41
    assert len(list(folder.iterdir())) == 2
    if features:
        monkeypatch.setattr(host, "processor", lambda: host.Processor(triple, "generic", "-avx2"))
        assert added() == 41
        assert len(list(folder.iterdir())) == 3


def translated(item, table, text):
    store_lanes(text, 0, translate(table, load_lanes(text, 0)))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (host.Processor("aarch64-unknown-linux-gnu", "generic", ""), "tbx"),
        (host.Processor("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx2"), "vpshufb"),
    ],
)
def test_vectors_follow_the_target_and_not_this_machine(target, instruction, monkeypatch):
    """tools/aarch64.sh runs what is compiled for ARM."""
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", llvm.TargetMachine.emit_assembly)
    assert instruction in compiler.machine_code(
        device(translated), (tuple, torch.uint8, torch.uint8), target, False
    )


def test_translate_reads_the_table_for_ascii_and_gives_0_for_the_rest():
    table, kernel = torch.arange(255, 127, -1, dtype=torch.uint8), Kernel(translated)
    text = torch.arange(256).byte()
    for part in text.split(LANES):
        kernel(table, part)
    assert text.tolist() == table.tolist() + [0] * 128


def test_the_cache_is_private_and_announced(folder, capsys):
    kernel._announce.cache_clear()
    assert added() == 41
    assert "compiling" in capsys.readouterr().err
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:200] + b"\xcc" * 99 + data[299:]]
)
def test_a_corrupt_cache_is_rebuilt(folder, damage):
    added()
    (path,) = folder.iterdir()
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert added() == 41
    assert path.read_bytes() != damaged


def test_a_cache_that_cannot_be_written(folder):
    folder.write_text("A file is in the way, even for root.")
    assert added() == 41


@pytest.mark.slow
def test_processes_share_a_cold_cache(folder):
    command = [sys.executable, "-c", "from tests.runtime.test_kernel import added; print(added())"]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) for _ in range(3)
    ]
    assert [int(process.communicate()[0]) for process in processes] == [41] * 3
    assert len(list(folder.iterdir())) == 1


_WITHOUT_VECTORS = """
from gputok.runtime import host
plain = host.processor()._replace(name="generic", features="")
host.processor = lambda: plain
from tests import helpers, texts, trained
helpers.assert_like_tokenizers(trained.load("bert"), trained.reference("bert"), texts.TRICKY, False)
"""


@pytest.mark.slow
def test_a_processor_without_avx2():
    subprocess.run([sys.executable, "-c", _WITHOUT_VECTORS], check=True, cwd=Path(__file__).parents[2])


def test_eight_threads_with_different_options(backend):
    tok = on(backend, trained.load("roberta"))
    options = [
        {},
        {"max_length": 9},
        {"padding_side": "left"},
        {"return_offsets_mapping": True},
        {"split_special_tokens": True},
        {"dtype": torch.int32},
        {"add_special_tokens": False},
        {"padding": "max_length", "max_length": 20},
    ]

    def run(number):
        texts = [*sentences(3 ** (number % 8), number % 8), "<s>"]
        return {name: tensor.tolist() for name, tensor in tok(texts, **options[number % 8]).items()}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(80))) == list(map(run, range(8))) * 10


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}))
@pytest.mark.slow
def test_dataloader_workers(method):
    tok, texts = trained.load("bert"), sentences(3000)
    expected = [tok(texts[at : at + 1000]).input_ids.tolist() for at in range(0, 3000, 1000)]
    for collate, finish in ((tok, dict), (Text.from_strings, tok)):
        batches = torch.utils.data.DataLoader(
            texts, 1000, collate_fn=collate, num_workers=2, multiprocessing_context=method, timeout=120
        )
        assert [finish(batch)["input_ids"].tolist() for batch in batches] == expected


def test_ctrl_c_stops_a_long_call_and_leaves_the_tokenizer_usable():
    tok, text = trained.load("t5"), " ".join(sentences(3000))
    expected = tok.encode(text)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        tok.encode_batch([text] * 20_000, dtype=torch.int32)  # Gigabytes, were it to finish.
    signal.signal(signal.SIGINT, previous)
    assert tok.encode(text) == expected


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_memory_is_flat_over_many_calls():
    tok, sizes = trained.load("gpt2"), []
    for numbers in (range(5000), range(100_000)):
        for number in numbers:
            tok([f"text {number}", "é"], max_length=2 + number % 100)
        sizes.append(resident_bytes())
    assert sizes[1] - sizes[0] < 8 << 20


def test_the_result_grows_in_place(monkeypatch):
    monkeypatch.setattr(collector, "_STEP", 5000)
    texts = [""] * 40_000 + sentences(4000)
    assert trained.load("gpt2").encode_batch(texts).tolist() == [
        e.ids for e in trained.reference("gpt2").encode_batch(texts)
    ]


@pytest.mark.skipif(EFFORT < 2, reason="it needs 8 GB: set GPUTOK_TEST_EFFORT=2")
def test_a_batch_over_two_gibibytes():
    tok, text = trained.load("gpt2"), " " + " ".join(sentences(9000))
    count, once = (1 << 31) // len(text.encode()) + 2, tok.encode_batch(text, dtype=torch.int32).ids
    for make in (lambda: [text] * count, lambda: Text.from_strings([text * count])):
        assert tok.encode_batch(make(), dtype=torch.int32).ids.view(count, -1).eq(once).all()
