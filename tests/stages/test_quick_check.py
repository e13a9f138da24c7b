import random
import unicodedata

import pytest
from tokenizers import normalizers

from gputok import spec
from gputok.compile.steps import stages_for
from gputok.stages.quick_check import may_change
from tests import trained
from tests.helpers import assert_like_tokenizers, twin_of
from tests.texts import ALL_CHARS, odd_texts

FORMS = {
    "NFC": normalizers.NFC(),
    "NFKC": normalizers.NFKC(),
    "NFD": normalizers.NFD(),
    "fused": normalizers.Sequence([normalizers.Replace("é", "\u0323"), normalizers.NFC()]),
}
ACTIVE = [c for c in ALL_CHARS[:0x20000] if unicodedata.combining(c) or unicodedata.decomposition(c)]


def twins(form):
    reference = trained.reference("gpt2")
    reference.normalizer = FORMS[form]
    return twin_of(reference, "checked")


@pytest.mark.parametrize("form", FORMS)
def test_ids_and_offsets_are_those_of_normalising_everything(form):
    reference, tok = twins(form)
    rng = random.Random(0)
    pools = [
        ACTIVE,
        "aeoé <가각\u1100\u1161\u11a8ெ\u0bbeক\u09c7\u09be",
        "\u0301\u0323\u0316\u0327\u05b0",
        ["<s>"],
    ]
    texts = ["".join(rng.choice(rng.choice(pools)) for _ in range(rng.randint(0, 40))) for _ in range(1500)]
    texts += ["".join(ACTIVE), unicodedata.normalize("NFD", "".join(ACTIVE)), *odd_texts(200)]
    assert_like_tokenizers(tok, reference, texts)


def test_stretches_that_outgrow_the_workspace():
    reference, tok = twins("NFKC")
    text = "aﷺ" * 70_000
    assert tok.encode(text) == reference.encode(text).ids


def test_only_what_may_change_is_given_to_the_rule():
    [stage] = stages_for((spec.UnicodeForm(False, True),))
    values = stage.work.check.values

    def is_given(pair):
        return may_change(*(values.get(ord(char)) for char in pair))

    assert not any(is_given(a + b) for a in "aéệ가中й" for b in "aéệ가中й")
    assert not any(map(is_given, ["中\u0301", " \u1161", "\u05b0\u05b1"]))
    assert all(map(is_given, ["e\u0301", " \u212b", " \u0958", "\u1100\u1161", "\u05b1\u05b0"]))
