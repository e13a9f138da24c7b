"""The keywords of the chat calls."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

TemplateFunction: TypeAlias = Callable[..., Iterable[object]]  # It returns parts.
# A message may also be a dataclass or a pydantic model.
Messages: TypeAlias = Iterable[Mapping[str, object] | object]
# Messages, or a dict of "messages" with that conversation's "tools", "documents" and "chat_template_kwargs".
Conversations: TypeAlias = Messages | Iterable[Messages | Mapping[str, object]] | Mapping[str, object]
Tools: TypeAlias = Sequence[Mapping[str, object] | Callable[..., object]]
Labels: TypeAlias = bool | Literal["assistant", "last"] | None
Truncation: TypeAlias = bool | Literal["turns", "longest_first", "only_first", "do_not_truncate"] | None
