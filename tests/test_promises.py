"""What programs and stored data rely on. A line may be added to these files, but never changed."""

import inspect
import json
import pickle
from pathlib import Path

import typer

import gputok
from gputok import CorpusDataset, PackedLoader, Tokenizer
from gputok.cli import app
from gputok.collate.options import CALL_OPTIONS

FIXTURES = Path(__file__).with_name("fixtures")
TEXTS = [f"the word {number} of the people" for number in range(40)]


def parameters(function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return signature.replace(parameters=bare, return_annotation=signature.empty)


def public_interface():
    for name in gputok.__all__:
        value = getattr(gputok, name)
        yield name if isinstance(value, type) else f"{name}{parameters(value)}"
        for owner in (c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("gputok")):
            for member in vars(owner):
                if not member.startswith("_") or member in ("__init__", "__call__"):
                    found = getattr(value, member)
                    yield f"{name}.{member}{parameters(found) if callable(found) else ''}"
    yield from (f"option {name}={default!r}" for name, default in CALL_OPTIONS.items())
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"gputok {name} {'/'.join(p.opts + p.secondary_opts)}" for p in command.params)


def test_the_public_interface_is_pinned():
    assert sorted(set(public_interface())) == (FIXTURES / "interface.txt").read_text("utf-8").splitlines()


def test_format_1_opens():
    stored, expected = FIXTURES / "v1", json.loads((FIXTURES / "v1/expected.json").read_bytes())
    for kind, facts in expected["tokenizers"].items():
        for tok in (
            Tokenizer.from_pretrained(stored / kind, "cpu"),
            pickle.loads((stored / f"{kind}.pickle").read_bytes()),
        ):
            assert [
                tok.fingerprint,
                tok.encode(TEXTS[0] + " fresh"),
                tok.pad_token,
                tok.padding_side,
            ] == facts
    tok = Tokenizer.from_pretrained(stored / "sentencepiece", "cpu")
    assert [tok.decode(ids) for ids in CorpusDataset(stored / "corpus", verify=True)] == TEXTS
    loader = PackedLoader(TEXTS, tok, 2, 8)
    loader.load_state_dict(json.loads((stored / "loader.json").read_bytes()))
    assert next(iter(loader)).input_ids.tolist() == expected["next batch"]


def test_format_2_of_tokenizers_opens():
    stored = FIXTURES / "v2"
    for kind, facts in json.loads((stored / "tokenizers.json").read_bytes()).items():
        for tok in (
            Tokenizer.from_pretrained(stored / kind, "cpu"),
            pickle.loads((stored / f"{kind}.pickle").read_bytes()),
        ):
            assert [tok.fingerprint, tok.encode(TEXTS[0].title())] == facts
