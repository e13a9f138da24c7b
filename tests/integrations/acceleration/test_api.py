import logging
import subprocess
import sys

import pytest
import transformers

import gputok
from gputok.errors import InvalidTypeError
from tests import trained
from tests.conftest import CUDA
from tests.integrations.acceleration.twins import DOCUMENTS, small


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_results_are_on_the_host_whatever_the_device(device):
    twins = small("bert", device)
    assert twins.call(DOCUMENTS) and twins.call(DOCUMENTS, padding=True, return_tensors="pt")
    assert twins.compare(lambda t: t.batch_decode([list(range(100))] * 20))


def test_the_report_and_the_log_say_which_calls_were_accelerated(logged, caplog):
    caplog.set_level(logging.DEBUG, "gputok")
    tokenizer = small("bert").fast
    tokenizer(DOCUMENTS), tokenizer("Hi"), tokenizer.tokenize(" ".join(DOCUMENTS))
    assert not logged() and caplog.text.count("ran on gputok") == 1
    for _ in range(2):
        tokenizer(DOCUMENTS, DOCUMENTS, truncation=True, max_length=99, return_overflowing_tokens=True)
    assert ["it cuts pairs into windows" in line for line in logged()] == [True]
    original = {"the input is short": 1, "tokenize() reads the original's tokens": 1}
    assert gputok.acceleration_report(tokenizer) == (1, original | {"it cuts pairs into windows": 2}, None)


def test_a_slow_tokenizer_is_returned_working_with_one_line(logged):
    tokenizer = transformers.ByT5Tokenizer()
    assert gputok.accelerate(tokenizer) is tokenizer
    assert tokenizer(["a" * 2000]).input_ids == [[100] * 2000 + [1]]
    assert len(logged()) == 1 and gputok.acceleration_report(tokenizer).obstacle in logged()[0]


def test_a_pipeline_that_gputok_refuses_is_returned_working_with_one_line(logged):
    from tokenizers import Regex, normalizers

    tokenizer = trained.transformers_twin("gpt2")
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(Regex(r"(.)\1"), "")
    expected = tokenizer(DOCUMENTS)
    assert gputok.accelerate(tokenizer)(DOCUMENTS) == expected
    assert ["cannot be reproduced" in line for line in logged()] == [True]


def test_the_adapter_is_left_as_it_is(logged):
    adapter = trained.load("gpt2").as_transformers()
    assert gputok.accelerate(adapter) is adapter and not logged()


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: "gpt2", "AutoTokenizer.from_pretrained"),
        (lambda: None, "not NoneType"),
        (lambda: transformers.BertTokenizer, "not the class"),
        (lambda: trained.load("gpt2"), "as_transformers"),
        (lambda: trained.reference("gpt2"), "Wrap it first"),
    ],
)
def test_what_is_not_a_tokenizer_is_refused(make, advice):
    with pytest.raises(InvalidTypeError, match=advice):
        gputok.accelerate(make())


def test_a_wrong_device_leaves_the_tokenizer_alone():
    tokenizer = trained.transformers_twin("gpt2")
    with pytest.raises(gputok.GputokError, match="abacus"):
        gputok.accelerate(tokenizer, "abacus")
    with pytest.raises(gputok.GputokError, match="abacus"):
        gputok.patch_transformers("abacus")
    assert type(tokenizer) is transformers.TokenizersBackend


def test_patching_and_unpatching(tmp_path):
    def loads_accelerated():
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, padding_side="left")
        assert tokenizer.padding_side == "left"
        return gputok.acceleration_report(tokenizer).obstacle is None

    trained.transformers_twin("gpt2").save_pretrained(tmp_path)
    unpatched = vars(transformers.AutoTokenizer)["from_pretrained"]
    try:
        gputok.patch_transformers()
        gputok.patch_transformers()
        assert loads_accelerated()
    finally:
        gputok.unpatch_transformers()
    gputok.unpatch_transformers()
    assert not loads_accelerated() and vars(transformers.AutoTokenizer)["from_pretrained"] is unpatched


def test_importing_gputok_imports_none_of_the_other_libraries():
    script = (
        "import sys, gputok.integrations.vllm; print({'transformers', 'tokenizers', 'vllm'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
