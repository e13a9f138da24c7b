"""Moves a tokenizer to a subclass of its class, of the same name, that overrides three methods."""

import copy
import copyreg
import functools
import operator
import pydoc
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import TokenizersBackend

from gputok.integrations.acceleration.accelerator import Accelerator, count_ids
from gputok.integrations.private_names import check_acceleration_names
from gputok.tokenizer import Device


class Accelerated(TokenizersBackend):
    """Comes just before `TokenizersBackend` in the method resolution order.

    So whatever a model's own class does around a call, such as Code Llama's infilling, still runs.
    """

    @functools.cached_property
    def gputok_accelerator(self) -> Accelerator:
        """Assigned by `attach_accelerator`. This default is for `type(tokenizer)(...)`."""
        return Accelerator()

    def _encode_plus(self, text: Any, text_pair: Any = None, *positional: Any, **options: Any) -> Any:
        original = super()._encode_plus
        if positional:  # transformers itself passes keywords.
            return original(text, text_pair, *positional, **options)
        return self.gputok_accelerator.encode(self, original, text, text_pair, options)

    @functools.wraps(TokenizersBackend.decode)
    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **options: Any) -> Any:
        if type(token_ids) is list and token_ids and type(token_ids[0]) is int:  # One row: keep it quick.
            return super().decode(token_ids, skip_special_tokens, **options)
        options["skip_special_tokens"] = skip_special_tokens
        return self.gputok_accelerator.decode(self, super().decode, token_ids, options)

    @functools.wraps(TokenizersBackend.batch_decode)
    def batch_decode(
        self,
        sequences: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        **options: Any,
    ) -> Any:
        # The original checks every id in Python and then calls `decode`. Ours needs no such check.
        goes_straight = getattr(self.decode, "__func__", None) is Accelerated.decode and count_ids(sequences)
        decode = self.decode if goes_straight else super().batch_decode
        options["clean_up_tokenization_spaces"] = clean_up_tokenization_spaces
        return decode(sequences, skip_special_tokens, **options)


def attach_accelerator(tokenizer: TokenizersBackend, device: Device) -> None:
    """Builds the tables first, so that an error, as for a wrong device, leaves the tokenizer alone."""
    check_acceleration_names()
    if isinstance(tokenizer, Accelerated) and device is None:
        accelerator = tokenizer.gputok_accelerator
    else:
        accelerator = Accelerator("cpu" if device is None else device)
    accelerator.prepare(tokenizer)
    _move_to_subclass(tokenizer, accelerator)


def _move_to_subclass(tokenizer: TokenizersBackend, accelerator: Accelerator) -> None:
    tokenizer.gputok_accelerator = accelerator
    if not isinstance(tokenizer, Accelerated):
        tokenizer.__class__ = _subclass_of(type(tokenizer))


def _subclass_of(plain: Any) -> type:
    """It has the plain class's name and module, which `save_pretrained` writes and libraries test."""
    for known in Accelerated.__subclasses__():
        if vars(known).get("_plain_class") is plain:
            return known
    members = {
        "__module__": plain.__module__,
        "__doc__": plain.__doc__,
        "__reduce__": _reduce,
        "from_pretrained": classmethod(_from_pretrained),
        "_plain_class": plain,
    }
    bases = (Accelerated,) if plain is TokenizersBackend else (plain, Accelerated)
    return type(plain)(plain.__name__, bases, members)


def _from_pretrained(cls: Any, *arguments: Any, **options: Any) -> Any:
    """transformers reads a folder differently for a class that has no `__init__` of its own."""
    return cls._plain_class.from_pretrained(*arguments, **options)


def _reduce(tokenizer: TokenizersBackend) -> tuple[Any, ...]:
    """For copies and pickles, which cannot find the subclass by its name.

    They make an object of the plain class, in that class's own way if it has one, and move it again.
    """
    plain = tokenizer._plain_class
    if plain.__reduce__ is object.__reduce__:
        make, arguments, rest = copyreg.__newobj__, (plain,), [tokenizer.__getstate__()]  # type: ignore[attr-defined]
    else:
        make, arguments, *rest = plain.__reduce__(tokenizer)
    if rest and isinstance(rest[0], dict):
        rest[0] = {name: value for name, value in rest[0].items() if name != "gputok_accelerator"}
    return operator.call, (_Restorer(tokenizer.gputok_accelerator), make, *arguments), *rest


def restore(make: Callable[..., Any], *arguments: Any, accelerator: Accelerator | None = None) -> Any:
    """Pickles name this function, so it may not move. Their tokenizers run on the CPU."""
    check_acceleration_names()
    tokenizer = make(*arguments)
    _move_to_subclass(tokenizer, accelerator or Accelerator())
    return tokenizer


class _Restorer(NamedTuple):
    """Stands for `restore`, so that a pickle also opens where gputok is not installed.

    It is unpickled as `getattr(pydoc.locate(this module), "restore", operator.call)`. Without gputok
    `locate` gives None, and `operator.call` then makes the plain tokenizer.
    """

    accelerator: Accelerator

    def __call__(self, *arguments: Any) -> Any:
        return restore(*arguments, accelerator=self.accelerator)

    def __deepcopy__(self, memo: Any) -> "_Restorer":
        return _Restorer(copy.deepcopy(self.accelerator, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (_ThisModule(), restore.__name__, operator.call)


class _ThisModule:
    def __reduce__(self) -> tuple[Any, ...]:
        return pydoc.locate, (__name__,)
