"""Reading Unigram's scores in bulk."""

import json
import random

import tokenizers

from gputok.formats.hf_json import read_tokenizer_json


def test_scores_are_the_references_to_the_last_bit():
    rng = random.Random(0)
    written = ["0", "-3", "0.0", "1e-7", "-1.5E+3", "-0.00012345678901234567", "-12.34567890123456789012345"]
    written += [f"{-20 * rng.random():.{rng.randint(1, 19)}f}" for _ in range(3000)]
    vocab = ",".join(f'["t{index}",{score}]' for index, score in enumerate(written))
    text = '{"model":{"type":"Unigram","unk_id":0,"vocab":[' + vocab + "]}}"
    expected = [
        score for _, score in json.loads(tokenizers.Tokenizer.from_str(text).to_str())["model"]["vocab"]
    ]
    assert read_tokenizer_json(text.encode()).model.scores == expected
    assert read_tokenizer_json(text.encode(), exact_floats=True).model.scores == list(map(float, written))
