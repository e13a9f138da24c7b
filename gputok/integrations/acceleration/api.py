"""The public functions. They import transformers only when they are called."""

import functools
import sys
from typing import Any, TypeVar

from gputok.backends.devices import resolve_device
from gputok.errors import InvalidTypeError, check_installed
from gputok.integrations.acceleration.report import AccelerationReport, log_fallback
from gputok.tokenizer import Device

AnyTokenizer = TypeVar("AnyTokenizer")
_WRITTEN_IN_PYTHON = "it is not backed by the tokenizers library"
_unpatched: Any = None  # While patched, the classmethod that was `AutoTokenizer.from_pretrained`.


def accelerate(tokenizer: AnyTokenizer, device: Device = None) -> AnyTokenizer:
    """Makes a transformers tokenizer run its large calls on gputok, in place, and returns it.

    No result changes. What gputok cannot do exactly, the original does. `device` is where the
    kernels run. It is the CPU unless one is given, since the texts and the results are on the host.
    """
    _check_is_tokenizer(tokenizer)
    from transformers import TokenizersBackend

    from gputok.integrations.acceleration.subclass import attach_accelerator

    if isinstance(tokenizer, TokenizersBackend):
        attach_accelerator(tokenizer, device)
    elif not _is_adapter(tokenizer):
        log_fallback(tokenizer, _WRITTEN_IN_PYTHON)
    return tokenizer


def acceleration_report(tokenizer: object) -> AccelerationReport:
    """How many of a tokenizer's calls ran on gputok, and why the others did not."""
    _check_is_tokenizer(tokenizer)
    from transformers import TokenizersBackend

    from gputok.integrations.acceleration.subclass import Accelerated

    if isinstance(tokenizer, Accelerated):
        return tokenizer.gputok_accelerator.report(tokenizer)
    if isinstance(tokenizer, TokenizersBackend):
        return AccelerationReport(0, {}, "it was not passed to gputok.accelerate")
    return AccelerationReport(0, {}, None if _is_adapter(tokenizer) else _WRITTEN_IN_PYTHON)


def patch_transformers(device: Device = None) -> None:
    """Until `unpatch_transformers`, `AutoTokenizer.from_pretrained` returns accelerated tokenizers."""
    global _unpatched
    check_installed("transformers", "transformers")
    from transformers import AutoTokenizer

    from gputok.integrations.private_names import check_acceleration_names

    check_acceleration_names()
    resolve_device(device or "cpu")  # A wrong one is refused now, not at the first load.
    unpatch_transformers()
    _unpatched = vars(AutoTokenizer)["from_pretrained"]
    load = _unpatched.__func__

    @functools.wraps(load)
    def from_pretrained(*arguments: Any, **options: Any) -> Any:
        loaded = load(*arguments, **options)
        # A few of the classes that it can load, such as RAG's, only hold tokenizers.
        return accelerate(loaded, device) if _is_tokenizer(loaded) else loaded

    AutoTokenizer.from_pretrained = classmethod(from_pretrained)


def unpatch_transformers() -> None:
    """Undoes `patch_transformers`. Tokenizers that were loaded in between stay accelerated."""
    global _unpatched
    if _unpatched is not None:
        sys.modules["transformers"].AutoTokenizer.from_pretrained = _unpatched
        _unpatched = None


def _is_tokenizer(value: object) -> bool:
    """Whoever holds a transformers tokenizer has imported transformers already."""
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(value, transformers.PreTrainedTokenizerBase)


def _is_adapter(tokenizer: object) -> bool:
    """The result of `as_transformers` runs on gputok as it is."""
    return hasattr(type(tokenizer), "gputok_tokenizer")


def _check_is_tokenizer(value: object) -> None:
    if _is_tokenizer(value):
        return
    if isinstance(value, type):
        raise InvalidTypeError(f"Expected a transformers tokenizer, not the class {value.__name__}.")
    if hasattr(value, "as_transformers"):
        advice = "This one runs on gputok already. For transformers' interface, call as_transformers()."
    elif _is_tokenizer(getattr(value, "tokenizer", None)):
        advice = "Pass its `tokenizer` attribute."
    elif hasattr(value, "to_str"):
        advice = "Wrap it first: transformers.TokenizersBackend(tokenizer_object=...)."
    else:
        advice = "Load one with AutoTokenizer.from_pretrained(name)."
    raise InvalidTypeError(f"Expected a transformers tokenizer, not {type(value).__name__}. {advice}")
