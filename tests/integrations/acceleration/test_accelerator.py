"""Seeded random sequences of calls and changes give what they give on an untouched tokenizer."""

import copy
import gzip
import random

import numpy as np
import pytest
import torch
import transformers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from tests import trained
from tests.integrations.acceleration.twins import Twins, small
from tests.texts import ALL_TRICKY, EFFORT, TRICKY, odd_texts, seeds, sentences

pytestmark = pytest.mark.filterwarnings("ignore:`max_length` is ignored")

NEW_TOKENS = ["<x>", "the", "Hello", " of", "New York", "é", "<|tool|>"]
SHORT_TRICKY = [text for text in TRICKY if len(text) < 300]
NOT_TEXT = [None, 7, b"bytes", ["a", "b", "c"], *sorted(set(ALL_TRICKY) - set(TRICKY))[:2]]
# Each option's chance of being passed, and its values.
OPTIONS = {
    "add_special_tokens": (0.2, [False, True]),
    "padding": (0.5, [True, True, "longest", "max_length", False]),
    "truncation": (0.4, [True, True, True, "only_first", "only_second", False]),
    "max_length": (0.5, [0, 2, 3, 8, 16, 16, 40, 40, 128, np.int64(24)]),
    "stride": (0.1, [1, 4]),
    "pad_to_multiple_of": (0.1, [1, 8]),
    "padding_side": (0.15, ["left", "right"]),
    "return_tensors": (0.35, ["pt", "pt", "np", transformers.TensorType.PYTORCH]),
    "return_token_type_ids": (0.3, [True, False]),
    "return_attention_mask": (0.2, [True, False]),
    "return_overflowing_tokens": (0.15, [True]),
    "return_special_tokens_mask": (0.2, [True]),
    "return_offsets_mapping": (0.25, [True]),
    "return_length": (0.15, [True]),
    "split_special_tokens": (0.15, [True, False]),
    "no_such_option": (0.02, [1]),
}


@pytest.fixture(autouse=True)
def small_batches_run_on_gputok(monkeypatch):
    """Otherwise most would be left to the original, which is quicker for them."""
    package = "gputok.integrations.acceleration"
    monkeypatch.setattr(f"{package}.accelerator.LEAST_SIZE", 300)
    monkeypatch.setattr(f"{package}.tracker._SNAPSHOT_COST_PER_ADDED_TOKEN", 0)
    monkeypatch.setattr(f"{package}.tracker._COMPONENT_BYTES_PER_CHARACTER", 1 << 30)


def draw_texts(rng, tokenizer, count):
    extra = [*NEW_TOKENS, *sorted(tokenizer.all_special_tokens)[:8]]
    seed = rng.randrange(1 << 30)
    pool = [*odd_texts(count, seed, extra), *sentences(count, seed), *rng.sample(SHORT_TRICKY, 4)]
    return rng.sample(pool, count)


def draw_call(rng, tokenizer, rows):
    count = rng.choice([rows] * 6 + [0, 1, 2])
    texts, pairs = draw_texts(rng, tokenizer, count), draw_texts(rng, tokenizer, count)
    if texts and rng.random() < 0.05:
        texts[-1] = rng.choice(NOT_TEXT)
    options = {name: rng.choice(values) for name, (odds, values) in OPTIONS.items() if rng.random() < odds}
    if "return_tensors" in options and rng.random() < 0.8:
        options["padding"] = True
    one, other = " ".join(map(str, texts)), " ".join(pairs)
    chats = [
        [{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in zip(texts, pairs)
    ]
    shape = {name: options[name] for name in options.keys() & {"padding", "truncation", "return_tensors"}}
    calls = {
        "texts": lambda t: t(texts, **options),
        "a tuple": lambda t: t(tuple(texts), **options),
        "pairs": lambda t: t(texts, pairs, **options),
        "a list of pairs": lambda t: t(list(zip(texts, pairs)), **options),
        "one text": lambda t: t(one, **options),
        "one pair": lambda t: t(one, other, **options),
        "targets": lambda t: t(texts, text_target=pairs, **options),
        "words": lambda t: t([text.split() for text in pairs], is_split_into_words=True, **options),
        "encode": lambda t: t.encode(one, **options),
        "tokenize": lambda t: t.tokenize(one),
        "chats": lambda t: t.apply_chat_template(chats, **shape),
    }
    name = rng.choice([*calls, "texts", "texts", "texts", "pairs"])
    return f"{name} with {options}", calls[name]


def draw_decoding(rng, tokenizer, rows):
    size, special = len(tokenizer), sorted(tokenizer.added_tokens_decoder)
    pool = [*rng.choices(range(size), k=200), *rng.choices(special, k=20), *special[-3:], size + 5]
    pool += tokenizer.backend_tokenizer.encode("I do n't , he 's here . 你好").ids[:20]
    ids = [rng.choices(pool, k=60) for _ in range(rows)]
    if rng.random() < 0.1:
        ids[-1][0] = rng.choice([-100, 1 << 40, 0.5])
    ids = rng.choice([list, list, torch.tensor, np.array, lambda rows: [*map(np.array, rows), []]])(ids)
    names = "skip_special_tokens", "clean_up_tokenization_spaces"
    options = {name: rng.random() < 0.5 for name in names if rng.random() < 0.7}
    method = rng.choice(["batch_decode", "decode"])
    return f"{method} with {options}", lambda t: getattr(t, method)(ids, **options)


def edit_in_place(component, name, value):
    if hasattr(component, name):
        setattr(component, name, value)


def draw_setting(rng):
    """A change that needs no new tables."""
    name, values = rng.choice(
        [
            ("padding_side", ["left", "right"]),
            ("truncation_side", ["left", "right"]),
            ("split_special_tokens", [True, False]),
            ("model_max_length", [12, 64]),
            ("pad_token_id", [1, 4]),
            ("clean_up_tokenization_spaces", [True, False]),
            ("model_input_names", [["input_ids"], ["input_ids", "token_type_ids", "attention_mask"]]),
        ]
    )
    value = rng.choice(values)
    return f"{name} = {value}", lambda t: setattr(t, name, value)


def draw_edit(rng):
    """A change of the backend."""
    flag, token = rng.random() < 0.5, rng.choice(NEW_TOKENS)
    flags = {name: rng.random() < 0.3 for name in ("single_word", "lstrip", "rstrip", "normalized")}
    part, component = rng.choice(
        [
            ("normalizer", None),
            ("normalizer", normalizers.Lowercase()),
            ("normalizer", normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex("o+"), "0")])),
            ("pre_tokenizer", pre_tokenizers.Whitespace()),
            ("pre_tokenizer", pre_tokenizers.Metaspace(prepend_scheme="first")),
            ("post_processor", None),
            ("post_processor", processors.TemplateProcessing("$A:1 e:2", "e $B $A:1", [("e", 2)])),
            ("decoder", None),
            ("decoder", decoders.WordPiece()),
        ]
    )
    holder, field = rng.choice(
        [
            ("normalizer", "lowercase"),
            ("pre_tokenizer", "add_prefix_space"),
            ("post_processor", "trim_offsets"),
            ("decoder", "cleanup"),
            ("model", "ignore_merges"),
        ]
    )
    edits = {
        f"add_bos_token = {flag}": lambda t: setattr(t, "add_bos_token", flag),
        f"add_eos_token = {flag}": lambda t: setattr(t, "add_eos_token", flag),
        f"add {token!r}, special: {flag}": lambda t: t.add_tokens([token], special_tokens=flag),
        f"add {token!r} with {flags}": lambda t: t.backend_tokenizer.add_tokens([AddedToken(token, **flags)]),
        "add a pad token": lambda t: t.add_special_tokens({"pad_token": "<|pad|>"}),
        f"{part} = {component}": lambda t: setattr(t.backend_tokenizer, part, copy.deepcopy(component)),
        f"{holder}.{field} = {flag}": lambda t: edit_in_place(
            getattr(t.backend_tokenizer, holder), field, flag
        ),
    }
    return rng.choice(list(edits.items()))


def run_sequence(twins, seed, steps, edits, rows=30):
    """Returns how many of the steps ran on gputok."""
    rng, history, accelerated = random.Random(seed), [], 0
    edit_at = rng.sample(range(steps // 4, steps - 3), edits)
    for step in range(steps):
        if step in edit_at or rng.random() < 0.15:
            label, action = draw_edit(rng) if step in edit_at else draw_setting(rng)
            history.append(label)
        else:
            label, action = (draw_decoding if rng.random() < 0.15 else draw_call)(rng, twins.plain, rows)
        label = f"Seed {seed}, step {step}: {label}, after {history}"
        accelerated += twins.compare(action, label, with_details=rng.random() < 0.3)
    return accelerated


@pytest.mark.parametrize("family", ["gpt2", "roberta", "bert", "t5", "llama"])
def test_small_tokenizers(family):
    counts = [run_sequence(small(family), seed, steps=50, edits=4) for seed in seeds(2)]
    assert sum(counts) >= 10 * len(counts)


def check_published(name_or_folder):
    def load():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name_or_folder)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.chat_template = tokenizer.chat_template or trained.CHAT_TEMPLATE
        tokenizer.model_max_length = min(tokenizer.model_max_length, 512)
        return tokenizer

    for seed in seeds(1):
        twins = Twins(load)
        is_quick_to_build = len(twins.plain) < 100_000  # An edit of the others takes many seconds.
        edits = 3 if EFFORT > 1 else int(is_quick_to_build)
        assert run_sequence(twins, seed, steps=30, edits=edits) >= 4


@pytest.mark.parametrize(
    "name",
    ["bert-base-uncased", "roberta-base", "t5-small", "gpt2", "qwen3", "gemma3", "SmolLM2-135M-Instruct"],
)
def test_published_tokenizers(name, data, tmp_path):
    for path in (data / "tokenizers" / name).iterdir():
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        (tmp_path / path.name.removesuffix(".gz")).write_bytes(content)
    check_published(tmp_path)


@pytest.mark.parametrize("name", ["FacebookAI/xlm-roberta-base", "openai/whisper-tiny"])
def test_hub_tokenizers(name, hub):
    check_published(name)
