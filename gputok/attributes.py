"""A tokenizer's assignable attributes: special tokens, sides, length and chat template."""

from typing import Any, Generic, TypeVar

from gputok.collate.options import Context
from gputok.formats.settings import ChatTemplate, Settings, assigned
from gputok.vocabulary import Vocabulary

Value = TypeVar("Value")


class _Setting(Generic[Value]):
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, owner: "Attributes", kind: type | None = None) -> Value:
        return self if owner is None else owner._read(self.name)

    def __set__(self, owner: "Attributes", value: Value | None) -> None:
        owner._assign(self.name, value)


class Attributes:
    bos_token = _Setting[str | None]()
    eos_token = _Setting[str | None]()
    unk_token = _Setting[str | None]()
    pad_token = _Setting[str | None]()
    cls_token = _Setting[str | None]()
    sep_token = _Setting[str | None]()
    mask_token = _Setting[str | None]()
    bos_token_id = _Setting[int | None]()
    eos_token_id = _Setting[int | None]()
    unk_token_id = _Setting[int | None]()
    pad_token_id = _Setting[int]()  # Always the id that padding uses: pad's, else eos, else 0.
    cls_token_id = _Setting[int | None]()
    sep_token_id = _Setting[int | None]()
    mask_token_id = _Setting[int | None]()
    padding_side = _Setting[str]()
    truncation_side = _Setting[str]()
    model_max_length = _Setting[int | None]()
    chat_template = _Setting[ChatTemplate | None]()
    chat_control_tokens = _Setting[list[str] | None]()

    _vocabulary: Vocabulary
    # Replaced whole, so that a call in another thread sees the old settings or the new. The dict
    # holds the plans that were made from them.
    _state: tuple[Context, dict[Any, Any]]

    def _adopt(self, settings: Settings) -> None:
        def first_id(*tokens: str | None) -> int | None:
            return next((self._vocabulary.id_of(token) for token in tokens if token is not None), None)

        bos_id = first_id(settings.bos_token, settings.cls_token)
        eos_id = first_id(settings.eos_token, settings.sep_token)
        pad_id = first_id(settings.pad_token, settings.eos_token) or 0
        self._state = Context(self._vocabulary.spec, settings, bos_id, eos_id, pad_id), {}

    def _read(self, name: str) -> Any:
        context = self._state[0]
        if name == "pad_token_id":
            return context.pad_id
        if not name.endswith("_id"):
            return getattr(context.settings, name)
        return self._vocabulary.id_of(getattr(context.settings, name.removesuffix("_id")))

    def _assign(self, name: str, value: object) -> None:
        context = self._state[0]
        self._adopt(assigned(context.settings, name, value, self._vocabulary.spec, self._vocabulary.id_of))
