import pytest

from gputok.loader import batches, best_fit, mixture
from tests import trained
from tests.loader.helpers import corpus_of
from tests.texts import sentences


@pytest.fixture(scope="package")
def tok():
    return trained.load("gpt2", eos_token="</s>", pad_token="<pad>", chat_template=trained.CHAT_TEMPLATE)


@pytest.fixture(scope="package")
def texts():
    return [f"{number} {text}" for number, text in enumerate(sentences(400))]


@pytest.fixture(scope="package")
def corpus(texts, tok, tmp_path_factory):
    return corpus_of(texts, tok, tmp_path_factory.mktemp("texts"))


@pytest.fixture(scope="package")
def chats(texts, tok, tmp_path_factory):
    turns = [{"role": ("user", "assistant")[k % 2], "content": text} for k, text in enumerate(texts)]
    return corpus_of(
        [turns[k : k + 2 + k % 3] for k in range(0, 390, 2)], tok, tmp_path_factory.mktemp("chats")
    )


@pytest.fixture
def small_windows(monkeypatch):
    """So that a small corpus has many windows and many groups of batches."""
    monkeypatch.setattr(mixture, "_WINDOW_DOCUMENTS", 37)
    monkeypatch.setattr(best_fit, "_WINDOW_ROWS", 8)
    monkeypatch.setattr(batches, "_GROUP_TOKENS", 1000)
