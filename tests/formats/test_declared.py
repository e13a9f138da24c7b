"""Config files drawn at random, against `AutoTokenizer`."""

import contextlib
import json
import pickle
import random

import pytest
from transformers import AutoTokenizer

from gputok import GputokError, Tokenizer
from gputok.formats.hf_json import FLAGS
from gputok.formats.settings import ROLES
from tests import trained
from tests.formats.test_fuzzed_files import mutated_json
from tests.helpers import assert_rows
from tests.texts import seeds

NAMES = ["<pad>", "<s>", "<mask>", "[MASK]", "<port>", "<a>", "<B>", "<c>", "<|endoftext|>", "the", "!"]
TEXTS = [text for name in NAMES for text in (f"a{name}b", f"in {name} it", f"{name.lower()} of")]
CLASSES = {
    "gpt2": ["PreTrainedTokenizerFast", "TokenizersBackend", "GPT2Tokenizer", "GPT2TokenizerFast", None],
    "roberta": ["PreTrainedTokenizerFast", "RobertaTokenizer", None],
    "bert": ["PreTrainedTokenizerFast", "BertTokenizer", "DistilBertTokenizerFast", None],
}


def flags(rng):
    return {name: rng.random() < 0.3 for name in ("lstrip", "rstrip", "single_word", "normalized")}


def draw_token(rng, **keys):
    content = rng.choice(NAMES)
    return content if rng.random() < 0.6 else {"content": content, **flags(rng), **keys}


def draw_folder(seed, folder):
    rng = random.Random(seed)
    family, typed = rng.choice(list(CLASSES)), {"__type": "AddedToken"}
    reference, name = trained.reference(family), rng.choice(CLASSES[family])
    # The classes build their template from these, which is not the business of this test.
    fixed = ("cls_token", "sep_token", "unk_token") if family != "gpt2" else ()
    roles = [role for role in ROLES if role not in fixed]
    config = {role: draw_token(rng, **typed) for role in rng.sample(roles, rng.randint(0, 3))}
    maybe = {
        "additional_special_tokens": [draw_token(rng, **typed) for _ in range(rng.randint(0, 3))],
        "extra_special_tokens": rng.choice([{}, {"audio_token": rng.choice(NAMES)}, rng.sample(NAMES, 2)]),
        "image_token": draw_token(rng, **typed),
        rng.choice(roles): None,
        "max_len": 77,
        "model_max_length": 99,
        "padding_side": "left",
        "add_bos_token": True,
    }
    config |= {key: value for key, value in maybe.items() if rng.random() < 0.3}
    files, size = {"tokenizer_config.json": config}, reference.get_vocab_size()
    if name:
        config["tokenizer_class"] = name
    else:
        files["config.json"] = {"model_type": family}
    new = [text for text in rng.sample(NAMES, 3) if reference.token_to_id(text) is None]
    if rng.random() < 0.4:
        own = {k: token.__getstate__() for k, token in reference.get_added_tokens_decoder().items()}
        own[4] |= flags(rng)
        config["added_tokens_decoder"] = own | {
            size + k: {"content": text, "special": rng.random() < 0.5, **flags(rng)}
            for k, text in enumerate(new)
        }
    elif rng.random() < 0.4:
        files["added_tokens.json"] = {text: size + k for k, text in enumerate(new)}
    if rng.random() < 0.4:
        files["special_tokens_map.json"] = specials = {role: draw_token(rng) for role in rng.sample(roles, 2)}
        if rng.random() < 0.5:
            specials["additional_special_tokens"] = rng.sample(NAMES, 2)
    if (name or "").startswith(("PreTrained", "Tokenizers")) or rng.random() < 0.7:
        if rng.random() < 0.2:
            reference.enable_padding(direction="left", pad_token=rng.choice(NAMES))
        reference.save(str(folder / "tokenizer.json"))
    else:
        reference.model.save(str(folder))
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    print(*(path.name for path in folder.iterdir()), files)
    return {key: rng.random() < 0.6 for key in ("add_bos_token", "add_eos_token") if rng.random() < 0.2}


def assert_like_transformers(ours, theirs, texts=TEXTS):
    assert ours.get_vocab() == theirs.get_vocab()
    assert_rows(texts, ours.encode_batch(texts).tolist(), theirs(texts).input_ids)
    added = {
        token.id: [getattr(token, flag) for flag in FLAGS] for token in ours._vocabulary.spec.added_tokens
    }
    assert added == {k: [getattr(t, flag) for flag in FLAGS] for k, t in theirs.added_tokens_decoder.items()}
    assert [getattr(ours, role) for role in ROLES] == [getattr(theirs, role) for role in ROLES]
    assert (ours.padding_side, ours.model_max_length or int(1e30)) == (
        theirs.padding_side,
        theirs.model_max_length,
    )


@pytest.mark.parametrize("seed", seeds(60))
def test_random_configs(seed, tmp_path):
    keywords = draw_folder(seed, tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path, **keywords)
    ours = Tokenizer.from_pretrained(tmp_path, "cpu", **keywords)
    assert_like_transformers(ours, theirs)

    ours.save_pretrained(tmp_path / "again")
    again, their_again = (kind.from_pretrained(tmp_path / "again") for kind in (Tokenizer, AutoTokenizer))
    assert (again.fingerprint, again._state[0].settings) == (ours.fingerprint, ours._state[0].settings)
    assert_like_transformers(again, their_again)
    assert type(their_again) is type(theirs)
    assert their_again.special_tokens_map.items() >= theirs.special_tokens_map.items()
    assert set(their_again.all_special_tokens) == set(theirs.all_special_tokens)


def test_new_tokens_are_numbered_in_transformers_order(tmp_path):
    config = {"additional_special_tokens": ["<port>"], "pad_token": "<filler>", "bos_token": "<begin>"}
    (tmp_path / "tokenizer.json").write_bytes(trained.source("gpt2"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tok, size = Tokenizer.from_pretrained(tmp_path), len(trained.load("gpt2"))
    assert tok.encode("<begin><filler><port>") == [size, size + 1, size + 2]
    assert tok.pad_token_id == size + 1


def test_a_role_from_the_class_makes_a_token_special(tmp_path):
    """Gemma 3's <mask> is such a token. Its fingerprint, which stored corpora hold, must not change."""
    reference = trained.reference("bert")
    reference.add_tokens(["<|endoftext|>"])
    reference.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    tok = Tokenizer.from_pretrained(tmp_path)
    plain, theirs = Tokenizer.from_file(tmp_path / "tokenizer.json"), AutoTokenizer.from_pretrained(tmp_path)
    tok.save_pretrained(tmp_path / "again")
    for twin in (tok, pickle.loads(pickle.dumps(tok)), Tokenizer.from_pretrained(tmp_path / "again")):
        assert twin.decode([twin.eos_token_id], True) == theirs.decode([theirs.eos_token_id], True) == ""
        assert twin.fingerprint == plain.fingerprint
        assert twin.with_tokens(["fresh"]).fingerprint == plain.with_tokens(["fresh"]).fingerprint


@pytest.mark.parametrize("seed", seeds(10))
def test_damaged_configs_load_or_raise_our_errors(seed, tmp_path):
    draw_folder(seed, tmp_path)
    rng, loaded = random.Random(seed), 0
    names = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json"
    for path in (tmp_path / name for name in names if (tmp_path / name).exists()):
        whole = path.read_bytes()
        for damaged in [mutated_json(whole, rng) for _ in range(8 * (whole != b"{}"))] + [whole]:
            path.write_bytes(damaged)
            with contextlib.suppress(GputokError):
                Tokenizer.from_pretrained(tmp_path, "cpu").save_pretrained(tmp_path / "again")
                loaded += 1
    assert loaded
