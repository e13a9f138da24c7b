"""The tokenizer."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, Unpack, overload

import numpy as np
import torch

from gputok.backends.devices import resolve_device
from gputok.batch import Batch, labels_of
from gputok.chat.conversation import Conversation
from gputok.chat.options import Conversations, Labels, Messages, TemplateFunction, Tools, Truncation
from gputok.collate.chunking import chunk_texts
from gputok.collate.counting import count_tokens
from gputok.collate.cutting_encoder import CuttingEncoder
from gputok.collate.encoder import Encoder, encoder_for
from gputok.collate.function_encoder import FunctionEncoder
from gputok.collate.length_batches import length_batches
from gputok.collate.options import (
    CALL_OPTIONS,
    ENCODING_OPTIONS,
    RAGGED_OPTIONS,
    CallOptions,
    Context,
    EncodingOptions,
    Plan,
    RaggedOptions,
    TextOptions,
    check_keywords,
    make_plan,
)
from gputok.collate.packing import pack_batch, pack_rows
from gputok.collate.parts import Part, PartsOptions, encode_parts
from gputok.collate.retokenize import Retokenizer
from gputok.decoders.chains import decode_strings
from gputok.decoders.decoder import IdDecoder
from gputok.decoders.id_rows import IdBatch, Ids
from gputok.decoders.stream import DecodeStream, DecodeStreams
from gputok.decoders.strings import Errors, UnknownIds, skipped_flags
from gputok.errors import GputokError, InvalidTypeError, InvalidValueError, check_installed, check_whole
from gputok.formats import edits, live, loading, saved
from gputok.formats.checks import StrPath, as_path, naming
from gputok.formats.fingerprint import fingerprint
from gputok.formats.hub import HubOptions
from gputok.formats.settings import ChatTemplate, Loaded, LoaderOptions, Settings, assigned, settled
from gputok.formats.source import write
from gputok.inputs.text import Text, Texts, TrustedText
from gputok.normalized import NormalizedString, normalized_by
from gputok.ragged import Ragged, as_ragged
from gputok.spec import Source, Spec
from gputok.stages.added import MATCH_SPECIAL, TRUST_SPECIAL
from gputok.vocabulary import Vocabulary, model_details

if TYPE_CHECKING:
    from gputok.integrations.transformers import GputokTokenizer

_MOST_PLANS = 64
Device = torch.device | str | int | None
Value = TypeVar("Value")


class _Setting(Generic[Value]):
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, owner: "Tokenizer", kind: type | None = None) -> Value:
        return self if owner is None else owner._read(self.name)

    def __set__(self, owner: "Tokenizer", value: Value | None) -> None:
        owner._assign(self.name, value)


def _trusting(texts: Texts | None, plan: Plan) -> Plan:
    """In a text that says which of its bytes are markup, special tokens match only there."""
    if isinstance(texts, TrustedText) and plan.request.specials == MATCH_SPECIAL:
        return plan._replace(request=plan.request._replace(specials=TRUST_SPECIAL))
    return plan


class Tokenizer:
    """Text to tensors of ids, and back. Make one with `from_pretrained` or another loader.

    Every loader takes `device` (CUDA if torch has it, else the CPU), `add_prefix_space`, and any
    assignable attribute, such as `padding_side="left"`.

    `texts` is a string, a sequence of strings, an Arrow string array or a `Text`. The options are
    listed in docs/interface.md. A call never changes a tokenizer, so threads can share one.
    """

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

    # Loading.

    def __init__(self) -> None:
        raise InvalidTypeError("Make a Tokenizer with from_pretrained, from_file or another loader.")

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: StrPath,
        device: Device = None,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        cache_dir: StrPath | None = None,
        local_files_only: bool = False,
        add_bos_token: bool | None = None,
        add_eos_token: bool | None = None,
        fix_mistral_regex: bool | None = None,
        use_fast: bool | None = None,
        trust_remote_code: bool | None = None,
        **attributes: Unpack[LoaderOptions],
    ) -> Self:
        """A Hub repository or a folder, with the special tokens and settings in its config files.

        The keywords are `AutoTokenizer`'s. `use_fast` and `trust_remote_code` change nothing: no remote
        code is ever run.
        """
        hub = HubOptions(
            revision=revision,
            subfolder=subfolder,
            token=token,
            cache_dir=cache_dir,
            local_files_only=local_files_only,
        )
        keywords = {
            "add_bos_token": add_bos_token,
            "add_eos_token": add_eos_token,
            "fix_mistral_regex": fix_mistral_regex,
        }
        check_keywords(attributes, (*LoaderOptions.__annotations__, *hub, *keywords))
        return cls._load(loading.from_pretrained(name_or_folder, hub, keywords), device, attributes)

    @classmethod
    def from_file(cls, path: StrPath, device: Device = None, **attributes: Unpack[LoaderOptions]) -> Self:
        """A `tokenizer.json`, a SentencePiece `.model` or a `tekken.json`, told apart by content."""
        return cls._load(loading.from_file(path), device, attributes)

    @classmethod
    def from_bytes(cls, data: bytes, device: Device = None, **attributes: Unpack[LoaderOptions]) -> Self:
        """The content of a file that `from_file` would take."""
        return cls._load(loading.from_bytes(data), device, attributes)

    @classmethod
    def from_sentencepiece(
        cls, model: object, device: Device = None, **attributes: Unpack[LoaderOptions]
    ) -> Self:
        """A `SentencePieceProcessor` or a `ModelProto`."""
        return cls._load(live.from_sentencepiece(model), device, attributes)

    @classmethod
    def from_tiktoken(
        cls,
        encoding: object,
        pattern: str | None = None,
        special_tokens: Mapping[str, int] | None = None,
        device: Device = None,
        **attributes: Unpack[LoaderOptions],
    ) -> Self:
        """A `tiktoken.Encoding`, its name, or a rank file with its pattern. Gives `encode_ordinary`'s ids."""
        return cls._load(live.from_tiktoken(encoding, pattern, special_tokens), device, attributes)

    @classmethod
    def from_transformers(
        cls, tokenizer: object, device: Device = None, **attributes: Unpack[LoaderOptions]
    ) -> Self:
        """A live tokenizer of transformers or tokenizers, as it is now."""
        if isinstance(own := getattr(tokenizer, "gputok_tokenizer", None), Tokenizer):
            return cls._load(own._with_spec(own._vocabulary.spec), device, attributes)
        return cls._load(live.from_transformers(tokenizer), device, attributes)

    @classmethod
    def default(cls, device: Device = None, **attributes: Unpack[LoaderOptions]) -> Self:
        """The small SentencePiece BPE model inside the package. It adds bos and eos."""
        return cls._load(loading.default(), device, attributes)

    # Encoding.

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
        if text is None:
            raise InvalidTypeError("Expected a string or a sequence of strings, not NoneType.")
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

    def batches(
        self, texts: Texts, text_pair: Texts | None = None, *, max_tokens: int, **options: Unpack[CallOptions]
    ) -> Iterator[tuple[torch.Tensor, Batch]]:
        """Yields `(indices, batch)`: padded rows of about one length, longest first, and which they are.

        A batch has at most `max_tokens` cells, or is one row. One string as `texts` goes with every pair.
        """
        plan = self._plan(options, CALL_OPTIONS, text_pair is not None)
        return length_batches(self._encoder, texts, text_pair, max_tokens, plan, options.get("generator"))

    @overload
    def chunk(
        self,
        texts: Texts,
        max_tokens: int,
        overlap: int = 0,
        *,
        return_offsets: Literal[False] = False,
        **options: Unpack[TextOptions],
    ) -> list[list[str]]: ...

    @overload
    def chunk(
        self,
        texts: Texts,
        max_tokens: int,
        overlap: int = 0,
        *,
        return_offsets: Literal[True],
        **options: Unpack[TextOptions],
    ) -> list[list[tuple[int, int]]]: ...

    def chunk(
        self,
        texts: Texts,
        max_tokens: int,
        overlap: int = 0,
        *,
        return_offsets: bool = False,
        **options: Unpack[TextOptions],
    ) -> list[list[str]] | list[list[tuple[int, int]]]:
        """Cuts each text into strings that each encode, with the template, to at most `max_tokens`.

        Without `overlap`, which is in tokens, they join to the text. Cuts prefer a paragraph, then a
        line, a sentence and a word. With `return_offsets`, each is a start and an end in code points.
        """
        check_keywords(options, tuple(TextOptions.__annotations__))
        counting = self._plan({**options, "dropout": 0, "dtype": torch.int32}, RAGGED_OPTIONS)
        return chunk_texts(self._encoder, texts, counting, max_tokens, overlap, return_offsets)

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

    def encode_parts(self, rows: Iterable[Iterable[Part]], **options: Unpack[PartsOptions]) -> Ragged:
        """Rows of text, `Markup` and ready ids, as a `Ragged` with `part_ids`. No template is added.

        Only `Markup` can make special tokens. Neighbouring strings are tokenized as one text.
        """
        return encode_parts(self, rows, options)

    @overload
    def apply_chat_template(
        self,
        conversations: Conversations,
        *,
        tokenize: Literal[True] = True,
        return_labels: Labels = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        tools: Tools | Sequence[Tools | None] | None = None,
        documents: Sequence[Mapping[str, object]] | None = None,
        chat_template: str | TemplateFunction | None = None,
        max_length: int | None = None,
        truncation: Truncation = None,
        sanitize_control_tokens: bool | None = None,
        **keywords: object,
    ) -> Batch: ...

    @overload
    def apply_chat_template(
        self,
        conversations: Conversations,
        *,
        tokenize: Literal[False],
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        tools: Tools | Sequence[Tools | None] | None = None,
        documents: Sequence[Mapping[str, object]] | None = None,
        chat_template: str | TemplateFunction | None = None,
        **keywords: object,
    ) -> str | list[str]: ...

    def apply_chat_template(
        self, conversations: Conversations, *, tokenize: bool = True, **keywords: object
    ) -> Batch | str | list[str]:
        """One conversation or many as a padded `Batch`, or as text with `tokenize=False`.

        It takes the keywords of `encode_chats`, and a call's options for padding.
        """
        from gputok.chat.encoding import apply_chat_template  # Jinja takes a while to import.

        return apply_chat_template(self, conversations, tokenize, keywords)

    def encode_chats(
        self,
        conversations: Conversations,
        *,
        return_labels: Labels = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        tools: Tools | Sequence[Tools | None] | None = None,
        documents: Sequence[Mapping[str, object]] | None = None,
        chat_template: str | TemplateFunction | None = None,
        max_length: int | None = None,
        truncation: Truncation = None,
        sanitize_control_tokens: bool | None = None,
        on_error: Callable[[GputokError], object] | None = None,
        **keywords: object,
    ) -> Ragged:
        """Conversations without padding, and their labels. `max_length` drops the oldest turns.

        Other keywords are options of `encode_batch`, or go to the template. With `on_error`, an error
        about one conversation is passed to it, and that row is left empty.
        """
        from gputok.chat.encoding import encode_chats

        keywords |= {
            "return_labels": return_labels,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "documents": documents,
            "chat_template": chat_template,
            "max_length": max_length,
            "truncation": truncation,
            "sanitize_control_tokens": sanitize_control_tokens,
        }
        return encode_chats(self, conversations, on_error, keywords)

    def conversation(
        self, messages: Messages, tools: Tools | None = None, **keywords: object
    ) -> Conversation:
        """A conversation that grows by tokens, ready for the model's turn. Keywords go to the template."""
        return Conversation(self, messages, {"tools": tools, **keywords})

    def decode(
        self,
        ids: Ids | int,
        skip_special_tokens: bool = False,
        errors: Errors = "replace",
        unknown_ids: UnknownIds = "raise",
    ) -> str:
        """The text of one row of ids. -100 is skipped."""
        return self._decoder.decode_row(ids, skip_special_tokens, errors, unknown_ids)

    def batch_decode(
        self,
        rows: IdBatch,
        attention_mask: IdBatch | None = None,
        skip_special_tokens: bool = False,
        errors: Errors = "replace",
        unknown_ids: UnknownIds = "raise",
    ) -> list[str]:
        """`decode_to_text` as strings. It runs on the CPU, wherever the ids are."""
        options = skip_special_tokens, errors, unknown_ids
        return self._decoder.decode_to_text(None, rows, attention_mask, *options).tolist()

    def decode_to_text(
        self,
        ids: IdBatch,
        attention_mask: IdBatch | None = None,
        skip_special_tokens: bool = False,
        errors: Errors = "replace",
        unknown_ids: UnknownIds = "raise",
    ) -> Text:
        """The text of each row of a matrix, a `Ragged` or lists, on `device`. It synchronises."""
        options = skip_special_tokens, errors, unknown_ids
        return self._decoder.decode_to_text(self._encoder.backend, ids, attention_mask, *options).to(
            self.device
        )

    def retokenize(
        self,
        ids: IdBatch,
        source: "Tokenizer",
        attention_mask: IdBatch | None = None,
        *,
        return_alignment: bool = False,
        skip_special_tokens: bool = True,
        unknown_ids: UnknownIds = "raise",
        **options: Unpack[RaggedOptions],
    ) -> Ragged:
        """This tokenizer's ids for the text of `source`'s ids. The text can make no special token.

        With `return_alignment`, `group_ids` and `source_group_ids` number the smallest groups of tokens
        that cover the same text on both sides. See docs/decoding.md.
        """
        if not isinstance(source, Tokenizer):
            raise InvalidTypeError(
                f"source must be the gputok.Tokenizer of the ids, not {type(source).__name__}."
            )
        options.setdefault("split_special_tokens", True)
        retokenizer = Retokenizer(
            source._decoder.batch_decoder(source._encoder.backend),
            skipped_flags(skip_special_tokens, unknown_ids),
            lambda options: self._plan(options, RAGGED_OPTIONS),
            self._encoder,
        )
        if return_alignment:
            return retokenizer.aligned(
                ids, attention_mask, options, self._decoder.aligner(self._encoder.backend)
            )
        return retokenizer.plain(ids, attention_mask, options)

    def find_stops(
        self,
        ids: IdBatch,
        stop_strings: str | Iterable[str],
        attention_mask: IdBatch | None = None,
        *,
        skip_special_tokens: bool = False,
        unknown_ids: UnknownIds = "raise",
    ) -> torch.Tensor:
        """For each row, the number of tokens up to and with the one that completes a stop string, or -1.

        It never synchronises. So on a GPU it cannot raise for an unknown id, and gives -2 for that row.
        """
        arguments = ids, stop_strings, attention_mask, skip_special_tokens, unknown_ids
        return self._decoder.find_stops(self._encoder.backend, *arguments).to(self.device)

    def decode_stream(
        self,
        prompt_ids: Ids = (),
        skip_special_tokens: bool = False,
        errors: Errors = "replace",
        unknown_ids: UnknownIds = "raise",
    ) -> DecodeStream:
        """Decodes the ids that follow a prompt, one `step` at a time."""
        return DecodeStream(self._decoder.strings, prompt_ids, skip_special_tokens, errors, unknown_ids)

    def decode_streams(
        self,
        prompts: IdBatch = (),
        skip_special_tokens: bool = False,
        errors: Errors = "replace",
        unknown_ids: UnknownIds = "raise",
    ) -> DecodeStreams:
        """A stream for each prompt's ids, all stepped at once. Streams can join and leave."""
        return DecodeStreams(self._decoder.strings, prompts, skip_special_tokens, errors, unknown_ids)

    def token_bytes(self, skip_special_tokens: bool = False) -> list[bytes]:
        """By id, the bytes that it adds in the middle of a text, as grammar engines want them."""
        return self._decoder.strings.token_bytes(skip_special_tokens)

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        """Runs the decoder on token strings."""
        return decode_strings(self._decoder.chain, tokens, "replace")

    # What it is made of.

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

    # Changing and storing.

    def to(self, device: Device) -> Self:
        """A new tokenizer, with its tables on `device`."""
        return self._edited(self._vocabulary.spec, resolve_device(device))

    def with_tokens(self, tokens: edits.Token | Iterable[edits.Token], special: bool = False) -> Self:
        """A new tokenizer that also has these tokens. Those that are new get the next free ids.

        A token is a string, or an object like `tokenizers.AddedToken`, whose flags are kept.
        """
        return self._edited(edits.with_tokens(self._vocabulary.spec, tokens, special))

    def with_pipeline(self, **parts: Unpack[edits.Parts]) -> Self:
        """A new tokenizer with another `normalizer`, `pre_tokenizer`, `post_processor` or `decoder`.

        Each is a dict as in `tokenizer.json`, an object of tokenizers, or None to remove it.
        A normaliser may also be a function that edits a `NormalizedString` in place.
        """
        check_keywords(parts, tuple(edits.Parts.__annotations__))
        return self._edited(edits.with_parts(self._vocabulary.spec, parts))

    def save_pretrained(self, folder: StrPath) -> list[Path]:
        """Writes files that `from_pretrained` and the source's own library both load."""
        return saved.write_folder(as_path(folder), self._vocabulary.spec, self._state[0].settings)

    @property
    def _source(self) -> Source:
        """The file that would be saved."""
        return write(self._vocabulary.spec)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary, rules and template, but not of what can be assigned."""
        return fingerprint(self._vocabulary.spec)

    def __copy__(self) -> Self:
        return self._edited(self._vocabulary.spec)

    def __deepcopy__(self, memo: object) -> Self:
        return self._edited(self._vocabulary.spec)

    def __getstate__(self) -> dict[str, Any]:
        return saved.pickled(self._vocabulary.spec, self._state[0].settings) | {
            "device": self._encoder.device.type
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._build(saved.unpickled(state), resolve_device(state["device"]))

    @classmethod
    def _load(cls, loaded: Loaded, device: Device, attributes: LoaderOptions) -> Self:
        check_keywords(attributes, tuple(LoaderOptions.__annotations__))
        if (prefix := attributes.pop("add_prefix_space", None)) is not None:
            loaded = loaded._replace(spec=edits.with_prefix_space(loaded.spec, bool(prefix)))
        tokenizer = cls.__new__(cls)._build(loaded, resolve_device(device))
        for name, value in attributes.items():
            setattr(tokenizer, name, value)
        return tokenizer

    def _build(self, loaded: Loaded, device: torch.device, like: Encoder | None = None) -> Self:
        """`like` is an encoder of the same model and pre-tokenizers, whose tables may be reused."""
        spec, settings, roles = loaded
        self._vocabulary = Vocabulary(spec)
        with naming(spec.source.name):
            self._encoder = (FunctionEncoder if spec.host_function else encoder_for)(spec, device, like)
            if spec.row_cuts:
                self._encoder = CuttingEncoder(self._encoder, spec.row_cuts)
            self._decoder = IdDecoder(spec, self._vocabulary)
        self._adopt(
            settled(settings, spec, self._vocabulary.id_of, dict(spec.roles) if roles is None else roles)
        )
        return self

    def _with_spec(self, spec: Spec) -> Loaded:
        return Loaded(spec, self._state[0].settings, {})

    def _edited(self, spec: Spec, device: torch.device | None = None) -> Self:
        """A new tokenizer with these settings. It shares the tables that the edit has left alone."""
        old = self._vocabulary.spec
        like = (
            self._encoder if spec.model is old.model and spec.pre_tokenizers == old.pre_tokenizers else None
        )
        return (
            type(self).__new__(type(self))._build(self._with_spec(spec), device or self._encoder.device, like)
        )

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
