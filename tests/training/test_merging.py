import random

import numpy as np
import pytest
import torch
from tokenizers import models, pre_tokenizers

import gputok
from gputok.backends.program import Launcher
from gputok.limits import MAX_TOKEN_BYTES
from gputok.training import merging
from gputok.training.cells import cells_of
from gputok.training.piece_counts import Pieces
from tests.texts import seeds
from tests.training.helpers import assert_same_model, like_with, naive_merges, reference_trained, saved
from tools.checked import CheckedLauncher

pytestmark = pytest.mark.filterwarnings("ignore:The vocabulary has")


def tied_words(rng, letters):
    """Few letters and small counts, so that most merges are decided by the order of ids."""
    letters = letters[: rng.randint(1, len(letters))]
    words = [
        "".join(rng.choices(letters, k=rng.choice([1, 2, 3, 5, 8, 40]))) for _ in range(rng.randint(1, 40))
    ]
    return [word for word in words for _ in range(rng.choice([1, 1, 2, 3]))]


def learnt_from(words, counts, letters, size, launcher):
    learnt = merging.Learnt()
    learnt.add_all(letters)
    ids = torch.tensor([learnt.ids[char] for word in words for char in word], dtype=torch.int32)
    offsets = torch.from_numpy(np.cumsum([0, *map(len, words)]))
    cells = cells_of(Pieces(ids, offsets, torch.tensor(counts)), launcher)
    merging.learn_merges(learnt, cells, size, 0, launcher, lambda done: None)
    return [[learnt.tokens[half] for half in pair] for pair in learnt.merges]


@pytest.mark.parametrize("least_queued", [2, merging.LEAST_QUEUED])
def test_ties_fall_as_in_the_reference(least_queued, monkeypatch):
    """With the smallest queue, pairs are dropped from it and found again all the time."""
    monkeypatch.setattr(merging, "LEAST_QUEUED", least_queued)
    monkeypatch.setattr(merging, "QUEUED_PER_MERGE", 0)
    like = gputok.Tokenizer.from_transformers(
        like_with(pre_tokenizer=pre_tokenizers.WhitespaceSplit()), "cpu"
    )
    for seed in seeds(60):
        rng = random.Random(seed)
        texts, size = tied_words(rng, "baé世c𝔘"), rng.choice([12, 20, 60, 1000])
        # Special tokens that are letters, or that merges will spell, take those ids and so win ties.
        options = {"special_tokens": rng.sample(["<s>", "ab", "é", "bb", "bab", "aa"], rng.randint(0, 3))}
        options["min_frequency"] = rng.choice([0, 0, 1, 2, 5])
        tok = gputok.train(texts, size, like, **options)
        assert_same_model(tok, reference_trained(saved(like), texts, size, **options), (texts, size, options))


@pytest.mark.parametrize("wide_from", [0, merging.WIDE_FROM])
def test_kernels_stay_in_their_buffers(wide_from, monkeypatch):
    monkeypatch.setattr(merging, "WIDE_FROM", wide_from)
    monkeypatch.setattr(merging, "LEAST_QUEUED", 2)
    launcher = CheckedLauncher() if wide_from else Launcher()
    for seed in seeds(30):
        words, size = tied_words(random.Random(seed), "abcd"), (9, 500)[seed % 2]
        expected = naive_merges(list(map(list, words)), dict(zip("abcd", range(4))), size)
        assert learnt_from(words, [1] * len(words), "abcd", size, launcher) == expected, words


def test_counts_may_pass_32_bits():
    found = learnt_from(["ab", "cd", "dc"], [1 << 31, (1 << 40) + 1, 1 << 40], "abcd", 7, Launcher())
    assert found == [["c", "d"], ["d", "c"], ["a", "b"]]


def test_a_prefix_that_the_text_also_holds():
    """`#` and `###` make `##`, and then `##` and `##a` make `##a`, which is in use already."""
    like = gputok.Tokenizer.from_transformers(like_with(models.BPE(continuing_subword_prefix="##")), "cpu")
    for seed in seeds(15):
        texts = tied_words(random.Random(seed), "#ab")
        model = saved(gputok.train(texts, 60, like))["model"]
        words = [[text[0], *("##" + char for char in text[1:])] for text in texts]
        first = {*"".join(texts), *(symbol for word in words for symbol in word)}
        assert model["merges"] == naive_merges(
            words, {token: model["vocab"][token] for token in first}, 60
        ), texts


def test_no_token_grows_past_the_limit():
    texts = ["=" * 5 * MAX_TOKEN_BYTES, "ab"]
    with pytest.warns(UserWarning, match="tokens of over 16,384"):
        tok = gputok.train(texts, 271, device="cpu")
    assert list(map(len, tok.tokenize(texts[0]))) == [MAX_TOKEN_BYTES] * 5
    assert tok.tokenize("ab") == ["ab"]
