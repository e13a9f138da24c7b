"""Feeds a trainer. A source gives windows of documents, which are laid in rows and copied to batches.

    texts.py    (tokenizes)  \\
                              > Window -> best_fit.py, for whole documents -> batches.py -> packed.py
    mixture.py  (shuffles)   /
"""

from gputok.loader.packed import PackedLoader

__all__ = ["PackedLoader"]
