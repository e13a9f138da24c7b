import pytest

from gputok.corpus import records
from tests import trained


@pytest.fixture
def tok(monkeypatch):
    """With blocks so small that every file has many."""
    monkeypatch.setattr(records, "BLOCK_BYTES", 3000)
    return trained.load("gpt2", eos_token="</s>")
