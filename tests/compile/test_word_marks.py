import itertools
import json

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from tests import trained
from tests.helpers import assert_like_tokenizers, twin_of

TEXTS = ["".join(chars) for chars in itertools.product(" ▁\n\u3000a☃", repeat=4)]
TEXTS += ["the water " * 9 + text + " of the people" * 5 for text in TEXTS[::23]]


def word_mark(tok):
    return tok._encoder.backend.pipeline.word_mark


@pytest.mark.parametrize("family", ["t5", "llama", "spm bpe", "spm unigram"])
def test_the_usual_families_run_on_spaces(family):
    assert word_mark(trained.load(family)) == " "


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_every_mix_of_blanks_and_marks(family, backend):
    reference = trained.reference(family)
    if family == "t5":
        reference.normalizer = None  # Its charsmap would leave no blank but the space.
    reference.add_tokens([AddedToken("a a", normalized=True), AddedToken("☃ ", normalized=False)])
    reference, tok = twin_of(reference, backend)
    assert word_mark(tok) == " "
    assert_like_tokenizers(tok, reference, TEXTS)


def stripping_token(reference):
    reference.add_tokens([AddedToken("☃", normalized=True, rstrip=True)])


def later_pattern(reference):
    reference.pre_tokenizer = pre_tokenizers.Split(Regex(r"\s"), "removed")


def later_space(reference):
    reference.normalizer = normalizers.Sequence([normalizers.Replace(" ", "▁"), normalizers.Prepend(" ")])


def trimming(reference):
    reference.post_processor = processors.ByteLevel(trim_offsets=True)


@pytest.mark.parametrize("change", [stripping_token, later_pattern, later_space, trimming])
def test_what_could_tell_them_apart_keeps_the_mark(change):
    reference = trained.reference("llama")
    change(reference)
    reference, tok = twin_of(reference)
    assert word_mark(tok) == "▁"
    assert_like_tokenizers(tok, reference, TEXTS)


def test_a_token_with_a_real_space_is_never_matched():
    root = json.loads(trained.source("t5"))
    root["model"]["vocab"] += [[" a", 0.0], [" ", 0.0]]
    reference, tok = twin_of(tokenizers.Tokenizer.from_str(json.dumps(root)))
    assert_like_tokenizers(tok, reference, TEXTS)


def test_an_edit_that_needs_the_mark_back_gets_its_own_tables():
    reference, tok = twin_of(trained.reference("llama"))
    tok = tok.with_pipeline(pre_tokenizer=json.loads(pre_tokenizers.Whitespace().__getstate__()))
    reference.pre_tokenizer = pre_tokenizers.Whitespace()
    assert word_mark(tok) == "▁"
    assert_like_tokenizers(tok, reference, TEXTS)
