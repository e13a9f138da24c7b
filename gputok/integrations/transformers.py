"""A transformers tokenizer that runs on gputok's kernels."""

import functools
import os
from types import SimpleNamespace
from typing import Any

from transformers import AddedToken, BatchEncoding, PreTrainedTokenizerBase

from gputok.errors import InvalidValueError, UnsupportedError
from gputok.formats.editing import with_edges
from gputok.formats.live import config_from
from gputok.formats.settings import ROLES, config_of, settings_from
from gputok.integrations.columns import columns_of
from gputok.integrations.encodings import LazyColumns, RowEncoding
from gputok.integrations.private_names import check_adapter_names
from gputok.tokenizer import Tokenizer

_PASSED_ON = (
    "add_special_tokens",
    "is_split_into_words",
    "return_overflowing_tokens",
    "return_special_tokens_mask",
    "return_offsets_mapping",
)
_DETAILS = "offsets_mapping", "word_ids", "sequence_ids", "special_tokens_mask", "token_type_ids"


class GputokTokenizer(PreTrainedTokenizerBase):
    """Made by `Tokenizer.as_transformers`. Its defaults and return types are transformers' own."""

    is_fast = True

    def __init__(self, tok: Tokenizer) -> None:
        check_adapter_names()
        self._tok, self._process = tok.to(tok.device), os.getpid()
        config = config_of(tok._state[0].settings)
        named = {config[role] for role in ROLES}
        others = [token for token in tok._vocabulary.special_tokens if token not in named]
        super().__init__(**config, extra_special_tokens=others)

    @classmethod
    def from_pretrained(cls, name_or_folder: Any, **options: Any) -> "GputokTokenizer":
        return cls(Tokenizer.from_pretrained(name_or_folder, **options))

    @property
    def gputok_tokenizer(self) -> Tokenizer:
        """The tokenizer inside, with this one's special tokens and settings."""
        tok = self._here()
        tok._adopt(settings_from(config_from(self)))
        return tok

    def _here(self) -> Tokenizer:
        """Results go to the host anyway, so a forked worker can simply use the CPU."""
        if self._process != os.getpid() and self._tok.device.type == "cuda":
            self._tok = self._tok.to("cpu")
        return self._tok

    def __getstate__(self) -> dict[str, Any]:
        """The same in every run, since `datasets` hashes it; and never tied to a GPU."""
        tok = self._tok if self._tok.device.type == "cpu" else self._tok.to("cpu")
        return vars(self) | {"_tok": tok, "_process": None}

    def save_pretrained(self, save_directory: Any, **_: Any) -> tuple[str, ...]:
        return tuple(map(str, self.gputok_tokenizer.save_pretrained(save_directory)))

    # The vocabulary.

    @property
    def _tokenizer(self) -> Any:
        """The token classification pipeline reads the model's subword prefix from here."""
        return SimpleNamespace(model=SimpleNamespace(**self._tok.model_details()))

    @property
    def vocab_size(self) -> int:
        return len(self._tok._vocabulary.spec.tokens)

    def __len__(self) -> int:
        return len(self._tok)

    def get_vocab(self) -> dict[str, int]:
        return self._tok.get_vocab()

    vocab = property(get_vocab)

    @property
    def added_tokens_decoder(self) -> dict[int, Any]:
        flags = "single_word", "lstrip", "rstrip", "normalized", "special"
        tokens = sorted(self._tok._vocabulary.spec.added_tokens, key=lambda token: token.id)
        return {t.id: AddedToken(t.content, **{flag: getattr(t, flag) for flag in flags}) for t in tokens}

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: index for index, token in self.added_tokens_decoder.items()}

    added_tokens_encoder = property(get_added_vocab)

    def _add_tokens(self, new_tokens: list[Any], special_tokens: bool = False) -> int:
        before = len(self)
        self._tok = self._here().with_tokens(new_tokens, special=special_tokens)
        return len(self) - before

    def _convert_token_to_id_with_added_voc(self, token: str) -> int | None:
        index = self._tok.token_to_id(token)
        return self._tok.token_to_id(self.unk_token) if index is None else index

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        if isinstance(ids, int):
            return self._tok.id_to_token(ids)
        skipped = set(self.all_special_ids if skip_special_tokens else ())
        return [self._tok.id_to_token(index) for index in map(int, ids) if index not in skipped]

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        templates = self._tok._vocabulary.spec.templates
        return sum(slot.id >= 0 for slot in (templates.pair if pair else templates.single))

    # The template.

    @property
    def add_bos_token(self) -> bool:
        return self._tok._vocabulary.spec.templates.single[0].id == self.bos_token_id

    @add_bos_token.setter
    def add_bos_token(self, wanted: bool) -> None:
        self._frame(wanted, self.add_eos_token)

    @property
    def add_eos_token(self) -> bool:
        return self._tok._vocabulary.spec.templates.single[-1].id == self.eos_token_id

    @add_eos_token.setter
    def add_eos_token(self, wanted: bool) -> None:
        self._frame(self.add_bos_token, wanted)

    def _frame(self, bos: bool, eos: bool) -> None:
        if (bos, eos) != (self.add_bos_token, self.add_eos_token):
            before = {self.bos_token: self.bos_token_id} if bos and self.bos_token else {}
            after = {self.eos_token: self.eos_token_id} if eos and self.eos_token else {}
            self._tok = self._here()._edited(with_edges(self._tok._source, before, after))

    # Encoding.

    def tokenize(
        self, text: Any, pair: Any = None, add_special_tokens: bool = False, **options: Any
    ) -> list[str]:
        ids = self(text, pair, add_special_tokens=add_special_tokens, **options)["input_ids"]
        return list(self.convert_ids_to_tokens(ids))

    def _encode_plus(self, text: Any, text_pair: Any = None, return_tensors: Any = None, **given: Any) -> Any:
        options, words = self._options(given), given.get("is_split_into_words")
        is_batch = not isinstance(text, str) and not (words and (not len(text) or isinstance(text[0], str)))
        if not is_batch:
            text, text_pair = [text], [text_pair] if text_pair else None
        elif (
            text_pair is None
            and len(text)
            and isinstance(text[0], list | tuple)
            and not (words and (not text[0] or isinstance(text[0][0], str)))
        ):
            text, text_pair = zip(*text)
        pad_id = self.pad_token_id if options.pop("pads") else None
        as_tensors = return_tensors is not None and pad_id is not None
        run = functools.partial(columns_of, self._here(), list(text), text_pair, pad_id)
        columns = run(options, as_tensors)
        rows, wants_mask = len(columns["input_ids"]), given.get("return_attention_mask")
        if wants_mask is False or (wants_mask is None and "attention_mask" not in self.model_input_names):
            del columns["attention_mask"]
        if given.get("return_length"):
            columns["length"] = list(map(len, columns["input_ids"]))
        if not is_batch and return_tensors is None and not given.get("return_overflowing_tokens"):
            columns = {name: values if name == "length" else values[0] for name, values in columns.items()}
        lazy = LazyColumns(
            functools.partial(run, options | {f"return_{name}": True for name in _DETAILS}, False)
        )
        encodings = [RowEncoding(lazy, row, 1 + (text_pair is not None)) for row in range(rows)]
        return BatchEncoding(columns, encodings or None, tensor_type=return_tensors)

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("sanitize_control_tokens"):
            raise UnsupportedError("For sanitize_control_tokens, call apply_chat_template.")
        padding, truncation = (
            getattr(given.get(f"{name}_strategy"), "value", None) for name in ("padding", "truncation")
        )
        pads, types, splits = (
            padding in ("longest", "max_length"),
            given.get("return_token_type_ids"),
            given.get("split_special_tokens"),
        )
        return {name: given[name] for name in _PASSED_ON if name in given} | {
            "pads": pads,
            "padding": padding if pads else True,
            "padding_side": (given.get("padding_side") or self.padding_side) if pads else "right",
            "pad_to_multiple_of": given.get("pad_to_multiple_of") if pads else None,
            "truncation": truncation or False,
            "truncation_side": self.truncation_side,
            "max_length": given.get("max_length"),
            "stride": given.get("stride") or 0,
            "split_special_tokens": self.split_special_tokens if splits is None else splits,
            "return_token_type_ids": "token_type_ids" in self.model_input_names if types is None else types,
        }

    def apply_chat_template(self, conversation: Any, *arguments: Any, **options: Any) -> Any:
        """With `sanitize_control_tokens=True`, gputok's own guard does the work."""
        if not options.pop("sanitize_control_tokens", None) or not options.get("tokenize", True):
            return super().apply_chat_template(conversation, *arguments, **options)
        if arguments or options.pop("return_assistant_tokens_mask", False):
            raise InvalidValueError(
                "With sanitize_control_tokens, pass keywords only, and no assistant mask."
            )
        shape = {
            name: options.pop(name, default)
            for name, default in (("padding", False), ("return_tensors", None))
        }
        as_dict, longest = options.pop("return_dict", True), options.pop("max_length", None)
        limit = {"max_length": longest, "truncation": True} if options.pop("truncation", False) else {}
        batch = self.gputok_tokenizer.apply_chat_template(conversation, **options, **limit)
        rows = [ids[mask != 0].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]
        is_flat = isinstance(conversation[0], dict) and shape["return_tensors"] is None
        padded = self.pad({"input_ids": rows[0] if is_flat else rows}, max_length=longest, **shape)
        return padded if as_dict else padded["input_ids"]

    # Decoding.

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._tok.convert_tokens_to_string(tokens)

    def _decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        **_: Any,
    ) -> str:
        ids = token_ids["input_ids"] if isinstance(token_ids, dict) else token_ids
        text = self._tok.decode(ids, skip_special_tokens, unknown_ids="skip")
        cleans = (
            self.clean_up_tokenization_spaces
            if clean_up_tokenization_spaces is None
            else clean_up_tokenization_spaces
        )
        return (
            str(self.clean_up_tokenization(text))
            if cleans and self._tok.model_details()["model_type"] != "bpe"
            else text
        )
