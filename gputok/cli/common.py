"""What the commands share."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gputok.errors import InvalidValueError, NotFoundError

if TYPE_CHECKING:
    from rich.text import Text as Styled

    from gputok.tokenizer import Tokenizer

TokenizerOption = Annotated[
    str | None,
    typer.Option(
        "--tokenizer", "-t", help="A Hub name, a folder or a file.", show_default="the embedded model"
    ),
]
DeviceOption = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:0.", show_default="CUDA if there is one")
]
KINDS_HELP = "text, JSON, JSON Lines, CSV, TSV, Parquet or Arrow"
FIELD_HELP = "The field or column that holds the document. A nested one is written doc.body."
FieldOption = Annotated[str, typer.Option(help=FIELD_HELP)]
LinesOption = Annotated[bool, typer.Option("--lines", help="Each line of a text file is a document.")]
IncludeOption = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Of a folder, read only these: '*.parquet'.")
]
ExcludeOption = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Of a folder, leave these out: README.md.")
]
QuotesOption = Annotated[
    bool | None,
    typer.Option(help="Whether quotes enclose fields.", show_default="in CSV; in TSV, the content decides"),
]
SkipBadOption = Annotated[bool, typer.Option("--skip-bad", help="Skip and count bad records.")]
_COLOURS = "#c9b8f5", "#b5e3b5", "#f7dc9c", "#f5b3b3", "#a9d8f0"


def load(name: str | None, device: str | None) -> "Tokenizer":
    from gputok.tokenizer import Tokenizer

    if name is None:
        return Tokenizer.default(device)
    if name.lower().endswith((".json", ".model")) and not Path(name).exists():
        raise NotFoundError(f"{name}: no such file.")
    return Tokenizer.from_pretrained(name, device)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Prints warnings as the command's own notes, without Python's file and line."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"gputok: {message}", file=sys.stderr)
        yield


def input_lines() -> Iterator[list[str]]:
    """Standard input in batches: of one line at a terminal, so that it answers at once."""
    number = 0
    while lines := sys.stdin.buffer.readlines(1 if sys.stdin.isatty() else 1 << 20):
        texts = []
        for line in lines:
            number += 1
            try:
                texts.append(
                    line.decode("utf-8" if number > 1 else "utf-8-sig").removesuffix("\n").removesuffix("\r")
                )
            except UnicodeDecodeError:
                raise InvalidValueError(f"Line {number} of standard input is not UTF-8.") from None
        yield texts


def visible(text: str) -> str:
    """With escapes for what would move the cursor or command the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def coloured(tokens: Sequence[str]) -> "Styled":
    from rich.text import Text as Styled

    return Styled.assemble(
        *((visible(token), f"black on {colour}") for token, colour in zip(tokens, cycle(_COLOURS)))
    )
