"""Text that ends, or changes its nature, right where a tile, a strip, a stretch or a block does."""

import random

import pytest
from tokenizers import Regex, normalizers, pre_tokenizers

from gputok.backends.cuda import workspace
from tests import trained
from tests.conftest import CUDA
from tests.helpers import assert_like_sentencepiece, assert_like_tokenizers, assert_rows, events, on, twin_of
from tests.texts import ALL_CHARS, TRICKY, odd_texts, seeds, sentences

BOUNDARIES = (16, 128, 512, 2048)
CLASSES = (8, 16, 32, 64, 128, 256, 512, 1024)
AWKWARD = [
    "<s>",
    " </s>",
    "é",
    "e\u0301\u0323",
    "🙂",
    "\r\n",
    "   x",
    "\u1100\u1161\u11a8",
    "ก\u0e49\u0e38",
    "12345",
    "ﬁ",
]


@pytest.fixture(
    params=[
        "earliest",
        *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("post_dominator", "never")),
        CUDA,
    ]
)
def placed(request):
    """Puts a tokenizer on the simulator, whose lanes meet again in one of three ways; or on a GPU."""
    if request.param == "cuda":
        return lambda tok, seed=0: on("cuda", tok)
    return lambda tok, seed=0: on("simulated", tok, rejoin=request.param, seed=seed)


def filler(size, seed):
    return " ".join(sentences(99, seed)).encode("ascii", "ignore")[:size].decode()


def ids_of(family, texts):
    reference = trained.reference(family)
    return (
        reference.encode(texts)
        if family.startswith("spm")
        else [e.ids for e in reference.encode_batch(texts)]
    )


@pytest.mark.parametrize("family", trained.FAMILIES)
def test_streams_of_every_length_near_a_boundary(placed, family):
    tok = placed(trained.load(family), seed=len(family))
    for size in (0, *(boundary + shift for boundary in BOUNDARIES for shift in (-3, -2, -1))):
        texts = [filler(size, size)]  # With its two ROW bytes it ends just before, at and after the boundary.
        assert_rows(texts, tok.encode_batch(texts, **bare(family)).tolist(), ids_of(family, texts))


def bare(family):
    return {"add_special_tokens": False} if family.startswith("spm") else {}


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("family", trained.FAMILIES)
def test_awkward_text_across_boundaries(placed, family, seed):
    rng, rows, used = random.Random(seed), [], 0
    for number in range(1, 33):  # Each row has something awkward astride a multiple of 128 bytes.
        awkward = rng.choice(AWKWARD)
        before = 128 * number - used - 1 - rng.randint(0, len(awkward.encode()))
        rows.append(filler(before, number) + awkward + rng.choice(["", "x", " y"]))
        used += len(rows[-1].encode()) + 1
    tok = placed(trained.load(family), seed)
    assert_rows(rows, tok.encode_batch(rows, **bare(family)).tolist(), ids_of(family, rows))


@pytest.mark.parametrize("family", trained.FAMILIES)
def test_pieces_at_the_edge_of_each_size_class(placed, family):
    pick = random.Random(0).choices
    texts = ["".join(pick("theand", k=size + shift)) for size in CLASSES for shift in (-1, 0, 1)] + [""] * 40
    check = assert_like_sentencepiece if family.startswith("spm") else assert_like_tokenizers
    check(placed(trained.load(family)), trained.reference(family), texts)


@pytest.mark.parametrize("family", trained.FAMILIES)
def test_tricky_texts(placed, family):
    check = assert_like_sentencepiece if family.startswith("spm") else assert_like_tokenizers
    check(placed(trained.load(family)), trained.reference(family), [text[:300] for text in TRICKY])


NORMALIZERS = {
    "NFC": normalizers.NFC,
    "NFKC": normalizers.NFKC,
    "NFD": normalizers.NFD,
    "bert": normalizers.BertNormalizer,
    "charsmap": lambda: normalizers.Precompiled(trained.charsmap()),
}


def telling(name):
    """A tokenizer with a token for each byte, so that its ids tell the normalised text."""
    reference = trained.reference("gpt2")
    reference.normalizer = NORMALIZERS[name]()
    split = pre_tokenizers.Split(Regex("."), "isolated")
    reference.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, False, False)])
    return reference


@pytest.mark.parametrize("name", NORMALIZERS)
@pytest.mark.parametrize("fills_the_device", [False, True])
def test_rare_changes_in_quiet_text(backend, name, fills_the_device, monkeypatch):
    """Strips that are copied lie beside strips that are rewritten, with one or four to a warp."""
    monkeypatch.setattr(workspace, "FILLS_THE_DEVICE", 0 if fills_the_device else 1 << 30)
    rng, odd = random.Random(0), [*AWKWARD, *TRICKY, *odd_texts(200)]
    quiet = ["plain words ", "กินข้าว", "नमस्ते", "한국어", "Привет ", "é", "你好"]
    texts = [
        "".join(rng.choice(quiet) * rng.randint(1, 40) + rng.choice(odd)[:6] for _ in range(9))
        for _ in range(20)
    ]
    assert_like_tokenizers(*twin_of(telling(name), backend)[::-1], texts, details=False)


@pytest.mark.parametrize("name", NORMALIZERS)
@pytest.mark.slow
def test_the_survey_misses_no_change(name):
    """Short texts of characters that some normaliser touches, each alone in a strip of plain text."""
    reference, rng = telling(name), random.Random(0)
    decomposed = normalizers.NFKD().normalize_str(" ".join(ALL_CHARS[0xA0:0x3400])).split(" ")
    parts = sorted({*"".join(text for text in decomposed if len(text) > 1)} | {*ALL_CHARS[0x300:0x370]})
    snippets = rng.sample([text for text in decomposed if len(text) > 1], 400) + rng.sample(
        ALL_CHARS[:0x3400], 400
    )
    snippets += [
        "".join(rng.choices(pool, k=3)) for pool in (parts, ALL_CHARS[0xE0:0x370]) for _ in range(300)
    ]
    texts = ["-" * rng.randint(100, 160) + snippet + "--" for snippet in snippets]
    assert_like_tokenizers(*twin_of(reference, "simulated", check_races=False)[::-1], texts, details=False)


def test_words_that_keep_their_blank_have_the_offsets_of_a_prefix(backend):
    reference, rng = trained.reference("t5"), random.Random(0)
    parts = ["the", "zq", "你", " ", " ", "\n", "\t", "\x0b", "\x85", "\u2003", "▁", "</s>"]
    texts = ["".join(rng.choices(parts, k=rng.randint(0, 9))) for _ in range(200)]
    for normalizer in (reference.normalizer, None):
        reference.normalizer = normalizer
        theirs, tok = twin_of(reference, backend)
        assert_like_tokenizers(tok, theirs, texts)
        if backend == "simulated":
            assert "borrow_origins" in [event.name for event in events(tok)]
