import pickle
import random

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, StopStringCriteria

from gputok import GputokError, StopStrings
from tests import fake_cuda, trained
from tests.helpers import on
from tests.texts import sentences


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "llama"])
def test_it_stops_where_transformers_does(family, backend):
    host, rng = trained.load(family), random.Random(0)
    ids = host.encode_batch([text + " é" for text in sentences(12)]).ids
    ids[::41] = len(host) + 3  # A model can have more ids than its tokenizer.
    text = host.decode(ids, unknown_ids="skip")
    windows = ids.unfold(0, 40, 1)
    for _ in range(3):
        stops = [text[at : at + size] for size in (1, 3, 12) for at in rng.sample(range(200, 400), 2)] + [
            " é"
        ]
        ours, theirs = (
            StopStrings(on(backend, host), stops),
            StopStringCriteria(trained.transformers_twin(family), stops),
        )
        for width in (1, 2, 40):
            expected = theirs(windows[:, :width], None)
            assert torch.equal(ours(windows[:, :width], None), expected), stops
        assert expected.any() and not expected.all()


def test_in_generate():
    torch.manual_seed(0)
    tok, theirs = trained.load("gpt2"), trained.transformers_twin("gpt2")
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=len(tok), n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None)
    ).eval()
    batch, stops = tok(["the", "a cat and"], padding_side="left"), ["e ", "in"]

    def generate(**options):
        torch.manual_seed(1)
        return model.generate(**batch, do_sample=True, max_new_tokens=50, pad_token_id=1, **options)

    found = generate(stopping_criteria=[pickle.loads(pickle.dumps(StopStrings(tok, stops)))])
    assert torch.equal(found, generate(stop_strings=stops, tokenizer=theirs))
    assert (
        tok.find_stops(found[:, batch.input_ids.shape[1] :], stops).max()
        == found.shape[1] - batch.input_ids.shape[1]
        < 50
    )


def test_mistakes():
    with pytest.raises(GputokError, match=r"gputok\.Tokenizer"):
        StopStrings(trained.transformers_twin("gpt2"), "a")
    with pytest.raises(GputokError, match="rows, length"):
        StopStrings(trained.load("gpt2"), "a")(torch.tensor([5]))
    assert StopStrings(trained.load("gpt2"), "a")(torch.zeros(2, 0).long()).tolist() == [False, False]


def test_a_step_never_waits_for_the_device(fake_gpu):
    tok = trained.load("gpt2")
    criterion, ids = (
        StopStrings(tok.to("cuda"), "at"),
        tok(["a cat", "a dog"], padding_side="left").input_ids.to("cuda"),
    )
    fake_cuda.syncs.clear()
    done = criterion(ids, None)
    assert not fake_cuda.syncs and done.is_cuda and done.tolist() == [True, False]
