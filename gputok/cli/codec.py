"""`gputok encode` and `gputok decode`."""

import json
import re
import sys
from enum import Enum
from typing import Annotated

import typer

from gputok.cli.common import DeviceOption, TokenizerOption, coloured, input_lines, load
from gputok.errors import InvalidValueError


class UnknownIds(Enum):
    refuse = "raise"
    skip = "skip"


def encode(
    texts: Annotated[list[str] | None, typer.Argument(help="Else standard input, a text a line.")] = None,
    tokenizer: TokenizerOption = None,
    device: DeviceOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="One object a line, with ids and tokens.")] = False,
    special_tokens: Annotated[bool, typer.Option(help="Apply the tokenizer's template.")] = True,
) -> None:
    """Show the tokens and ids of texts. Into a pipe it prints the ids alone."""
    from rich.console import Console

    tok, console = load(tokenizer, device), Console(soft_wrap=True, highlight=False)
    for batch in [texts] if texts else input_lines():
        for ids in tok.encode_batch(batch, add_special_tokens=special_tokens).tolist():
            tokens = [tok.id_to_token(index) or "" for index in ids] if as_json or console.is_terminal else []
            if as_json:
                sys.stdout.buffer.write(
                    json.dumps({"ids": ids, "tokens": tokens}, ensure_ascii=False).encode() + b"\n"
                )
                continue
            if console.is_terminal:
                console.print(coloured(tokens))
            print(*ids)
        sys.stdout.flush()


def decode(
    ids: Annotated[
        list[str] | None,
        typer.Argument(help="Else standard input: a row, or a line of `encode --json`, a line."),
    ] = None,
    tokenizer: TokenizerOption = None,
    device: DeviceOption = None,
    skip_special_tokens: bool = False,
    unknown_ids: Annotated[UnknownIds, typer.Option(help="For ids out of range.")] = UnknownIds.refuse,
) -> None:
    """Turn ids back into text."""
    tok = load(tokenizer, device)
    for lines in [[" ".join(ids)]] if ids else input_lines():
        rows = list(map(_parse_ids, lines))
        for text in tok.batch_decode(
            rows, skip_special_tokens=skip_special_tokens, unknown_ids=unknown_ids.value
        ):
            sys.stdout.buffer.write(text.encode() + b"\n")
        sys.stdout.flush()


def _parse_ids(line: str) -> list[int]:
    try:
        if line.lstrip().startswith("{"):
            return list(json.loads(line)["ids"])
        return [int(word) for word in re.split(r"[\s,\[\]]+", line) if word]
    except (ValueError, KeyError, TypeError):
        raise InvalidValueError(f"Expected ids, or an object with them, but found {line!r:.80}.") from None
