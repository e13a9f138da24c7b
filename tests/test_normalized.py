import random

import pytest
import tokenizers

import gputok
from tests import trained
from tests.conformance.test_random_pipelines import BEHAVIORS
from tests.texts import odd_texts, seeds

CHANGES = [
    *(
        (name,)
        for name in ("nfd", "nfkd", "nfc", "nfkc", "lowercase", "uppercase", "lstrip", "rstrip", "strip")
    ),
    ("prepend", "é "),
    ("append", " 你"),
    ("replace", "e", "<>"),
    ("replace", "  ", ""),
    ("filter", str.isascii),
    ("map", lambda char: "é" if char == "a" else char),
]


def described(parts):
    return [(part.normalized, part.original) for part in parts if part.normalized]


@pytest.mark.parametrize("seed", seeds(4))
def test_like_the_reference(seed):
    rng = random.Random(seed)
    for text in odd_texts(100, seed):
        ours, theirs = gputok.NormalizedString("1" + text), tokenizers.NormalizedString("1" + text)
        for name, *arguments in rng.choices(CHANGES, k=3):
            getattr(ours, name)(*arguments)
            getattr(theirs, name)(*arguments)
        assert (ours.normalized, ours.original) == (theirs.normalized, theirs.original)
        for pattern in (r"\s+", "."):
            behavior = rng.choice(BEHAVIORS)
            expected = described(theirs.split(tokenizers.Regex(pattern), behavior))
            assert described(ours.split(gputok.Regex(pattern), behavior)) == expected


def test_indices_count_code_points():
    string = gputok.NormalizedString(" ﬁ你É ")
    string.nfkd()
    string.strip()
    assert (string.normalized, string.original_span(1, 3)) == ("fi你E\u0301", (1, 3))
    assert described([string[2], string[-1], string[3:], string.slice((0, 2))]) == [
        ("你", "你"),
        ("\u0301", "É"),
        ("E\u0301", "É"),
        ("fi", "ﬁ"),
    ]
    assert string[9] is None
    seen = []
    string.for_each(seen.append)
    string.clear()
    assert (len(seen), string.normalized, string.original) == (5, "", " ﬁ你É ")


def test_a_tokenizers_own_normalisers():
    string = trained.load("bert").normalize("Café 你")
    assert (string.normalized, string.original_span(3, 4)) == ("cafe  你 ", (3, 4))


def test_bad_arguments():
    string = gputok.NormalizedString("ab")
    for call in (
        lambda: gputok.NormalizedString("\ud800"),
        lambda: string.split("a", "nowhere"),
        lambda: string.map(lambda _: "xy"),
        lambda: gputok.Regex(r"\1"),
    ):
        with pytest.raises(gputok.GputokError):
            call()
