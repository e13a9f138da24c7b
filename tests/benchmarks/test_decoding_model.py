import pytest

from benchmarks.decoding_model import measure
from tests import trained
from tests.texts import sentences
from tools import ptxsim


@pytest.mark.slow
@pytest.mark.skipif(not ptxsim.has_compiler(), reason="ptxsim needs a C compiler")
def test_retokenizing_is_estimated_as_decoding_and_encoding():
    figures = measure(trained.load("llama"), trained.load("gpt2"), sentences(100))
    assert figures["exact"] == "yes"
    both = 1 / figures["decode_to_text"] + 1 / figures["encode_batch"]
    assert 1 / figures["retokenize"] == pytest.approx(both, rel=0.05)
