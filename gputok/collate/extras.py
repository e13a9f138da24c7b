"""Labels from ids."""

import torch

from gputok.limits import IGNORED_ID


def labels_of(ids: torch.Tensor, learnt: torch.Tensor) -> torch.Tensor:
    return torch.where(learnt, ids.long(), IGNORED_ID)
