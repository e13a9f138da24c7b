"""Where tensors are, and how often the host waits: with tensors that behave as a GPU's do."""

import gc
import threading

import pytest
import torch

from gputok import Text
from gputok.backends import devices
from gputok.compile.schedule import Mode
from tests import trained
from tests.fake_cuda import DEVICE, syncs
from tests.texts import sentences

FIXED = {"padding": "max_length", "max_length": 24}
TEXTS = sentences(12)


@pytest.fixture
def tok(fake_gpu):
    tok = trained.load("bert").to("cuda")
    tok._encoder.backend.host_weight = 0
    return tok


def waits(call, *arguments, **options):
    syncs.clear()
    call(*arguments, **options)
    return len(syncs)


def test_the_fake_refuses_mixing_and_counts_waits(fake_gpu):
    here = torch.arange(3, device="cuda")
    assert (here + 1).device == DEVICE
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat([here, torch.arange(3)])
    with pytest.raises(TypeError, match="numpy"):
        here.numpy()
    assert waits(lambda: (here.tolist(), here[here > 0], int(here.sum()), here.cpu(), here.cumsum(0))) == 4


def test_every_kind_of_call_keeps_to_the_device(tok):
    cpu, text = trained.load("bert"), Text.from_strings(TEXTS)
    positions = {"return_offsets_mapping": True, "return_word_ids": True}
    for weight in (1 << 20, 300):
        tok._encoder.backend.slice_weight = tok._encoder.backend.chunk_weight = weight
        for arguments, options in (
            ((TEXTS,), {"return_position_ids": True, "return_special_tokens_mask": True}),
            ((text,), {"max_length": 9, "truncation": True}),
            ((text.to("cuda"),), positions),
            ((TEXTS, TEXTS), {"max_length": 20, "truncation": True, **positions}),
            ((TEXTS,), {"max_length": 9, "stride": 2, "return_overflowing_tokens": True}),
            (([row.split() for row in TEXTS],), {"is_split_into_words": True, **positions}),
        ):
            found, expected = tok(*arguments, **options), cpu(*arguments, **options)
            assert {tensor.device for tensor in found.values()} == {DEVICE}
            torch.testing.assert_close(dict(found.to("cpu")), dict(expected))


def test_how_often_a_call_waits(tok):
    text = Text.from_strings(TEXTS).to("cuda")
    tok(text)  # The template goes to the device.
    assert [waits(tok, text, **FIXED) for _ in range(3)] == [0, 0, 0]
    assert [waits(call, given) for call in (tok, tok.encode_batch) for given in (text, TEXTS)] == [1] * 4
    tok._encoder.backend.host_weight = 1 << 16
    assert waits(tok, TEXTS) == 0


def test_the_offsets_of_a_large_text_stay_on_the_device(tok):
    texts = ["the", "", "a"] * 2000
    text, tok._encoder.backend.slice_weight = Text.from_strings(texts).to("cuda"), 5000
    assert tok.encode_batch(text).tolist() == trained.load("bert").encode_batch(texts).tolist()
    waits(tok.encode_batch, text)
    assert syncs == ["tolist"] * 4  # The bounds of three slices, and the state after each.


def test_a_thread_in_the_background_is_relaxed_about_captures(fake_gpu):
    api, modes = fake_gpu.context.api, []

    def work():
        with devices.background_work(DEVICE):
            modes.append(api.capture_mode.name)
        modes.append(api.capture_mode)

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert modes == ["CU_STREAM_CAPTURE_MODE_RELAXED", 0]


def test_a_capture_sees_no_graph_made_or_destroyed(tok, fake_gpu, monkeypatch):
    text = Text.from_strings(TEXTS).to("cuda")
    tok(text, **FIXED)
    expected = tok(text, **FIXED).input_ids.tolist()
    with monkeypatch.context() as capturing:
        capturing.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        fake_gpu.events.clear()
        syncs.clear()
        tok._encoder.backend.runner(Mode()).idle.clear()
        gc.collect()
        batches = [tok(text, **FIXED) for _ in range(2)]
        assert not syncs
        assert not [event for event in fake_gpu.events if "graph" in event.name]
    assert [batch.input_ids.tolist() for batch in batches] == [expected] * 2
    for _ in range(2):
        tok(text, **FIXED)
    assert "graph destroyed" in [event.name for event in fake_gpu.events]
