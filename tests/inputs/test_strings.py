import numpy as np
import pytest

from gputok import Text
from gputok.errors import InvalidTypeError, InvalidValueError
from gputok.inputs import strings
from gputok.runtime.kernel import Kernel
from tests import helpers, trained
from tests.texts import TRICKY, sentences


def test_this_python_has_the_known_layout():
    assert strings.layout_is_known()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("_KIND_SHIFT", 1),
        ("_KIND_SHIFT", 6),
        ("_FLAGS", 4),
        ("_LENGTH", 8),
        ("_TYPE", -8),
        ("_ITEMS", -8),
        ("_ASCII_DATA", -8),
        ("_OTHER_DATA", -8),
        ("_OTHER_DATA", 1 << 40),
    ],
)
def test_another_layout_is_noticed(monkeypatch, name, change):
    monkeypatch.setattr(strings, name, getattr(strings, name) + change)
    monkeypatch.setattr(strings, "describe_strings", Kernel(strings.describe_strings.function))
    assert not strings.layout_is_known.__wrapped__()


@pytest.fixture
def unknown_layout(monkeypatch):
    monkeypatch.setattr(strings, "layout_is_known", lambda: False)
    monkeypatch.setattr(strings, "describe", None)


def test_the_public_api_gives_the_same_results(unknown_layout):
    tok, reference = trained.load("roberta"), trained.reference("roberta")
    helpers.assert_like_tokenizers(tok, reference, [*TRICKY, " ".join(sentences(2000))])
    assert tok.encode_batch([]).tolist() == []
    assert tok.encode_batch([np.str_("é"), ""]).tolist() == [reference.encode(t).ids for t in ("é", "")]
    assert Text.from_strings(["é", "🙂"]).data.numpy().tobytes() == "é🙂".encode()


def test_the_public_api_gives_the_same_errors(unknown_layout):
    tok = trained.load("gpt2")
    with pytest.raises(InvalidTypeError, match="Row 1 is NoneType"):
        tok.encode_batch(["a", None])
    with pytest.raises(InvalidValueError, match="Row 1 has a lone surrogate at position 2"):
        tok.encode_batch(["a", "éb\ud800"])
    assert tok.encode("a\ud83d\ude42", errors="replace") == tok.encode("a\ufffd\ufffd")
