"""Cuts long texts where a `RowCuts` says."""

import re
from itertools import pairwise

from gputok.spec import RowCuts


def cut(text: str, cuts: RowCuts) -> list[str]:
    """Runs are counted anew after each cut. White space is what `str.isspace` takes, as `\\s` does.

    cut("aaaaa bbb", RowCuts(every=8, longest_run=2))  # ["aa", "aa", "a bb", "b"]
    """
    # The look-behinds let a match start only where a run does, so the search is linear.
    long_run = re.compile(rf"(?<!\s)\s{{{cuts.longest_run + 1},}}|(?<!\S)\S{{{cuts.longest_run + 1},}}")
    places = []
    for start in range(0, len(text), cuts.every):
        places.append(start)
        for run in long_run.finditer(text[start : start + cuts.every]):
            places += range(start + run.start() + cuts.longest_run, start + run.end(), cuts.longest_run)
    return [text[start:end] for start, end in pairwise([*places, len(text)])] or [""]
