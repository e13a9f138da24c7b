"""Runs a call on a mirror, and shapes the result as transformers does.

Arrays are handled with NumPy, whose operations are cheaper to start than torch's.
"""

import functools
from collections import UserList
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from transformers import BatchEncoding

from gputok.integrations.acceleration.call import Call
from gputok.integrations.acceleration.mirror import Mirror
from gputok.integrations.acceleration.report import Declined

Columns = dict[str, Any]
_SAMPLES = "overflow_to_sample_mapping"
_GROUP_CHARACTERS = 1 << 21  # Rows times the longest row. It keeps a group's matrices to tens of MB.


class LazyEncodings(UserList[Any]):
    """A batch's `tokenizers.Encoding`s, which `word_ids`, `char_to_token` and the like read.

    Making them is most of the original's time, and few callers ask, so they are made on first use.
    A copy, a slice or a pickle is a plain list.
    """

    def __init__(self, rows: int, make: Callable[[], list[Any]]) -> None:
        self._rows, self._make = rows, make

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        return vars(self).setdefault("data", self._make())

    def __new__(cls, rows: Any, make: Any = None) -> Any:
        """`UserList` makes its slices and sums by calling the class with a list."""
        return list(rows) if make is None else super().__new__(cls)

    def __len__(self) -> int:
        return len(self.data) if "data" in vars(self) else self._rows

    def __copy__(self) -> Any:
        return list(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)


def encode(mirror: Mirror, call: Call) -> tuple[Any, list[int]]:
    """The `BatchEncoding`, and the length of each of its rows."""
    options = call.options
    if call.truncation:
        _read_whole_texts(mirror, call)
    as_arrays = options.return_tensors in ("pt", "np")
    if call.padding or as_arrays:
        columns = _matrices(mirror, call)
        rows, width = columns["input_ids"].shape
        lengths = [width] * rows
        if not as_arrays:
            columns = {name: _listed(mirror, name, matrix) for name, matrix in columns.items()}
    else:
        columns = _id_lists(mirror, call) if _needs_only_ids(mirror, call) else _all_lists(mirror, call)
        lengths = list(map(len, columns["input_ids"]))

    data = {name: columns[name] for name in call.columns}
    if not (call.rows.is_batch or options.return_tensors is not None or options.return_overflowing_tokens):
        data = {name: rows[0] for name, rows in data.items()}
    if options.return_length:
        data["length"] = lengths
    if options.return_overflowing_tokens:
        data[_SAMPLES] = columns.get(_SAMPLES, list(range(len(lengths))))
    if options.return_tensors == "pt":
        data = {name: torch.as_tensor(values) for name, values in data.items()}
    encodings = LazyEncodings(len(lengths), functools.partial(_encodings, mirror, call))
    sequences = 1 if call.rows.pairs is None else 2
    return BatchEncoding(data, encodings, options.return_tensors, n_sequences=sequences), lengths


def _read_whole_texts(mirror: Mirror, call: Call) -> None:
    """gputok stops reading a text where it is truncated, but the original raises for a fault anywhere."""
    texts = call.rows.texts + (call.rows.pairs or [])
    if mirror.may_reject_text:
        mirror.tok.encode_batch(texts, split_special_tokens=call.options.split_special_tokens)
    try:
        for text in texts:
            if not text.isascii():
                text.encode("utf-16")  # The quickest of Python's ways to find a lone surrogate.
    except UnicodeEncodeError as error:
        raise Declined("a text holds a lone surrogate") from error


def _encoding_options(call: Call) -> dict[str, Any]:
    options: dict[str, Any] = {
        "add_special_tokens": call.options.add_special_tokens,
        "split_special_tokens": call.options.split_special_tokens,
        "truncation": False,
    }
    if truncation := call.truncation:
        options["truncation"], options["truncation_side"] = truncation["strategy"], truncation["direction"]
        options["max_length"] = truncation["max_length"]
    return options


def _run(mirror: Mirror, call: Call, texts: list[str], pairs: list[str] | None, **padding: Any) -> Columns:
    options = _encoding_options(call) | padding
    if call.truncation and call.options.return_overflowing_tokens:
        options |= {"return_overflowing_tokens": True, "stride": call.options.stride}
    batch = mirror.tok(
        texts,
        pairs,
        return_token_type_ids="token_type_ids" in call.columns,
        return_special_tokens_mask="special_tokens_mask" in call.columns,
        return_offsets_mapping="offset_mapping" in call.columns,
        return_tensors="np",
        **options,
    )
    return dict(batch)


def _matrices(mirror: Mirror, call: Call) -> Columns:
    """Without padding the rows must be equally long, or gputok raises and the original takes over."""
    shape: dict[str, Any] = {"padding": False}
    if padding := call.padding:
        shape = {"padding_side": padding["direction"], "pad_to_multiple_of": padding["pad_to_multiple_of"]}
        if padding["length"] is not None:
            shape |= {"padding": "max_length", "max_length": padding["length"]}
    columns = _run(mirror, call, call.rows.texts, call.rows.pairs, **shape)
    if not columns["input_ids"].size:
        raise Declined("the texts have no tokens")
    # A mirror is shared, so it keeps the pad id that it was made with.
    if padding and padding["pad_id"] != mirror.tok.pad_token_id:
        np.copyto(columns["input_ids"], padding["pad_id"], where=columns["attention_mask"] == 0)
    if padding and padding["pad_type_id"] and "token_type_ids" in columns:
        np.copyto(columns["token_type_ids"], padding["pad_type_id"], where=columns["attention_mask"] == 0)
    return {name: matrix for name, matrix in columns.items() if name in (*call.columns, _SAMPLES)}


def _listed(mirror: Mirror, name: str, values: np.ndarray) -> list[Any]:
    """One row, or a matrix of rows, as Python's lists. Offsets are tuples."""
    if name == "offset_mapping":
        return _listed_offsets(values)
    if name == "input_ids" and values.max(initial=0) < len(mirror.integers):
        values = mirror.integers.take(values)
    listed: list[Any] = values.tolist()
    return listed


def _listed_offsets(values: np.ndarray) -> list[Any]:
    if values.ndim == 3:
        return list(map(_listed_offsets, values))
    return list(zip(*values.T.tolist()))


def _needs_only_ids(mirror: Mirror, call: Call) -> bool:
    """Whether every other column follows from the lengths of the rows."""
    constant = {"attention_mask"} if mirror.types_single_texts else {"attention_mask", "token_type_ids"}
    is_plain = call.rows.pairs is None and not call.options.return_overflowing_tokens
    return is_plain and constant.issuperset(call.columns[1:])


def _id_lists(mirror: Mirror, call: Call) -> Columns:
    ragged = mirror.tok.encode_batch(call.rows.texts, **_encoding_options(call)).to("cpu")
    ids, edges = _listed(mirror, "input_ids", ragged.ids.numpy()), ragged.offsets.tolist()
    columns = {"input_ids": [ids[start:end] for start, end in pairwise(edges)]}
    for name in call.columns[1:]:
        one = [int(name == "attention_mask")]
        columns[name] = [one * len(row) for row in columns["input_ids"]]
    return columns


def _all_lists(mirror: Mirror, call: Call) -> Columns:
    """gputok gives the other columns only as padded matrices, so the padding is cut off again."""
    texts, pairs = call.rows.texts, call.rows.pairs
    columns: Columns = {name: [] for name in (*call.columns, _SAMPLES)}
    for group in _groups_by_length(call):
        matrices = _run(mirror, call, [texts[k] for k in group], pairs and [pairs[k] for k in group])
        is_token = matrices["attention_mask"] != 0
        edges = [0, *is_token.sum(1).cumsum().tolist()]
        for name in call.columns:
            flat = _listed(mirror, name, matrices[name][is_token])
            columns[name] += [flat[start:end] for start, end in pairwise(edges)]
        columns[_SAMPLES] += [group[k] for k in matrices[_SAMPLES]] if _SAMPLES in matrices else group
    order = np.argsort(columns[_SAMPLES], kind="stable").tolist()
    return {name: [rows[k] for k in order] for name, rows in columns.items()}


def _groups_by_length(call: Call) -> Iterator[list[int]]:
    """The rows' numbers, in groups of similar length: one long row must not pad all the others."""
    sizes = [len(text) + 1 for text in call.rows.texts]
    for number, pair in enumerate(call.rows.pairs or ()):
        sizes[number] += len(pair)
    group: list[int] = []
    for number in sorted(range(len(sizes)), key=sizes.__getitem__):
        if group and (len(group) + 1) * sizes[number] > _GROUP_CHARACTERS:
            yield group
            group = []
        group.append(number)
    yield group


def _encodings(mirror: Mirror, call: Call) -> list[Any]:
    encodings = mirror.encodings(
        call.rows.inputs(),
        {
            "truncation": call.truncation,
            "padding": call.padding,
            "encode_special_tokens": call.options.split_special_tokens,
        },
        call.options.add_special_tokens,
    )
    if call.options.return_overflowing_tokens:
        return [window for encoding in encodings for window in (encoding, *encoding.overflowing)]
    return encodings
