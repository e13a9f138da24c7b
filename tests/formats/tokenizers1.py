"""Asks tokenizers 1.0, which cannot be installed beside 0.23, in a Python of its own."""

import json
import os
import subprocess
import sys


def ask(jobs):
    """For each (tokenizer.json, texts): the file as saved, ids and decoded texts; None if it refuses."""
    import pytest

    if not (python := os.environ.get("GPUTOK_TEST_TOKENIZERS_1")):
        pytest.skip("GPUTOK_TEST_TOKENIZERS_1 does not name a Python that has tokenizers 1.0")
    done = subprocess.run(
        [python, __file__], input=json.dumps(jobs).encode(), stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def answer(document, texts):
    import tokenizers

    try:
        saved = tokenizers.Tokenizer.from_str(document).to_str()
        tokenizer = tokenizers.Tokenizer.from_str(saved).compile()
        ids = [tokenizer.encode(text, padding=None, truncation=None).ids for text in texts]
        return saved, ids, [tokenizer.decode(row, skip_special_tokens=False) for row in ids]
    except Exception:
        return None


if __name__ == "__main__":
    json.dump([answer(*job) for job in json.load(sys.stdin)], sys.stdout)
