import pytest

from gputok.backends.cpu.workspace import MOST_CHARS
from gputok.errors import InvalidValueError
from tests import trained
from tests.texts import TRICKY, odd_texts

OPTIONS = [
    {},
    {"add_special_tokens": False},
    {"split_special_tokens": True},
    {"max_length": 7, "truncation": True},
]


@pytest.mark.parametrize("family", ["roberta", "bert", "llama", "spm unigram"])
def test_one_string_gets_the_ids_that_it_would_in_a_batch(family):
    tok = trained.load(family)
    texts = [*TRICKY, *odd_texts(100), "🙂" * MOST_CHARS, "🙂" * (MOST_CHARS + 1)]
    for options in OPTIONS:
        assert [tok.encode(text, **options) for text in texts] == tok.encode_batch(texts, **options).tolist()


def test_a_lone_surrogate_goes_the_usual_way():
    tok = trained.load("gpt2")
    with pytest.raises(InvalidValueError, match="lone surrogate"):
        tok.encode("a\ud800")
    assert tok.encode("a\ud800", errors="replace") == tok.encode("a\ufffd")


def test_a_short_string_takes_the_short_path():
    backend = trained.load("gpt2")._encoder.backend
    assert backend.encode_short("Hello World", 0) == trained.reference("gpt2").encode("Hello World").ids
