import math
from collections import Counter

import pytest
import sentencepiece
import tokenizers
import torch

from gputok import GputokError, Tokenizer
from gputok.models.sampling import exp_of_minus, log_of_one_plus
from tests import trained
from tests.helpers import on, twin_of, unpadded
from tests.texts import TRICKY, sentences

DRAWS = 3000


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def drawn(tok, text, alpha):
    rows = tok.encode_batch([text] * DRAWS, alpha=alpha, generator=seeded(), add_special_tokens=False)
    return Counter(map(tuple, rows.tolist()))


def assert_same_distribution(found, expected, case):
    """A chi-squared test of two samples, with rare outcomes pooled, that chance fails once in a million."""
    common = [outcome for outcome, count in (found + expected).items() if count >= 20]
    cells = [(found[outcome], expected[outcome]) for outcome in common]
    cells.append((DRAWS - sum(a for a, _ in cells), DRAWS - sum(b for _, b in cells)))
    statistic = sum((a - b) ** 2 / (a + b) for a, b in cells if a + b)
    assert len(common) > 1, case
    assert statistic < len(cells) + 6 * math.sqrt(2 * len(cells)) + 10, case


@pytest.mark.parametrize(
    "options", [{}, {"byte_fallback": True, "user_defined_symbols": ["ere", "世世", "世世世世"]}]
)
def test_the_distribution_is_sentencepieces(backend, options):
    data = trained.sentencepiece_model("unigram", **options)
    reference, tok = (
        sentencepiece.SentencePieceProcessor(model_proto=data),
        on(backend, Tokenizer.from_bytes(data, "cpu")),
    )
    sentencepiece.set_random_generator_seed(0)
    for text, alpha in [
        ("there", 0),
        ("there", 0.1),
        ("the other", 0.15),
        ("in𝔘𝔘 𝔘the", 0.2),
        ("世世世世 it", 0.1),
    ]:
        samples = (
            reference.encode(text, enable_sampling=True, alpha=alpha, nbest_size=-1) for _ in range(DRAWS)
        )
        assert_same_distribution(drawn(tok, text, alpha), Counter(map(tuple, samples)), (text, alpha))


def test_a_paths_chance_follows_its_score(backend):
    scores = {"?": -9.0, "a": -1.0, "b": -2.0, "ab": -2.5, "ba": -4.0, "aba": -6.0}
    _, tok = twin_of(tokenizers.Tokenizer(tokenizers.models.Unigram(list(scores.items()), 0)), backend)
    paths = (1, 2, 1), (3, 1), (1, 4), (5,)
    weights = [math.exp(0.7 * sum(list(scores.values())[index] for index in path)) for path in paths]
    found = drawn(tok, "aba", 0.7)
    assert found.keys() == set(paths)
    for path, weight in zip(paths, weights):
        chance = weight / sum(weights)
        assert abs(found[path] - DRAWS * chance) < 4.5 * math.sqrt(DRAWS * chance * (1 - chance)), path


@pytest.mark.parametrize("family", ["t5", "spm unigram"])
def test_a_seed_gives_the_same_sample_everywhere(backend, family):
    cpu, texts = trained.load(family), sentences(40) + [text[:300] for text in TRICKY]
    tok = on(backend, cpu, chunk=512)
    sample = tok.encode_batch(texts, alpha=0.2, generator=seeded()).tolist()
    assert sample == cpu.encode_batch(texts, alpha=0.2, generator=seeded()).tolist()
    assert sample == unpadded(
        cpu(texts, alpha=0.2, generator=seeded(), return_offsets_mapping=True), "input_ids"
    )
    assert sample != cpu.encode_batch(texts, alpha=0.2, generator=seeded(1)).tolist()
    assert cpu.batch_decode(sample) == cpu.batch_decode(cpu.encode_batch(texts))


def test_a_large_alpha_gives_the_best_path():
    tok, text = trained.load("t5"), "the other people would write about water"
    assert tok.encode(text, alpha=1e6) == tok.encode(text) != tok.encode(text, alpha=0, generator=seeded())


def test_exp_and_log():
    for step in range(101):
        assert exp_of_minus(0.32 * step) == pytest.approx(math.exp(-0.32 * step), rel=1e-8, abs=0)
        assert log_of_one_plus(step / 100) == pytest.approx(math.log1p(step / 100), abs=1e-9)


@pytest.mark.parametrize(
    ("family", "alpha", "message"),
    [
        ("gpt2", 0.1, "needs a Unigram"),
        *(("t5", bad, "between 0 and") for bad in (-1, math.nan, math.inf, "1", True)),
    ],
)
def test_a_bad_alpha(family, alpha, message):
    with pytest.raises(GputokError, match=message):
        trained.load(family).encode("a", alpha=alpha)
