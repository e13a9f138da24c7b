import random

import numpy as np
import pytest

from gputok.backends.trace import run_stages
from gputok.compile.schedule import Stage
from gputok.stages.fragments import KINDS, build_fragmenter
from gputok.stages.stream import START
from tests.texts import seeds

# Some share a first or a last byte with ▁.
CHARS = "ab.▁▁▂‐Ё丁é🙁"


@pytest.mark.parametrize("seed", seeds(5))
def test_fragments_start_wherever_no_token_reaches_across(seed):
    rng = random.Random(seed)
    tokens = {"".join(rng.choices(CHARS, k=2)) for _ in range(50)}
    fragmenter = build_fragmenter(tokens, np.ones(KINDS, bool))
    text = "".join(rng.choices(CHARS, k=3000))
    marks = run_stages([Stage(fragmenter, "")], [text.encode()]).marks.numpy()
    places = 1 + np.cumsum([len(char.encode()) for char in text])
    starts = np.flatnonzero(marks[2 : places[-1]] & START) + 2
    assert starts.tolist() == [at for k, at in enumerate(places[:-1]) if text[k : k + 2] not in tokens]
