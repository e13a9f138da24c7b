"""`decode_to_text` on each back end, against the references and the decoders' definitions."""

import functools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import sentencepiece
import tiktoken
import tokenizers
import torch

from benchmarks.ptx import assemble, find_ptxas
from gputok import IncompleteSequenceError, Ragged, Text, Tokenizer
from gputok.backends.cpu import decode as cpu_decode
from gputok.backends.cuda import decode as cuda_decode
from gputok.decoders.batches import BatchDecoder
from gputok.decoders.id_rows import id_rows
from gputok.decoders.strings import skipped_flags
from gputok.runtime.kernel import Kernel
from gputok.runtime.signature import flatten
from gputok.structures.tensors import CPU
from tests import trained
from tests.decoders.drawn import STEPS, TOKENS, chains, padded, some_ids, with_decoder
from tests.helpers import assert_rows, events, on
from tools.checked import CheckedLauncher

EVERY_EDIT = ["CTC", "ByteFallback", "WordPiece", "StripBoth", "Fuse", "ByteLevel"]


def by_definition(tok, row, skip=False):
    tokens = [tok.id_to_token(index) for index in row]
    return tok.convert_tokens_to_string([token for token in tokens if not (skip and token == "<s>")])


def assert_like_definition(tok, names, rng):
    rows, skip = [some_ids(rng, most) for most in [3, 8] * 10 + [90] * 3], rng.random() < 0.5
    found = tok.decode_to_text(*padded(rows, rng), skip_special_tokens=skip)
    assert_rows([(names, row) for row in rows], found.tolist(), [by_definition(tok, r, skip) for r in rows])


@pytest.mark.parametrize("family", ["gpt2", "bert", "llama", "spm bpe"])
def test_any_ids_decode_as_in_the_reference(family, backend):
    tok, reference, rng = on(backend, trained.load(family)), trained.reference(family), random.Random(0)
    rows = [rng.choices(range(len(tok)), k=rng.choice([0, 1, 2, 5, 70])) for _ in range(150)]
    rows += [tok.encode("𝔘 é 你好")[start:stop] for start in range(4) for stop in range(-5, 0)]
    keep = {} if family.startswith("spm") else {"skip_special_tokens": False}
    expected = [reference.decode(row, **keep) for row in rows]
    for given in ([rows], padded(rows, rng)):
        text = tok.decode_to_text(*given)
        assert isinstance(text, Text) and text.device == tok.device
        assert_rows(rows, text.tolist(), expected, "texts")
    assert backend != "simulated" or "copy_tokens" in {event.name for event in events(tok)}


def test_every_decoder(backend):
    for number, names in enumerate(chains(40)):
        if backend == "cpu" or (
            number % 5 == 1 and not {"spaces", "first-space", "ends", "around"} & {*names}
        ):
            assert_like_definition(on(backend, with_decoder(names)), names, random.Random(number))


def test_a_pattern(backend):
    for names in (["Fuse", "spaces"], ["ByteFallback", "ends"]):
        assert_like_definition(tok := on(backend, with_decoder(names)), names, random.Random(0))
    if backend == "simulated":
        listed = {
            kernel.ptx(flatten(given, [])) for kernel, given in tok._decoder.builds(tok._encoder.backend)
        }
        launched = [event for event in events(tok) if event.launch]
        assert (
            "write_rewrite" in {event.name for event in launched}
            and {event.ptx for event in launched} <= listed
        )


def test_a_pattern_that_makes_the_text_much_longer(backend):
    step = {"type": "Replace", "pattern": {"Regex": "[ab]"}, "content": "xyz" * 9}
    tok = with_decoder([]).with_pipeline(decoder={"type": "Sequence", "decoders": [STEPS["Fuse"], step]})
    assert on(backend, tok).decode_to_text([[0, 1] * 200, []]).tolist() == ["xyz" * 3600, ""]


def test_a_denormaliser(backend, tmp_path):
    (rules := tmp_path / "rules.tsv").write_text("74 68 65\t58\n74 68\t59\n6F 20 61\t5A\n")  # the, th, "o a".
    model, rng = trained.sentencepiece_model(denormalization_rule_tsv=str(rules)), random.Random(0)
    tok = on(backend, Tokenizer.from_bytes(model, "cpu"))
    rows = [rng.choices(list(map(tok.token_to_id, "theoa▁")), k=rng.randint(0, 30)) for _ in range(40)]
    reference = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert tok.decode_to_text(rows).tolist() == [reference.decode(row) for row in rows]


@pytest.mark.parametrize(
    "steps",
    [
        [STEPS["ByteFallback"], {"type": "BPEDecoder", "suffix": ""}],
        [STEPS["Fuse"], STEPS["CTC"] | {"word_delimiter_token": ""}],
        [STEPS["marks"] | {"content": ""}, STEPS["CTC"] | {"pad_token": "", "word_delimiter_token": ""}],
        [STEPS["marks"] | {"content": ""}, STEPS["ByteFallback"], STEPS["Fuse"], STEPS["StripStart"]],
        [STEPS["marks"] | {"content": ""}, STEPS["ByteLevel"]],
        [STEPS["Fuse"], STEPS["StripStart"] | {"content": "▁"}],
    ],
)
def test_empty_strings_and_empty_tokens(steps):
    config, rng = {"type": "Sequence", "decoders": steps}, random.Random(0)
    tok, model = (
        with_decoder([]).with_pipeline(decoder=config),
        {"type": "WordLevel", "vocab": {}, "unk_token": ""},
    )
    reference = tokenizers.Tokenizer.from_str(json.dumps({"model": model, "decoder": config})).decoder
    pool = ["▁", "▁a", "a", " ", "<0xC3>", "<0xA9>", "<0x20>", "Ã", "©"]
    rows = [rng.choices(pool, k=rng.randint(1, 5)) for _ in range(600)]
    found = tok.batch_decode([list(map(TOKENS.index, row)) for row in rows])
    assert_rows(rows, found, list(map(reference.decode, rows)), "texts")


@pytest.mark.parametrize("family", ["gpt2", "spm bpe"])
def test_every_kind_of_faulty_utf8(family, backend):
    tok, reference, rng = on(backend, trained.load(family)), trained.reference(family), random.Random(0)
    edges = bytes.fromhex("41 7F 80 8F 90 9F A0 BF C0 C1 C2 DF E0 E1 ED EF F0 F1 F4 F5 FF")
    pool = [tok.token_bytes().index(bytes([byte])) for byte in edges] + [1]  # And a special token.
    rows = [rng.choices(pool, k=rng.randint(1, 6)) for _ in range(3000)]
    expected = [reference.decode(row) for row in rows]
    assert_rows(rows, tok.decode_to_text(rows, skip_special_tokens=True).tolist(), expected, "texts")


@pytest.mark.slow
@pytest.mark.parametrize("names", [["marks", "ByteFallback", "Fuse", "StripStart"], EVERY_EDIT])
def test_no_access_is_out_of_bounds_on_the_cpu(names):
    tok, rng = with_decoder(names), random.Random(0)
    decoder = BatchDecoder(
        tok._decoder.batch_decoder(None).tabulated, cpu_decode.CpuDecodeDriver(CheckedLauncher())
    )
    for _ in range(30):
        rows = [some_ids(rng, 60) for _ in range(rng.randint(0, 4))]
        decoded = decoder.decode(id_rows(rows, None, CPU), skipped_flags(False, "raise"), False, True)
        assert Text(*decoded[:2]).tolist() == [by_definition(tok, row) for row in rows]


def test_threads_and_text_that_outgrows_the_guess(monkeypatch):
    monkeypatch.setattr(cpu_decode, "_SMALLEST_PART", 50)
    monkeypatch.setattr(cpu_decode.threads, "count", lambda: 3)
    tok, rng = trained.load("gpt2").with_tokens(["long " * 30]), random.Random(0)
    rows = [rng.choices([len(tok) - 1, *range(100, 130)], k=rng.choice([0, 3, 40])) for _ in range(60)]
    table = tok.token_bytes()
    assert tok.batch_decode(rows) == [
        b"".join(table[k] for k in row).decode(errors="replace") for row in rows
    ]
    with pytest.raises(ValueError, match="Row 60 has the id -5"):
        tok.batch_decode([*rows, [-5], *rows, [-6]])


@pytest.mark.parametrize(
    "names", [["ByteLevel"], ["ByteFallback"], ["Fuse", "ByteLevel"], ["ByteFallback", "marks"]]
)
def test_errors_name_the_first_row(names, backend):
    tok = on(backend, with_decoder(names))
    broken = [0, TOKENS.index("Ã" if "ByteLevel" in names else "<0xC3>")]
    with pytest.raises(IncompleteSequenceError, match="row 2") as caught:
        tok.decode_to_text([[0, 1], [], broken, broken], errors="strict")
    assert caught.value.row == 2
    ids = torch.tensor([[0, 999], [-100, 1], [1, -7], [1 << 40, 0]])
    with pytest.raises(ValueError, match="Row 2 has the id -7") as caught:
        tok.decode_to_text(ids, ids != 999)
    assert caught.value.row == 2
    assert tok.decode_to_text(ids, unknown_ids="skip").tolist() == ["a", "b", "b", "a"]


def test_no_rows_no_cells_and_a_part_of_a_ragged(backend):
    for tok in (on(backend, with_decoder(names)) for names in (["ByteLevel"], ["CTC"])):
        assert tok.decode_to_text([]).tolist() == tok.decode_to_text(torch.zeros(0, 3).long()).tolist() == []
        assert tok.decode_to_text(torch.zeros(2, 0).long()).tolist() == ["", ""]
        assert tok.decode_to_text(Ragged(torch.tensor([9, 0, 1, 9]), torch.tensor([1, 1, 3]))).tolist() == [
            "",
            "ab",
        ]
    for ids, mask in [(torch.ones(2, 3).long(), torch.ones(3, 2)), ([[1], [1, 1]], [[1, 1], [1]])]:
        with pytest.raises(ValueError, match="same shape"):
            tok.decode_to_text(ids, mask)
    with pytest.raises(ValueError, match="offsets"):
        tok.decode_to_text(Ragged(torch.tensor([1, 2]), torch.tensor([0, 3])))


def test_each_cell_has_its_span(backend):
    for names in (
        ["marks", "ByteFallback", "Fuse", "StripStart"],
        ["ByteFallback", "Metaspace", "Fuse", "StripBoth"],
    ):
        tok = on(backend, with_decoder(names))
        decoder = tok._decoder.batch_decoder(tok._encoder.backend)
        row = list(map(TOKENS.index, ["<s>", "▁a", "<0xC3>", "<0xA9>", "▁a", "<0xFF>", "b"]))
        rows = id_rows([row, row[1:2]], None, decoder.driver.device)
        data, _, ends = decoder.decode(rows, skipped_flags(True, "raise"), False, with_ends=True)
        texts = [bytes(data[start:end].tolist()) for start, end in pairwise(ends.tolist())]
        assert texts == [b"", b"a", b"\xc3", b"\xa9", b" a", "\ufffd".encode(), b"b", b"a"]


@functools.cache
def cuda_builds():
    tok = on("simulated", with_decoder(EVERY_EDIT))
    return [
        (kernel, flatten(arguments, [])) for kernel, arguments in tok._decoder.builds(tok._encoder.backend)
    ]


def test_the_listed_builds_are_those_that_run():
    tok, row = on("simulated", with_decoder(EVERY_EDIT)), [TOKENS.index("<0xFF>")]
    tok.retokenize([row], tok, return_alignment=True)
    tok.find_stops([row], "a")
    own = {name for name, value in vars(cuda_decode).items() if isinstance(value, Kernel)}
    launched = {event.ptx for event in events(tok) if event.name in own}
    assert {kernel.name for kernel, _ in cuda_builds()} == own
    assert launched == {kernel.ptx(signature) for kernel, signature in cuda_builds()}


@pytest.mark.slow
@pytest.mark.skipif(not find_ptxas(), reason="ptxas is not installed: pip install nvidia-cuda-nvcc-cu12")
@pytest.mark.parametrize("gpu", ["sm_75", "sm_90"])
def test_every_kernel_assembles_without_spills(gpu):
    for kernel, signature in cuda_builds():
        assert assemble(kernel.ptx(signature), gpu).spilled_bytes == 0, kernel.name


@pytest.mark.parametrize("names", [["ByteLevel"], EVERY_EDIT, ["Fuse", "spaces"]])
def test_ids_stay_on_the_device(names, fake_gpu):
    host, rng = with_decoder(names), random.Random(0)
    tok, (ids, mask) = host.to("cuda"), padded([some_ids(rng, 20) for _ in range(9)], rng)
    text = tok.decode_to_text(ids.to("cuda"), mask.to("cuda"))
    assert text.device == tok.device and text.tolist() == host.batch_decode(ids, mask)
    assert tok.batch_decode(ids.to("cuda"), mask) == tok.decode_to_text(ids, mask).tolist() == text.tolist()


def test_gaps_and_special_tokens_that_are_not_spelt_as_bytes(backend):
    plain, rng = trained.tiktoken_encoding(), random.Random(0)
    specials = {"<|é Ġ|>": 700, "éé": 702}
    encoding = tiktoken.Encoding(
        "e", pat_str=trained.CL100K, mergeable_ranks=plain._mergeable_ranks, special_tokens=specials
    )
    tok = on(backend, Tokenizer.from_tiktoken(encoding, device="cpu"))
    rows = [rng.choices([*range(90, 200), *[700, 702] * 20], k=6) for _ in range(100)]
    assert tok.decode_to_text(rows).tolist() == encoding.decode_batch(rows)
    with pytest.raises(ValueError, match="Row 1 has the id 701"):
        tok.decode_to_text([[700], [701]])


def test_threads_share_a_tokenizer():
    tok, rng = trained.load("llama"), random.Random(0)
    rows = [rng.choices(range(len(tok)), k=rng.randint(0, 30)) for _ in range(2000)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tok.decode, rows)) == trained.reference("llama").decode_batch(
            rows, skip_special_tokens=False
        )
