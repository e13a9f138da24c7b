"""A tokenizer's way from ids to text. Each table is built when it is first needed."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from gputok.backends.decoding import Build, DecodeDriver, ItemJob
from gputok.backends.devices import decode_driver_for
from gputok.backends.interface import Backend
from gputok.decoders.alignment import Aligner
from gputok.decoders.batches import BatchDecoder, Decoded, incomplete_error
from gputok.decoders.id_rows import IdBatch, Ids, id_rows, one_row
from gputok.decoders.stopping import StopFinder, encoded_stops
from gputok.decoders.strings import Errors, StringDecoder, UnknownIds, skipped_flags
from gputok.decoders.tables import Tabulated, inner_table, tabulate
from gputok.errors import check_choice
from gputok.inputs.text import Text
from gputok.ragged import flat_ids
from gputok.spec import Spec
from gputok.stages.decoding.gather import IGNORED, UNKNOWN, Gather, IdRows, TokenTable
from gputok.stages.decoding.stops import UNKNOWN_ID, FirstStops, LastTokenStops, StopSearch
from gputok.structures.tensors import CPU
from gputok.vocabulary import Vocabulary

Worker = TypeVar("Worker", BatchDecoder, StopFinder, Aligner)

# Up to this many tokens, a step that no table does takes less time on strings than its launches would.
_FEW_TOKENS = 128
_SAMPLE_SHAPE, _SAMPLE_STOPS = (4, 150), (b"e", b" t", "é".encode())


class IdDecoder:
    """Where a method takes a back end, None means the CPU."""

    def __init__(self, spec: Spec, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.strings = vocabulary, StringDecoder(spec, vocabulary)
        self.chain = self.strings.chain
        self._workers: dict[tuple[str, Backend | None], Any] = {}
        self._short_rows: dict[int, Callable[[np.ndarray], str | None]] = {}

    def decode_row(
        self, ids: Ids | int, skip_special_tokens: bool, errors: Errors, unknown_ids: UnknownIds
    ) -> str:
        check_choice("errors", errors, "replace", "strict")
        row, skipped = flat_ids(ids), skipped_flags(skip_special_tokens, unknown_ids)
        if skipped not in self._short_rows and self._tabulated.is_complete:
            self._short_rows[skipped] = decode_driver_for(None).short_row_decoder(
                self._tabulated.table, skipped
            )
        if (decode := self._short_rows.get(skipped)) and (text := decode(row)) is not None:
            return text
        if len(row) > _FEW_TOKENS or self._tabulated.is_complete:
            decoded = self.batch_decoder(None).decode(one_row(row), skipped, errors == "strict")
            return str(decoded.data.numpy().data, "utf-8")
        try:
            return self.chain.decode_tokens(self.strings.tokens_of(skipped, row.tolist(), 0), errors)
        except UnicodeDecodeError:
            raise incomplete_error(0) from None

    def decode_to_text(
        self,
        backend: Backend | None,
        ids: IdBatch,
        mask: IdBatch | None,
        skip_special_tokens: bool,
        errors: Errors,
        unknown_ids: UnknownIds,
    ) -> Text:
        check_choice("errors", errors, "replace", "strict")
        decoder, skipped = self.batch_decoder(backend), skipped_flags(skip_special_tokens, unknown_ids)
        decoded = decoder.decode(id_rows(ids, mask, decoder.driver.device), skipped, errors == "strict")
        return Text(decoded.data, decoded.offsets)

    def find_stops(
        self,
        backend: Backend | None,
        ids: IdBatch,
        stop_strings: str | Iterable[str],
        mask: IdBatch | None,
        skip_special_tokens: bool,
        unknown_ids: UnknownIds,
    ) -> torch.Tensor:
        stops, skipped = encoded_stops(stop_strings), skipped_flags(skip_special_tokens, unknown_ids)
        finder = self.stop_finder(backend)
        rows = id_rows(ids, mask, finder.driver.device, may_sync=False)
        found = finder.first_stops(rows, stops, skipped)
        if found.device == CPU and len(faulty := np.flatnonzero(found.numpy() == UNKNOWN_ID)):
            cells = slice(*rows.offsets[faulty[0] : faulty[0] + 2].tolist())
            row = rows.ids[cells][rows.mask[cells] != 0] if rows.has_mask else rows.ids[cells]
            self.strings.tokens_of(skipped, row.tolist(), int(faulty[0]))  # It raises.
        return found

    def batch_decoder(self, backend: Backend | None) -> BatchDecoder:
        return self._worker(
            backend, lambda driver: BatchDecoder(self._tabulated, driver), self._decode_sample
        )

    def stop_finder(self, backend: Backend | None) -> StopFinder:
        return self._worker(
            backend, lambda driver: StopFinder(self._inner_table, driver), self._search_sample
        )

    def aligner(self, backend: Backend | None) -> Aligner:
        return self._worker(backend, Aligner, _align_sample)

    def builds(self, backend: Backend | None) -> Iterator[Build]:
        """Each kernel that decoding can launch on a back end. Nothing is launched."""
        return self.builds_for(type(decode_driver_for(backend)))

    def builds_for(self, driver: type[DecodeDriver]) -> Iterator[Build]:
        host, rows = self.batch_decoder(None), one_row(np.zeros(0, np.int64))
        gather = Gather(host.table, rows, IGNORED)
        search = StopSearch(gather, self.stop_finder(None).automaton(_SAMPLE_STOPS))
        groups = self.aligner(None).job(Decoded(rows.mask, rows.offsets, rows.offsets), *[rows.offsets] * 3)
        jobs: list[ItemJob] = [*host.jobs(), LastTokenStops(search, 0, rows.mask), groups]
        return driver.builds(gather, FirstStops(search, rows.ids), jobs, host.normalizers())

    @functools.cached_property
    def _tabulated(self) -> Tabulated:
        return tabulate(self.chain, self.vocabulary)

    @functools.cached_property
    def _inner_table(self) -> TokenTable:
        return inner_table(self.chain, self.vocabulary)

    def _worker(
        self,
        backend: Backend | None,
        make: Callable[[DecodeDriver], Worker],
        run_sample: Callable[[Worker], object],
    ) -> Worker:
        """A GPU's must first give the CPU's results for a sample. If it does not, the CPU's stands in."""
        if (key := (run_sample.__name__, backend)) not in self._workers:
            worker = make(driver := decode_driver_for(backend))
            if backend:
                host = self._worker(None, make, run_sample)
                if not driver.passes_check(functools.partial(run_sample, worker), lambda: run_sample(host)):
                    worker = host
            self._workers[key] = worker
        self._workers[key].driver.check_process()
        return self._workers[key]

    def _sample_rows(self, device: torch.device) -> IdRows:
        """The lowest ids are the likeliest to be parts of characters."""
        ids = np.random.default_rng(0).integers(0, min(self.vocabulary.size, 1000) + 1, _SAMPLE_SHAPE)
        return id_rows(ids, ids % 7 != 0, device)

    def _decode_sample(self, decoder: BatchDecoder) -> object:
        decoded = decoder.decode(self._sample_rows(decoder.driver.device), IGNORED | UNKNOWN, False, True)
        return [part.tolist() for part in decoded if part is not None]

    def _search_sample(self, finder: StopFinder) -> object:
        rows = self._sample_rows(finder.driver.device)
        found = finder.first_stops(rows, _SAMPLE_STOPS, IGNORED | UNKNOWN)
        return found.tolist(), finder.last_token_stops(rows, _SAMPLE_STOPS).tolist()


def _align_sample(aligner: Aligner) -> object:
    text = Text.from_strings(["un café, s'il vous plaît, très fort"])
    ends, spans = [0, 2, 7, 8, 8, 14, 26, len(text.data)], [(0, 0), (0, 2), (3, 7), (7, 8), (9, 18), (19, 35)]
    decoded = Decoded(text.data, text.offsets, torch.tensor(ends, device=CPU))
    source, target = (torch.tensor([0, count], device=CPU) for count in (len(ends) - 1, len(spans)))
    job = aligner.job(decoded, source, target, torch.tensor(spans, device=CPU))
    return [groups.tolist() for groups in aligner.run(job)]
