"""A transformers that has changed is refused by name, and not used wrongly."""

import pytest
import transformers

import gputok
from gputok.integrations import private_names
from tests import trained


@pytest.fixture
def unchecked():
    private_names.check_acceleration_names.cache_clear()
    return trained.transformers_twin("gpt2")


def test_a_new_parameter(unchecked, monkeypatch):
    monkeypatch.setattr(transformers.TokenizersBackend, "_encode_plus", lambda self, text, novelty=1: None)
    with pytest.raises(gputok.UnsupportedError, match=f"{transformers.__version__}: the signature"):
        gputok.accelerate(unchecked)


def test_a_missing_method(unchecked, monkeypatch):
    monkeypatch.delattr(transformers.TokenizersBackend, "_convert_encoding")
    with pytest.raises(gputok.UnsupportedError, match="_convert_encoding"):
        gputok.patch_transformers()


def test_models_that_cannot_be_told_apart(unchecked, monkeypatch):
    monkeypatch.setattr(private_names, "model_address", lambda model: 0)
    with pytest.raises(gputok.UnsupportedError, match="the layout of a model"):
        gputok.accelerate(unchecked)


def test_a_missing_method_that_the_adapter_overrides(monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedTokenizerBase, "_decode")
    with pytest.raises(gputok.UnsupportedError, match="_decode"):
        trained.load("gpt2").as_transformers()
