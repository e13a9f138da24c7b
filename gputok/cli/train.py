"""`gputok train`."""

import io
from collections.abc import Iterable
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from gputok.cli.common import (
    KINDS_HELP,
    ExcludeOption,
    FieldOption,
    IncludeOption,
    LinesOption,
    QuotesOption,
    SkipBadOption,
    load,
    plain_warnings,
)
from gputok.errors import InvalidValueError, NotFoundError, StorageError
from gputok.files import atomic_writer

_COVERAGE = 0.9995


class ModelType(StrEnum):
    bpe = "bpe"
    unigram = "unigram"


def train(
    inputs: Annotated[list[Path], typer.Argument(help=f"Files, folders or globs of {KINDS_HELP}.")],
    out: Annotated[
        Path,
        typer.Option(
            help="The .model or .json file to write, or a folder for a tokenizer.json and its config."
        ),
    ],
    vocab_size: int = 8000,
    model_type: Annotated[ModelType, typer.Option(help="SentencePiece only.")] = ModelType.bpe,
    character_coverage: Annotated[
        float, typer.Option(help="Rarer characters are spelt in bytes. SentencePiece only.")
    ] = _COVERAGE,
    field: FieldOption = "text",
    byte_level: Annotated[
        bool, typer.Option("--byte-level", help="Train BPE with the default pipeline.")
    ] = False,
    like: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take this tokenizer's pipeline and added tokens.")
    ] = None,
    superwords_from: Annotated[
        int | None, typer.Option(help="From so many tokens on, merges may cross spaces.")
    ] = None,
    special_token: Annotated[
        list[str] | None,
        typer.Option(help="Repeat it for each. They replace those of --like. tokenizer.json only."),
    ] = None,
    min_frequency: Annotated[
        int | None, typer.Option(help="Merge no pair that is rarer than this. tokenizer.json only.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="CPU threads for counting. tokenizer.json only.")
    ] = None,
    lines: LinesOption = False,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
    quotes: QuotesOption = None,
    skip_bad: SkipBadOption = False,
) -> None:
    """Train a tokenizer.

    With a .json for --out, or with --byte-level, --like or --superwords-from, it is BPE in a
    tokenizer.json. Otherwise it is a SentencePiece model that keeps text as it is, with byte fallback.
    """
    import torch

    from gputok.cli.documents import documents
    from gputok.training import trainer

    suffix = out.suffix.lower()
    makes_json = suffix == ".json" or byte_level or like is not None or superwords_from is not None
    if not makes_json and (special_token or min_frequency is not None or threads):
        raise InvalidValueError("--special-token, --min-frequency and --threads need --byte-level or --like.")
    if makes_json and (model_type != ModelType.bpe or character_coverage != _COVERAGE or suffix == ".model"):
        raise InvalidValueError(
            "A .json, --byte-level, --like and --superwords-from make a tokenizer.json. "
            "--model-type unigram, --character-coverage and a .model are for SentencePiece."
        )
    if byte_level and like is not None:
        raise InvalidValueError("--byte-level and --like each choose the pipeline. Pass one of them.")
    _check_out(out, is_folder := makes_json and suffix != ".json")
    batches = documents(
        inputs, field, lines or not makes_json, quotes, skip_bad, include or (), exclude or ()
    )
    texts = chain.from_iterable(batches)
    with plain_warnings():
        if not makes_json:
            return _train_sentencepiece(texts, out, vocab_size, model_type, character_coverage)
        if threads:
            torch.set_num_threads(threads)
        lender = None if like is None else load(like, "cpu")
        tok = trainer.train(
            texts,
            vocab_size,
            lender,
            superwords_from,
            special_token or None,
            min_frequency or 0,
            device="cpu",
        )
    if is_folder:
        tok.save_pretrained(out)
    else:
        _write(out, tok._source.data)
    print(f"Wrote {out}: {len(tok):,} tokens.")


def _check_out(out: Path, is_folder: bool) -> None:
    """Before training, so that it is not lost for want of a place to write."""
    if is_folder:
        if file := next((path for path in (out, *out.parents) if path.is_file()), None):
            raise InvalidValueError(f"{file} is a file, but --out without .json names a folder.")
    elif out.is_dir():
        raise InvalidValueError(f"{out} is a folder. Name a .model or a .json file, or pass --byte-level.")
    elif not out.parent.is_dir():
        raise NotFoundError(f"{out.parent}: no such folder.")


def _write(out: Path, data: bytes) -> None:
    try:
        with atomic_writer(out) as file:
            file.write(data)
    except OSError as error:
        raise StorageError(f"{out} could not be written: {error.strerror}.") from error


def _train_sentencepiece(
    texts: Iterable[str], out: Path, vocab_size: int, model_type: ModelType, coverage: float
) -> None:
    from sentencepiece import SentencePieceTrainer

    lines = [line for text in texts for line in text.split("\n") if line.strip()]
    if not lines:
        raise InvalidValueError("The inputs hold no text.")
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=(line[at : at + 4096] for line in lines for at in range(0, len(line), 4096)),
            model_writer=model,
            vocab_size=vocab_size,
            model_type=model_type.value,
            character_coverage=coverage,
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
    _write(out, model.getvalue())
    print(f"Wrote {out}: {vocab_size:,} pieces, from {len(lines):,} lines.")
