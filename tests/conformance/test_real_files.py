"""Published tokenizers, on real corpora."""

import base64
import functools
import json
import random

import pytest
import sentencepiece
import tiktoken
import tokenizers
from tokenizers import Regex, pre_tokenizers

from benchmarks.data import CORPORA, corpus, long_runs, tokenizer_bytes
from gputok import Tokenizer
from tests.conftest import CUDA
from tests.helpers import assert_like_sentencepiece, assert_like_tokenizers, assert_rows, on, twin_of
from tests.texts import EFFORT, TRICKY, odd_texts

JSON_FILES = [
    *(
        f"{name}/tokenizer.json"
        for name in (
            "gpt2",
            "roberta-base",
            "SmolLM2-135M-Instruct",
            "ModernBERT-base",
            "mistral-v1",
            "deepseek-coder",
            "clip",
            "bert-base-uncased",
            "t5-small",
        )
    ),
    *(f"{name}/tokenizer.json.gz" for name in ("llama3", "superbpe-200k", "qwen3", "gemma3", "deepseek-v3")),
]
MODEL_FILES = [
    *(f"{name}/tokenizer.model" for name in ("llama2", "mistral-v3", "spm-test-ja", "litert-lm-test")),
    "t5-small/spiece.model",
]
RANK_FILES = ["cl100k_base/cl100k_base.tiktoken", "o200k_base/o200k_base.tiktoken", "llama3/tokenizer.model"]
VECTORS = {
    "gpt-2": "gpt2",
    "llama-bpe": "llama3",
    "llama-spm": "llama2",
    "bert-bge": "bert",
    "deepseek-coder": "deepseek-coder/tokenizer.json",
}
HUB_NAMES = [
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/xlm-roberta-base",
    "google/flan-t5-small",
    "openai/whisper-tiny",
    "facebook/bart-large-mnli",
    "sentence-transformers/all-mpnet-base-v2",
]


@functools.cache
def documents(data):
    """The whole corpora with GPUTOK_TEST_EFFORT above 1; otherwise their first quarters."""
    return [text for name in CORPORA for part in corpus(data, name)[: 1 + (EFFORT > 1)] for text in part]


def unchecked(backend, loaded):
    """Looking for races makes the simulator much slower. The tests on small tokenizers always do it."""
    return on(backend, loaded, check_races=EFFORT > 1)


def assert_details(backend, loaded, reference, texts):
    """Offsets, word ids, masks and decoding. The simulator takes a third, or all with more effort."""
    step = 3 if backend == "simulated" and EFFORT <= 1 else 1
    assert_like_tokenizers(unchecked(backend, loaded), reference, texts[::step])


def assert_ids(backend, loaded, texts, expected):
    """The simulator is slow, so it takes every so many rows, to make 300 kB; or all with more effort."""
    step = 1 + sum(map(len, texts)) // 300_000 if backend == "simulated" and EFFORT <= 1 else 1
    hard = len(hard_texts())  # These come last, and are all taken.
    taken = [*range(0, len(texts) - hard, step), *range(len(texts) - hard, len(texts))]
    rows = unchecked(backend, loaded).encode_batch([texts[k] for k in taken])
    assert_rows([texts[k] for k in taken], rows.tolist(), [expected[k] for k in taken])


def short_texts(data, specials=()):
    sample = [text[:600] for text in random.Random(0).sample(documents(data), 600)]
    return TRICKY + sample + odd_texts(400, extra=list(specials)[:20])


def hard_texts():
    return [prefix + text for text in long_runs(6000).values() for prefix in ("", "x ", " ")]


@pytest.fixture(params=["cpu simulated", CUDA])
def backends(request):
    """The first two share a test, since the reference takes longer than both."""
    return request.param.split()


@pytest.mark.parametrize("name", JSON_FILES)
def test_tokenizer_json(data, name, backends):
    content, texts = tokenizer_bytes(data, name), documents(data) + hard_texts()
    reference, loaded = (
        tokenizers.Tokenizer.from_str(content.decode()),
        Tokenizer.from_bytes(content, "cpu"),
    )
    expected = [encoding.ids for encoding in reference.encode_batch_fast(texts)]
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    assert loaded.get_vocab() == reference.get_vocab()
    for backend in backends:
        assert_ids(backend, loaded, texts, expected)
        assert_details(backend, loaded, reference, short_texts(data, added))


@pytest.mark.parametrize("name", MODEL_FILES)
def test_sentencepiece_model(data, name, backends):
    content = tokenizer_bytes(data, name)
    reference, loaded = (
        sentencepiece.SentencePieceProcessor(model_proto=content),
        Tokenizer.from_bytes(content, "cpu"),
    )
    texts = documents(data) + short_texts(data, map(reference.id_to_piece, range(0, 800, 41))) + hard_texts()
    expected = reference.encode(texts)
    for backend in backends:
        assert_ids(backend, loaded, texts, expected)
    assert_like_sentencepiece(loaded, reference, short_texts(data))


@pytest.mark.parametrize("name", RANK_FILES)
def test_rank_file(data, name, backends):
    path = data / "tokenizers" / name
    settings = json.loads(path.with_name("encoding.json").read_bytes())
    ranks = {
        base64.b64decode(token): int(rank) for token, rank in map(bytes.split, path.read_bytes().splitlines())
    }
    reference = tiktoken.Encoding(name, mergeable_ranks=ranks, **settings)
    loaded = Tokenizer.from_tiktoken(path, settings["pat_str"], settings["special_tokens"], "cpu")
    texts = documents(data) + short_texts(data, settings["special_tokens"]) + hard_texts()
    expected = list(map(reference.encode_ordinary, texts))
    for backend in backends:
        assert_ids(backend, loaded, texts, expected)
    assert loaded.batch_decode(expected) == texts


@pytest.mark.parametrize("name", VECTORS)
def test_llama_cpp_vectors(data, name, backend):
    stem = data / "vectors/llama.cpp" / f"ggml-vocab-{name}.gguf"
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        list(map(int, line.split())) for line in stem.with_suffix(".gguf.out").read_text().splitlines()
    ]
    tok = on(backend, Tokenizer.from_bytes(tokenizer_bytes(data, VECTORS[name]), "cpu"))
    assert_rows(texts, tok.encode_batch(texts, add_special_tokens=False).tolist(), expected)


@pytest.mark.parametrize(
    "name", ["qwen2", "qwen3.5", "tekken", "deepseek-v3", "digits-grouped-from-the-right"]
)
def test_patterns_of_other_families(data, name, backends):
    reference = tokenizers.Tokenizer.from_str(tokenizer_bytes(data, "gpt2").decode())
    splits = [
        pre_tokenizers.Split(Regex(p), "isolated")
        for p in json.loads((data / "patterns.json").read_bytes())[name]
    ]
    reference.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    (reference, loaded), texts = twin_of(reference), documents(data)[::3] + hard_texts()
    expected = [encoding.ids for encoding in reference.encode_batch_fast(texts)]
    for backend in backends:
        assert_ids(backend, loaded, texts, expected)
        assert_details(backend, loaded, reference, short_texts(data))


@pytest.mark.parametrize("name", HUB_NAMES)
def test_hub_tokenizer(hub, data, name, backends):
    from huggingface_hub import hf_hub_download

    loaded, reference = (
        Tokenizer.from_pretrained(name, "cpu"),
        tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")),
    )
    reference.no_padding()
    reference.no_truncation()
    for backend in backends:
        assert_details(
            backend, loaded, reference, short_texts(data, [loaded.unk_token, loaded.mask_token or "<s>"])
        )


@pytest.mark.parametrize(
    "name",
    ["gpt2", "roberta-base", "bert-base-uncased", "t5-small", "ModernBERT-base", "SmolLM2-135M-Instruct"],
)
def test_folders_give_the_settings_of_transformers(data, name):
    from transformers import AutoTokenizer

    tok, reference = (
        Tokenizer.from_pretrained(data / "tokenizers" / name, "cpu"),
        AutoTokenizer.from_pretrained(data / "tokenizers" / name),
    )
    for attribute in (
        *(f"{role}_token" for role in ("bos", "eos", "unk", "pad", "cls", "sep", "mask")),
        "padding_side",
        "model_max_length",
        "chat_template",
    ):
        assert getattr(tok, attribute) == getattr(reference, attribute), attribute
    assert set(tok("a")) == set(reference("a"))
