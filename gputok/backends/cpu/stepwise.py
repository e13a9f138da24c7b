"""Shows what each step does to a text."""

from collections.abc import Iterator

import torch

from gputok.backends.cpu.trace import normalize_all, run_stages, runs_of
from gputok.compile.pipeline import matched_texts
from gputok.compile.plan import Stage, plan_stages
from gputok.spec import Spec
from gputok.stages.added import MATCH_SPECIAL, SPLIT_SPECIAL, build_added
from gputok.stages.stream import ADDED, SKIP


def pieces_after_each_step(spec: Spec, text: str) -> Iterator[tuple[str, list[str]]]:
    """Each step's name, and the pieces and added tokens that there are after it."""
    _, early, late = build_added(*matched_texts(spec, normalize_all))
    mode = torch.tensor([MATCH_SPECIAL if spec.matches_special_tokens else SPLIT_SPECIAL], device="cpu")
    stages: list[Stage] = []
    for step in filter(None, (early, *spec.normalizers, late, *spec.pre_tokenizers)):
        is_finder = step is early or step is late
        stages += [Stage(step)] if is_finder else plan_stages((step,))
        stream = run_stages(stages, [text.encode()], mode)
        data, marks = stream.text.numpy(), stream.marks.numpy()
        kept = [data[a:b].tobytes().decode() for a, b in runs_of(stream) if marks[a] & (SKIP | ADDED) != SKIP]
        yield "added tokens" if is_finder else type(step).__name__, kept
