"""Every kind of input, good and bad; and that a row's ids depend on nothing around it."""

import random
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from benchmarks.data import long_runs
from gputok import GputokError, Text, Tokenizer, UnsupportedError
from tests import trained
from tests.conftest import CUDA
from tests.helpers import assert_like_sentencepiece, assert_like_tokenizers, assert_rows, on, twin_of
from tests.texts import ALL_TRICKY, TRICKY, odd_texts, seeds, sentences


def raw_text(*rows):
    return Text(
        torch.tensor(list(b"".join(rows)), dtype=torch.uint8),
        torch.tensor([0, *np.cumsum(list(map(len, rows)))]),
    )


def test_containers(backend):
    tok, arrow = on(backend, trained.load("gpt2"), chunk=3000), pa.array(TRICKY)
    expected, packed = (
        [e.ids for e in trained.reference("gpt2").encode_batch(TRICKY)],
        Text.from_strings(TRICKY),
    )
    for texts in (
        tuple(TRICKY),
        iter(TRICKY),
        np.array(TRICKY, object),
        list(map(np.str_, TRICKY)),
        pd.Series(TRICKY, index=range(len(TRICKY), 0, -1)),
        pa.array(["x", *TRICKY])[1:],
        arrow.cast(pa.large_string()),
        arrow.dictionary_encode(),
        pa.chunked_array([arrow[:7], arrow[7:]]),
        packed.to(tok.device),
        Text(packed.data.repeat_interleave(2)[::2], packed.offsets.int()),
    ):
        assert_rows(TRICKY, tok.encode_batch(texts).tolist(), expected)
    assert tok.encode_batch(Text(packed.data, packed.offsets[5:9])).tolist() == expected[5:8]


def test_strings_are_read_in_place():
    text = "é" * 1000 + str(random.random())
    size = sys.getsizeof(text)
    assert bytes(Text.from_strings([text]).data.tolist()) == text.encode()
    assert sys.getsizeof(text) == size  # Python would otherwise keep a UTF-8 copy in it.


@pytest.mark.parametrize("family", trained.FAMILIES)
@pytest.mark.parametrize(
    ("backend", "chunk"),
    [
        pytest.param("checked", 500, marks=pytest.mark.slow),
        pytest.param("simulated", None, marks=pytest.mark.slow),
        pytest.param("simulated", 7000, marks=pytest.mark.slow),
        ("cpu", 300),
        pytest.param("cuda", 20_000, marks=CUDA.marks),
    ],
)
def test_chunks_change_nothing(family, backend, chunk):
    texts = (
        TRICKY
        + odd_texts(100)
        + [" ".join(sentences(200))]
        + [p + t for t in long_runs(3000).values() for p in ("", "x ")]
    )
    texts += ["ab" * 2000, "the" * 1500, "".join(random.Random(0).choices("abehlot", k=5000))]
    check = assert_like_sentencepiece if family.startswith("spm") else assert_like_tokenizers
    check(on(backend, trained.load(family), chunk), trained.reference(family), texts)


@pytest.mark.slow
def test_the_running_sum_of_sentencepiece_is_recentred(backend):
    proto = trained.proto_of(trained.source("spm unigram"))
    for piece in proto.pieces:
        piece.score = round(piece.score) * 1.1
    reference, texts = (
        trained.sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString()),
        [" ".join(sentences(2000) + odd_texts(2000))],
    )
    assert_like_sentencepiece(on(backend, Tokenizer.from_sentencepiece(proto, "cpu")), reference, texts)


def test_thread_count_changes_nothing():
    tok, texts, threads = trained.load("t5"), sentences(9000), torch.get_num_threads()
    try:
        results = [(torch.set_num_threads(count), tok.encode_batch(texts).tolist())[1] for count in (1, 2, 5)]
    finally:
        torch.set_num_threads(threads)
    assert (
        results[0] == results[1] == results[2] == [e.ids for e in trained.reference("t5").encode_batch(texts)]
    )


def test_text_that_outgrows_its_buffers(backend):
    reference, tok = twin_of(trained.reference("t5"), backend)
    assert_like_tokenizers(tok, reference, ["ﷺ" * 40_000, "a"], details=False)


def test_unbounded_growth_is_refused():
    reference = trained.reference("gpt2")
    reference.normalizer = trained.normalizers.Sequence([trained.normalizers.Replace("a", "a" * 30)] * 6)
    with pytest.raises(UnsupportedError, match="times longer"):
        twin_of(reference)[1](["a" * 100])


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", None], "Row 1 is NoneType"),
        (["a", "b", b"c"], "Row 2 is bytes"),
        (pd.Series(["a", np.nan]), "Row 1 is float"),
        (pa.array(["a", None]), "Row 1 is null"),
        (pa.array([1]), "int64"),
        ([["a", "b"]], "Row 0 is list"),
        *((texts, "Expected a string") for texts in (None, 7, b"a", {"text": "a"}, {"a"})),
    ],
)
def test_rows_that_are_not_text(texts, message):
    with pytest.raises(TypeError, match=message) as caught:
        trained.load("gpt2")(texts)
    assert isinstance(caught.value, GputokError)


def test_lone_surrogates(backend):
    tok = on(backend, trained.load("gpt2"))
    for text in ("a\ud800", "\udfff" + "🙂" * 50, "\ud83d\ude42"):
        with pytest.raises(ValueError, match="Row 1 has a lone surrogate"):
            tok(["fine", text])
    mended = [
        "".join("\ufffd" if 0xD800 <= ord(char) < 0xE000 else char for char in text) for text in ALL_TRICKY
    ]
    assert tok.batch_decode(tok.encode_batch(ALL_TRICKY, errors="replace")) == mended
    assert tok.batch_decode(tok.encode_batch(Text.from_strings(ALL_TRICKY, errors="replace"))) == mended


@pytest.mark.parametrize("seed", seeds(4))
@pytest.mark.parametrize("backend", ["checked", "simulated"])
def test_fuzzed_bytes_are_right_or_refused(backend, seed):
    rng, tok = (
        random.Random(seed),
        on(backend, trained.load(trained.FAMILIES[seed % len(trained.FAMILIES)])),
    )
    for text in odd_texts(100, seed):
        data = bytearray(("é你🙂" * rng.randint(0, 9) + text + "x").encode())
        for _ in range(rng.randint(0, 2)):
            data[rng.randrange(len(data))] = rng.choice(b"\x80\xbf\xc0\xc2\xe0\xed\xa0\xf0\xf4\x90\xf5\xffa")
        cut = rng.choice([0, rng.randrange(len(data))])
        rows = [bytes(data[:cut]), bytes(data[cut:])]
        mended = [row.decode(errors="replace") for row in rows]
        assert (
            tok.encode_batch(raw_text(*rows), errors="replace").tolist() == tok.encode_batch(mended).tolist()
        )
        if bad := [k for k in range(2) if mended[k].encode() != rows[k]]:
            with pytest.raises(ValueError, match=f"Row {bad[0]} has invalid UTF-8"):
                tok(raw_text(*rows))


@pytest.mark.parametrize("seed", seeds(4))
def test_fuzzed_offsets_stay_in_bounds(backend, seed):
    rng, tok = random.Random(seed), on(backend, trained.load("bert"))
    data = torch.tensor(list(b"some words " * 40), dtype=torch.uint8)
    for _ in range(60):
        offsets = sorted(rng.choices(range(len(data) + 1), k=rng.randint(1, 150)))
        offsets[rng.randrange(len(offsets))] = rng.choice(
            [-1, 0, 200, 441, 1 << 40, (1 << 63) - 1, -(1 << 63)]
        )
        text = Text(data, torch.tensor(offsets)).to(tok.device)
        if offsets == sorted(offsets) and offsets[0] >= 0 and offsets[-1] <= len(data):
            assert len(tok.encode_batch(text)) == len(offsets) - 1
            continue
        with pytest.raises(ValueError, match="offsets"):
            tok(text)
        with pytest.raises(ValueError, match="offsets"):
            tok(text, padding="max_length", max_length=8, return_status=True).raise_for_status()


def test_text_checks_its_tensors():
    data, offsets = torch.zeros(4, dtype=torch.uint8), torch.tensor([0, 4])
    for arguments in (
        (data.int(), offsets),
        (data, offsets.float()),
        (data.view(2, 2), offsets),
        (data, offsets[:0]),
        (b"", offsets),
    ):
        with pytest.raises(GputokError, match="A Text's"):
            Text(*arguments)


def test_a_model_without_an_unknown_token_names_the_row(backend):
    reference = trained.tokenizers.Tokenizer(trained.models.WordLevel({"a": 0}, "?"))
    tok = twin_of(reference, backend)[1]
    assert tok.encode("a") == [0]
    with pytest.raises(ValueError, match=r"Row 1 .* no unknown token"):
        tok(["a", "b"])


def test_modes_of_torch_change_nothing():
    tok = trained.load("bert")
    with torch.inference_mode(), torch.device("meta"):
        first = tok(TRICKY, return_offsets_mapping=True).input_ids, tok(TRICKY).input_ids
    later = tok(TRICKY, return_offsets_mapping=True, split_special_tokens=True).input_ids
    assert torch.equal(*first)
    assert not later.is_inference()
