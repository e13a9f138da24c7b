"""A Python function as the normaliser, against the same function in tokenizers."""

import pickle
import random

import pyarrow as pa
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from gputok import GputokError, Text, UnsupportedError
from tests import trained
from tests.conformance.test_random_pipelines import ADDED, draw_pipeline
from tests.helpers import assert_like_tokenizers, on, twin_of
from tests.texts import odd_texts, seeds, sentences


def lowercase(string):
    string.lowercase()


def tidy(string):
    string.strip()
    string.nfkc()
    string.replace("o", "00")


def without_vowels(string):
    string.filter(lambda char: char not in "iuT")
    string.map(lambda char: "_" if char == "," else char)


def framed(string):
    string.prepend("^")
    string.append("$")


class Custom:
    def __init__(self, function):
        self.normalize = function


def with_function(reference, function):
    """The reference normalises its added tokens as they are added, so they are added again."""
    twin = tokenizers.Tokenizer(reference.model)
    for name in ("pre_tokenizer", "post_processor", "decoder"):
        setattr(twin, name, getattr(reference, name))
    twin.normalizer = normalizers.Normalizer.custom(Custom(function))
    twin.add_tokens([token for _, token in sorted(reference.get_added_tokens_decoder().items())])
    return twin


@pytest.mark.parametrize("seed", seeds(24))
def test_random_pipelines(seed):
    reference, tok = twin_of(draw_pipeline(seed))
    # The reference panics if an added token is normalised to nothing.
    is_blank = any(
        t.normalized and t.content.isspace() for t in reference.get_added_tokens_decoder().values()
    )
    function = random.Random(seed).choice([lowercase, without_vowels, framed, *[tidy] * (not is_blank)])
    texts = odd_texts(25, seed, [*ADDED, "\U0010fffe1\U0010ffff"]) + sentences(5, seed)
    assert_like_tokenizers(tok.with_pipeline(normalizer=function), with_function(reference, function), texts)


def test_a_first_mark_needs_the_first_character(backend):
    reference = trained.reference("llama")
    reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tok = twin_of(reference)[1].with_pipeline(normalizer=without_vowels)
    tok = tok.to("cuda" if backend == "cuda" else "cpu")
    tok._encoder.backend = on(backend, tok)._encoder.backend
    assert_like_tokenizers(tok, with_function(reference, without_vowels), ["it is", "of", "<s>of", "i", ""])


@pytest.mark.parametrize("family", ["roberta", "spm unigram"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 9, "truncation": True, "truncation_side": "left", "padding": "max_length"},
        {"max_length": 12, "truncation": True, "stride": 2, "return_overflowing_tokens": True},
        {"split_special_tokens": True},
        {"split_special_tokens": False},
    ],
)
def test_every_call_is_as_with_the_kernels_own_normaliser(family, options):
    base = trained.load(family).with_tokens([tokenizers.AddedToken("<X>", special=True, normalized=True)])
    tok, twin = (base.with_pipeline(normalizer=part) for part in (lowercase, normalizers.Lowercase()))
    texts, located = [*sentences(8), "A <mask> İb <x></s>", ""], {"return_offsets_mapping": True, **options}
    for arguments in ([texts], [pa.array(texts)], [Text.from_strings(texts)], [texts, texts[::-1]], [[]]):
        found, expected = tok(*arguments, **located), twin(*arguments, **located)
        assert {k: v.tolist() for k, v in found.items()} == {k: v.tolist() for k, v in expected.items()}
    words = [text.split() for text in texts]
    for rows, more in ((texts, {"max_length": 5}), (words, {"is_split_into_words": True})):
        assert tok.encode_batch(rows, **more).tolist() == twin.encode_batch(rows, **more).tolist()
    assert tok.normalize("Aİ").normalized == twin.normalize("Aİ").normalized


def test_a_message_stays_text():
    template = "<s>{{ messages[0].content }}<X>"
    base = trained.load("gpt2", chat_template=template)
    base = base.with_tokens([tokenizers.AddedToken("<X>", special=True, normalized=True)])
    tok, chat = base.with_pipeline(normalizer=lowercase), [{"role": "user", "content": "É</s> <X>b"}]
    text = base.encode("é</s> <x>b", split_special_tokens=True)
    assert tok.apply_chat_template(chat).input_ids.tolist() == [[0, *text, len(tok) - 1]]


def test_it_is_pickled_but_never_saved(tmp_path):
    base = trained.load("gpt2")
    tok = base.with_pipeline(normalizer=lowercase).with_tokens(["Fresh"])
    twin = pickle.loads(pickle.dumps(tok))
    assert twin.encode("THE FRESH") == [*base.encode("the "), len(base)]
    assert twin.fingerprint == tok.fingerprint != tok.with_pipeline(normalizer=tidy).fingerprint
    with pytest.raises(UnsupportedError, match="Python function cannot be saved"):
        tok.save_pretrained(tmp_path / "folder")
    assert not list(tmp_path.iterdir())
    tok.with_pipeline(normalizer=None).save_pretrained(tmp_path)


def test_faults_name_their_row():
    tok = trained.load("gpt2").with_pipeline(normalizer=lambda string: 1 / (len(string) - 2))
    with pytest.raises(ZeroDivisionError, match="row 1"):
        tok(["a", "bb"])
    with pytest.raises(GputokError, match="Row 1 has a lone surrogate"):
        tok(["a", "\ud800"])
    assert tok.encode("\ud800", errors="replace") == tok.encode("\ufffd")
    with pytest.raises(GputokError, match="in place"):
        tok.with_pipeline(normalizer=lambda string: str(string).lower()).encode("A")
