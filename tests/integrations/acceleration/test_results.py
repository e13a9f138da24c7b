"""What the random sequences in test_accelerator.py do not reach."""

import copy
import functools
import operator
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import transformers

from gputok.integrations.acceleration import mirror
from gputok.integrations.lists import int_rows
from tests.integrations.acceleration.twins import DOCUMENTS, Twins, details, small


def on_gputok(twins, *texts, **options):
    before = twins.accelerated_calls()
    result = twins.fast(*texts, **options)
    assert twins.accelerated_calls() == before + 1
    return result


@pytest.fixture
def no_original(monkeypatch):
    monkeypatch.setattr(mirror._FrozenBackend, "encode", None)


@pytest.mark.parametrize("family", ["roberta", "t5"])
def test_encodings_are_those_of_the_call_whatever_changes_afterwards(family):
    twins, texts = small(family), [*DOCUMENTS, "unknown: 𝔘"]
    options = {"padding": True, "truncation": True, "max_length": 9}
    expected, found = twins.plain(texts, **options), on_gputok(twins, texts, **options)
    twins.fast.add_tokens(["the"])
    twins.fast.backend_tokenizer.post_processor = None
    twins.fast("other settings", padding="max_length", max_length=30)
    texts.reverse()
    assert details(found) == details(expected)


@pytest.mark.parametrize("family", ["gpt2", "roberta", "bert"])
@pytest.mark.parametrize(
    ("texts", "options"),
    [
        ([[*DOCUMENTS, "a  <mask> b"]], {"padding": True, "padding_side": "left"}),
        ([DOCUMENTS, DOCUMENTS[::-1]], {"truncation": True, "max_length": 20}),
        ([DOCUMENTS], {"truncation": True, "max_length": 12, "stride": 3, "return_overflowing_tokens": True}),
        (
            [[text.split() for text in DOCUMENTS]],
            {"is_split_into_words": True, "return_offsets_mapping": True},
        ),
        ([DOCUMENTS], {"padding": "max_length", "max_length": 16, "return_special_tokens_mask": True}),
    ],
)
def test_offsets_and_word_ids_come_from_gputok(family, texts, options, no_original):
    assert small(family).call(*texts, **options)


def test_encodings_are_a_list_of_real_ones():
    twins = small("bert")
    expected = [row.offsets for row in twins.plain(DOCUMENTS).encodings]
    sums = functools.partial(operator.add, []), functools.partial(operator.mul, 1)
    for use in (list, *sums, copy.copy, lambda rows: rows.copy(), lambda rows: [*reversed(rows)][::-1]):
        encodings = on_gputok(twins, DOCUMENTS).encodings
        assert isinstance(encodings, list) and [row.offsets for row in use(encodings)] == expected
    merged = tokenizers.Encoding.merge(on_gputok(twins, DOCUMENTS).encodings, growing_offsets=False)
    assert merged.offsets == [span for row in expected for span in row]
    batch = on_gputok(twins, DOCUMENTS)
    batch[1].truncate(2), batch.encodings.pop(0)
    assert batch.word_ids(0) == [None, 0]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda batch: pickle.loads(pickle.dumps(batch))])
def test_a_result_can_be_copied(clone):
    twins = small("bert")
    assert details(clone(on_gputok(twins, DOCUMENTS))) == details(twins.plain(DOCUMENTS))
    assert type(on_gputok(twins, DOCUMENTS)[2:4]) is list


@pytest.mark.parametrize("top", [0, 1000, 1 << 40])
def test_lists_hold_a_reference_for_each_of_their_ints(top):
    values = np.array([top, -1, top, 0])
    rows = int_rows(values, [(0, 3), (3, 3), (3, 4)])
    assert repr(rows) == repr([[top, None, top], [], [0]]) and int_rows(values[:0], [(0, 0)]) == [[]]
    if top == 1000:
        before = sys.getrefcount(rows[0][0])
        more = int_rows(values, [(0, 3)])
        during = sys.getrefcount(rows[0][0])
        del more
        after = sys.getrefcount(rows[0][0])
        assert (during, after) == (before + 2, before)


def test_tensors_own_their_memory():
    twins, options = small("bert"), {"padding": True, "return_tensors": "pt", "return_offsets_mapping": True}
    first = on_gputok(twins, DOCUMENTS, return_length=True, **options)
    before = {name: tensor.tolist() for name, tensor in first.items()}
    on_gputok(twins, DOCUMENTS[::-1], **options)
    for name, tensor in first.items():
        assert tensor.resize_(2 * len(tensor), *tensor.shape[1:])[: len(DOCUMENTS)].tolist() == before[name]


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
    assert not twins.call(["a " * 5000 + fault], truncation=True, max_length=4)


@pytest.mark.parametrize("texts", [DOCUMENTS, DOCUMENTS[0] * 2], ids=["on gputok", "short"])
def test_the_warning_about_a_long_row(texts, monkeypatch):
    warnings, twins = [], small("gpt2")
    monkeypatch.setattr(transformers.tokenization_utils_base.logger, "warning", warnings.append)
    twins.change(lambda t: setattr(t, "model_max_length", 2))
    assert twins.call(texts) == (texts is DOCUMENTS)
    assert len(warnings) == 2 and warnings[0] == warnings[1]


def test_threads_share_a_tokenizer():
    twins = small("bert")
    batches = [DOCUMENTS[start:] for start in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda texts: details(twins.fast(texts)), batches))
    assert found == [details(twins.plain(texts)) for texts in batches]
    assert twins.accelerated_calls() == len(batches)
