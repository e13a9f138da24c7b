"""Feeds a trainer. A source gives windows of documents, which are laid in rows and copied to batches.

texts.py    (tokenizes)  \\                                                           / packed.py
                          > Window -> best_fit.py, for whole documents -> batches.py <
mixture.py  (shuffles)   /                                                           \\ dataset.py
"""

from gputok.loader.dataset import PackedDataset
from gputok.loader.packed import PackedLoader

__all__ = ["PackedDataset", "PackedLoader"]
