import random

import pytest
from tokenizers import Regex, pre_tokenizers

from gputok.compile.fusing import fuse_matchers
from gputok.spec import Pattern
from gputok.stages.match import build_matcher
from tests import trained
from tests.helpers import assert_rows, twin_of
from tests.texts import odd_texts, seeds

PATTERNS = [
    r"\p{N}{1,3}",
    r"[一-龥]+",
    r" ?\p{L}+",
    r"\s+(?!\S)|\s+",
    r"[aeo]{2}",
    r"\s+$",
    r"th|e\b",
    r"(?<=a)\p{L}",
]
BEHAVIORS = ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]


@pytest.mark.parametrize("seed", seeds(20))
def test_fused_splits_give_the_ids_of_splitting_in_turn(seed):
    rng, reference = random.Random(seed), trained.reference("gpt2")
    splits = [
        pre_tokenizers.Split(Regex(pattern), rng.choice(BEHAVIORS), invert=rng.random() < 0.2)
        for pattern in rng.sample(PATTERNS, rng.randint(2, 4))
    ]
    reference.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    reference, tok = twin_of(reference, "checked")
    texts = odd_texts(150, seed) + trained.CORPUS[:100]
    assert_rows(texts, tok.encode_batch(texts).tolist(), [e.ids for e in reference.encode_batch_fast(texts)])


def test_what_can_be_fused():
    def matcher(source, behavior="isolated"):
        return build_matcher(Pattern(source, "builtin"), behavior)

    assert fuse_matchers(matcher(r"\d{1,3}"), matcher(r"\s+(?!\S)|\w+"))
    assert fuse_matchers(matcher(r"\d", "find"), matcher(r"\w+")) is None
    assert fuse_matchers(matcher(r"a{1,300}"), matcher(r"\w+")) is None
