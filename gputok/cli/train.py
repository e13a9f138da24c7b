"""`gputok train`."""

import io
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gputok.cli.common import FieldOption
from gputok.cli.documents import documents
from gputok.corpus.manifest import writing
from gputok.errors import InvalidValueError


class ModelType(StrEnum):
    bpe = "bpe"
    unigram = "unigram"


def train(
    inputs: Annotated[
        list[Path], typer.Argument(help="Files, folders or globs of text, JSON Lines or Parquet.")
    ],
    out: Annotated[Path, typer.Option(help="The .model file to write.")],
    vocab_size: int = 8000,
    model_type: ModelType = ModelType.bpe,
    character_coverage: Annotated[float, typer.Option(help="Rarer characters are spelt in bytes.")] = 0.9995,
    field: FieldOption = "text",
) -> None:
    """Train a SentencePiece model that keeps text as it is, with byte fallback."""
    from sentencepiece import SentencePieceTrainer

    lines = [
        line
        for texts in documents(inputs, field)
        for text in texts
        for line in text.split("\n")
        if line.strip()
    ]
    if not lines:
        raise InvalidValueError("The inputs hold no text.")
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=(line[at : at + 4096] for line in lines for at in range(0, len(line), 4096)),
            model_writer=model,
            vocab_size=vocab_size,
            model_type=model_type.value,
            character_coverage=character_coverage,
            max_sentence_length=4 * 4096,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            pad_id=3,
            minloglevel=2,
        )
    except (RuntimeError, ValueError, OSError) as error:
        raise InvalidValueError(f"Training failed: {str(error).rpartition('] ')[2] or error}") from None
    with writing(out) as file:
        file.write(model.getvalue())
    print(f"Wrote {out}: {vocab_size:,} pieces, from {len(lines):,} lines.")
