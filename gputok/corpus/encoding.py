"""Turns a block of documents into what a shard stores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gputok.collate.options import EncodingOptions
from gputok.collate.parts import Markup
from gputok.corpus.conversations import ChatRecord, Completion
from gputok.corpus.manifest import Counts, Options
from gputok.corpus.records import Block, bad_record
from gputok.errors import GputokError, InvalidValueError
from gputok.ragged import Ragged
from gputok.tokenizer import Tokenizer


class Encoded(NamedTuple):
    ids: np.ndarray  # Of all the documents, end to end.
    lengths: np.ndarray
    mask: np.ndarray | None  # For conversations: whether each token has a label.
    gaps: np.ndarray  # For each record that gave no document, how many of the documents precede it.
    skipped: int
    too_long: int = 0

    def counts(self) -> Counts:
        return {
            "documents": len(self.lengths),
            "tokens": len(self.ids),
            "labelled_tokens": len(self.ids) if self.mask is None else int(np.count_nonzero(self.mask)),
            "skipped": self.skipped,
            "too_long": self.too_long,
            "filtered": len(self.gaps) - self.skipped - self.too_long,
        }


class _Rows(NamedTuple):
    """A row for each of some documents. That of a document which is left out is empty."""

    ids: np.ndarray
    mask: np.ndarray
    lengths: np.ndarray
    problems: dict[int, str]  # By row, for those that are bad rather than too long.


def text_options(options: Options) -> EncodingOptions:
    return {
        "add_special_tokens": options.add_special_tokens,
        "split_special_tokens": options.split_special_tokens,
        "add_eos": True,
        "dropout": 0.0,
        "dtype": torch.int32,
    }


def encode_block(tok: Tokenizer, block: Block, options: Options) -> Encoded:
    gaps = np.array(block.gaps, np.int64)
    if not options.chat:
        texts = tok.encode_batch(block.documents, **text_options(options)).to("cpu")
        return Encoded(texts.ids.numpy(), np.diff(texts.offsets.numpy()), None, gaps, block.skipped)
    rows = _encode_both_kinds(tok, block.documents, options)
    if rows.problems and not options.skip_bad:
        row, is_rare = min(rows.problems), 2 * len(rows.problems) <= len(rows.lengths)
        raise bad_record(block.place(block.numbers[row]), rows.problems[row], is_rare)
    left_out = np.flatnonzero(rows.lengths == 0)
    gaps = np.concatenate([gaps, left_out])
    gaps = np.sort(gaps - np.searchsorted(left_out, gaps))
    skipped, too_long = block.skipped + len(rows.problems), len(left_out) - len(rows.problems)
    return Encoded(rows.ids, rows.lengths[rows.lengths > 0], rows.mask, gaps, skipped, too_long)


def _encode_both_kinds(
    tok: Tokenizer, documents: Sequence[ChatRecord | Completion], options: Options
) -> _Rows:
    is_text = np.array([isinstance(document, Completion) for document in documents], bool)
    kinds = []
    if texts := [document for document in documents if isinstance(document, Completion)]:
        kinds.append((is_text, _encode_completions(tok, texts, options)))
    if chats := [document for document in documents if not isinstance(document, Completion)]:
        kinds.append((~is_text, _encode_conversations(tok, chats, options)))
    if len(kinds) == 1:
        return kinds[0][1]
    lengths, problems = np.zeros(len(documents), np.int64), dict[int, str]()
    for chosen, rows in kinds:
        lengths[chosen], numbers = rows.lengths, np.flatnonzero(chosen).tolist()
        problems |= {numbers[row]: problem for row, problem in rows.problems.items()}
    ids, mask = np.empty(lengths.sum(), np.int32), np.empty(lengths.sum(), bool)
    for chosen, rows in kinds:
        tokens = np.repeat(chosen, lengths)
        ids[tokens], mask[tokens] = rows.ids, rows.mask
    return _Rows(ids, mask, lengths, problems)


def _encode_conversations(tok: Tokenizer, conversations: Sequence[ChatRecord], options: Options) -> _Rows:
    from gputok.chat.fitting import TooLongError  # Jinja takes a while to import.

    if not tok.chat_template:
        raise InvalidValueError("This tokenizer has no chat template. Assign one, or pass --chat-template.")
    if not options.split_special_tokens:
        raise InvalidValueError("With --chat, special tokens in a message are always kept as text.")

    def encode(chats: Sequence[ChatRecord]) -> tuple[Ragged, set[int | None], dict[int, str]]:
        errors: list[GputokError] = []
        encoded = tok.encode_chats(
            chats,
            return_labels="assistant",
            max_length=options.max_length,
            on_error=errors.append,
            dropout=0.0,
            dtype=torch.int32,
        ).to("cpu")
        problems = {  # A row's number in its block would mean nothing beside the file's line.
            error.row: str(error).replace(f" {error.row}", "", 1).rstrip(".")
            for error in errors
            if error.row is not None and not isinstance(error, TooLongError)
        }
        return encoded, {error.row for error in errors}, problems

    encoded, failed, problems = encode(conversations)
    # A tool call often has no content. Some templates look for that, and others fail without a string.
    if any("content" not in message for row in problems for message in conversations[row]["messages"]):
        encoded, failed, problems = encode(
            [_with_contents(chat) if row in problems else chat for row, chat in enumerate(conversations)]
        )
    assert encoded.labels is not None
    rows = _Rows(encoded.ids.numpy(), encoded.labels.numpy() >= 0, encoded.lengths.numpy(), problems)
    labels = np.diff(np.concatenate([[0], np.cumsum(rows.mask)])[encoded.offsets.numpy()])
    for row in set(np.flatnonzero(labels == 0).tolist()) - failed:
        problems[row] = "none of its tokens has a label, so there is nothing to learn from it"
    return _only(rows, labels > 0)


def _with_contents(chat: ChatRecord) -> ChatRecord:
    return {**chat, "messages": [{"content": "", **message} for message in chat["messages"]]}


def _encode_completions(tok: Tokenizer, texts: Sequence[Completion], options: Options) -> _Rows:
    """Each pair as one document of text, in which the completion and EOS have labels."""
    if not (tok.eos_token or tok.sep_token):
        raise InvalidValueError("This tokenizer names no token to end completions with. Pass --eos-token.")
    parts = [list(pair) if options.split_special_tokens else list(map(Markup, pair)) for pair in texts]
    encoded: Ragged = tok.encode_parts(parts, dropout=0.0, dtype=torch.int32).to("cpu")
    assert encoded.part_ids is not None
    before, after = _template(tok, options)
    offsets = encoded.offsets.numpy()
    # Each row's closing tokens come before the next row's opening ones, which go in at the same place.
    places = np.column_stack([offsets[:-1]] * len(before) + [offsets[1:]] * len(after)).ravel()
    ids = np.insert(encoded.ids.numpy(), places, np.tile(before + after, len(texts)))
    has_label = np.tile([False] * len(before) + [True] * len(after), len(texts))
    mask = np.insert(encoded.part_ids.numpy() == 1, places, has_label)
    rows = _Rows(ids, mask, np.diff(offsets) + len(before) + len(after), {})
    return _only(rows, rows.lengths <= options.max_length) if options.max_length else rows


def _template(tok: Tokenizer, options: Options) -> tuple[list[int], list[int]]:
    """The ids that a document of text has before and after its own."""
    row = tok.encode_batch(["a"], return_special_tokens_mask=True, **text_options(options))
    assert row.special_tokens_mask is not None
    ids, is_added = row.ids.tolist(), row.special_tokens_mask.tolist()
    if all(is_added):  # The vocabulary has no token for that text.
        return ids[:-1], ids[-1:]
    return ids[: is_added.index(0)], ids[len(ids) - is_added[::-1].index(0) :]


def _only(rows: _Rows, is_kept: np.ndarray) -> _Rows:
    tokens = np.repeat(is_kept, rows.lengths)
    return _Rows(rows.ids[tokens], rows.mask[tokens], rows.lengths * is_kept, rows.problems)
