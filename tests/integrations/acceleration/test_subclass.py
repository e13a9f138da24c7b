"""The accelerated object: its class, its copies, and what it saves."""

import copy
import inspect
import pickle
import sys

import pytest
import transformers

import gputok
from tests import trained
from tests.integrations.acceleration.twins import DOCUMENTS, Twins, small


def bert():
    return transformers.BertTokenizer(vocab=trained.reference("bert").get_vocab())


def runs_on_gputok(tokenizer):
    before = gputok.acceleration_report(tokenizer).accelerated
    tokenizer(DOCUMENTS)
    return gputok.acceleration_report(tokenizer).accelerated == before + 1


def test_it_is_the_same_object_with_the_same_backend():
    tokenizer = bert()
    backend, text = tokenizer.backend_tokenizer, repr(tokenizer)
    assert gputok.accelerate(tokenizer) is tokenizer is gputok.accelerate(tokenizer)
    assert isinstance(tokenizer, transformers.BertTokenizer) and tokenizer.backend_tokenizer is backend
    assert repr(tokenizer) == text
    assert inspect.signature(tokenizer.batch_decode) == inspect.signature(bert().batch_decode)
    assert runs_on_gputok(tokenizer) and not runs_on_gputok(bert())


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_are_accelerated_and_as_independent_as_before(clone):
    originals, clones = Twins(bert), Twins(bert)
    originals.change(lambda t: setattr(t, "itself", t))
    clones.plain, clones.fast = clone(originals.plain), clone(originals.fast)
    clones.change(lambda t: t.add_tokens(["of the"]))
    assert clones.call(DOCUMENTS) and originals.call(DOCUMENTS)
    assert type(clones.fast) is type(originals.fast)


def test_a_pickle_opens_without_gputok(monkeypatch):
    class Uninstalled:
        def find_spec(self, name, *_):
            if name == "gputok":
                raise ModuleNotFoundError(name=name)

    tokenizer = gputok.accelerate(bert())
    pickled, expected = pickle.dumps(tokenizer), tokenizer(DOCUMENTS)
    for name in [name for name in sys.modules if name.partition(".")[0] == "gputok"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "meta_path", [Uninstalled(), *sys.meta_path])
    plain = pickle.loads(pickled)
    assert type(plain) is transformers.BertTokenizer and plain(DOCUMENTS) == expected


def test_it_saves_the_same_files(tmp_path):
    twins = Twins(bert)
    twins.change(lambda t: t.add_tokens(["<x>"]))
    assert twins.call(DOCUMENTS, padding=True, truncation=True, max_length=9)
    saved = []
    for name in ("plain", "fast"):
        getattr(twins, name).save_pretrained(tmp_path / name)
        saved.append({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()})
    assert saved[0] == saved[1]
    assert type(twins.fast).from_pretrained(tmp_path / "fast")(DOCUMENTS) == twins.plain(DOCUMENTS)


def test_train_new_from_iterator():
    twins = small("gpt2")
    plain, fast = (
        t.train_new_from_iterator(DOCUMENTS, 300, show_progress=False) for t in vars(twins).values()
    )
    assert fast(DOCUMENTS) == plain(DOCUMENTS)


def test_a_class_keeps_its_own_steps(logged):
    class Shouting(transformers.TokenizersBackend):
        def _encode_plus(self, text, **options):
            return super()._encode_plus([row.upper() for row in text], **options)

        def _decode(self, token_ids, **options):
            return super()._decode(token_ids, **options).upper()

    twins = Twins(lambda: Shouting(tokenizer_object=trained.reference("gpt2")))
    assert twins.call(DOCUMENTS)
    assert not twins.compare(lambda t: t.batch_decode([list(range(100))] * 20))
    assert ["its class overrides _decode" in line for line in logged()] == [True]


def test_a_translation_tokenizer_switches_languages():
    vocab = trained.reference("llama").get_vocab()
    vocab["<pad>"] = len(vocab)
    twins = Twins(lambda: transformers.NllbTokenizer(vocab=vocab, merges=[], tgt_lang="fra_Latn"))
    assert twins.call(DOCUMENTS, text_target=DOCUMENTS[::-1], padding=True)
    twins.change(lambda t: setattr(t, "src_lang", "deu_Latn"))
    assert twins.call(DOCUMENTS, text_target=DOCUMENTS[::-1])
