"""What programs and stored data rely on.

`fixtures/interface.txt` is today's interface, so that a change to it shows in review. Each `fixtures/vN` was
written by the release that stored version N, and must never be written again.
"""

import inspect
import itertools
import json
import pickle
import re
from pathlib import Path

import pytest
import typer

import gputok
from gputok import CorpusDataset, PackedLoader, Tokenizer
from gputok.cli import app
from gputok.collate.options import CALL_OPTIONS
from gputok.formats import saved

FIXTURES = Path(__file__).with_name("fixtures")
TEXTS = [f"the word {number} of the people" for number in range(40)]
EDITS = {
    "tokens": lambda path: (
        Tokenizer.from_pretrained(path, "cpu").with_tokens(["é b"]).with_tokens("<n>", True)
    ),
    "template": lambda path: Tokenizer.from_pretrained(path, "cpu", add_bos_token=True, add_eos_token=True),
    "prefix space": lambda path: Tokenizer.from_pretrained(path, "cpu", add_prefix_space=False),
    "parts": lambda path: Tokenizer.from_pretrained(path, "cpu").with_pipeline(
        normalizer={"type": "NFD"}, post_processor=None, decoder={"type": "Fuse"}
    ),
}
EDITED = "v1/tokenizers", "v1/sentencepiece", "v1/tiktoken", "v2/tekken"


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


def test_a_call_of_the_last_release_still_binds():
    """Every name is still there. So is every parameter, in its place, and none that is required is new."""

    def parsed(lines):
        found = {}
        for line in lines:
            name, _, arguments = re.sub(r"^(option \w+)=.*", r"\1", line).partition("(")
            found[name] = re.findall(r"(?:^|, )(\*{0,2}\w*)(=?)", re.sub(r"=\(.*?\)", "=", arguments))
        return found

    def positional(found):
        return list(itertools.takewhile(lambda name: not name.startswith("*"), dict(found)))

    released, now = (
        parsed((FIXTURES / "v2/interface.txt").read_text("utf-8").splitlines()),
        parsed(public_interface()),
    )
    released["tokenize_corpus"][0] = ("source", "")  # The manual always passed it by position.
    assert released.keys() - now.keys() == set()
    for name, old in released.items():
        if name.startswith("DecodeStream") and name.endswith("__init__"):  # Only a tokenizer makes these.
            continue
        new, named = dict(now[name]), {key for key, _ in old if not key.startswith("*")}
        assert positional(now[name])[: len(positional(old))] == positional(old), name
        assert named <= new.keys() or any(key.startswith("**") for key in new), name
        assert {key for key, default in new.items() if not default and not key.startswith("*")} <= named, name


def stored(version, kind):
    """A saved folder and a pickle of one tokenizer."""
    path = FIXTURES / f"v{version}" / kind
    assert json.loads((path / "tokenizer_config.json").read_bytes())["gputok"]["version"] == version
    return Tokenizer.from_pretrained(path, "cpu"), pickle.loads(path.with_suffix(".pickle").read_bytes())


def with_copies(toks, folder):
    """Each, and each once more through today's formats."""
    for number, tok in enumerate(toks):
        tok.save_pretrained(folder / str(number))
        yield from (
            tok,
            pickle.loads(pickle.dumps(tok)),
            Tokenizer.from_pretrained(folder / str(number), "cpu"),
        )


@pytest.mark.parametrize("kind", ["tokenizers", "sentencepiece", "tiktoken"])
def test_tokenizers_of_version_1_open(kind, tmp_path):
    facts = json.loads((FIXTURES / "v1/expected.json").read_bytes())["tokenizers"][kind]
    for tok in with_copies(stored(1, kind), tmp_path):
        assert [tok.fingerprint, tok.encode(TEXTS[0] + " fresh"), tok.pad_token, tok.padding_side] == facts


@pytest.mark.parametrize(("version", "kind"), [(2, "tekken"), (2, "replaced"), (3, "kimi"), (3, "implied")])
def test_tokenizers_of_later_versions_open(version, kind, tmp_path):
    facts = json.loads((FIXTURES / f"v{version}/tokenizers.json").read_bytes())[kind]
    for tok in with_copies(stored(version, kind), tmp_path):
        assert [tok.fingerprint, tok.encode(TEXTS[0].title())] == facts
        if kind == "implied":
            assert tok.decode(tok.encode("<|endoftext|><think>"), skip_special_tokens=True) == "<think>"
            assert (tok.chat_control_tokens, tok.chat_template) == (["<think>"], "{{ messages[0].content }}")


def test_the_newest_version_has_fixtures():
    assert stored(saved.VERSION, "implied")


def test_a_pickle_with_a_function_opens():
    tok = pickle.loads((FIXTURES / "v2/function.pickle").read_bytes())
    assert tok.encode("THE WORD") == stored(1, "tiktoken")[0].encode("the word")


@pytest.mark.parametrize("version", [1, 2])
def test_other_pickles_open(version):
    data, tok = (FIXTURES / f"v{version}/objects.pickle").read_bytes(), stored(1, "tokenizers")[0]
    assert (b"gputok.engine.text" in data) == (version == 1)
    found, ids = pickle.loads(data), tok.encode_batch(TEXTS[:2]).tolist()
    assert tok.encode_batch(found["text"]).tolist() == tok.encode_batch(found["trusted"]).tolist() == ids
    assert found["ragged"][[0, 1]].to("cpu").tolist() == found["batch"].to("cpu").input_ids.tolist() == ids
    assert found["adapter"](TEXTS[:2]).input_ids == ids


def test_an_edit_gives_the_fingerprint_that_it_always_gave():
    expected = json.loads((FIXTURES / "v2/fingerprints.json").read_bytes())
    assert {
        key: EDITS[key.split(" ", 1)[1]](FIXTURES / key.split()[0]).fingerprint for key in expected
    } == expected
    assert {key.split()[0] for key in expected} == set(EDITED)


def test_a_corpus_and_a_loader_state_of_version_1_open():
    path, tok = FIXTURES / "v1", stored(1, "sentencepiece")[0]
    assert [tok.decode(ids) for ids in CorpusDataset(path / "corpus", verify=True)] == TEXTS
    loader = PackedLoader(TEXTS, tok, 2, 8)
    loader.load_state_dict(json.loads((path / "loader.json").read_bytes()))
    assert (
        next(iter(loader)).input_ids.tolist()
        == json.loads((path / "expected.json").read_bytes())["next batch"]
    )
