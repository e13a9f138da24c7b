import pytest

from gputok.backends import program
from tests import trained
from tests.helpers import assert_like_sentencepiece, assert_like_tokenizers


@pytest.mark.parametrize("family", ["gpt2", "bert", "spm unigram"])
def test_a_long_row_on_huge_pages(family, monkeypatch):
    """The text has no cuts, so it needs a workspace of its own. BERT's normaliser makes it longer."""
    sizes, allocate = [], program.on_huge_pages
    monkeypatch.setattr(program, "on_huge_pages", lambda size: sizes.append(size) or allocate(size))
    tok, reference, texts = trained.load(family), trained.reference(family), ["你好，世界。" * 100_000]
    if family == "spm unigram":
        assert_like_sentencepiece(tok, reference, texts)
    else:
        assert_like_tokenizers(tok, reference, texts, details=False)
    assert sizes
