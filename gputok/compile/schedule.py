"""A schedule: what a back end runs, in order, for one kind of call. `lowering.lower` makes them."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import torch

from gputok.models.model import BuiltModel
from gputok.models.piece_table import PieceTable
from gputok.runtime.signature import named_tensors
from gputok.spec import Split
from gputok.stages.added import AddedTokens, Finder
from gputok.stages.borrowed_origins import BorrowOrigins
from gputok.stages.fragments import Fragmenter
from gputok.stages.long_runs import SortMarks
from gputok.stages.match import Matcher
from gputok.stages.match_pairs import PairMatcher
from gputok.stages.positions import Blanks
from gputok.stages.quick_check import QuickCheck
from gputok.stages.rewrite import Rule
from gputok.stages.split_masks import MaskSplitter

Target: TypeAlias = Literal["cpu", "cuda"]


class Mode(NamedTuple):
    """What a run is for."""

    output: Literal["ids", "samples", "pieces"] = "ids"  # Samples are ids drawn at random.
    positions: bool = False  # Offsets and word ids too.
    shares_long_runs: bool = False  # On CUDA: the second run of a slice in which a rule met a very long run.

    @property
    def has_origins(self) -> bool:
        """Whether each byte keeps its place in the original text. A sample's randomness follows that."""
        return self.positions or self.output == "samples"

    def __str__(self) -> str:
        return self.output + " and positions" * self.positions + ", sharing long runs" * self.shares_long_runs


class Rewrite(NamedTuple):
    rule: Rule
    check: QuickCheck
    growth: float = 1  # The most that one byte can become.
    in_place: bool = False  # On the CPU: text with no change is not even copied.


class IndexWords(NamedTuple):
    """Takes the pieces that there are at this point for the words that word ids count."""

    unused: int = 0  # A kernel's argument needs a field.


Work: TypeAlias = (
    Finder
    | Matcher
    | PairMatcher
    | MaskSplitter
    | Fragmenter
    | Rewrite
    | IndexWords
    | SortMarks
    | BorrowOrigins
)


class Stage(NamedTuple):
    """One pass over the text."""

    work: Work
    why: str  # What it is there for, and why it is done this way.
    split: Split | None = None  # The step, if it is a matcher for just one of these.

    @property
    def name(self) -> str:
        return type(self.work.rule if isinstance(self.work, Rewrite) else self.work).__name__


class Schedule(NamedTuple):
    target: Target
    mode: Mode
    stages: tuple[Stage, ...]
    added: AddedTokens
    model: BuiltModel  # It follows the stages, unless the mode's output is pieces.
    pieces: PieceTable  # Empty for samples, which must never be looked up.
    model_why: str
    blanks: Blanks | None = None  # With positions.

    @property
    def growth(self) -> float:
        """The most that one byte can become."""
        return math.prod(stage.work.growth for stage in self.stages if isinstance(stage.work, Rewrite))

    def describe(self) -> list[tuple[str, str]]:
        """Each step's name and reason."""
        steps = [(stage.name, stage.why) for stage in self.stages]
        if self.mode.output != "pieces":
            steps.append((type(self.model.tables).__name__, self.model_why))
        if self.mode.positions:
            steps.append(("Locator", "offsets and word ids, from the tokens' ends and the bytes' origins"))
        return steps

    def tables(self) -> Iterator[tuple[str, torch.Tensor]]:
        for number, stage in enumerate(self.stages):
            for name, tensor in named_tensors(stage.work, f"{number}.{stage.name}"):
                if ".Finder.tokens." not in name:
                    yield name, tensor
        yield from named_tensors(self.added, "added")
        yield from named_tensors(self.model.tables, "model")
        yield from named_tensors(self.pieces, "pieces")
