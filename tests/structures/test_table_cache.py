import dataclasses
import pickle

import pytest

from gputok import Tokenizer
from gputok.compile import lowering, pipeline
from gputok.errors import InvalidValueError
from gputok.formats.hf_json import TokenizerJson
from gputok.formats.sentencepiece_model import SentencePiece
from gputok.runtime import cache
from gputok.structures import table_cache
from tests import trained
from tests.texts import TRICKY


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Even small tokenizers' tables are kept, in a new folder. Kernels stay where they are."""
    usual = cache.Entry.path.fget
    moved = property(lambda entry: tmp_path / usual(entry).name if entry.kind == "tables" else usual(entry))
    monkeypatch.setattr(cache.Entry, "path", moved)
    monkeypatch.setattr(table_cache, "SMALLEST_SOURCE", 0)
    return tmp_path


def forbid_building(monkeypatch):
    for owner, name in (
        (TokenizerJson, "read"),
        (SentencePiece, "read"),
        (pipeline, "build_added"),
        (pipeline, "_build_model"),
        (lowering, "_lower"),
        (pipeline, "find_cuts"),
    ):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("It was built again."))


def results(tok):
    batch = tok(TRICKY, return_offsets_mapping=True, max_length=40)
    ids = tok.encode_batch(TRICKY).tolist()
    tables = {name: (tensor.dtype, tensor.shape) for name, tensor in tok.tables.items()}
    facts = (
        tok.get_vocab(),
        tok.model_details(),
        tok.unk_token_id,
        len(tok),
        tok._encoder.backend.pipeline.cuts,
    )
    return ids, batch.offset_mapping.tolist(), tok.batch_decode(ids), tables, facts


@pytest.mark.parametrize("family", trained.FAMILIES)
def test_a_second_load_builds_nothing_and_gives_the_same(family, monkeypatch):
    expected = results(first := trained.load(family))
    forbid_building(monkeypatch)
    assert results(trained.load(family)) == expected
    assert results(pickle.loads(pickle.dumps(first))) == expected


def test_encoding_needs_no_strings_of_the_vocabulary():
    expected = trained.load("bert", pad_token="[PAD]")(TRICKY).input_ids
    tok = trained.load("bert", pad_token="[PAD]")
    assert tok(TRICKY).input_ids.equal(expected) and tok.pad_token_id == trained.reference(
        "bert"
    ).token_to_id("[PAD]")
    spec = tok._vocabulary.spec
    assert "tokens" not in vars(spec) and "vocab" not in vars(spec.model)


def test_a_cached_tokenizer_can_be_edited_and_saved(tmp_path_factory):
    built, cached = (trained.load("gpt2").with_tokens(["fresh"]) for _ in range(2))
    cached.save_pretrained(saved := tmp_path_factory.mktemp("saved"))
    assert results(cached) == results(built) == results(Tokenizer.from_pretrained(saved, "cpu"))


def test_another_file_or_setting_has_other_tables():
    data = trained.source("gpt2")
    toks = [
        Tokenizer.from_bytes(data, "cpu"),
        Tokenizer.from_bytes(data, "cpu", add_prefix_space=True),
        Tokenizer.from_bytes(data.replace(b'"normalizer":null', b'"normalizer":{"type":"Lowercase"}'), "cpu"),
    ]
    assert [tok.decode(tok.encode("The")) for tok in toks] == ["The", " The", "the"]


def test_an_edited_spec_has_no_key():
    spec = trained.load("gpt2")._vocabulary.spec
    assert [table_cache.tables_of(spec, "number", lambda k=k: k) for k in (1, 2)] == [1, 1]
    assert table_cache.tables_of(dataclasses.replace(spec), "number", lambda: 3) == 3


def test_other_code_builds_again(folder, monkeypatch):
    trained.load("gpt2")
    monkeypatch.setattr(table_cache, "_builders", lambda: "edited")
    trained.load("gpt2")
    assert len(list(folder.glob("spec-*"))) == len(list(folder.glob("common-*"))) == 2


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-2000] + b"\x7f" * 2000]
)
def test_damage_costs_only_time(folder, damage, monkeypatch):
    expected = results(trained.load("llama"))
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert results(trained.load("llama")) == expected
    forbid_building(monkeypatch)
    assert results(trained.load("llama")) == expected


def test_a_folder_that_cannot_be_written(folder):
    expected = results(trained.load("bert"))
    for path in list(folder.iterdir()):  # A folder is in each file's way, even for root.
        path.unlink()
        path.mkdir()
    assert results(trained.load("bert")) == expected


def test_the_size_is_bounded(folder, monkeypatch):
    trained.load("gpt2").encode("Its kernels are loaded now.")
    monkeypatch.setenv("GPUTOK_CACHE", str(folder))
    monkeypatch.setenv("GPUTOK_CACHE_MB", "2")
    for spaces in range(1, 12):
        Tokenizer.from_bytes(trained.source("gpt2") + b" " * spaces, "cpu")
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 2e6
    assert 0 < len(list(folder.glob("spec-*"))) < 11


def test_it_can_be_turned_off(folder, monkeypatch):
    monkeypatch.setenv("GPUTOK_CACHE_MB", "0")
    trained.load("gpt2")
    assert not list(folder.iterdir())
    monkeypatch.setenv("GPUTOK_CACHE_MB", "1G")
    with pytest.raises(InvalidValueError, match="GPUTOK_CACHE_MB must be a whole number"):
        trained.load("gpt2")
