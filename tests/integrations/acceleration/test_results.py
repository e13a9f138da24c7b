"""What the random sequences in test_accelerator.py do not reach."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import transformers

from tests.integrations.acceleration.twins import DOCUMENTS, Twins, details, small


def test_encodings_are_those_of_the_call_whatever_changes_afterwards():
    twins, texts = small("roberta"), list(DOCUMENTS)
    expected, found = (
        t(texts, padding=True, truncation=True, max_length=9) for t in (twins.plain, twins.fast)
    )
    twins.fast.add_tokens(["the"])
    twins.fast("other settings", padding="max_length", max_length=30)
    texts.reverse()
    assert details(found) == details(expected)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_a_result_can_be_copied(clone):
    twins = small("bert")
    assert details(clone(twins.fast(DOCUMENTS))) == details(twins.plain(DOCUMENTS))
    assert type(twins.fast(DOCUMENTS)[2:4]) is list


def test_a_result_does_not_share_memory_with_a_later_one():
    tokenizer = small("bert").fast
    first = tokenizer(DOCUMENTS, padding=True, return_tensors="pt")
    before = {name: tensor.tolist() for name, tensor in first.items()}
    tokenizer(DOCUMENTS[::-1], padding=True, return_tensors="pt")
    assert {name: tensor.tolist() for name, tensor in first.items()} == before


def test_rows_of_very_different_lengths_keep_their_order(monkeypatch):
    monkeypatch.setattr("gputok.integrations.acceleration.results._GROUP_CHARACTERS", 500)
    twins = small("bert")
    assert twins.call(DOCUMENTS, DOCUMENTS[::-1], return_offsets_mapping=True)
    assert twins.call(DOCUMENTS, max_length=12, stride=3, truncation=True, return_overflowing_tokens=True)


@pytest.mark.parametrize(
    "model",
    [
        lambda: tokenizers.models.Unigram([("a", -1.0)], None, False),
        lambda: tokenizers.models.WordLevel({"a": 0}, "?"),
    ],
)
@pytest.mark.parametrize("fault", ["b", "\ud800"])
def test_a_fault_beyond_the_truncation_still_raises(model, fault):
    def make():
        backend = tokenizers.Tokenizer(model())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return transformers.TokenizersBackend(tokenizer_object=backend)

    twins = Twins(make)
    assert twins.call(["a " * 5000], truncation=True, max_length=4)
    twins.call(["a " * 5000 + fault], truncation=True, max_length=4)


@pytest.mark.parametrize("texts", [DOCUMENTS, DOCUMENTS[0] * 2])
def test_the_warning_about_a_long_row(texts, monkeypatch):
    warnings, twins = [], small("gpt2")
    monkeypatch.setattr(transformers.tokenization_utils_base.logger, "warning", warnings.append)
    twins.change(lambda t: setattr(t, "model_max_length", 2))
    twins.call(texts)
    assert len(warnings) == 2 and warnings[0] == warnings[1]


def test_threads_share_a_tokenizer():
    twins = small("bert")
    batches = [DOCUMENTS[start:] for start in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda texts: details(twins.fast(texts)), batches))
    assert found == [details(twins.plain(texts)) for texts in batches]
