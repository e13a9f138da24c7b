"""Trains the reference beside gputok."""

import json
from collections import Counter
from itertools import pairwise

import tokenizers


def saved(tok):
    return json.loads(tok._source.data)


def like_with(model=None, **parts):
    """A BPE tokenizer of the reference's with these parts, and nothing learnt."""
    like = tokenizers.Tokenizer(model or tokenizers.models.BPE())
    for name, part in parts.items():
        setattr(like, name, part)
    return like


def reference_trained(root, texts, vocab_size, **options):
    """`BpeTrainer` with this tokenizer.json's pipeline and, by default, its added and byte tokens."""
    model = root["model"] | {"vocab": {}, "merges": []}
    reference = tokenizers.Tokenizer.from_str(json.dumps(root | {"model": model, "added_tokens": []}))
    is_byte_level = "ByteLevel" in json.dumps([root["normalizer"], root["pre_tokenizer"]])
    defaults = {
        "special_tokens": [
            *(token["content"] for token in root["added_tokens"] if token["special"]),
            *(f"<0x{byte:02X}>" for byte in range(256) if model.get("byte_fallback") and not is_byte_level),
            *(token["content"] for token in root["added_tokens"] if not token["special"]),
        ],
        "initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet() if is_byte_level else [],
        **{
            name: model[name]
            for name in ("continuing_subword_prefix", "end_of_word_suffix")
            if model.get(name)
        },
    }
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=vocab_size, show_progress=False, **defaults | options)
    reference.train_from_iterator(texts, trainer)
    return json.loads(reference.to_str())["model"]


def assert_same_model(tok, expected, case=""):
    found = saved(tok)["model"]
    assert found["merges"] == expected["merges"], case
    assert found["vocab"] == expected["vocab"], case


def naive_merges(words, vocab, size):
    """BPE as the textbooks give it, from lists of tokens and on from `vocab`. For what has no reference."""
    ids, merges = dict(vocab), []
    while len(ids) < size:
        counts = Counter(pair for word in words for pair in pairwise(word))
        if not counts:
            break
        left, right = min(counts, key=lambda pair: (-counts[pair], ids[pair[0]], ids[pair[1]]))
        merges.append([left, right])
        ids.setdefault(merged := left + right.removeprefix("##"), len(ids))
        for word in words:
            for at in range(len(word) - 1):
                if word[at : at + 2] == [left, right]:
                    word[at : at + 2] = [merged]
    return merges
