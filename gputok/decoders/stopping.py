"""Looks for stop strings in rows of ids, on one device."""

import functools
from collections.abc import Iterable

import torch

from gputok.backends.decoding import DecodeDriver
from gputok.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from gputok.stages.decoding.gather import IGNORED, Gather, IdRows, TokenTable
from gputok.stages.decoding.stops import FirstStops, LastTokenStops, StopSearch, build_stop_automaton

MAX_STOP_BYTES = 1 << 16  # Of all the stop strings together. The automaton has a state for each byte.
_KEPT_AUTOMATA = 16


def encoded_stops(stop_strings: str | Iterable[str]) -> tuple[bytes, ...]:
    is_one = isinstance(stop_strings, str | bytes) or not isinstance(stop_strings, Iterable)
    stops = []
    for number, stop in enumerate([stop_strings] if is_one else stop_strings):
        if not isinstance(stop, str):
            raise InvalidTypeError(f"Stop string {number} is {type(stop).__name__}, not a string.")
        if not stop:
            raise InvalidValueError(f"Stop string {number} is empty.")
        try:
            stops.append(stop.encode())
        except UnicodeEncodeError:
            raise InvalidValueError(f"Stop string {number} has a lone surrogate.") from None
    if sum(map(len, stops)) > MAX_STOP_BYTES:
        raise UnsupportedError(f"The stop strings have more than {MAX_STOP_BYTES:,} bytes in all.")
    return tuple(stops)


class StopFinder:
    """`table` has what each id gives in the middle of a text. No call waits for the device."""

    def __init__(self, table: TokenTable, driver: DecodeDriver) -> None:
        self.driver, self.table = driver, driver.tables(table)
        self.automaton = functools.lru_cache(_KEPT_AUTOMATA)(
            lambda stops: driver.tables(build_stop_automaton(stops))
        )

    def first_stops(self, rows: IdRows, stops: tuple[bytes, ...], skipped: int) -> torch.Tensor:
        found = self.driver.empty(rows.rows, torch.int64)
        search = StopSearch(Gather(self.table, rows, skipped), self.automaton(stops))
        self.driver.find_stops(FirstStops(search, found))
        return found

    def last_token_stops(self, rows: IdRows, stops: tuple[bytes, ...]) -> torch.Tensor:
        """For rows of one length. An unknown id is no error, but no stop string reaches across it."""
        found = self.driver.empty(rows.rows, torch.uint8)
        search = StopSearch(Gather(self.table, rows, IGNORED), self.automaton(stops))
        self.driver.for_each(rows.rows, LastTokenStops(search, rows.cells // max(rows.rows, 1), found), 0)
        return found.view(torch.bool)
