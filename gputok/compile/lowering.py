"""The planner. Every choice of strategy is made here, or in a target's passes, and each says why."""

import functools
from collections.abc import Callable, Iterator

from gputok import spec as specs
from gputok.compile import for_cpu, for_cuda
from gputok.compile.pipeline import Pipeline
from gputok.compile.schedule import IndexWords, Mode, Schedule, Stage, Target
from gputok.compile.steps import stages_for, useful_splitters
from gputok.compile.word_marks import keeping_spaces
from gputok.models.piece_table import new_piece_table
from gputok.spec import SentencePieceBpeModel, Step
from gputok.stages.borrowed_origins import BLANKS, BorrowOrigins

_PASSES: dict[Target, Callable[[list[Stage], Mode], list[Stage]]] = {
    "cpu": for_cpu.tune,
    "cuda": for_cuda.tune,
}


def lower(pipeline: Pipeline, target: Target, mode: Mode) -> Schedule:
    """The schedule, with its tables in host memory. Each is made once, and kept with the pipeline."""
    name = "-".join([target, *map(str, mode)])
    if (schedule := pipeline.built.get(name)) is None:
        on_bytes = _reads_bytes(pipeline, mode)
        known = pipeline.added, *pipeline.model_tables(on_bytes)
        schedule = pipeline.cached(name, functools.partial(_lower, pipeline, target, mode, on_bytes), *known)
    return schedule


@functools.lru_cache(maxsize=64)
def lower_steps(steps: tuple[Step, ...], target: Target, mode: Mode) -> tuple[Stage, ...]:
    """The stages for some steps alone, with no added tokens and no model."""
    return tuple(_PASSES[target](list(stages_for(steps)), mode))


def _lower(pipeline: Pipeline, target: Target, mode: Mode, on_bytes: bool) -> Schedule:
    spec, (model, pieces) = pipeline.spec_as_run, pipeline.model_tables(on_bytes)
    splitters = useful_splitters(spec)[: -1 if on_bytes else None]
    stages = [
        *([Stage(pipeline.early, "added tokens, in the raw text")] if pipeline.early else []),
        *stages_for(spec.normalizers),
        *([Stage(pipeline.late, "added tokens, in the normalised text")] if pipeline.late else []),
        *_splitting(splitters, mode),
        *_words_and_fragments(pipeline, mode),
    ]
    why = "draws each piece's tokens" if mode.output == "samples" else "for the pieces that are in no cache"
    return Schedule(
        target=target,
        mode=mode,
        stages=tuple(_PASSES[target](stages, mode)),
        added=pipeline.added,
        model=model,
        pieces=new_piece_table(1) if mode.output == "samples" else pieces,
        model_why=why + "; reads bytes, so they are never spelt as characters" * on_bytes,
        blanks=pipeline.count_blanks() if mode.positions else None,
    )


def _splitting(splitters: tuple[Step, ...], mode: Mode) -> tuple[Stage, ...]:
    """Words that keep their spaces need no prefix. Origins then take one more stage."""
    if not mode.has_origins:
        return stages_for(keeping_spaces(splitters))
    kept = keeping_spaces(splitters, BLANKS)
    if kept == splitters:
        return stages_for(splitters)
    count = 1 + max(k for k, step in enumerate(kept) if isinstance(step, specs.Split))
    borrow = Stage(BorrowOrigins(), "a blank that a word keeps gets the origin that a prefix would")
    return *stages_for(kept[:count]), borrow, *stages_for(kept[count:])


def _reads_bytes(pipeline: Pipeline, mode: Mode) -> bool:
    """If some byte has no token, the reference drops it, and its later offsets slip by the size of the
    character that stood for it. To slip alike, a run with origins spells bytes as characters too."""
    return pipeline.reads_bytes and not (mode.has_origins and pipeline.model.drops)


def _words_and_fragments(pipeline: Pipeline, mode: Mode) -> Iterator[Stage]:
    """tokenizers takes a whole text for one word, and sentencepiece starts one at each ▁."""
    fragmenter, model = pipeline.fragmenter, pipeline.spec_as_run.model
    has_marked_words = isinstance(model, SentencePieceBpeModel | specs.UnigramModel)
    if fragmenter and mode.has_origins and has_marked_words:
        yield Stage(
            fragmenter.only_before(pipeline.word_mark), "a word starts at each ▁ that no token covers"
        )
    if mode.positions:
        yield Stage(IndexWords(), "word ids count these pieces")
    # A sample's random numbers go by words. Unigram's fallback bytes span a whole run of unknown text.
    spans_runs = mode.positions and isinstance(model, specs.UnigramModel) and bool(model.byte_ids)
    if fragmenter and mode.output != "samples" and not spans_runs:
        yield Stage(fragmenter, "cuts whole texts where no token can reach across, so that caches apply")
