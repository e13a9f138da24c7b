import copy
import random

import numpy as np
import pytest
import torch

from gputok import GputokError, IncompleteSequenceError, Tokenizer
from gputok.decoders import machine
from tests import trained
from tests.decoders.drawn import chains, some_ids, with_decoder
from tests.texts import TRICKY, odd_texts


def streamed(tok, prompt, ids, *options):
    stream = tok.decode_stream(prompt, *options)
    return "".join(map(stream.step, ids)) + stream.finish()


def assert_streams_join(tok, rows, rng, what=None):
    """Alone and in a batch, from the start and after a prompt."""
    skip = rng.random() < 0.5
    cuts = [rng.choice([0, rng.randint(0, len(row)), max(len(row) - 2, 0)]) for row in rows]
    prompts, rests = [row[:cut] for row, cut in zip(rows, cuts)], [row[cut:] for row, cut in zip(rows, cuts)]
    streams = tok.decode_streams(prompts, skip)
    steps = [
        streams.step([rest[k] if k < len(rest) else -100 for rest in rests])
        for k in range(max(map(len, rests)))
    ]
    texts = map("".join, zip(*steps, streams.finish()))
    for row, prompt, rest, text in zip(rows, prompts, rests, texts):
        whole, start = tok.decode(row, skip), tok.decode(prompt, skip)
        assert text == streamed(tok, prompt, rest, skip), (what, prompt, rest)
        # Later ids can change the end of the prompt's own text.
        assert start + text == whole if whole.startswith(start) else whole.endswith(text), (
            what,
            prompt,
            rest,
        )
        try:
            tok.decode(row, skip, "strict")
        except IncompleteSequenceError:
            with pytest.raises(IncompleteSequenceError):
                streamed(tok, [], row, skip, "strict")
        else:
            assert streamed(tok, prompt, rest, skip, "strict") == text, (what, prompt, rest)


def test_steps_join_to_decode_with_every_decoder():
    for number, names in enumerate(chains(60)):
        rng = random.Random(number)
        rows = [some_ids(rng, most) for most in [4, 12] * 6 + [90] * 3]
        assert_streams_join(with_decoder(names), rows, rng, names)


@pytest.mark.parametrize("family", trained.FAMILIES)
def test_steps_join_to_decode_in_every_family(family):
    tok, rng = trained.load(family), random.Random(0)
    rows = [tok.encode(text)[:200] for text in TRICKY[::2] + odd_texts(60)]
    assert_streams_join(tok, rows, rng)
    assert_streams_join(tok, [rng.choices(range(len(tok)), k=rng.randint(0, 70)) for _ in range(150)], rng)


@pytest.mark.parametrize("edits_the_ends", [False, True])
def test_steps_join_to_decode_with_a_denormaliser(edits_the_ends, tmp_path):
    (rules := tmp_path / "rules.tsv").write_text("74 68 65\t58\n74 68\t59\n6F 20 61\t5A\n")  # the, th, "o a".
    proto = trained.proto_of(trained.sentencepiece_model(denormalization_rule_tsv=str(rules)))
    proto.denormalizer_spec.remove_extra_whitespaces = edits_the_ends
    tok, rng = Tokenizer.from_bytes(proto.SerializeToString(), "cpu"), random.Random(0)
    pool = list(map(tok.token_to_id, "theoa▁"))
    assert tok.decode(pool[:5]) == "Xoa"
    assert_streams_join(tok, [rng.choices(pool, k=rng.randint(0, 50)) for _ in range(40)], rng)


@pytest.mark.parametrize(
    ("decoder", "errors", "tokens", "expected"),
    [
        ("ByteLevel", "replace", "a ð Ł ĺ Ģ ð", ["a", "", "", "", "😀", "", "\ufffd"]),
        ("BPEDecoder", "replace", "a</w> b a</w>", ["a", " b", "a", ""]),
        ("ByteFallback", "replace", "<0xC3> <0xA9> a", ["", "", "éa", ""]),
        ("ByteFallback", "replace", "<0x61> <0xFF> a", ["", "", "\ufffd\ufffda", ""]),
        ("ByteFallback", "strict", "<0xC3> <0xA9> a", ["", "é", "a", ""]),
        ("Fuse suffixes", "replace", "a </ w> </ b", ["a", "", " ", "", "</b", ""]),
        ("marks Fuse spaces", "replace", "a ▁ ▁a a▁", ["a", "", "_a", "a", "_"]),
        ("marks Fuse first-space", "replace", "▁a b ▁a", ["a", "b", " a", ""]),
    ],
)
def test_only_what_could_change_is_held_back(decoder, errors, tokens, expected):
    tok = with_decoder(decoder.split())
    stream = tok.decode_stream(errors=errors)
    assert [*(stream.step(tok.token_to_id(token)) for token in tokens.split()), stream.finish()] == expected


@pytest.mark.parametrize("family", ["gpt2", "llama", "spm bpe"])
def test_a_prompt_that_stops_inside_a_character(family):
    tok = trained.load(family)
    ids = tok.encode("the " * 40 + "\n𝔘 the", add_special_tokens=False)
    cut = len(tok.encode("the " * 40 + "\n𝔘", add_special_tokens=False)) - 2
    assert streamed(tok, ids[:cut], ids[cut:]) == "𝔘 the"
    with pytest.raises(IncompleteSequenceError):
        tok.decode_stream(ids[:cut], errors="strict").finish()


@pytest.mark.parametrize("family", trained.FAMILIES)
def test_only_the_end_of_a_long_prompt_is_decoded(family, monkeypatch):
    tok, read = trained.load(family), []
    ids, shared = (
        tok.encode(" ".join(trained.CORPUS[:200])),
        tok._decoder.strings.machine(False, "replace", "raise"),
    )
    tokens_of = shared.tokens_of
    monkeypatch.setattr(shared, "tokens_of", lambda given: read.extend(given) or tokens_of(given))
    assert tok.decode(ids[:-9]) + streamed(tok, ids[:-9], ids[-9:]) == tok.decode(ids)
    assert len(read) < 300
    with pytest.raises(ValueError, match="the id 99999"):
        tok.decode_stream([99999, *ids])


@pytest.mark.parametrize("errors", ["replace", "strict"])
def test_a_long_run_of_bytes_makes_no_long_state(errors):
    tok = trained.load("llama")
    ids = tok.encode("𝔘" * 300)
    stream = tok.decode_stream(ids[:202], errors=errors)
    assert "".join(map(stream.step, ids[202:])) + stream.finish() == "𝔘" * 250
    assert max(len(repr(held)) for held in stream._state.machine._states) < 400


def test_the_moves_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(machine, "_MOST_BYTES", 5000)
    tok = trained.load("llama")
    ids = random.Random(0).choices(range(len(tok)), k=2000)
    assert streamed(tok, [], ids) == tok.decode(ids)
    assert sum(map(len, tok._decoder.strings.machine(False, "replace", "raise")._states.values())) < 30


def test_a_step_takes_any_kind_of_id_and_a_copy_goes_its_own_way():
    tok = trained.load("gpt2")
    ids, stream = tok.encode("𝔘"), tok.decode_stream()
    assert [stream.step(torch.tensor(ids[0])), stream.step(np.array(ids[1:3]))] == ["", ""]
    assert copy.deepcopy(stream).finish() == "\ufffd"
    assert stream.step(ids[3]) == "𝔘"


def test_streams_join_and_leave():
    tok = trained.load("gpt2")
    (a,), (b,), wide = tok.encode("a"), tok.encode("b"), tok.encode("𝔘")
    streams = tok.decode_streams()
    assert (streams.step([]), streams.add(), streams.add(wide[:2]), streams.add([a])) == ([], 0, 1, 2)
    assert streams.step(torch.tensor([wide[0], wide[2], b])) == ["", "", "b"]
    assert (streams.pop(0), len(streams)) == ("\ufffd", 2)
    assert streams.step(torch.tensor([[wide[3]], [a]])) == ["𝔘", "a"]
    assert streams.finish() == ["", ""]
    with pytest.raises(IndexError, match="no stream 2"):
        streams.pop(2)


@pytest.mark.parametrize("bad", [600, -1, 1 << 70, 1.0, None, "a", [1], "no UTF-8"])
def test_a_bad_id_names_its_stream_and_harms_no_other(bad):
    tok = trained.load("gpt2")
    wide = tok.encode("𝔘")
    streams = tok.decode_streams([wide[:3]] * 3, errors="strict")
    with pytest.raises(GputokError, match="Stream 1: ") as caught:
        streams.step([wide[3], wide[0] if bad == "no UTF-8" else bad, wide[3]])
    assert caught.value.stream == 1
    assert streams.step([wide[3]] * 3) == ["𝔘"] * 3


def test_other_mistakes_with_streams():
    tok = trained.load("gpt2")
    for prompts, message in [
        ([[5], [600]], "Stream 1: .* 600"),
        ([5, 6], "decode_stream"),
        (2, "list of ids"),
    ]:
        with pytest.raises(GputokError, match=message):
            tok.decode_streams(prompts)
    with pytest.raises(GputokError, match="2 streams, but 1 ids"):
        tok.decode_streams([[], []]).step([5])
    assert tok.decode_streams([[600]], unknown_ids="skip").step([600]) == [""]
