"""The tokenizer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch

from gputok.batch import Batch
from gputok.collate.chunking import chunk_texts
from gputok.collate.counting import count_tokens
from gputok.collate.extras import labels_of
from gputok.collate.options import (
    CALL_OPTIONS,
    ENCODING_OPTIONS,
    RAGGED_OPTIONS,
    CallOptions,
    EncodingOptions,
    Plan,
    RaggedOptions,
    make_plan,
)
from gputok.collate.packing import pack_batch, pack_rows
from gputok.constructors import Loadable
from gputok.decoders.chains import decode_strings
from gputok.decoders.stream import DecodeStream, DecodeStreams
from gputok.errors import InvalidTypeError, InvalidValueError, check_installed, check_whole
from gputok.inputs.text import Texts, TrustedText
from gputok.normalized import NormalizedString, normalized_by
from gputok.ragged import Ragged, as_ragged, flat_ids
from gputok.stages.added import MATCH_SPECIAL, TRUST_SPECIAL
from gputok.vocabulary import model_details

if TYPE_CHECKING:
    from gputok.integrations.transformers import GputokTokenizer

_MOST_PLANS = 64


def _trusting(texts: Texts | None, plan: Plan) -> Plan:
    """In a text that says which of its bytes are markup, special tokens match only there."""
    if isinstance(texts, TrustedText) and plan.request.specials == MATCH_SPECIAL:
        return plan._replace(request=plan.request._replace(specials=TRUST_SPECIAL))
    return plan


class Tokenizer(Loadable):
    """Text to tensors of ids, and back. Make one with `from_pretrained` or another loader.

    `texts` is a string, a sequence of strings, an Arrow string array or a `Text`. The options are
    listed in docs/interface.md. A call never changes a tokenizer, so threads can share one.
    """

    def __call__(
        self,
        text: Texts | None = None,
        text_pair: Texts | None = None,
        text_target: Texts | None = None,
        **options: Unpack[CallOptions],
    ) -> Batch:
        """Padded `[rows, length]` tensors on `device`, ready for `model(**batch)`.

        On CUDA it synchronises, unless the text is a `Text` on the device and
        `padding="max_length"`. `text_target` becomes `labels`, with -100 for padding.
        """
        if text is None and text_target is not None:
            text, text_target = text_target, None
        plan = self._plan(options, CALL_OPTIONS, text_pair is not None)
        batch = self._encoder.batch(text, text_pair, _trusting(text, plan), options.get("generator"))
        if text_target is not None:
            batch["labels"] = self._target_labels(text_target, batch, options)
        return batch

    def _target_labels(self, texts: Texts, batch: Batch, options: CallOptions) -> torch.Tensor | np.ndarray:
        shared: dict[str, Any] = {
            name: value
            for name, value in options.items()
            if not name.startswith("return_") and name != "stride"
        }
        if shared.get("truncation") == "only_second":
            shared["truncation"] = True
        targets = self(texts, **shared)
        labels = labels_of(targets["input_ids"], targets["attention_mask"] != 0)
        samples = batch.get("overflow_to_sample_mapping")
        rows = len(batch["input_ids"]) if samples is None or not len(samples) else int(samples[-1]) + 1
        if len(labels) != rows:
            raise InvalidValueError(
                f"text has {rows} rows but text_target has {len(labels)}. They must be as many."
            )
        labels = labels if samples is None else labels[samples]
        return labels.cpu().numpy() if options.get("return_tensors") == "np" else labels

    def _plan(self, options: Mapping[str, Any], known: Mapping[str, Any], pair: bool = False) -> Plan:
        context, plans = self._state
        if torch.compiler.is_compiling():
            return make_plan(context, options, known, pair)
        key = len(known), pair, *options.items(), *map(type, options.values())
        try:
            return plans[key]
        except KeyError:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            plans[key] = plan = make_plan(context, options, known, pair)
            return plan
        except TypeError:  # A value that cannot be hashed, and so is surely wrong.
            return make_plan(context, options, known, pair)

    def encode_batch(
        self, texts: Texts, text_pair: Texts | None = None, **options: Unpack[RaggedOptions]
    ) -> Ragged:
        """Every row's ids, without padding, on `device`. This is the fastest call."""
        plan = self._plan(options, RAGGED_OPTIONS, text_pair is not None)
        return self._encoder.ragged(texts, text_pair, _trusting(texts, plan), options.get("generator"))

    def encode(self, text: str | Sequence[str], **options: Unpack[EncodingOptions]) -> list[int]:
        """The ids of one text, or of one list of words with `is_split_into_words=True`."""
        if not isinstance(text, str) and not options.get("is_split_into_words"):
            raise InvalidTypeError(
                f"encode takes one string, not {type(text).__name__}. For several, use encode_batch."
            )
        return self._encoder.row(text, self._plan(options, ENCODING_OPTIONS), options.get("generator"))

    def tokenize(self, text: str | Sequence[str], **options: Unpack[EncodingOptions]) -> list[str]:
        """The tokens of one text, without the template."""
        options.setdefault("add_special_tokens", False)
        tokens = self._vocabulary.tokens
        return [tokens[index] or "" for index in self.encode(text, **options)]

    def count(
        self, texts: Texts, text_pair: Texts | None = None, **options: Unpack[EncodingOptions]
    ) -> torch.Tensor:
        """`encode_batch(texts).lengths`, in memory that does not grow with the number of tokens."""
        plan = self._plan(options | {"dtype": torch.int32}, ENCODING_OPTIONS, text_pair is not None)

        def encode(texts: Texts, pairs: Texts | None = None) -> Ragged:
            return self._encoder.ragged(texts, pairs, _trusting(texts, plan), options.get("generator"))

        if plan.request.sampling is not None or isinstance(texts, TrustedText):
            return encode(texts, text_pair).lengths  # A sample depends on the whole batch.
        return count_tokens(encode, [texts] if text_pair is None else [texts, text_pair], plan.words)

    def chunk(self, texts: Any, max_tokens: int, overlap: int = 0, **options: Any) -> list[list[str]]:
        """Cuts each text into strings that each encode, with the template, to at most `max_tokens`.

        Without `overlap`, which is in tokens, they join to the text. Cuts prefer a paragraph, then a
        line, a sentence and a word.
        """
        return chunk_texts(self, texts, max_tokens, overlap, options)

    def pack(
        self, texts: Texts | Ragged | Mapping[str, torch.Tensor], **options: Unpack[RaggedOptions]
    ) -> Batch:
        """Texts, a `Ragged` or a `Batch` as one row without padding, like `DataCollatorWithFlattening`."""
        if isinstance(texts, Ragged | Mapping) and options:
            raise InvalidTypeError(f"These rows are tokenized already, so {', '.join(options)} cannot apply.")
        if isinstance(texts, Mapping):
            return pack_batch(texts, self.device)
        return pack_rows(
            as_ragged(texts).to(self.device)
            if isinstance(texts, Ragged)
            else self.encode_batch(texts, **options)
        )

    def apply_chat_template(
        self,
        conversations: Any,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        tools: Sequence[dict[str, Any]] | None = None,
        documents: Sequence[dict[str, Any]] | None = None,
        chat_template: str | None = None,
        sanitize_control_tokens: bool = True,
        **options: Any,
    ) -> Any:
        """One conversation or many as a `Batch`, or as text with `tokenize=False`.

        It takes a call's options, and `return_labels="assistant"`. Other keywords go to the template.
        """
        from gputok.chat.encoding import apply_chat_template  # Jinja takes a while to import.

        options |= {"add_generation_prompt": add_generation_prompt, "tools": tools, "documents": documents}
        return apply_chat_template(
            self,
            self._state[0],
            conversations,
            chat_template,
            tokenize,
            continue_final_message,
            sanitize_control_tokens,
            options,
        )

    def decode(
        self, ids: Any, skip_special_tokens: bool = False, errors: str = "replace", unknown_ids: str = "raise"
    ) -> str:
        """The text of one row of ids. -100 is skipped."""
        row = flat_ids(ids)
        return self._decoder.decode(row, np.array([0, len(row)]), skip_special_tokens, errors, unknown_ids)[0]

    def batch_decode(
        self,
        rows: Any,
        attention_mask: Any = None,
        skip_special_tokens: bool = False,
        errors: str = "replace",
        unknown_ids: str = "raise",
    ) -> list[str]:
        """The text of each row: of lists, a matrix or a `Ragged`, on any device."""
        ragged = as_ragged(rows, attention_mask).to("cpu")
        return self._decoder.decode(
            ragged.ids.numpy(), ragged.offsets.numpy(), skip_special_tokens, errors, unknown_ids
        )

    def decode_stream(
        self,
        prompt_ids: Iterable[int] = (),
        skip_special_tokens: bool = False,
        errors: str = "replace",
        unknown_ids: str = "raise",
    ) -> DecodeStream:
        """Decodes the ids that follow a prompt, one `step` at a time."""
        return DecodeStream(self._decoder, prompt_ids, skip_special_tokens, errors, unknown_ids)

    def decode_streams(
        self,
        prompts: Iterable[Iterable[int]] = (),
        skip_special_tokens: bool = False,
        errors: str = "replace",
        unknown_ids: str = "raise",
    ) -> DecodeStreams:
        """A stream for each prompt's ids, all stepped at once. Streams can join and leave."""
        return DecodeStreams(self._decoder, prompts, skip_special_tokens, errors, unknown_ids)

    def token_bytes(self, skip_special_tokens: bool = False) -> list[bytes]:
        """By id, the bytes that it adds in the middle of a text, as grammar engines want them."""
        return self._decoder.token_bytes(skip_special_tokens)

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        """Runs the decoder on token strings."""
        return decode_strings(self._decoder.chain, tokens, "replace")

    def normalize(self, text: str) -> NormalizedString:
        """The text after the normalisers, aligned with the original."""
        return normalized_by(self._vocabulary.spec.normalizers, text)

    def as_transformers(self) -> "GputokTokenizer":
        """A `PreTrainedTokenizerBase` that runs on these kernels, with transformers' defaults."""
        check_installed("transformers", "transformers")
        from gputok.integrations.transformers import GputokTokenizer

        return GputokTokenizer(self)

    @property
    def device(self) -> torch.device:
        return self._encoder.device

    @property
    def tables(self) -> dict[str, torch.Tensor]:
        """What the kernels read. Never write to these; their names and layouts may change."""
        return dict(self._encoder.tables())

    @property
    def vocab_size(self) -> int:
        """The highest id plus one, added tokens included."""
        return self._vocabulary.size

    def __len__(self) -> int:
        return self._vocabulary.size

    def get_vocab(self) -> dict[str, int]:
        return dict(self._vocabulary.ids)

    def token_to_id(self, token: str) -> int | None:
        if not isinstance(token, str | None):
            raise InvalidTypeError(f"token_to_id takes one string, not {type(token).__name__}.")
        return self._vocabulary.ids.get(token)

    def id_to_token(self, id: int) -> str | None:
        index = check_whole("id", id)
        return self._vocabulary.tokens[index] if 0 <= index < len(self) else None

    def model_details(self) -> dict[str, Any]:
        """`model_type`, and that model's settings."""
        return model_details(self._vocabulary.spec.model)

    def __repr__(self) -> str:
        return (
            f"Tokenizer({self.model_details()['model_type']}, vocab_size={len(self)}, device={self.device})"
        )
