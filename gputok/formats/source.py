"""What a tokenizer was made from: enough to build it again, to pickle it and to save it."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gputok.errors import FormatError
from gputok.formats.checks import BOM, check_ids, naming, reject_stand_ins
from gputok.formats.hf_json import read_tokenizer_json
from gputok.formats.sentencepiece_model import read_sentencepiece
from gputok.formats.tiktoken_ranks import is_rank_file, read_tiktoken
from gputok.spec import FIRST_TEXT, SECOND_TEXT, Slot, Spec, Templates


@dataclass(frozen=True)
class Source:
    kind: Literal["tokenizers", "sentencepiece", "tiktoken"]
    data: bytes
    name: str = "The tokenizer"  # For errors only.
    exact_floats: bool = False  # The JSON is a live object's, whose scores were parsed long ago.
    # For the formats that have no template: the ids that go before and after each text.
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    # What a rank file does not hold.
    pattern: str = ""
    special_tokens: Mapping[str, int] = field(default_factory=dict)
    plain_tokens: Sequence[str] = ()  # Those of `special_tokens` that are always matched.
    add_prefix_space: bool = False

    def read(self) -> Spec:
        with naming(self.name):
            if self.kind == "tokenizers":
                spec = read_tokenizer_json(self.data, self.exact_floats)
            elif self.kind == "sentencepiece":
                spec = read_sentencepiece(self.data)
            else:
                spec = read_tiktoken(
                    self.data, self.pattern, self.special_tokens, self.plain_tokens, self.add_prefix_space
                )
            check_ids([*self.before, *self.after])
        if not self.before and not self.after:
            return spec
        single, second = (
            tuple(Slot(index, kind) for index in (*self.before, text, *self.after))
            for kind, text in enumerate((FIRST_TEXT, SECOND_TEXT))
        )
        return replace(spec, templates=Templates(single, single + second))

    def settings(self) -> dict[str, Any]:
        """The fields that are set, other than the data and the name, as JSON values."""
        chosen = {key: value for key, value in vars(self).items() if key not in ("data", "name") and value}
        return dict(json.loads(json.dumps(chosen)))

    def digest(self) -> str:
        """Stored in manifests and loader states, so it must never change for the same source."""
        return hashlib.sha256(json.dumps(self.settings(), sort_keys=True).encode() + self.data).hexdigest()


def source_of(data: bytes, name: str) -> Source:
    """A `tokenizer.json` or a SentencePiece model, told apart by content."""
    with naming(name):
        reject_stand_ins(data)
    if is_rank_file(data):
        raise FormatError(
            f"{name} is a tiktoken rank file, which does not hold its pattern. "
            "Load it with Tokenizer.from_tiktoken(path, pattern=..., special_tokens=...)."
        )
    is_json = re.match(rb'\s*(\{\s*("|\}|$)|\[\s*["{\]])', data[:4096].removeprefix(BOM))
    return Source("tokenizers" if is_json else "sentencepiece", data, name=name)
