"""`Tokenizer.batches`."""

import pyarrow as pa
import pytest
import torch

from benchmarks.data import corpus
from gputok import GputokError, Tokenizer
from tests import trained
from tests.helpers import on
from tests.texts import sentences

TEXTS = ["", *sentences(60), " ".join(sentences(40))]


@pytest.mark.parametrize(
    ("pairs", "options"),
    [
        (None, {}),
        (None, {"max_length": 20, "padding_side": "left", "pad_to_multiple_of": 8, "dtype": torch.int32}),
        (None, {"max_length": 20, "padding": "max_length"}),
        (None, {"padding": False, "add_special_tokens": False}),
        (TEXTS[::-1], {"max_length": 40, "return_token_type_ids": True, "return_offsets_mapping": True}),
    ],
)
def test_each_row_comes_once_as_a_call_gives_it(pairs, options, backend):
    plain, seen, widths = trained.load("bert"), [], []
    for indices, batch in on(backend, plain).batches(TEXTS, pairs, max_tokens=200, **options):
        sides = [[side[k] for k in indices] for side in (TEXTS, pairs) if side]
        torch.testing.assert_close(dict(batch.to("cpu")), dict(plain(*sides, **options)), rtol=0, atol=0)
        assert batch.input_ids.numel() <= 200 or len(indices) == 1
        seen, widths = seen + indices.tolist(), [*widths, batch.input_ids.shape[1]]
    assert (sorted(seen), widths) == (list(range(len(TEXTS))), sorted(widths, reverse=True))
    assert len(widths) < len(TEXTS) * (0.5 if options.get("padding", True) else 1)


@pytest.mark.parametrize("container", [list, iter, pa.array])
def test_one_query_goes_with_every_passage(container):
    tok = trained.load("bert")
    ((indices, batch),) = tok.batches("A query", container(TEXTS[1:4]), max_tokens=999)
    assert batch.input_ids.equal(tok(["A query"] * 3, TEXTS[1:4]).input_ids[indices])


def test_each_window_says_which_text_it_is_from():
    tok, options = trained.load("bert"), {"max_length": 16, "stride": 2, "return_overflowing_tokens": True}
    whole = tok(TEXTS, **options)
    found = [
        (int(k), int(n))
        for ks, b in tok.batches(TEXTS, max_tokens=99, **options)
        for k, n in zip(ks, b.attention_mask.sum(1))
    ]
    assert sorted(found) == sorted(
        zip(whole.overflow_to_sample_mapping.tolist(), whole.attention_mask.sum(1).tolist())
    )


def test_bad_input_is_refused_by_the_call_itself():
    tok = trained.load("bert")
    assert list(tok.batches([], max_tokens=8)) == []
    with pytest.raises(GputokError, match="max_tokens must be at least 1"):
        tok.batches(TEXTS, max_tokens=0)
    with pytest.raises(GputokError, match="Row 2 is NoneType"):
        tok.batches(["a", "b c d", None], max_tokens=8)


@pytest.mark.parametrize("max_tokens", [512, 16_384, 1 << 22])
def test_little_of_real_text_is_padding(max_tokens, data):
    tok = Tokenizer.from_pretrained(data / "tokenizers/bert-base-uncased", "cpu")
    masks = [
        b.attention_mask
        for _, b in tok.batches(corpus(data, "chat")[0] + corpus(data, "english")[0], max_tokens=max_tokens)
    ]
    assert sum(int(mask.sum()) for mask in masks) > 0.95 * sum(mask.numel() for mask in masks)


def test_a_pair_that_is_alone_in_its_batch_keeps_its_second_text(backend):
    plain, firsts, seconds = trained.load("bert"), TEXTS[1:6], TEXTS[6:11]
    batches = on(backend, plain).batches(firsts, seconds, max_tokens=1)
    found = {int(indices): batch.input_ids[0].tolist() for indices, batch in batches}
    assert found == dict(enumerate(plain.encode_batch(firsts, seconds).tolist()))
