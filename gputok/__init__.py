"""Text to tensors of token ids, on CUDA or the CPU, exactly as the reference tokenizers give them."""

from gputok.batch import Batch
from gputok.collate.padding import attention_mask, pad_sequences
from gputok.corpus.dataset import CorpusDataset
from gputok.corpus.run import tokenize_corpus
from gputok.decoders.standalone import Decoder
from gputok.decoders.stream import DecodeStream, DecodeStreams
from gputok.errors import GputokError, IncompleteSequenceError, UnsupportedError
from gputok.inputs.text import Text
from gputok.integrations.acceleration.api import (
    accelerate,
    acceleration_report,
    patch_transformers,
    unpatch_transformers,
)
from gputok.loader import PackedLoader
from gputok.normalized import NormalizedString, Regex
from gputok.ragged import Ragged
from gputok.tokenizer import Tokenizer
from gputok.training.trainer import train
from gputok.version import VERSION

__version__ = VERSION
__all__ = [
    "Batch",
    "CorpusDataset",
    "DecodeStream",
    "DecodeStreams",
    "Decoder",
    "GputokError",
    "IncompleteSequenceError",
    "NormalizedString",
    "PackedLoader",
    "Ragged",
    "Regex",
    "Text",
    "Tokenizer",
    "UnsupportedError",
    "accelerate",
    "acceleration_report",
    "attention_mask",
    "pad_sequences",
    "patch_transformers",
    "tokenize_corpus",
    "train",
    "unpatch_transformers",
]
