"""A result's `tokenizers.Encoding`s, which `char_to_token`, `tokens` and the like read.

Few callers ask for them, so a batch is tokenized again, with its offsets, only when one does.
gputok's columns then become an `Encoding` of each whole text, and tokenizers' own post-processing
truncates it and puts the template around it.
"""

import bisect
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, SupportsIndex

import msgspec
import numpy as np
import tokenizers
from tokenizers import processors

from gputok.integrations.calls import Row, TokenizerCall
from gputok.integrations.lists import int_rows, padded
from gputok.ragged import Ragged
from gputok.spec import FIRST_TEXT, SECOND_TEXT, Slot, Templates, UnigramModel
from gputok.tokenizer import Tokenizer

Original = Callable[[TokenizerCall, int], tokenizers.Encoding]  # Of a call's text, without padding.


class EncodingSource:
    """A tokenizer, with what it takes to make `Encoding`s of its results. It never changes.

    A token's string is not always its id's. An added token that strips spaces is spelled with them, and
    Unigram's unknown token with what it stands for. That is in the normalised text, so a row with such a
    token goes to `original`, if there is one. Otherwise the text as it was given will do.
    """

    def __init__(
        self, tok: Tokenizer, processor: processors.PostProcessor | None, original: Original | None = None
    ) -> None:
        self.tok, self.processor, self.original = tok, processor, original

    @functools.cached_property
    def untrimmed(self) -> Tokenizer:
        """Taking the spaces off offsets is left to `processor`."""
        spec = self.tok._vocabulary.spec
        if not spec.templates.trims:
            return self.tok
        return self.tok._edited(dataclasses.replace(spec, templates=Templates()))

    @functools.cached_property
    def spelled_as_given(self) -> set[int]:
        return {token.id for token in self.tok._vocabulary.spec.added_tokens if token.lstrip or token.rstrip}

    @functools.cached_property
    def spelled_as_normalized(self) -> set[int]:
        spec = self.tok._vocabulary.spec
        ids = {token.id for token in spec.added_tokens if token.normalized and spec.normalizers}
        unknown = spec.model.unk_id if isinstance(spec.model, UnigramModel) else None
        return ids if unknown is None else ids | {unknown}

    def whole_text(self, text: Row, ragged: Ragged, row: int, type_id: int) -> tokenizers.Encoding | None:
        """From a row of `untrimmed`'s results. None if it has to come from `original`."""
        span = slice(*ragged.offsets[row : row + 2].tolist())
        ids, words, offsets = (
            column[span].tolist()
            for column in (ragged.ids, ragged.columns["word_ids"], ragged.columns["offset_mapping"])
        )
        if self.original and not self.spelled_as_normalized.isdisjoint(ids):
            return None
        tokens = list(map(self.tok._vocabulary.tokens.__getitem__, ids))
        if irregular := (self.spelled_as_given | self.spelled_as_normalized).intersection(ids):
            for at in np.flatnonzero(np.isin(ids, list(irregular))):
                tokens[at] = (text if isinstance(text, str) else text[words[at]])[slice(*offsets[at])]
        state = {
            "ids": ids,
            "type_ids": [type_id] * len(ids),
            "tokens": tokens,
            "words": words,
            "offsets": offsets,
            "special_tokens_mask": [0] * len(ids),
            "attention_mask": [1] * len(ids),
            "overflowing": [],
            "sequence_ranges": {},
        }
        encoding = tokenizers.Encoding()
        encoding.__setstate__(msgspec.json.encode(state))
        return encoding


def processor_like(tok: Tokenizer) -> processors.PostProcessor:
    """A post-processor that trims offsets as this tokenizer does, and has its templates."""

    def pieces(slots: tuple[Slot, ...]) -> list[str]:
        names = {FIRST_TEXT: "$A", SECOND_TEXT: "$B"}
        return [f"{names.get(slot.id, f'id{slot.id}')}:{slot.type_id}" for slot in slots]

    templates = tok._vocabulary.spec.templates
    ids = {slot.id for slot in (*templates.single, *templates.pair) if slot.id >= 0}
    takes_pairs = {FIRST_TEXT, SECOND_TEXT} <= {slot.id for slot in templates.pair}
    template = processors.TemplateProcessing(
        pieces(templates.single),
        pieces(templates.pair) if takes_pairs else None,
        [{"id": f"id{index}", "ids": [index], "tokens": [tok.id_to_token(index) or ""]} for index in ids],
    )
    trims = [processors.ByteLevel(add_prefix_space=keeps, trim_offsets=True) for keeps in templates.trims]
    return processors.Sequence([*trims, template])


class Encodings(list[Any]):
    """The list of a result's `Encoding`s. It holds None for those that have not been asked for.

    Indexing makes one, and any other use makes them all. A copy, a slice or a pickle is a plain list.
    """

    def __init__(self, source: EncodingSource, call: TokenizerCall, samples: list[int], least: int) -> None:
        """`samples` has the text that each row is from, and `least` is the length that rows are padded to."""
        super().__init__([None] * len(samples))
        self._source, self._call, self._samples, self._least = source, call, samples, least
        self._is_complete = False

    def word_ids(self, batch_index: int = 0) -> list[int | None]:
        """`self[batch_index].word_ids`, straight from gputok's column."""
        if self._is_complete or super().__getitem__(batch_index) is not None:
            return self[batch_index].word_ids
        (values, edges), row = self._words, range(len(self))[batch_index]
        words: list[Any] = int_rows(values[edges[row] : edges[row + 1]], [(0, len(values))])[0]
        return padded(words, self._least, None, self._call.filling.direction) if self._call.filling else words

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        if not self._is_complete and super().__getitem__(index) is None:
            self._make(self._samples[index])
        return super().__getitem__(index)

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + self[:]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, (self[:],)

    @functools.cached_property
    def _words(self) -> tuple[np.ndarray, list[int]]:
        keywords, (texts, pairs, _) = self._call.keywords(), self._call.rows
        keywords["return_word_ids"] = True
        ragged = self._source.tok.encode_batch(texts, pairs, **keywords).to("cpu")
        return ragged.columns["word_ids"].numpy(), ragged.offsets.tolist()

    @functools.cached_property
    def _whole_texts(self) -> list[tuple[list[Row], Ragged]]:
        """The first texts and their tokens, and the same for the second texts, if there are any."""
        keywords, encode = (
            self._call._replace(truncating=None).keywords(),
            self._source.untrimmed.encode_batch,
        )
        keywords |= {"add_special_tokens": False, "return_offsets_mapping": True, "return_word_ids": True}
        return [(texts, encode(texts, **keywords).to("cpu")) for texts in self._call.rows[:2] if texts]

    @functools.cached_property
    def _post_processor(self) -> tokenizers.Tokenizer:
        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        empty.post_processor = self._source.processor
        if self._call.truncating:
            empty.enable_truncation(**self._call.truncating._asdict())
        return empty

    def _make(self, sample: int) -> None:
        """Fills in the rows of one text."""
        call, source = self._call, self._source
        sides: list[Any] = [
            source.whole_text(texts[sample], ragged, sample, type_id)
            for type_id, (texts, ragged) in enumerate(self._whole_texts)
        ]
        if source.original and None in sides:
            encoding = source.original(call, sample)
        else:
            pair = sides[1] if call.rows.pairs else None
            encoding = self._post_processor.post_process(sides[0], pair, call.options.add_special_tokens)
        if call.filling:
            encoding.pad(self._least, **call.filling._asdict())
        first, stop = bisect.bisect_left(self._samples, sample), bisect.bisect_right(self._samples, sample)
        for row, window in zip(
            range(first, stop), [encoding, *(encoding.overflowing if stop > first + 1 else ())]
        ):
            super().__setitem__(row, window)


def _completing(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def complete_and_call(*arguments: Any, **keywords: Any) -> Any:
        for each in arguments:
            if isinstance(each, Encodings) and not each._is_complete:
                each[:]
                each._is_complete = True
        return method(*arguments, **keywords)

    return complete_and_call


for _name in (
    vars(list).keys() - vars(Encodings).keys() - {"__new__", "__getattribute__", "__class_getitem__"}
):
    if _name not in ("__len__", "__sizeof__", "__hash__"):
        setattr(Encodings, _name, _completing(getattr(list, _name)))
