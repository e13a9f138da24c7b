"""What the GPU path needs, as far as that can be shown without a GPU; and the rest with one."""

import ctypes
import functools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gputok.runtime.schedule import CPU, CheckedSchedule

import gputok
from benchmarks.data import long_runs
from benchmarks.ptx import assemble, find_ptxas
from gputok import GputokError, Text
from gputok.backends import devices
from gputok.runtime import cuda
from tests import trained
from tests.conftest import needs_cuda
from tests.helpers import events, on, twin_of
from tests.texts import TRICKY, sentences

FIXED = {"padding": "max_length", "max_length": 24}


@functools.cache
def every_launch():
    """Each kernel and signature that the CUDA schedule uses, with every stage and model."""
    reference = trained.reference("gpt2")
    reference.normalizer = trained.normalizers.Replace("ab", "c")
    launched = {}
    for tok in [
        *(on("simulated", trained.load(family)) for family in trained.FAMILIES),
        twin_of(reference, "simulated")[1],
    ]:
        for dtype in (torch.int32, torch.int64):
            tok(TRICKY, dtype=dtype, return_offsets_mapping=True)
            tok.encode_batch(TRICKY, max_length=9, dtype=dtype)
        tok.encode_batch(TRICKY, dropout=0.1 * (tok.model_details()["model_type"] == "bpe"))
        launched |= {(e.kernel, e.signature): None for e in events(tok) if e.kernel}
    return list(launched)


def test_every_kernel_assembles():
    if not find_ptxas():
        pytest.skip("ptxas is not installed: pip install nvidia-cuda-nvcc-cu12")
    host_only = {
        "describe_strings",
        "seek_cuts",
        "shorten_rows",
        "load_rows",
        "measure_rows",
        "write_rows",
        "measure",
        "match_whole",
        "rewrite_whole",
        "encode_serial",
        "gather_bytes",
    }
    sources = "".join(path.read_text("utf-8") for path in Path(gputok.__file__).parent.rglob("*.py"))
    assert {kernel.name for kernel, _ in every_launch()} == set(
        re.findall(r"@Kernel\ndef (\w+)", sources)
    ) - host_only
    for kernel, signature in every_launch():
        ptx = kernel.ptx(signature)
        assert b".extern" not in ptx
        assert b"ld.global" in ptx
        for gpu in ("sm_75", "sm_90"):
            print(kernel.name, gpu, usage := assemble(ptx, gpu))
            assert usage.registers > 0


def test_a_fixed_shape_call_never_reads_back_and_takes_twelve_launches():
    tok = on("simulated", trained.load("gpt2"))
    batch, names = tok(Text.from_strings(TRICKY), **FIXED), [event.name for event in events(tok)]
    assert torch.equal(batch.input_ids, trained.load("gpt2")(TRICKY, **FIXED).input_ids)
    assert len(names) <= 12
    assert "read back" not in names
    batch.raise_for_status()


@pytest.mark.parametrize("family", trained.FAMILIES)
def test_other_calls_read_back_once(family):
    tok = on("simulated", trained.load(family))
    for call in (tok, tok.encode_batch):
        call(sentences(64))
        assert [event.name for event in events(tok)].count("read back") == 1


def test_a_large_text_goes_in_slices_that_share_a_workspace():
    tok, texts = on("simulated", trained.load("gpt2"), tile=128), [" ".join(sentences(1000))] * 240
    batch = tok(Text.from_strings(texts), **FIXED)
    assert torch.equal(batch.input_ids, trained.load("gpt2")(texts, **FIXED).input_ids)
    assert [event.name for event in events(tok)].count("load_text") == 3
    assert sum(space.capacity >= 4 << 20 for _, space in tok._encoder.engine.plain._idle) == 1
    assert sum(space.program.scratch_bytes for _, space in tok._encoder.engine.plain._idle) < 10**9


@pytest.mark.parametrize("family", ["gpt2", "spm bpe", "bert"])
@pytest.mark.parametrize("run", ["one letter", "spaces", "digits", "Han", "DNA"])
def test_a_long_run_is_shared_among_threads(family, run):
    tok, size = on("simulated", trained.load(family), tile=128), 1 << 20
    text = "so " + long_runs(size)[run]
    assert tok.encode(text) == trained.load(family).encode(text)
    assert max(event.longest for event in events(tok)) < size // 4  # Memory accesses.


def test_bad_text_sets_a_flag_and_gives_padding(backend):
    tok = on("simulated" if backend == "cpu" else backend, trained.load("bert"))
    batch = tok(
        Text(torch.tensor([97, 0xE4, 0xB8], dtype=torch.uint8), torch.tensor([0, 1, 3])).to(tok.device),
        **FIXED,
    )
    assert not batch.attention_mask.any()
    with pytest.raises(ValueError, match="UTF-8"):
        batch.raise_for_status()
    tok(Text.from_strings(["fine", ""]).to(tok.device), **FIXED).raise_for_status()


@pytest.mark.parametrize(("compiler", "mode"), [("aot_eager", None), ("inductor", "reduce-overhead")])
def test_torch_compile(backend, compiler, mode):
    tok, embedding = on(backend, trained.load("bert")), torch.randn(500, 4)
    embedding = embedding.to(tok.device)

    def pooled(text):
        batch = tok(text, **FIXED, return_position_ids=True)
        return (embedding[batch.input_ids] * batch["attention_mask"][..., None]).sum(1), batch.position_ids

    torch.compiler.reset()
    compiled = torch.compile(pooled, fullgraph=True, backend=compiler, mode=mode)
    for texts in (sentences(5), sentences(9, 1), sentences(3, 2)):
        text = Text.from_strings(texts).to(tok.device)
        torch.testing.assert_close(compiled(text), pooled(text))


@pytest.mark.parametrize("has_types", [False, True])
def test_opcheck(backend, has_types):
    tok = on(backend, trained.load("bert"))
    text = Text.from_strings(sentences(5)).to(tok.device)
    arguments = (
        text.data,
        text.offsets,
        tok._encoder.handle,
        0,
        [2, 0, -1, 0],
        16,
        15,
        False,
        0,
        True,
        has_types,
        torch.int32,
    )
    assert set(torch.library.opcheck(torch.ops.gputok.encode_padded.default, arguments).values()) == {
        "SUCCESS"
    }


class FakeDriver:
    def __init__(self, failing=None):
        self.calls, self.failing = [], failing

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append((name, arguments))
            return 700 * (name == self.failing)

        return call


def test_the_driver_gets_what_the_ptx_declares(monkeypatch):
    monkeypatch.setattr(cuda, "driver", lambda driver=FakeDriver(): driver)  # noqa: B008
    monkeypatch.setattr(cuda, "_primary_context", cuda._primary_context.__wrapped__)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=1 << 40))
    kernel, signature = every_launch()[0]
    words = list(range(1 << 33, (1 << 33) + len(list(gputok.runtime.signature.leaves(signature)))))
    function = cuda.CudaFunction(kernel.ptx(signature), kernel.name, 0)
    cuda.CudaLaunch(function, 0, words)()
    (launch := cuda.CudaLaunch(function, 129, words))()
    names = [name for name, _ in cuda.driver().calls]
    (arguments,) = [arguments for name, arguments in cuda.driver().calls if name == "cuLaunchKernel"]
    assert names[-3:] == ["cuCtxPushCurrent_v2", "cuLaunchKernel", "cuCtxPopCurrent_v2"]
    assert (arguments[1:8], arguments[8].value, launch.blocks) == ((2, 1, 1, 128, 1, 1, 0), 1 << 40, 2)
    assert [ctypes.c_int64.from_address(address).value for address in arguments[9]] == [129, *words]
    assert len(re.findall(rb"\.param \.[ub]64", kernel.ptx(signature))) == len(arguments[9])
    cuda.driver().failing = "cuLaunchKernel"
    with pytest.raises(GputokError, match="cuLaunchKernel failed with code 700"):
        launch()


def test_a_gpu_that_fails_its_check_is_not_used(monkeypatch):
    class Broken(CheckedSchedule):
        def bind(self, *_):
            raise devices.DeviceError("no kernel image")

    engine = trained.load("gpt2")._encoder.engine
    monkeypatch.setattr(devices, "schedule_for", lambda device: CheckedSchedule())
    assert devices.engine_for(engine.spec, CPU, engine.host_pipeline).schedule.tile
    monkeypatch.setattr(devices, "schedule_for", lambda device: Broken())
    with pytest.raises(GputokError, match="no kernel image"):
        devices.engine_for(engine.spec, CPU, engine.host_pipeline)
    monkeypatch.delenv("GPUTOK_REQUIRE_CUDA")
    with pytest.warns(RuntimeWarning, match="on the CPU"):
        assert not devices.engine_for(engine.spec, CPU, engine.host_pipeline).schedule.tile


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
