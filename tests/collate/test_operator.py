"""The operator behind fixed-shape calls, which never waits for the device."""

import pytest
import torch

from gputok import Text
from tests import trained
from tests.helpers import on
from tests.texts import sentences

FIXED = {"padding": "max_length", "max_length": 24}


@pytest.mark.parametrize(("offsets", "cause"), [([0, 1, 3], "UTF-8"), ([0, 3, 1], "offsets")])
def test_bad_text_sets_a_flag_and_gives_padding(backend, offsets, cause):
    tok = on(backend, trained.load("bert"))
    call = (
        torch.compile(lambda text: tok(text, **FIXED), backend="eager")
        if backend == "cpu"
        else lambda text: tok(text, **FIXED)
    )
    batch = call(
        Text(torch.tensor([97, 0xE4, 0xB8], dtype=torch.uint8), torch.tensor(offsets)).to(tok.device)
    )
    assert not batch.attention_mask.any()
    with pytest.raises(ValueError, match=cause):
        batch.raise_for_status()
    call(Text.from_strings(["fine", ""]).to(tok.device)).raise_for_status()


@pytest.mark.parametrize(("compiler", "mode"), [("aot_eager", None), ("inductor", "reduce-overhead")])
@pytest.mark.slow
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
