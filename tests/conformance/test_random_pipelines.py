"""Draws pipelines at random, trains them with the references, and compares."""

import itertools
import json
import random

import pytest
import sentencepiece
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from gputok import Tokenizer
from tests import trained
from tests.helpers import assert_like_sentencepiece, assert_like_tokenizers, assert_rows, on, twin_of
from tests.texts import TRICKY, odd_texts, seeds, sentences

BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
PATTERNS = [r"\s+", r"\d{1,3}", r" ?\p{L}+|\p{N}", r"[aeiou]", r" {2,}", r"\w+(?= )", r"\p{P}|\s+(?!\S)"]
ADDED = ["<x>", "[MASK]", "the", "  ", "\n", "é", "World", " of", "ab", "aba", "你好"]


def flip(rng):
    return rng.random() < 0.5


def some_pattern(rng):
    return Regex(rng.choice(PATTERNS)) if flip(rng) else rng.choice([" ", "e", "th", "aa", "▁"])


def normalizer(rng):
    n = normalizers
    makers = [
        *(n.NFC, n.NFD, n.NFKC, n.NFKD, n.Lowercase, n.StripAccents, n.Nmt, n.ByteLevel),
        lambda: n.Strip(flip(rng), flip(rng)),
        lambda: n.Prepend(rng.choice(["▁", "a b"])),
        lambda: n.Replace(some_pattern(rng), rng.choice(["", " ", "▁", "xyz"])),
        lambda: n.BertNormalizer(flip(rng), flip(rng), rng.choice([None, True, False]), flip(rng)),
        lambda: n.Precompiled(trained.charsmap()),
    ]
    return n.Sequence([rng.choice(makers)() for _ in range(rng.randint(0, 3))])


def pre_tokenizer(rng):
    p = pre_tokenizers
    makers = [
        *(p.Whitespace, p.WhitespaceSplit, p.BertPreTokenizer, p.UnicodeScripts),
        lambda: p.ByteLevel(add_prefix_space=flip(rng), use_regex=flip(rng)),
        lambda: p.Metaspace(prepend_scheme=rng.choice(["always", "first", "never"]), split=flip(rng)),
        lambda: p.Digits(flip(rng)),
        lambda: p.Punctuation(rng.choice(BEHAVIORS)),
        lambda: p.CharDelimiterSplit(rng.choice(" e")),
        lambda: p.FixedLength(rng.randint(1, 7)),
        lambda: p.Split(some_pattern(rng), rng.choice(BEHAVIORS), flip(rng)),
    ]
    return p.Sequence([rng.choice(makers)() for _ in range(rng.randint(0, 3))])


def decoder(rng):
    d = decoders
    makers = [
        *(d.ByteLevel, d.ByteFallback, d.Fuse, d.BPEDecoder),
        lambda: d.WordPiece(cleanup=flip(rng)),
        lambda: d.Metaspace(prepend_scheme=rng.choice(["always", "never"])),
        lambda: d.Replace(some_pattern(rng), rng.choice(["", " ", "_"])),
        lambda: d.Strip(rng.choice(" ▁a"), rng.randint(0, 2), 0),
        lambda: d.CTC("<unk>", rng.choice("|e"), flip(rng)),
    ]
    return (
        d.Sequence([rng.choice(makers)() for _ in range(rng.randint(0, 3))]) if rng.random() < 0.9 else None
    )


def model_and_trainer(rng):
    common = {"vocab_size": 350, "special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    kind = rng.choice(["bpe", "bpe", "bpe", "wordpiece", "wordlevel", "unigram"])
    if kind == "wordpiece":
        return models.WordPiece(
            unk_token="<unk>", max_input_chars_per_word=rng.choice([6, 100])
        ), trainers.WordPieceTrainer(**common)
    if kind == "wordlevel":
        return models.WordLevel(unk_token="<unk>"), trainers.WordLevelTrainer(**common)
    if kind == "unigram":
        return models.Unigram(), trainers.UnigramTrainer(unk_token="<unk>", **common)
    affixes = rng.choice([{}, {}, {}, {"continuing_subword_prefix": "##"}, {"end_of_word_suffix": "</w>"}])
    unknown = rng.choice([{}, {"unk_token": "<unk>", "fuse_unk": flip(rng)}])
    alphabet = pre_tokenizers.ByteLevel.alphabet() if flip(rng) else []
    common["vocab_size"] += len(alphabet)
    return models.BPE(ignore_merges=flip(rng), **unknown), trainers.BpeTrainer(
        initial_alphabet=alphabet, **affixes, **common
    )


def with_byte_fallback(reference, rng):
    """All of the byte tokens, or only some."""
    root = json.loads(reference.to_str())
    model, tokens = (root["model"], [f"<0x{byte:02X}>" for byte in range(rng.choice([256, 256, 0xE0]))])
    if model["type"] == "Unigram":
        model["vocab"] += [[token, -5.0] for token in tokens]
    elif (
        model["type"] == "BPE" and not model["continuing_subword_prefix"] and not model["end_of_word_suffix"]
    ):
        model["vocab"] |= {token: len(model["vocab"]) + k for k, token in enumerate(tokens)}
    else:
        return reference
    model["byte_fallback"] = True
    return tokenizers.Tokenizer.from_str(json.dumps(root))


def draw_pipeline(seed):
    rng = random.Random(seed)
    parts = {"normalizer": normalizer(rng), "pre_tokenizer": pre_tokenizer(rng), "decoder": decoder(rng)}
    reference = trained.train(*model_and_trainer(rng), sentences(120, seed), **parts)
    reference = with_byte_fallback(reference, rng) if flip(rng) else reference
    reference.post_processor = rng.choice(
        [
            None,
            processors.ByteLevel(trim_offsets=True, add_prefix_space=flip(rng)),
            processors.RobertaProcessing(("</s>", 2), ("<s>", 1), flip(rng), flip(rng)),
            processors.TemplateProcessing("<s> <s> $A </s>", "$B </s> $A:1", [("<s>", 1), ("</s>", 2)]),
        ]
    )
    matched = set()
    for content in rng.sample(ADDED, rng.randint(0, 4)):
        flags = {
            name: rng.random() < 0.3 for name in ("single_word", "lstrip", "rstrip", "normalized", "special")
        }
        text = reference.normalizer.normalize_str(content) if flags["normalized"] else content
        if text and text not in matched:  # Otherwise the reference's result varies from run to run.
            matched.add(text)
            flags["lstrip"] &= bool(text.strip())  # The reference can panic on these.
            reference.add_tokens([AddedToken(content, **flags)])
    return reference


@pytest.mark.parametrize("seed", seeds(60))
def test_tokenizers(seed, backend):
    reference, tok = twin_of(draw_pipeline(seed), backend)
    texts = odd_texts(80, seed, ADDED) + sentences(10, seed + 1) + TRICKY[seed % 4 :: 4]
    assert_like_tokenizers(tok, reference, texts)
    reference.encode_special_tokens = True
    expected = [encoding.ids for encoding in reference.encode_batch(texts)]
    assert_rows(texts, tok.encode_batch(texts, split_special_tokens=True).tolist(), expected)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("trims", [False, True])
@pytest.mark.parametrize(
    "parts",
    [
        {"normalizer": normalizers.Replace("~", "")},
        {"normalizer": normalizers.Replace(" ", "▁")},
        {"normalizer": normalizers.BertNormalizer(clean_text=False)},
        {"pre_tokenizer": pre_tokenizers.WhitespaceSplit()},
        {"pre_tokenizer": pre_tokenizers.Metaspace()},
    ],
)
def test_offsets_of_added_tokens_whose_spaces_overlap(parts, trims, late, backend):
    reference = tokenizers.Tokenizer(models.WordLevel({"<unk>": 0}, "<unk>"))
    for name, part in parts.items():
        setattr(reference, name, part)
    reference.post_processor = processors.ByteLevel(trim_offsets=trims)
    reference.add_tokens(
        [
            AddedToken("x", rstrip=True, normalized=late),
            AddedToken("\n", rstrip=True, normalized=late),
            AddedToken("  ", normalized=late),
            AddedToken(" o", lstrip=True, rstrip=True, normalized=late),
            AddedToken("你", lstrip=True, normalized=True),
        ]
    )
    texts = ["".join(chars) for chars in itertools.product("x\n o~你", repeat=4)] + ["\n     ", " o o o"]
    reference, tok = twin_of(reference, backend)
    assert_like_tokenizers(tok, reference, [text for text in texts if encodes(reference, text)])


def encodes(reference, text):
    try:
        return reference.encode(text) is not None
    except BaseException:  # It panics where a token lies within the spaces that another took.
        return False


@pytest.mark.parametrize("seed", seeds(60))
def test_cutting_long_rows_and_stopping_early_change_nothing(seed):
    reference, tok = twin_of(draw_pipeline(seed), chunk=100)
    parts = sentences(40, seed) + odd_texts(20, seed, ADDED)
    texts = [" ".join(random.Random(k).sample(parts, 25)) for k in range(6)]
    expected = [encoding.ids for encoding in reference.encode_batch(texts)]
    assert_rows(texts, tok.encode_batch(texts).tolist(), expected)
    for side, length in (("right", 9), ("left", 9), ("right", 40), ("left", 40)):
        reference.enable_truncation(length, direction=side)
        expected = [encoding.ids for encoding in reference.encode_batch(texts)]
        assert_rows(
            texts, tok.encode_batch(texts, max_length=length, truncation_side=side).tolist(), expected
        )


def draw_sentencepiece(seed):
    rng = random.Random(seed)
    kind = rng.choice(["bpe", "bpe", "unigram", "unigram", "word", "char"])
    options = {
        name: flip(rng)
        for name in (
            "byte_fallback",
            "add_dummy_prefix",
            "remove_extra_whitespaces",
            "split_digits",
            "allow_whitespace_only_pieces",
        )
    }
    options |= {
        "split_by_whitespace": kind == "word" or rng.random() < 0.8,
        "treat_whitespace_as_suffix": rng.random() < 0.2,
    }
    data = trained.sentencepiece_model(
        kind,
        sentences(200, seed),
        normalization_rule_name=rng.choice(["identity", "nmt_nfkc", "nfkc_cf"]),
        user_defined_symbols=rng.sample(["<x>", "Ａ", "ab", "aba", "▁▁", "World", "\n"], rng.randint(0, 3)),
        control_symbols=rng.sample(["[MASK]", "|"], rng.randint(0, 2)),
        character_coverage=rng.choice([0.98, 1.0]),
        **options,
    )
    proto = trained.proto_of(data)
    ordinary = [piece for piece in proto.pieces if piece.type == piece.NORMAL]
    for piece in rng.sample(ordinary, rng.choice([0, 0, 12])):
        piece.type = piece.UNUSED
    for piece in ordinary if rng.random() < 0.3 else ():  # Makes many ties.
        piece.score = round(piece.score / 3) * 3.1
    return proto.SerializeToString()


@pytest.mark.parametrize("seed", seeds(50))
def test_sentencepiece(seed, backend):
    data = draw_sentencepiece(seed)
    reference, tok = (
        sentencepiece.SentencePieceProcessor(model_proto=data),
        on(backend, Tokenizer.from_bytes(data, "cpu"), chunk=2000),
    )
    texts = (
        odd_texts(100, seed, ADDED)
        + TRICKY[seed % 4 :: 4]
        + [" ".join(sentences(60, seed) + odd_texts(9, seed))]
    )
    assert_like_sentencepiece(tok, reference, texts)
    assert_rows(
        texts, tok.encode_batch(texts, max_length=7).tolist(), [ids[:7] for ids in reference.encode(texts)]
    )
    rng = random.Random(seed)
    rows = [rng.choices(range(len(tok)), k=rng.randint(0, 6)) for _ in range(300)]
    assert_rows(rows, tok.batch_decode(rows), [reference.decode(row) for row in rows], "decoded texts")
