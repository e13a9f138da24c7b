import pytest

from gputok.backends import program
from tests import trained
from tests.helpers import assert_like_sentencepiece, assert_like_tokenizers, on
from tests.texts import sentences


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


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5"])
def test_many_rows_go_in_rounds_and_groups(family):
    """Some rows are longer than a round, and those of 8 to 17 bytes are loaded in two words."""
    texts = [
        *sentences(3000),
        " ".join(sentences(900)),
        *("a long word of ascii"[:size] for size in range(21)),
    ] * 2
    tok = on("checked", trained.load(family), chunk=20_000)
    assert_like_tokenizers(tok, trained.reference(family), texts)
