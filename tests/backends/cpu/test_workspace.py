import pytest

from gputok.backends.cpu import program
from tests import trained
from tests.helpers import assert_rows


@pytest.mark.parametrize("family", ["gpt2", "bert", "spm unigram"])
def test_a_long_row_on_huge_pages(family, monkeypatch):
    """The text has no cuts, so it needs a workspace of its own. BERT's normaliser makes it longer."""
    sizes, allocate = [], program.on_huge_pages
    monkeypatch.setattr(program, "on_huge_pages", lambda size: sizes.append(size) or allocate(size))
    text = "你好，世界。" * 100_000
    found = trained.load(family).encode_batch([text], add_special_tokens=False).tolist()
    assert sizes
    reference = trained.reference(family)
    if family == "spm unigram":
        expected = reference.encode(text)
    else:
        expected = reference.encode(text, add_special_tokens=False).ids
    assert_rows([text], found, [expected])
