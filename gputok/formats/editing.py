"""The former name of `edits.with_template`."""

from collections.abc import Mapping

from gputok.formats import edits
from gputok.formats.source import read
from gputok.spec import Source, Spec


def with_edges(source: Source, before: Mapping[str, int], after: Mapping[str, int]) -> Spec:
    return edits.with_template(read(source), before, after)
