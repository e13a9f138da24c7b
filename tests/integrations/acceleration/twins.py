"""An accelerated tokenizer beside an untouched one, and the comparison of all that they give."""

import json

import numpy as np
import torch
import transformers

import gputok
from tests import trained
from tests.texts import sentences

DOCUMENTS = sentences(60, 3)  # Enough for a call to run on gputok.


def facts(value):
    """A result as plain values that are equal only if types, shapes and order are too."""
    if isinstance(value, transformers.BatchEncoding):
        return type(value), facts(value.data), value.n_sequences, len(value.encodings or ())
    if isinstance(value, dict):
        return [(name, facts(item)) for name, item in value.items()]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.shape, value.is_contiguous(), value.tolist()
    if isinstance(value, np.ndarray):
        rows = list(map(facts, value)) if value.dtype == object else value.tolist()
        return value.dtype, value.shape, value.flags.writeable, rows
    return repr(value)  # Tells a tuple from a list, and an int from a bool or from NumPy's.


def details(batch):
    """What a `BatchEncoding`'s methods give."""
    words = list(map(batch.word_ids, range(len(batch.encodings or ()))))  # Before any Encoding is made.
    rows = [json.dumps(json.loads(row.__getstate__()), sort_keys=True) for row in batch.encodings or ()]
    if not rows:
        return rows
    last = len(rows) - 1
    spans = batch.char_to_token(last, 3), batch.word_to_tokens(last, 1), batch.char_to_word(last, 5)
    return words, rows, spans, batch.tokens(last), batch.word_ids(last), len(batch[last].overflowing)


def outcome(action, tokenizer, with_details):
    try:
        result = action(tokenizer)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in tokenizers is not an Exception.
        return "raises", type(error), str(error)
    has_details = with_details and isinstance(result, transformers.BatchEncoding)
    return facts(result), details(result) if has_details else None


class Twins:
    def __init__(self, make, device=None):
        self.plain, self.fast = make(), gputok.accelerate(make(), device)

    def compare(self, action, label="", with_details=True):
        """Does `action` to both. Returns whether it ran on gputok."""
        before = self.accelerated_calls()
        expected, found = (outcome(action, each, with_details) for each in (self.plain, self.fast))
        if found != expected:  # pytest would take minutes to explain a difference of this size.
            ours, theirs = repr(found), repr(expected)
            at = next((k for k, (a, b) in enumerate(zip(ours, theirs)) if a != b), 0)
            near = slice(max(at - 150, 0), at + 150)
            raise AssertionError(f"{label}\n{ours[near]}, not\n{theirs[near]}")
        ours, theirs = self.fast.backend_tokenizer, self.plain.backend_tokenizer
        for name in ("padding", "truncation", "encode_special_tokens"):
            assert getattr(ours, name) == getattr(theirs, name), label
        return self.accelerated_calls() > before

    def call(self, *texts, **options):
        return self.compare(lambda tokenizer: tokenizer(*texts, **options), options)

    def change(self, action):
        for tokenizer in (self.plain, self.fast):
            action(tokenizer)

    def accelerated_calls(self):
        """Not through `acceleration_report`, which would itself notice a change."""
        return self.fast.gputok_accelerator._calls[None]


def small(family, device=None):
    return Twins(lambda: trained.transformers_twin(family), device)
