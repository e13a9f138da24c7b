"""Later changes take effect, however they are made."""

import json

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

import gputok
from gputok.integrations.acceleration import snapshot
from tests.integrations.acceleration.twins import DOCUMENTS, small

TEXTS = [*DOCUMENTS, "Hello <x> World, and hello É </s> [SEP]"]


def set_part(name, make):
    return lambda tokenizer: setattr(tokenizer.backend_tokenizer, name, make(tokenizer.backend_tokenizer))


def with_fewer_merges(backend):
    """The same vocabulary, so that only the model's identity shows the change."""
    model = json.loads(backend.to_str())["model"]
    return models.BPE(model["vocab"], list(map(tuple, model["merges"][:50])))


def retrain(tokenizer):
    trainer = trainers.BpeTrainer(
        vocab_size=300, show_progress=False, special_tokens=["<s>", "<pad>", "</s>"]
    )
    tokenizer.backend_tokenizer.train_from_iterator(TEXTS[::2], trainer)


def replace_backend(tokenizer):
    tokenizer._tokenizer = tokenizers.Tokenizer(with_fewer_merges(tokenizer.backend_tokenizer))


CHANGES = {
    "add_bos_token": lambda t: setattr(t, "add_bos_token", True),
    "split_special_tokens": lambda t: setattr(t, "split_special_tokens", True),
    "add_tokens": lambda t: t.add_tokens(["<x>"]),
    "the backend's add_tokens": lambda t: t.backend_tokenizer.add_tokens(["<x>"]),
    "a known token": lambda t: tokenizers.Tokenizer.add_tokens(t.backend_tokenizer, ["e"]),
    "a token's flags": lambda t: t.add_tokens([AddedToken("</s>", lstrip=True, special=True)]),
    "a new normalizer": set_part("normalizer", lambda _: normalizers.Lowercase()),
    "a new model": set_part("model", with_fewer_merges),
    "an edited pre-tokenizer": lambda t: setattr(t.backend_tokenizer.pre_tokenizer, "add_prefix_space", True),
    "a new backend": replace_backend,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_on_gputok(name):
    twins = small("gpt2")
    before = twins.fast(TEXTS).input_ids
    twins.change(CHANGES[name])
    assert twins.call(TEXTS)
    assert twins.fast(TEXTS).input_ids != before


@pytest.mark.parametrize("name", ["add_tokens", "a token's flags", "a known token", "a new backend"])
def test_many_added_tokens_are_read_only_after_a_change(name, monkeypatch):
    monkeypatch.setattr(snapshot, "MANY_ADDED_TOKENS", 1)
    twins = small("gpt2")
    backend, before = twins.fast.backend_tokenizer, twins.fast(TEXTS).input_ids
    assert snapshot.take_snapshot(backend).added_tokens is snapshot.take_snapshot(backend).added_tokens
    twins.change(CHANGES[name])
    assert twins.call(TEXTS) and twins.fast(TEXTS).input_ids != before


def test_training_in_place():
    twins = small("gpt2")
    before = twins.fast(TEXTS).input_ids
    retrain(twins.fast)
    expected = [row.ids for row in twins.fast.backend_tokenizer.encode_batch(TEXTS)]
    assert twins.fast(TEXTS).input_ids == expected != before


def test_edits_through_references_that_were_taken_earlier():
    twins = small("bert")
    parts = [(t.backend_tokenizer.normalizer, t.backend_tokenizer.model) for t in (twins.plain, twins.fast)]
    assert twins.call(TEXTS)
    for normalizer, _ in parts:
        normalizer.lowercase = False
    assert twins.call(TEXTS)
    for _, model in parts:
        model.max_input_chars_per_word = 3
    assert twins.call(TEXTS)


def test_a_normalizer_that_is_edited_after_tokens_were_added():
    twins = small("bert")
    twins.change(lambda t: t.add_tokens(["É"]))
    assert twins.call(TEXTS)
    twins.change(lambda t: setattr(t.backend_tokenizer.normalizer, "lowercase", False))
    assert not twins.call(TEXTS)


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize(
    "additions",
    [
        [{"special": True, "normalized": False}, {"special": False, "normalized": False}],
        [{"special": True, "normalized": True}, {"special": False, "normalized": True}],
        [{"special": False, "normalized": True}, {"special": True, "normalized": False}],
    ],
)
def test_a_token_that_is_added_twice_keeps_traces_that_the_backend_does_not_list(family, additions):
    twins = small(family)
    for flags in additions:
        twins.change(lambda t, flags=flags: t.add_tokens([AddedToken("Hello", **flags)]))
    ids = [[30, twins.plain.convert_tokens_to_ids("Hello")] * 30] * 30
    assert twins.call(TEXTS)
    for flag in (False, True):
        twins.call(TEXTS, split_special_tokens=flag)
        twins.compare(lambda t, flag=flag: t.batch_decode(ids, skip_special_tokens=flag))


def test_a_python_component_comes_and_goes(logged):
    class Untouched:
        def pre_tokenize(self, text):
            pass

    twins = small("gpt2")
    twins.change(set_part("pre_tokenizer", lambda _: pre_tokenizers.PreTokenizer.custom(Untouched())))
    assert not twins.call(TEXTS) and not twins.call(TEXTS)
    assert ["pre_tokenizer is written in Python" in line for line in logged()] == [True]
    twins.change(set_part("pre_tokenizer", lambda _: pre_tokenizers.ByteLevel()))
    assert twins.call(TEXTS)


def test_dropout_is_left_to_the_original():
    tokenizer = small("gpt2").fast
    tokenizer.backend_tokenizer.model.dropout = 1.0
    assert tokenizer(["the" * 500]).input_ids == [tokenizer.convert_tokens_to_ids(list("the" * 500))]
    assert gputok.acceleration_report(tokenizer).obstacle == "its model samples at random"
