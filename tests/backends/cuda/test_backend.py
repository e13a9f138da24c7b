"""What the CUDA back end asks of a GPU, shown in the simulator; and the rest with a real one."""

import io
import re
from pathlib import Path

import pytest
import torch
from tokenizers import normalizers

import gputok
from benchmarks.data import long_runs
from benchmarks.ptx import assemble, find_ptxas
from gputok import GputokError, Text
from gputok.backends import devices
from gputok.backends.cuda import backend as cuda_backend
from gputok.backends.cuda import runner, workspace
from gputok.backends.cuda.backend import HOST_WEIGHT
from gputok.compile.schedule import Mode
from gputok.inputs import packing
from gputok.limits import MAX_STREAM_BYTES
from tests import trained
from tests.conftest import needs_cuda
from tests.helpers import events, on, twin_of
from tests.texts import TRICKY, sentences

FIXED = {"padding": "max_length", "max_length": 24}
POSITIONS = {"return_offsets_mapping": True, "return_word_ids": True}


def names(tok):
    return [event.name for event in events(tok)]


@pytest.mark.slow
def test_every_kernel_is_listed_by_a_schedule_and_assembles():
    if not find_ptxas():
        pytest.skip("ptxas is not installed: pip install nvidia-cuda-nvcc-cu12")
    reference, builds = trained.reference("gpt2"), {}
    reference.normalizer = normalizers.Sequence([normalizers.Replace("ab", "c"), normalizers.NFC()])
    for tok in [*map(trained.load, trained.FAMILIES), twin_of(reference)[1]]:
        can_sample = tok.model_details()["model_type"] in ("bpe", "unigram")
        for mode in [Mode(), Mode(positions=True), Mode("samples")][: 2 + can_sample]:
            listed = devices.cuda_kernels(tok._encoder.backend.pipeline, mode)
            builds |= {kernel.ptx(signature): kernel.name for kernel, signature in listed}
    folder = Path(gputok.__file__).parent / "backends" / "cuda"
    sources = "".join(path.read_text("utf-8") for path in folder.glob("*.py") if path.stem != "decode")
    assert set(builds.values()) == set(re.findall(r"@Kernel\ndef (\w+)", sources))
    for ptx, name in builds.items():
        assert b".extern" not in ptx
        assert assemble(ptx, "sm_75").registers > 0, name
    for name, ptx in {name: ptx for ptx, name in builds.items()}.items():
        assert assemble(ptx, "sm_90").spilled_bytes == 0, name


@pytest.mark.parametrize("options", [{}, POSITIONS, {"dropout": 0.5}], ids=["ids", "positions", "samples"])
def test_calls_launch_only_what_their_schedule_lists(options):
    reference = trained.reference("gpt2")
    reference.normalizer = normalizers.NFC()
    tok, texts = twin_of(reference, "simulated", check_races=False)[1], [*TRICKY[:9], "a" + "\u0301" * 1100]
    backend, mode = (
        tok._encoder.backend,
        Mode("samples" if "dropout" in options else "ids", options is POSITIONS),
    )
    for dtype, backend.slice_weight in ((torch.int32, 1 << 20), (torch.int64, 2000)):
        tok(Text.from_strings(texts[:9]), dtype=dtype, **FIXED, **options)
        gputok.pad_sequences(
            tok.encode_batch(Text.from_strings(texts), max_length=9, dtype=dtype, **options), 0
        )
    launched = {event.ptx: event.name for event in events(tok) if event.ptx}
    assert {"classify_marks", "find_slices", "pad_rows"} <= set(launched.values())
    assert launched.keys() <= {kernel.ptx(signature) for kernel, signature in backend.kernels(mode)}


def test_a_slice_with_very_many_added_tokens_runs_again_for_their_extents():
    reference, tok = twin_of(trained.reference("bert"), "simulated", check_races=False)
    texts = ["[SEP]" * 15000, "a [SEP] b"]
    found = tok.encode_batch(texts, **POSITIONS).offset_mapping.tolist()
    assert found == [list(span) for encoding in reference.encode_batch(texts) for span in encoding.offsets]
    assert names(tok).count("read back") == 2


def test_a_repeated_fixed_shape_call_replays_one_graph_and_never_reads_back():
    tok, cpu = on("simulated", trained.load("gpt2")), trained.load("gpt2")
    for turn, texts in enumerate((sentences(9), sentences(9, 1), sentences(12, 2))):
        batch, asked = tok(Text.from_strings(texts), **FIXED), names(tok)
        assert torch.equal(batch.input_ids, cpu(texts, **FIXED).input_ids)
        batch.raise_for_status()
        assert "read back" not in asked
        assert asked.count("graph") == asked[:1].count("graph") == (turn > 0)
        assert len(asked) - asked.count("graph") <= 13


@pytest.mark.parametrize("family", trained.FAMILIES)
def test_other_calls_read_back_once(family):
    tok = on("simulated", trained.load(family))
    for call in (tok, tok.encode_batch):
        call(sentences(64))
        assert names(tok).count("read back") == 1


def test_a_small_batch_of_strings_takes_the_cpu_and_one_copy(monkeypatch):
    tok, cpu, pinned = on("simulated", trained.load("bert")), trained.load("bert"), []
    backend, texts = tok._encoder.backend, sentences(20)
    backend.host_weight = HOST_WEIGHT
    monkeypatch.setattr(
        backend.gpu, "pinned", lambda *shape: pinned.append(shape) or backend.gpu.empty(*shape)
    )
    for arguments, options in (
        ((texts,), {"return_offsets_mapping": True}),
        ((texts, texts), {}),
        (([],), {}),
    ):
        torch.testing.assert_close(dict(tok(*arguments, **options)), dict(cpu(*arguments, **options)))
    assert tok.encode_batch(texts).tolist() == cpu.encode_batch(texts).tolist()
    assert (names(tok), len(pinned)) == ([], 4)
    tok(sentences(100) * (HOST_WEIGHT // len("".join(sentences(100))) + 1))
    assert "look_up" in names(tok)


def test_tensors_that_came_in_one_copy_can_be_changed_and_saved_apart():
    tok = on("simulated", trained.load("bert"))
    tok._encoder.backend.host_weight = HOST_WEIGHT
    batch, embedding = tok(["a b", "the"]), torch.nn.Embedding(400, 1)
    loss = embedding(batch.input_ids).sum()
    batch.attention_mask[0, 0] = 0
    loss.backward()
    assert embedding.weight.grad.sum() == batch.input_ids.numel()

    rows, file = tok.encode_batch(["a b", "the"], dtype=torch.int32), io.BytesIO()
    torch.save([rows.ids, rows.offsets], file)
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), [rows.ids, rows.offsets])


def test_the_next_chunk_of_strings_is_sent_before_the_last_is_waited_for():
    tok, texts = on("simulated", trained.load("gpt2"), chunk=3000), sentences(100)
    assert tok.encode_batch(texts).tolist() == trained.load("gpt2").encode_batch(texts).tolist()
    asked = [name for name in names(tok) if name in ("upload", "compact", "read back")]
    assert asked[:7] == ["upload", "compact", "upload", "read back", "compact", "upload", "read back"]


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5"])
def test_a_large_text_goes_in_slices_that_share_a_lean_workspace(family, monkeypatch):
    monkeypatch.setattr(workspace, "FILLS_THE_DEVICE", 0)  # These slices stand for ones of 32 MiB.
    tok, texts = on("simulated", trained.load(family), 100_000, check_races=False), sentences(100) * 45
    expected, text = trained.load(family).encode_batch(texts).tolist(), Text.from_strings(texts)
    assert tok.encode_batch(text).tolist() == expected
    events(tok)
    assert tok.encode_batch(text).tolist() == expected
    asked = names(tok)
    assert asked.count("load_text") == asked.count("graph") == 3
    ((_, space),) = tok._encoder.backend.runner(Mode()).idle
    assert space.scratch_bytes <= 24 * len(text.data) / 3


@pytest.mark.parametrize(("family", "text"), [("t5", "½"), ("bert", "你"), ("words", "é"), ("gpt2", "a")])
def test_a_slice_that_needs_more_room_runs_again(family, text):
    tok, texts = (
        on("simulated", trained.load(family), check_races=False),
        [text * (2000 // len(text.encode()))] * 35,
    )
    assert tok.encode_batch(texts).tolist() == trained.load(family).encode_batch(texts).tolist()
    assert names(tok).count("read back") > 1
    tok.encode_batch(texts)
    assert names(tok).count("read back") == 1


@pytest.mark.parametrize("learnt", [1e-6, 11])
@pytest.mark.parametrize("length", [70_000, 1 << 30])
def test_room_that_earlier_text_suggests_holds_the_slice_and_is_within_the_limit(learnt, length):
    """A few rows of a large buffer teach a growth near zero, and ﷺ a large one."""
    runner = on("simulated", trained.load("t5"))._encoder.backend.runner(Mode())
    runner._growth = runner._arena_share = learnt
    assert length <= runner.sizes_for(length, 1).capacity <= MAX_STREAM_BYTES
    with pytest.raises(GputokError, match="Split the row"):
        runner.sizes_for(MAX_STREAM_BYTES + 1, 1)


@pytest.mark.parametrize("family", ["gpt2", "spm bpe", "bert"])
@pytest.mark.parametrize("run", ["one letter", "spaces", "digits", "Han", "DNA"])
@pytest.mark.parametrize("options", [{}, pytest.param(POSITIONS, marks=pytest.mark.slow)])
def test_a_long_run_is_shared_among_threads(family, run, options):
    """Four times the text must not make any warp's work much longer."""
    tok, longest = on("simulated", trained.load(family), check_races=False), []
    for size in (1 << 14, 1 << 16):
        text = "so " + long_runs(size)[run]
        found, expected = (each.encode_batch(text, **options) for each in (tok, trained.load(family)))
        torch.testing.assert_close((found.ids, found.columns), (expected.ids, expected.columns))
        longest.append(max(e.result.counters.longest_instructions for e in events(tok) if e.launch))
    assert longest[1] < max(2 * longest[0], (1 << 16) // 4)


@pytest.mark.parametrize("at", [0, 1, 500, 1999, 2000])
@pytest.mark.parametrize("value", [-5, 1 << 20, (1 << 63) - 1])
def test_bad_offsets_anywhere_in_a_text_of_several_slices(at, value):
    tok, text = (
        on("simulated", trained.load("bert"), 1500, check_races=False),
        Text.from_strings(["a"] * 2000),
    )
    text.offsets[at] = value
    with pytest.raises(ValueError, match="offsets must"):
        tok.encode_batch(text)


@pytest.mark.parametrize(("family", "most"), [("bert", 48), ("gpt2", 62)])
def test_the_scratch_of_a_call_that_cannot_run_again(family, most, monkeypatch):
    monkeypatch.setattr(runner, "_UNSYNCED_CAPACITY", 0)  # This text stands for one of 4 MiB.
    tok, text = on("simulated", trained.load(family), check_races=False), Text.from_strings(sentences(800))
    tok(text, **FIXED)
    ((_, space),) = tok._encoder.backend.runner(Mode()).idle
    assert space.scratch_bytes < 1.1 * most * (len(text.data) + len(text))


def test_very_many_short_strings_are_packed_in_blocks_and_sent_at_once(monkeypatch):
    monkeypatch.setattr(cuda_backend, "_MANY_ROWS", range(50, 1000))
    monkeypatch.setattr(packing, "_BLOCK_ROWS", 16)
    tok, texts = on("simulated", trained.load("gpt2"), 3000), [*sentences(70), "", "é你🙂"]
    assert tok.encode_batch(texts).tolist() == trained.load("gpt2").encode_batch(texts).tolist()
    assert names(tok)[:2] == ["upload", "find_slices"]
    for bad, error in ((None, TypeError), ("\udc00", ValueError)):
        with pytest.raises(error, match="Row 40 "):
            tok.encode_batch([*texts[:40], bad, *texts[40:]])


def test_a_cuda_tokenizer_in_a_forked_process_names_the_fix():
    tok = on("simulated", trained.load("gpt2"))
    tok._encoder.backend.process = -1
    with pytest.raises(GputokError, match=r'tok.to\("cpu"\).*spawn'):
        tok("a")


@needs_cuda
@pytest.mark.cuda
def test_cuda_graph_and_no_synchronisation():
    tok, first, second = trained.load("gpt2").to("cuda"), ["Hello", "world"], ["the a", "of it"]
    text = Text.from_strings(first).to("cuda")
    tok(text, **FIXED)
    torch.cuda.set_sync_debug_mode("error")
    try:
        tok(text, **FIXED)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        batch = tok(text, **FIXED)
    text.data.copy_(Text.from_strings(second).data)
    graph.replay()
    assert torch.equal(batch.input_ids, tok(second, **FIXED).input_ids)
    assert all(table.is_cuda for table in tok.tables.values())


@needs_cuda
@pytest.mark.cuda
def test_side_streams():
    tok, texts = trained.load("bert"), sentences(5000)
    for device in range(torch.cuda.device_count()):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            assert tok.to(device).encode_batch(texts).tolist() == tok.encode_batch(texts).tolist()
