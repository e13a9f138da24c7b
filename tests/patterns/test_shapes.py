"""Splits that look like the usual shape, against the reference."""

import pytest
from tokenizers import Regex, pre_tokenizers

from gputok.formats.hf_steps import GPT2_PATTERN
from tests import trained
from tests.helpers import assert_like_tokenizers, twin_of


@pytest.mark.parametrize("earlier", [r"\p{L}+", r"\p{P}+", "[a-l]+"])
def test_a_contraction_does_not_cross_an_earlier_split(earlier):
    reference = trained.reference("gpt2")
    reference.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(source), "isolated") for source in (earlier, GPT2_PATTERN)),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    reference, tok = twin_of(reference)
    assert_like_tokenizers(tok, reference, ["'the", "o'reading", "a'ther", "we'llama", "it's", "'very'more"])
