"""A transformers tokenizer that runs on gputok's kernels."""

import json
import os
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AddedToken, BatchEncoding, PreTrainedTokenizerBase

from gputok.chat.control import without_added_tokens
from gputok.errors import InvalidTypeError, UnsupportedError
from gputok.formats import edits
from gputok.formats.live import config_from
from gputok.formats.settings import ROLES, config_of, settings_from
from gputok.integrations import results
from gputok.integrations.calls import Rows, TokenizerCall, read_call, read_rows
from gputok.integrations.encodings import EncodingSource, processor_like
from gputok.integrations.private_names import EncodeOptions, check_adapter_names, encode_marked_chat
from gputok.spec import PieceDecoder
from gputok.tokenizer import Tokenizer


class GputokTokenizer(PreTrainedTokenizerBase):
    """Made by `Tokenizer.as_transformers`. Its defaults and return types are transformers' own."""

    is_fast = True
    _source: EncodingSource | None = None

    def __init__(self, tok: Tokenizer) -> None:
        check_adapter_names()
        self._tok, self._process = tok.to(tok.device), os.getpid()
        config = config_of(tok._state[0].settings)
        named = {config[role] for role in ROLES}
        others = [token for token in tok._vocabulary.special_tokens if token not in named]
        super().__init__(**config, extra_special_tokens=others)

    @classmethod
    def from_pretrained(cls, name_or_folder: str | os.PathLike[str], **options: Any) -> "GputokTokenizer":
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
        state = {name: value for name, value in vars(self).items() if name != "_source"}
        return state | {"_tok": tok, "_process": None}

    def save_pretrained(self, save_directory: str | os.PathLike[str], **_: object) -> tuple[str, ...]:
        return tuple(map(str, self.gputok_tokenizer.save_pretrained(save_directory)))

    # The vocabulary.

    @property
    def _tokenizer(self) -> SimpleNamespace:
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
    def added_tokens_decoder(self) -> dict[int, AddedToken]:
        flags = "single_word", "lstrip", "rstrip", "normalized", "special"
        tokens = sorted(self._tok._vocabulary.spec.added_tokens, key=lambda token: token.id)
        return {t.id: AddedToken(t.content, **{flag: getattr(t, flag) for flag in flags}) for t in tokens}

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: index for index, token in self.added_tokens_decoder.items()}

    added_tokens_encoder = property(get_added_vocab)

    def _add_tokens(self, new_tokens: list[str | AddedToken], special_tokens: bool = False) -> int:
        before = len(self)
        self._tok = self._here().with_tokens(new_tokens, special=special_tokens)
        return len(self) - before

    def _convert_token_to_id_with_added_voc(self, token: str) -> int | None:
        index = self._tok.token_to_id(token)
        return self._tok.token_to_id(self.unk_token) if index is None else index

    def _convert_id_to_token(self, index: int) -> str | None:
        return self._tok.id_to_token(index)

    def convert_ids_to_tokens(
        self, ids: int | Iterable[int], skip_special_tokens: bool = False
    ) -> str | list[str | None] | None:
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
            self._tok = self._here()._edited(edits.with_template(self._tok._vocabulary.spec, before, after))

    # Encoding.

    def tokenize(
        self, text: Any, pair: Any = None, add_special_tokens: bool = False, **options: Any
    ) -> list[str]:
        ids = self(text, pair, add_special_tokens=add_special_tokens, **options)["input_ids"]
        return [self._tok.id_to_token(index) or "" for index in ids]

    def _encode_plus(self, text: Any, text_pair: Any = None, **given: Any) -> BatchEncoding:
        options = EncodeOptions(**{name: given[name] for name in EncodeOptions._fields if name in given})
        call = read_call(self, _rows_of(text, text_pair, options.is_split_into_words), options)
        if given.get("sanitize_control_tokens"):
            return self._encode_marked_chats(call)
        tok = self._here()
        if getattr(tok._vocabulary.spec.model, "dropout", None):
            call = call._replace(seed=int(torch.randint(1 << 62, (), device="cpu")))
        if self._source is None or self._source.tok is not tok:
            self._source = EncodingSource(tok, processor_like(tok))
        return results.encode(self._source, call)[0]

    def get_chat_template(self, chat_template: str | None = None, tools: list[Any] | None = None) -> str:
        if callable(template := super().get_chat_template(chat_template, tools)):
            raise UnsupportedError(
                "transformers renders only Jinja, and this chat template is a function. "
                "Call gputok_tokenizer.apply_chat_template, or pass chat_template."
            )
        return template

    def _encode_marked_chats(self, call: TokenizerCall) -> BatchEncoding:
        """Chats in which `apply_chat_template` has marked the control tokens that are to stay text."""
        options, cut = call.options, call.truncating
        if options.add_special_tokens and self.num_special_tokens_to_add():
            raise UnsupportedError("sanitize_control_tokens=True needs add_special_tokens=False.")
        rows = [encode_marked_chat(self, chat) for chat in call.rows.texts]
        if cut:
            kept = slice(cut.max_length) if cut.direction == "right" else slice(-cut.max_length, None)
            rows = [row[kept] for row in rows]
        shape = "max_length", "pad_to_multiple_of", "padding_side", "return_attention_mask", "return_tensors"
        return self.pad(
            {"input_ids": rows if call.rows.is_batch or options.return_tensors else rows[0]},
            padding=options.padding_strategy,
            **{name: getattr(options, name) for name in shape},
        )

    def _encode_without_added_tokens(self, text: str) -> list[int]:
        return without_added_tokens(self._here(), text)

    # Decoding.

    @property
    def backend_tokenizer(self) -> SimpleNamespace:
        """`generate(stop_strings=)` reads the decoder's steps from here, to match inside a character."""
        decoder = self._tok._vocabulary.spec.decoder
        names = ["byte_fallback"] if isinstance(decoder, PieceDecoder) else [step.name for step in decoder]
        state = json.dumps([{"type": name.title().replace("_", "")} for name in names])
        return SimpleNamespace(decoder=SimpleNamespace(__getstate__=lambda: state))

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


def _rows_of(text: Any, text_pair: Any, are_words: bool) -> Rows:
    """Unlike transformers, it also takes arrays and the columns of a dataset."""
    text, text_pair = (
        list(each) if isinstance(each, Iterable) and not isinstance(each, str) else each
        for each in (text, text_pair)
    )
    if rows := read_rows(text, text_pair, are_words):
        return rows
    if isinstance(text, list) and isinstance(text_pair, list | None):
        return Rows(text, text_pair, True)  # gputok's own error names the row.
    raise InvalidTypeError("text and text_pair must each be one text, or each be a list of texts.")
