"""Turns a block of documents into what a shard stores."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gputok.corpus.manifest import Options
from gputok.corpus.records import Block, Conversation, bad_record
from gputok.errors import DeviceError, GputokError
from gputok.tokenizer import Tokenizer

_PADDED_CHARS = 1 << 20  # Conversations are encoded as a padded batch, of at most about this size.


class Encoded(NamedTuple):
    ids: np.ndarray  # Of all the documents, end to end.
    lengths: np.ndarray
    mask: np.ndarray | None  # For conversations: whether each token has a label.
    skipped: int


def text_options(options: Options) -> dict[str, Any]:
    chosen = {
        "add_special_tokens": options.add_special_tokens,
        "split_special_tokens": options.split_special_tokens,
    }
    return chosen | {"add_eos": True, "dropout": 0.0, "dtype": torch.int32}


def encode_block(tok: Tokenizer, block: Block, options: Options) -> Encoded:
    if not options.chat:
        rows = tok.encode_batch(block.documents, **text_options(options)).to("cpu")
        return Encoded(rows.ids.numpy(), np.diff(rows.offsets.numpy()), None, block.skipped)
    parts = [(np.zeros(0, np.int32), np.zeros(0, np.int64), np.zeros(0, bool))]
    for batch in _batches(block.documents):
        parts += _encode_or_skip(tok, block, batch, options)
    ids, lengths, mask = map(np.concatenate, zip(*parts))
    return Encoded(ids, lengths, mask, block.skipped + len(block.documents) - len(lengths))


def _batches(conversations: Sequence[Conversation]) -> Iterator[range]:
    """Runs of conversations that have the same tools, and that are not too large when padded."""
    start = longest = 0
    for at, conversation in enumerate(conversations):
        size = len(repr(conversation))
        longest = max(longest, size)
        is_full = longest * (at + 1 - start) > _PADDED_CHARS
        if at > start and (is_full or conversation.tools != conversations[start].tools):
            yield range(start, at)
            start, longest = at, size
    if conversations:
        yield range(start, len(conversations))


def _encode_or_skip(tok: Tokenizer, block: Block, batch: range, options: Options) -> list[Any]:
    """If the template refuses the batch, halves it until the conversation at fault is alone."""
    try:
        return [_encode_conversations(tok, block.documents[batch.start : batch.stop])]
    except DeviceError:
        raise
    except GputokError as error:
        if len(batch) == 1 and not options.skip_bad:
            raise bad_record(block.place(batch.start), str(error).rstrip(".")) from None
    halves = (batch[: len(batch) // 2], batch[len(batch) // 2 :]) if len(batch) > 1 else ()
    return [part for half in halves for part in _encode_or_skip(tok, block, half, options)]


def _encode_conversations(tok: Tokenizer, conversations: Sequence[Conversation]) -> tuple[np.ndarray, ...]:
    batch = tok.apply_chat_template(
        [conversation.messages for conversation in conversations],
        tools=conversations[0].tools,
        return_labels="assistant",
        dropout=0.0,
        dtype=torch.int32,
    ).to("cpu")
    is_token = batch.attention_mask.numpy() != 0
    return batch.input_ids.numpy()[is_token], is_token.sum(1), batch.labels.numpy()[is_token] >= 0
