import random

import pytest
import torch

from gputok import GputokError, Ragged
from tests import fake_cuda, trained
from tests.decoders.drawn import TOKENS, padded, with_decoder
from tests.helpers import events, on
from tests.texts import sentences


def plainly(table, row, stops):
    texts = (b"".join(table[index] for index in row[:count]) for count in range(len(row) + 1))
    return next((count for count, text in enumerate(texts) if any(s.encode() in text for s in stops)), -1)


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "llama", "spm bpe"])
def test_the_first_stop_wherever_tokens_end(family, backend):
    tok, rng = on(backend, trained.load(family)), random.Random(0)
    texts = [" ".join(sentences(40)[k : k + rng.randint(0, 4)]) + " 𝔘é" * (k % 2) for k in range(24)]
    rows, seen = trained.load(family).encode_batch(texts).tolist(), set()
    for _ in range(4):
        starts = [(text, rng.randrange(len(text))) for text in rng.sample(list(filter(None, texts)), 3)]
        stops = [text[at : at + rng.choice([2, 5, 30])] for text, at in starts] + ["𝔘é", "</s>"][
            : rng.randint(0, 2)
        ]
        expected = [plainly(tok.token_bytes(), row, stops) for row in rows]
        ids, mask = padded(rows, rng)
        assert tok.find_stops(ids, stops, mask).tolist() == tok.find_stops(rows, stops).tolist() == expected
        seen.update(expected)
    assert len(seen) > 5
    assert backend != "simulated" or "find_stops" in {event.name for event in events(tok)}


def test_stops_that_overlap_and_tokens_with_no_text(backend):
    rng = random.Random(0)
    for names in (["Fuse"], ["CTC"], ["ByteLevel", "suffixes"]):
        tok = on(backend, with_decoder(names))
        pool = list(map(TOKENS.index, ["a", "b", "aa", "ab", "ba", "<pad>", "a</w>"]))
        for _ in range(8):
            stops = ["".join(rng.choices("aab ", k=rng.randint(2, 7))) for _ in range(3)]
            rows = [rng.choices(pool, k=rng.choice([0, 3, 70])) for _ in range(12)]
            assert tok.find_stops(rows, stops).tolist() == [
                plainly(tok.token_bytes(), row, stops) for row in rows
            ]


def test_what_is_skipped_is_not_counted():
    tok = with_decoder(["Fuse"])
    row = [0, TOKENS.index("<s>"), -100, 1]
    assert tok.find_stops([row], "ab").tolist() == tok.find_stops([row], []).tolist() == [-1]
    assert tok.find_stops([row], "s>b").tolist() == [3]
    assert tok.find_stops([row], "ab", skip_special_tokens=True).tolist() == [2]
    assert tok.find_stops([[0, 999, 1]], "ab", unknown_ids="skip").tolist() == [2]
    assert tok.find_stops([], "a").tolist() == []


@pytest.mark.parametrize(
    ("stops", "message"),
    [
        (["a", ""], "Stop string 1 is empty"),
        (b"a", "is bytes"),
        (None, "is NoneType"),
        (["\ud800"], "surrogate"),
        (["ab" * 40_000], "65,536 bytes"),
        ("b", "Row 1 has the id 999"),
    ],
)
def test_mistakes(stops, message):
    with pytest.raises(GputokError, match=message):
        with_decoder(["Fuse"]).find_stops([[1, 998], [997, 0, 999]], stops, [[1, 1], [0, 1, 1]])


def test_it_never_waits_for_the_device(fake_gpu):
    tok, ids = with_decoder(["Fuse"]).to("cuda"), torch.tensor([[1, 0, 1], [0, 0, 0], [0, 999, 1]]).to("cuda")
    ragged, mask = Ragged(ids.view(-1), torch.tensor([-5, 3, 2, 1 << 40]).to("cuda")), ids != 999
    tok.find_stops(ids, "ab")
    fake_cuda.syncs.clear()
    found = [tok.find_stops(ids, "ab"), tok.find_stops(ids, "ab", mask), tok.find_stops(ragged, "ab")]
    assert not fake_cuda.syncs
    assert [counts.tolist() for counts in found] == [[3, -1, -2], [3, -1, 2], [3, -1, -2]]
