"""The pattern compiler, against Oniguruma in tokenizers and fancy-regex in tiktoken."""

import contextlib
import itertools
import random

import pytest
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers

from gputok import GputokError, Tokenizer, UnsupportedError
from gputok.patterns.automaton import compile_pattern
from gputok.spec import Pattern
from gputok.stages.match import build_matcher
from gputok.stages.match_pairs import build_pair_matcher
from tests import trained
from tests.conformance.test_random_pipelines import BEHAVIORS
from tests.helpers import assert_like_tokenizers, assert_rows, on, twin_of
from tests.texts import TRICKY, odd_texts, seeds

ATOMS = [
    *"ab c1é你",
    r"\s",
    r"\S",
    r"\d",
    r"\w",
    r"\W",
    ".",
    r"\n",
    "[a-c]",
    "[^a\n]",
    r"\p{L}",
    r"[^\s\p{N}]",
    r"[\w&&[^b]]",
    "(?i:k)",
    "(?i:s)",
]
ANCHORS = ["^", "$", r"\b", r"\B", r"\A", r"\z", r"\Z", "(?<=a)", r"(?<!\s)"]
COUNTS = [
    "",
    "",
    "",
    "",
    "*",
    "+",
    "+",
    "?",
    "*?",
    "+?",
    "??",
    "*+",
    "++",
    "?+",
    "{2}",
    "{1,3}",
    "{2,}",
    "{,2}",
    "{1,2}?",
    "{1,2}+",
    "{2}?",
]


def draw_pattern(rng, depth=0):
    def atom():
        roll = rng.random()
        if roll < 0.1:
            return rng.choice(ANCHORS)
        if roll < 0.3 and depth < 2:
            opening = rng.choice(["(", "(?:", "(?>", "(?=", "(?!"])
            return f"{opening}{draw_pattern(rng, depth + 1)})" + rng.choice(COUNTS) * (
                opening[-1] not in "=!"
            )
        return rng.choice(ATOMS) + rng.choice(COUNTS)

    return "|".join("".join(atom() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 3)))


def draw_texts(rng):
    return [
        "".join(
            char * rng.choice([1, 1, 1, 2, 3]) for char in rng.choices("aab c1é你\n.ſK", k=rng.randint(0, 12))
        )
        for _ in range(60)
    ]


def splitter(pattern, behavior="isolated", invert=False):
    """Every piece is one unknown token, so its offsets show the split."""
    reference = tokenizers.Tokenizer(models.WordLevel({"?": 0}, "?"))
    reference.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), behavior, invert)
    return reference


def has_an_answer(pattern, texts):
    """Oniguruma rejects a few patterns that we take, and panics if it has to backtrack too much."""
    try:
        splitter(pattern).encode_batch(texts)
    except KeyboardInterrupt:
        raise
    except BaseException:
        return False
    return True


@pytest.mark.parametrize("seed", seeds(12))
def test_random_patterns_split_as_in_tokenizers(seed, backend):
    rng, compared = random.Random(seed), 0
    while compared < 12:
        pattern = draw_pattern(rng)
        with contextlib.suppress(UnsupportedError):
            compile_pattern(Pattern(pattern), "isolated")
            if not has_an_answer(pattern, texts := draw_texts(rng)):
                continue
            print(pattern)
            reference = splitter(pattern, rng.choice(BEHAVIORS), rng.random() < 0.3)
            if rng.random() < 0.3:
                reference.normalizer = normalizers.Replace(Regex(pattern), rng.choice(["", "<>"]))
            reference, tok = twin_of(reference, backend)
            assert_like_tokenizers(tok, reference, texts)
            compared += 1


@pytest.mark.parametrize("seed", seeds(4))
def test_random_patterns_split_as_in_tiktoken(seed):
    rng, compared = random.Random(seed), 0
    while compared < 12:
        pattern = draw_pattern(rng)
        with contextlib.suppress(UnsupportedError):
            compile_pattern(Pattern(pattern, "tiktoken"), "removed", True)
            print(pattern)
            encoding, texts = trained.tiktoken_encoding(pattern), draw_texts(rng)
            tok = Tokenizer.from_tiktoken(encoding, device="cpu")
            assert_rows(texts, tok.encode_batch(texts).tolist(), list(map(encoding.encode_ordinary, texts)))
            compared += 1


def test_tiktoken(backend):
    encoding, texts = trained.tiktoken_encoding(), TRICKY + odd_texts(300, extra=["<|endoftext|>"])
    tok, ids = (
        on(backend, Tokenizer.from_tiktoken(encoding, device="cpu")),
        list(map(encoding.encode_ordinary, texts)),
    )
    assert_rows(texts, tok.encode_batch(texts).tolist(), ids)
    assert tok.batch_decode(ids) == texts
    allowed = [encoding.encode(text, allowed_special="all") for text in texts]
    assert_rows(texts, tok.encode_batch(texts, split_special_tokens=False).tolist(), allowed)


@pytest.mark.parametrize("pattern", [r"\s*\n", r"\d{1,3}", r"(?=(\d{3})+(?!\d))", r"a+b|a", r"(?:aa)+"])
def test_runs_that_cross_many_tiles(pattern, backend):
    reference, tok = twin_of(splitter(pattern), backend)
    assert_like_tokenizers(
        tok,
        reference,
        [" " * 700, " " * 700 + "\n ", "7" * 1000, "x" + "7" * 701 + "x", "a" * 601, "a" * 600 + "b"],
    )


@pytest.mark.parametrize("pattern", [r"\s*\n", r"\d{1,3}", r"(?=(\d{3})+(?!\d))", r"a+b|a", trained.CL100K])
def test_stretches_that_guess_their_state_wrongly(pattern):
    rng = random.Random(0)
    runs = (char * rng.choice([1, 2, 9, 300, 3000]) for char in rng.choices("aab 7\né", k=150))
    reference, tok = twin_of(splitter(pattern), "checked")
    assert_like_tokenizers(tok, reference, ["".join(runs)])


def test_a_pattern_with_too_many_classes_for_pairs():
    letters = [chr(code) for code in range(0x4E00, 0x4E50)]
    pattern = "|".join(map("".join, itertools.pairwise(letters)))
    assert build_pair_matcher(build_matcher(Pattern(pattern), "isolated")) is None
    reference, tok = twin_of(splitter(pattern))
    assert_like_tokenizers(
        tok, reference, ["".join(letters), "".join(random.Random(0).choices(letters, k=9999))]
    )


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"(a)\1", r"escape \\1"),
        (r"(?<=ab)c", "look-behind"),
        (r"(a*)*", "can be empty"),
        (r"(?i:é)", "beyond ASCII"),
        (r"(?i:ss)", "case-insensitive ss"),
        (r"\p{Klingon}", "Klingon"),
        (r"(?x)a b", "group"),
        (r"[ab]{30}a", "automaton states"),
        (r"(?:a{1000}){1000}", "nodes"),
        ("(" * 100 + "a" + ")" * 100, "nesting"),
        ("a?" * 5000, "optional parts|states"),
        ("a" * 200_000, "longer than"),
        ("(a", "unclosed"),
        ("[a", "unexpected end"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_their_cause(pattern, reason):
    with pytest.raises(UnsupportedError, match=reason):
        compile_pattern(Pattern(pattern), "isolated")


@pytest.mark.parametrize("seed", seeds(4))
def test_fuzzed_patterns_are_right_or_refused(seed):
    rng = random.Random(seed)
    for _ in range(150):
        chars = list(draw_pattern(rng))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(chars))
            chars[at : at + rng.randint(0, 1)] = rng.choice(r"\\[]^-(){}?*+|,:<>=!&0ipxu")
        pattern = "".join(chars)
        try:
            compile_pattern(Pattern(pattern), "isolated")
        except GputokError:
            continue
        texts = [*draw_texts(rng), "".join(rng.choices(pattern, k=12))]
        if has_an_answer(pattern, texts):
            print(pattern)
            assert_like_tokenizers(*twin_of(splitter(pattern))[::-1], texts)


JAIS2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|"
    + "".join(rf"\s{{{1 << power}}}(?!\S)|" for power in range(9, 1, -1))
    + r"\s{1,2}(?!\S)|\s{1}"
)


def test_runs_of_spaces_in_powers_of_two(backend):
    rng, lengths = random.Random(0), [1, 2, 3, 4, 5, 9, 31, 255, 256, 257, 512, 513, 1023, 1100]
    runs = ["".join(rng.choices(" \t\u3000", [9, 1, 1], k=length)) for length in lengths]
    texts = ["a" + run + rng.choice(["", "b", "1", ".", "\n", "\n b"]) for run in runs * 2]
    reference, tok = twin_of(splitter(JAIS2), backend)
    assert_like_tokenizers(tok, reference, texts + odd_texts(30))


@pytest.mark.parametrize("seed", seeds(3))
def test_random_patterns_with_long_runs(seed):
    rng, compared = random.Random(seed), 0
    while compared < 8:
        run = rng.choice(["a", r"\w", "[ab]", "(?:ab)", "aab "]) + rng.choice(["{5}", "{6,}", "{5,7}", "{8}"])
        run = rng.choice(["{}", "(?>{})", "(?={})a", "(?!{}).", "(?:{})+"]).format(run)
        pattern = (
            f"{rng.choice(['', 'a?', ' '])}{run}{rng.choice(['', '(?!a)', 'b*'])}|{draw_pattern(rng, 2)}"
        )
        parts = ["a", "ab", "b", " ", "aab "]
        texts = ["".join(part * rng.randint(1, 9) for part in rng.choices(parts, k=6)) for _ in range(40)]
        with contextlib.suppress(UnsupportedError):
            print(pattern)
            if has_an_answer(pattern, texts):
                assert_like_tokenizers(*twin_of(splitter(pattern, rng.choice(BEHAVIORS)))[::-1], texts)
                compared += 1
