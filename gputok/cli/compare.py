"""`gputok compare`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gputok.cli.common import (
    KINDS_HELP,
    DeviceOption,
    ExcludeOption,
    FieldOption,
    IncludeOption,
    LinesOption,
    QuotesOption,
    SkipBadOption,
    load,
    visible,
)
from gputok.errors import InvalidValueError

if TYPE_CHECKING:
    from gputok.tokenizer import Tokenizer


@dataclass
class Fit:
    """What one tokenizer has made of one file so far."""

    tok: "Tokenizer"
    texts: int = 0
    size: int = 0
    tokens: int = 0
    unknown: int = 0
    fallback: int = 0
    changed: int = 0  # Texts that do not decode to themselves.

    def add(self, texts: list[str]) -> None:
        import numpy as np

        # A special token's text in the file is only text, or a literal <unk> would count as unknown.
        rows = self.tok.encode_batch(
            texts, add_special_tokens=False, split_special_tokens=True, dropout=0.0
        ).to("cpu")
        unknown, fallback = _stand_ins(self.tok)
        self.texts += len(texts)
        self.size += sum(len(text.encode()) for text in texts)
        self.tokens += len(rows.ids)
        self.unknown += int(np.isin(rows.ids.numpy(), unknown).sum())
        self.fallback += int(np.isin(rows.ids.numpy(), fallback).sum())
        self.changed += sum(text != back for text, back in zip(texts, self.tok.batch_decode(rows)))

    def figures(self) -> dict[str, Any]:
        return {
            "texts": self.texts,
            "bytes": self.size,
            "tokens": self.tokens,
            "bytes_per_token": self.size / self.tokens if self.tokens else None,
            "unknown_share": self.unknown / max(self.tokens, 1),
            "byte_fallback_share": self.fallback / max(self.tokens, 1),
            "round_trips": not self.changed,
            "changed_texts": self.changed,
        }


def _stand_ins(tok: "Tokenizer") -> tuple[list[int], list[int]]:
    """The ids that the model gives for text that it has no token for: its unknown token, and its bytes.

    The attribute `unk_token` will not do, since GPT-2 and its kin name one that they never use.
    """
    model = tok._vocabulary.spec.model
    named = (
        getattr(model, "unk_id", None),
        model.vocab.get(getattr(model, "unk_token", None) or ""),
    )
    unknown = [index for index in named if index is not None]
    fallback = [index for index in getattr(model, "byte_ids", None) or () if index not in unknown]
    return unknown, fallback


def compare(
    files: Annotated[
        list[Path], typer.Argument(help=f"Of {KINDS_HELP}. A folder or a glob counts as one file.")
    ],
    tokenizer: Annotated[
        list[str] | None,
        typer.Option(
            "--tokenizer",
            "-t",
            help="A Hub name, a folder or a file. Repeat it for each.",
            show_default="the embedded model",
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON list, with an object for each row.")
    ] = False,
    device: DeviceOption = None,
    field: FieldOption = "text",
    lines: LinesOption = False,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
    quotes: QuotesOption = None,
    skip_bad: SkipBadOption = False,
) -> None:
    """Show how well each tokenizer fits each file."""
    from gputok.cli.documents import documents

    loaded = (
        {name: load(name, device) for name in tokenizer} if tokenizer else {"default": load(None, device)}
    )
    rows = []
    for file in files:
        fits = {name: Fit(tok) for name, tok in loaded.items()}
        for texts in documents([file], field, lines, quotes, skip_bad, include or (), exclude or ()):
            for name, fit in fits.items():
                try:
                    fit.add(texts)
                except InvalidValueError as error:
                    raise InvalidValueError(
                        f"{name} cannot encode {file}, after {fit.texts:,} texts: {error}"
                    ) from None
        if not any(fit.size for fit in fits.values()):
            raise InvalidValueError(f"{file} holds no text.")
        rows += [{"file": str(file), "tokenizer": name, **fit.figures()} for name, fit in fits.items()]
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        _print_table(rows)


def _print_table(rows: Sequence[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text as Styled

    table = Table(box=None, pad_edge=False)
    for title in ("file", "tokenizer"):
        table.add_column(title, overflow="fold")
    for title in ("tokens", "bytes a token", "unknown", "byte fallback", "round-trips"):
        table.add_column(title, justify="right", overflow="fold")
    for row in rows:
        table.add_row(
            Styled(visible(row["file"])),
            Styled(visible(row["tokenizer"])),
            f"{row['tokens']:,}",
            f"{row['bytes_per_token']:.2f}" if row["tokens"] else "",
            _percent(row["unknown_share"]),
            _percent(row["byte_fallback_share"]),
            "yes" if row["round_trips"] else f"no, {row['changed_texts']:,} of {row['texts']:,}",
        )
    console = Console()
    console.width = console.width if console.is_terminal else 10_000  # A pipe gets each row on one line.
    console.print(table)


def _percent(share: float) -> str:
    return "<0.01%" if 0 < share < 1e-4 else f"{share:.2%}"
