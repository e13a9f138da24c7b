import random
import unicodedata

import pytest
from tokenizers import normalizers

from gputok import spec
from gputok.backends.cpu.quick_check import checked_rules
from gputok.compile.plan import plan_stages
from tests import trained
from tests.helpers import assert_rows, twin_of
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
def test_ids_are_those_of_normalising_everything(form):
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
    assert_rows(texts, tok.encode_batch(texts).tolist(), [e.ids for e in reference.encode_batch_fast(texts)])


def test_stretches_that_outgrow_the_workspace():
    reference, tok = twins("NFKC")
    text = "aﷺ" * 70_000
    assert tok.encode(text) == reference.encode(text).ids


def test_only_what_may_change_is_in_doubt():
    stages = [stage.tables for stage in plan_stages((spec.UnicodeForm(False, True),))]
    kinds = checked_rules(stages).check.kinds
    assert not any(kinds.get(ord(char)) for char in "aéệ가中й")
    assert all(kinds.get(ord(char)) for char in "\u0301\u212b\u0958\u1161")
