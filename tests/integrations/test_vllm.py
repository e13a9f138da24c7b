"""The plug-in, in a stand-in that chooses modes and caches tokenizers in the order in which vLLM does.

vLLM is too heavy to install here. tools/integrations/check_vllm.py runs the plug-in inside the real one.
"""

import dataclasses
import functools
import pkgutil
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import gputok
from tests import trained
from tests.integrations.acceleration.twins import DOCUMENTS


@pytest.fixture
def vllm(monkeypatch):
    """With the plug-in loaded twice through its entry point."""
    modes = {}

    @dataclasses.dataclass
    class ModelConfig:
        model: str
        tokenizer_mode: str
        skip_tokenizer_init: bool = False

        def __post_init__(self):
            if self.tokenizer_mode == "auto" and self.model == "DeepSeek V4":
                self.tokenizer_mode = "deepseek_v4"

    def get_tokenizer(name, tokenizer_mode, **options):
        if tokenizer_mode in modes:
            return pkgutil.resolve_name(modes[tokenizer_mode]).from_pretrained(name, **options)
        if tokenizer_mode == "auto":
            tokenizer_mode = "mistral" if name == "Mistral" else "hf"
        tokenizer = SimpleNamespace() if tokenizer_mode == "mistral" else trained.transformers_twin("gpt2")
        tokenizer.loaded_as = tokenizer_mode, options
        return tokenizer

    cached = functools.cache(get_tokenizer)
    stand_in = SimpleNamespace(
        ModelConfig=ModelConfig,
        TokenizerRegistry=SimpleNamespace(
            tokenizers=modes, register=lambda mode, *place: modes.update({mode: ":".join(place)})
        ),
        get_tokenizer=get_tokenizer,
        cached_tokenizer_from_config=lambda config: (
            None if config.skip_tokenizer_init else cached(config.model, config.tokenizer_mode)
        ),
    )
    for name in ("vllm", "vllm.config", "vllm.tokenizers", "vllm.tokenizers.registry"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    for _ in range(2):
        pkgutil.resolve_name(project["entry-points"]["vllm.general_plugins"]["gputok"])()
    return stand_in


def runs_on_gputok(tokenizer):
    assert tokenizer(DOCUMENTS) == trained.transformers_twin("gpt2")(DOCUMENTS)
    return gputok.acceleration_report(tokenizer).accelerated == 1


@pytest.mark.parametrize(("model", "mode"), [("Llama", "hf"), ("DeepSeek V4", "deepseek_v4")])
def test_it_is_the_mode_that_auto_picks_but_accelerated(vllm, model, mode):
    plain = vllm.ModelConfig(model, "auto")
    assert not runs_on_gputok(vllm.cached_tokenizer_from_config(plain))
    config = vllm.ModelConfig(model, "gputok")
    tokenizer = vllm.cached_tokenizer_from_config(config)
    assert config == plain and tokenizer.loaded_as[0] == mode and runs_on_gputok(tokenizer)


def test_a_tokenizer_of_another_library_is_left_as_it_is_with_one_line(vllm, caplog):
    assert vllm.cached_tokenizer_from_config(vllm.ModelConfig("Mistral", "gputok")).loaded_as[0] == "mistral"
    vllm.ModelConfig("Llama", "gputok", skip_tokenizer_init=True)
    assert caplog.text.count("not a transformers tokenizer") == 1


def test_a_tokenizer_that_is_asked_for_by_name(vllm):
    tokenizer = vllm.get_tokenizer("Llama", tokenizer_mode="gputok", revision="main")
    assert tokenizer.loaded_as == ("hf", {"revision": "main"}) and runs_on_gputok(tokenizer)
