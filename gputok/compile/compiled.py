"""A spec with its tables, in host memory. Back ends on any device share one."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gputok.compile.cuts import Cuts, find_cuts
from gputok.compile.pipeline import Pipeline, Runner, as_run, compile_pipeline, matched_texts
from gputok.spec import Spec
from gputok.structures import table_cache
from gputok.unicode.byte_chars import BYTE_CHARS
from gputok.unicode.tables import char_class

Table = TypeVar("Table")


class Compiled:
    """What only some calls need is built when the first of them comes."""

    def __init__(self, spec: Spec, runner: Runner, like: "Compiled | None" = None) -> None:
        """`like` has the same model and pre-tokenizers, so its model's tables are reused."""
        self.spec, self._runner, self._is_derived = spec, runner, like is not None
        build = functools.partial(compile_pipeline, spec, runner, like=like.plain if like else None)
        self.plain: Pipeline = self.cached("plain", build)

    def cached(self, name: str, build: Callable[[], Table], *known: Any) -> Table:
        """A table that follows from the spec alone, from the disk if an earlier process built it.

        `known` are parts of it that are in memory already. A tokenizer that was derived from another
        shares that one's memory, so it does not use the disk.
        """
        return build() if self._is_derived else table_cache.tables_of(self.spec, name, build, known)

    @functools.cached_property
    def aligned(self) -> Pipeline:
        """The pipeline that keeps track of where each character came from."""
        build = functools.partial(compile_pipeline, self.spec, self._runner, aligned=True, like=self.plain)
        return self.cached("aligned", build, self.plain.model, self.plain.pieces)

    @functools.cached_property
    def cuts(self) -> Cuts:
        return self.cached("cuts", self._find_cuts)

    @functools.cached_property
    def blanks(self) -> torch.Tensor | None:
        """[id, 2]: the blanks that the post-processor trims from each token's start and end, if it trims."""
        return self.cached("blanks", self._count_blanks) if self.spec.templates.trims else None

    def _find_cuts(self) -> Cuts:
        spec = as_run(self.spec)[0]
        return find_cuts(spec, *matched_texts(spec, self._runner.normalize), self.plain.fragmenter)

    def _count_blanks(self) -> torch.Tensor:
        blanks = "".join(map(chr, char_class("White_Space").codes())) + BYTE_CHARS[ord(" ")]
        counts = [(0, 0)] * (self.spec.vocab_size + 1)
        for index, token in self.spec.tokens.items():
            counts[index] = (len(token) - len(token.lstrip(blanks)), len(token) - len(token.rstrip(blanks)))
        return torch.tensor(counts, device="cpu")
