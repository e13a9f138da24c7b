"""The operator behind fixed-shape calls, which never waits for the device."""

import pytest
import torch

from gputok import Text
from tests import trained
from tests.conftest import needs_cuda
from tests.helpers import events, on
from tests.texts import sentences

FIXED = {"padding": "max_length", "max_length": 24}


# Tracing needs real tensors, so these do not run on the fake GPU.
TRACED = pytest.mark.parametrize(
    "backend", ["cpu", "simulated", pytest.param("cuda", marks=[needs_cuda, pytest.mark.cuda])]
)
BAD = pytest.mark.parametrize(("offsets", "cause"), [([0, 1, 3], "UTF-8"), ([0, 3, 1], "offsets")])


def bad_text(offsets, device="cpu"):
    return Text(torch.tensor([97, 0xE4, 0xB8], dtype=torch.uint8), torch.tensor(offsets)).to(device)


def unsynchronised(backend, **options):
    """On the CPU, only a traced call goes through the operator."""
    tok = on(backend, trained.load("bert"))

    def call(text):
        return tok(text, **FIXED, **options)

    return tok, torch.compile(call, backend="eager") if backend == "cpu" else call


@BAD
@pytest.mark.parametrize("backend", ["cpu", "simulated"])  # On a GPU it would end all later tests.
def test_bad_text_fails_loudly(backend, offsets, cause):
    tok, call = unsynchronised(backend)
    with pytest.raises((ValueError, RuntimeError), match=cause):
        call(bad_text(offsets))
    assert call(Text.from_strings(["fine", ""])).status is None
    if backend == "simulated":
        assert "read back" not in [event.name for event in events(tok)]


@BAD
def test_bad_text_sets_the_status_if_that_was_asked_for(backend, offsets, cause):
    tok, call = unsynchronised(backend, return_status=True)
    batch = call(bad_text(offsets, tok.device))
    assert not batch.attention_mask.any()
    with pytest.raises(ValueError, match=cause):
        batch.raise_for_status()
    assert call(Text.from_strings(["fine", ""]).to(tok.device)).status.tolist() == [0]


@pytest.mark.parametrize(("compiler", "mode"), [("aot_eager", None), ("inductor", "reduce-overhead")])
@pytest.mark.slow
@TRACED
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
@TRACED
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
