"""Text to tensors of token ids, on CUDA or the CPU, exactly as the reference tokenizers give them.

A name is imported when it is first used, so that the command's help does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING

from gputok.errors import GputokError, IncompleteSequenceError, UnsupportedError
from gputok.runtime import forks as _forks  # noqa: F401  Its hooks must be in place before any fork.
from gputok.version import VERSION

__version__ = VERSION
_MODULES = {
    "Batch": "batch",
    "Conversation": "chat.conversation",
    "CorpusDataset": "corpus.dataset",
    "DecodeStream": "decoders.stream",
    "DecodeStreams": "decoders.stream",
    "Decoder": "decoders.standalone",
    "Markup": "collate.parts",
    "NormalizedString": "normalized",
    "PackedDataset": "loader",
    "PackedLoader": "loader",
    "Ragged": "ragged",
    "Regex": "normalized",
    "StopStrings": "integrations.stopping",
    "Text": "inputs.text",
    "Tokenizer": "tokenizer",
    "accelerate": "integrations.acceleration.api",
    "acceleration_report": "integrations.acceleration.api",
    "attention_mask": "collate.padding",
    "pad_sequences": "collate.padding",
    "patch_transformers": "integrations.acceleration.api",
    "tokenize_corpus": "corpus.run",
    "train": "training.trainer",
    "unpatch_transformers": "integrations.acceleration.api",
}
__all__ = ["GputokError", "IncompleteSequenceError", "UnsupportedError"]
__all__ += _MODULES

if TYPE_CHECKING:  # The same names, for editors and type checkers.
    from gputok.batch import Batch as Batch
    from gputok.chat.conversation import Conversation as Conversation
    from gputok.collate.padding import attention_mask as attention_mask
    from gputok.collate.padding import pad_sequences as pad_sequences
    from gputok.collate.parts import Markup as Markup
    from gputok.corpus.dataset import CorpusDataset as CorpusDataset
    from gputok.corpus.run import tokenize_corpus as tokenize_corpus
    from gputok.decoders.standalone import Decoder as Decoder
    from gputok.decoders.stream import DecodeStream as DecodeStream
    from gputok.decoders.stream import DecodeStreams as DecodeStreams
    from gputok.inputs.text import Text as Text
    from gputok.integrations.acceleration.api import accelerate as accelerate
    from gputok.integrations.acceleration.api import acceleration_report as acceleration_report
    from gputok.integrations.acceleration.api import patch_transformers as patch_transformers
    from gputok.integrations.acceleration.api import unpatch_transformers as unpatch_transformers
    from gputok.integrations.stopping import StopStrings as StopStrings
    from gputok.loader import PackedDataset as PackedDataset
    from gputok.loader import PackedLoader as PackedLoader
    from gputok.normalized import NormalizedString as NormalizedString
    from gputok.normalized import Regex as Regex
    from gputok.ragged import Ragged as Ragged
    from gputok.tokenizer import Tokenizer as Tokenizer
    from gputok.training.trainer import train as train
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'gputok' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(f"gputok.{_MODULES[name]}"), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
