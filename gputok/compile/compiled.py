"""A spec with its tables, in host memory. Back ends on any device share one."""

import functools

import torch

from gputok.compile.cuts import Cuts, find_cuts
from gputok.compile.pipeline import Pipeline, Runner, compile_pipeline, matched_texts
from gputok.spec import Spec
from gputok.unicode.byte_chars import BYTE_CHARS
from gputok.unicode.tables import char_class


class Compiled:
    """What only some calls need is built when the first of them comes."""

    def __init__(self, spec: Spec, runner: Runner, like: "Compiled | None" = None) -> None:
        """`like` has the same model and pre-tokenizers, so its model's tables are reused."""
        self.spec, self._runner = spec, runner
        self.plain: Pipeline = compile_pipeline(spec, runner, like=like.plain if like else None)

    @functools.cached_property
    def aligned(self) -> Pipeline:
        """The pipeline that keeps track of where each character came from."""
        return compile_pipeline(self.spec, self._runner, aligned=True, like=self.plain)

    @functools.cached_property
    def cuts(self) -> Cuts:
        return find_cuts(self.spec, *matched_texts(self.spec, self._runner.normalize), self.plain.fragmenter)

    @functools.cached_property
    def blanks(self) -> torch.Tensor | None:
        """[id, 2]: the blanks that the post-processor trims from each token's start and end, if it trims."""
        if not self.spec.templates.trims:
            return None
        blanks = "".join(map(chr, char_class("White_Space").codes())) + BYTE_CHARS[ord(" ")]
        counts = [(0, 0)] * (self.spec.vocab_size + 1)
        for index, token in self.spec.tokens.items():
            counts[index] = (len(token) - len(token.lstrip(blanks)), len(token) - len(token.rstrip(blanks)))
        return torch.tensor(counts, device="cpu")
