"""A kernel is compared with the CPU's before its first use, and one that fails is not used."""

import pytest
import torch

import gputok
from gputok import GputokError, Text
from gputok.backends.cuda import checks
from gputok.backends.cuda.backend import CudaBackend
from tests import trained
from tests.backends.cuda.test_boundaries import telling
from tests.helpers import twin_of
from tests.texts import sentences

TEXTS = sentences(9)
FIXED = {"padding": "max_length", "max_length": 24}


def break_kernel(gpu, monkeypatch, kernel, how):
    """It does nothing, or faults. After a sticky fault, as on a real GPU, everything else fails too."""
    execute = gpu.execute

    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def broken(ptx, name, *rest):
        if name != kernel:
            return execute(ptx, name, *rest)
        if how == "sticky fault":
            for method in ("execute", "synchronize", "empty"):
                monkeypatch.setattr(gpu, method, fail)
        return None if how == "idle" else fail()

    monkeypatch.setattr(gpu, "execute", broken)
    monkeypatch.delenv("GPUTOK_REQUIRE_CUDA")


def builds(gpu):
    found = {event.ptx for event in gpu.events if event.ptx}
    gpu.events.clear()
    return found


@pytest.mark.slow
def test_a_call_launches_no_build_that_a_check_has_not(fake_gpu, monkeypatch):
    tok, passes = trained.load("gpt2").to("cuda"), checks.passes
    backend, checked = tok._encoder.backend, builds(fake_gpu)
    backend.host_weight, backend.slice_weight, text = 0, 400, Text.from_strings(TEXTS).to("cuda")

    def recording(*arguments):
        assert builds(fake_gpu) <= checked
        result = passes(*arguments)
        checked.update(builds(fake_gpu))
        return result

    monkeypatch.setattr(checks, "passes", recording)
    for dtype in (torch.int32, torch.int64):
        tok(text, dtype=dtype, **FIXED)
        tok.encode_batch(text, dtype=dtype, max_length=5)
        tok(TEXTS, TEXTS, dtype=dtype, return_offsets_mapping=True, return_word_ids=True)
        gputok.pad_sequences(tok.encode_batch(TEXTS, dtype=dtype, dropout=0.5), 0)
    assert builds(fake_gpu) <= checked


@pytest.mark.parametrize(
    ("kernel", "how"),
    [("pad_rows", "idle"), ("summarise", "idle"), ("find_slices", "fault"), ("look_up", "sticky fault")],
)
def test_a_failure_at_load_leads_to_the_cpu(fake_gpu, monkeypatch, kernel, how):
    break_kernel(fake_gpu, monkeypatch, kernel, how)
    with pytest.warns(RuntimeWarning, match="on the CPU"):
        tok = trained.load("gpt2").to("cuda")
    assert not isinstance(tok._encoder.backend, CudaBackend)
    rows = tok.encode_batch(TEXTS)
    assert rows.tolist() == trained.load("gpt2").encode_batch(TEXTS).tolist()
    assert rows.device.type == ("cpu" if how == "sticky fault" else "cuda")


@pytest.mark.parametrize("how", ["fault", "sticky fault"])
def test_a_failure_on_first_use_leads_to_the_cpu(fake_gpu, monkeypatch, how):
    cpu, tok = trained.load("gpt2"), trained.load("gpt2").to("cuda")
    tok._encoder.backend.host_weight = 0
    break_kernel(fake_gpu, monkeypatch, "look_up", how)
    with pytest.warns(RuntimeWarning, match="illegal memory access"):
        batch = tok(iter(TEXTS), return_offsets_mapping=True)
    assert batch.offset_mapping.tolist() == cpu(TEXTS, return_offsets_mapping=True).offset_mapping.tolist()
    assert batch.offset_mapping.is_cuda == (how == "fault")
    assert tok.encode_batch(TEXTS).tolist() == cpu.encode_batch(TEXTS).tolist()


@pytest.mark.slow
def test_the_kernels_for_long_runs_are_checked_when_one_comes(fake_gpu):
    reference, tok = twin_of(telling("NFC"), "cuda")
    texts, passed = ["a" + "\u0301\u0323" * 900], tok._encoder.backend._passed
    assert not any(mode.shares_long_runs for mode in passed)
    assert tok.encode_batch(texts).tolist() == [reference.encode(texts[0]).ids]
    assert any(mode.shares_long_runs for mode in passed)


def test_a_failure_can_be_made_an_error(fake_gpu, monkeypatch):
    monkeypatch.setattr(fake_gpu.context.api, "cuLaunchKernel", lambda *_: (700,))
    with pytest.raises(GputokError, match="failed with code 700: a simulated fault"):
        trained.load("gpt2").to("cuda")


def test_a_fault_of_the_callers_is_not_hidden(fake_gpu, monkeypatch):
    def fail():
        raise RuntimeError("device-side assert triggered")

    monkeypatch.setattr(fake_gpu, "synchronize", fail)
    monkeypatch.delenv("GPUTOK_REQUIRE_CUDA")
    with pytest.raises(RuntimeError, match="device-side assert"):
        trained.load("gpt2").to("cuda")
