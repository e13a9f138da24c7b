"""`PackedDataset`: the loader's rows, for trainers that draw rows by number."""

import bisect
import inspect
from collections.abc import Iterator

import numpy as np
import torch

from gputok.errors import InvalidTypeError, InvalidValueError, check_count, check_index
from gputok.limits import MAX_PADDED_CELLS
from gputok.loader.batches import Batcher, BatchShape, Place, labelled_rows
from gputok.loader.best_fit import Packing, least_window_tokens, pack_whole
from gputok.loader.mixture import Corpora, Mixture, Weights, as_corpora
from gputok.loader.window import LENGTH, Window
from gputok.tokenizer import Tokenizer

_MOST_KEPT = 256  # Planned windows, of about 200 kB each.
_FRAMES_SEARCHED = 6  # Between a DataLoader and this dataset there may be a few wrappers, such as Subset.

Row = dict[str, torch.Tensor]


class PackedDataset(torch.utils.data.Dataset[Row]):
    """The rows of `PackedLoader`'s first epoch, for `Trainer(train_dataset=, eval_dataset=)`.

    An item has `input_ids`, `labels` and `position_ids`, each `[seq_len]` of int64 on the CPU. The
    last row is padded. A row with no label is left out, since its loss would be `nan`.
    """

    def __init__(
        self,
        corpus: Corpora,
        tok: Tokenizer,
        seq_len: int,
        seed: int | None = None,
        *,
        packing: Packing = "split",
        weights: Weights | None = None,
    ) -> None:
        if not isinstance(tok, Tokenizer):
            raise InvalidTypeError(f"tok must be a gputok.Tokenizer, not {type(tok).__name__}.")
        if (seq_len := check_count("seq_len", seq_len, least=2)) > MAX_PADDED_CELLS:
            raise InvalidValueError(f"A row of {seq_len:,} would have over {MAX_PADDED_CELLS:,} cells.")
        if not (corpora := as_corpora(corpus)):
            raise InvalidTypeError(
                f"corpus must be a CorpusDataset, its folder, or a list of those; not {corpus!r:.60}. "
                "Make one with tokenize_corpus."
            )
        self._mixture = Mixture(corpora, weights, tok, seed, least_window_tokens(packing, seq_len))
        self._shape, self._is_whole = BatchShape(seq_len, 1, 0, 1, tok.pad_token_id), packing == "whole"
        self._kept: dict[int, Window] = {}
        self._starts = [0]  # The token at which each window starts; and after the last, their total.
        left_out = self._survey()
        # For each row that is left out, how many of the others come before it.
        self._rows_before = left_out - np.arange(len(left_out))
        if not len(self):
            raise InvalidValueError(f"{corpus!r} has no token with a label, so there is nothing to learn.")

    def __len__(self) -> int:
        return -(-self._starts[-1] // self._shape.seq_len) - len(self._rows_before)

    def __getitem__(self, index: int) -> Row:
        _keep_attention_mask_out()
        index = check_index("row", index, len(self))
        token = (index + int(np.searchsorted(self._rows_before, index, "right"))) * self._shape.seq_len
        number = bisect.bisect_right(self._starts, token) - 1
        batcher = Batcher(self._shape, torch.int64, Place({}, token - self._starts[number]), steps=1)
        group = next(batcher.groups(self._windows(number), drop_last=False))
        return {name: tensor[0, 0] for name, tensor in group.tensors.items()}

    def _survey(self) -> np.ndarray:
        """Notes where each window starts, and returns the numbers of the rows that have no label."""
        seq_len, unlabelled = self._shape.seq_len, []
        open_row = np.zeros(0, bool)  # Whether a row that the last window only began has a label so far.
        for window in self._planned(0):
            start = self._starts[-1]
            self._starts.append(stop := start + int(window.spans[:, LENGTH].sum()))
            rows = labelled_rows(window, start, seq_len)
            rows[: len(open_row)] |= open_row
            finished, open_row = np.split(rows, [stop // seq_len - start // seq_len])
            unlabelled.append(start // seq_len + np.flatnonzero(~finished))
        return np.concatenate([*unlabelled, self._starts[-1] // seq_len + np.flatnonzero(~open_row)])

    def _planned(self, first: int) -> Iterator[Window]:
        for window in self._mixture.windows(0, {"window": first}):
            yield pack_whole(window, self._shape.seq_len) if self._is_whole else window

    def _windows(self, first: int) -> Iterator[Window]:
        for number in range(first, len(self._starts) - 1):
            if (window := self._kept.get(number)) is None:
                if len(self._kept) >= _MOST_KEPT:
                    self._kept.clear()
                window = self._kept[number] = next(self._planned(number))
            yield window

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_kept": {}}  # A window holds addresses in this process.

    def __repr__(self) -> str:
        return f"PackedDataset(rows={len(self)}, seq_len={self._shape.seq_len})"


def _keep_attention_mask_out() -> None:
    """Makes the DataLoader that asks for a row stack rows as they are, if it was going to pad them.

    Given a tokenizer, `Trainer` collates with `DataCollatorWithPadding`. All that it does to rows of one
    length is to add a mask of ones, with which a model attends across documents. Nothing in a row can
    prevent that, and a dataset is told of no collator, so it is looked for among the callers.
    """
    frame = inspect.currentframe()
    for _ in range(_FRAMES_SEARCHED):
        if not (frame := frame and frame.f_back):
            return
        if frame.f_code.co_name == "fetch" and (fetcher := frame.f_locals.get("self")) is not None:
            collator = getattr(fetcher, "collate_fn", None)
            if type(getattr(collator, "data_collator", collator)).__name__ == "DataCollatorWithPadding":
                fetcher.collate_fn = torch.utils.data.default_collate
