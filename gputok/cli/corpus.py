"""`gputok corpus`."""

import time
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import progress as bars
from rich.console import Console

from gputok.cli.common import (
    FIELD_HELP,
    KINDS_HELP,
    DeviceOption,
    ExcludeOption,
    IncludeOption,
    LinesOption,
    QuotesOption,
    SkipBadOption,
    TokenizerOption,
    load,
    plain_warnings,
)
from gputok.corpus.manifest import SHARD_BYTES
from gputok.corpus.run import tokenize_corpus
from gputok.errors import InvalidValueError
from gputok.formats.checks import decode_text, naming, read_file


def corpus(
    inputs: Annotated[list[str], typer.Argument(help=f"Files, folders or globs of {KINDS_HELP}.")],
    out: Annotated[Path, typer.Option(help="The folder for the shards. Run again to resume.")],
    tokenizer: TokenizerOption = None,
    device: DeviceOption = None,
    field: Annotated[
        str | None, typer.Option(help=FIELD_HELP, show_default="text, or with --chat, messages")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="The field holds messages. Store the assistant's labels too.")
    ] = False,
    chat_template: Annotated[
        Path | None, typer.Option(help="A Jinja file, in place of the tokenizer's chat template.")
    ] = None,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
    quotes: QuotesOption = True,
    lines: LinesOption = False,
    skip_bad: SkipBadOption = False,
    shard_bytes: Annotated[int, typer.Option(help="Bytes of input for each shard.")] = SHARD_BYTES,
    special_tokens: Annotated[bool, typer.Option(help="Apply the template. EOS is added either way.")] = True,
    split_special_tokens: Annotated[
        bool | None,
        typer.Option(
            "--split-special-tokens/--match-special-tokens",
            help="Whether special tokens in the text are only text.",
        ),
    ] = None,
    eos_token: Annotated[str | None, typer.Option(help="The token that ends each document.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads for tokenizing.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Do the work on this Ray cluster.")
    ] = None,
) -> None:
    """Tokenize a corpus into shards in Megatron's indexed format."""
    if threads:
        torch.set_num_threads(threads)
    tok = load(tokenizer, "cpu" if ray else device)
    if eos_token:
        tok.eos_token = eos_token
    if chat_template:
        with naming(chat_template):
            tok.chat_template = decode_text(read_file(chat_template))
    if not (chat or tok.eos_token or tok.sep_token):
        raise InvalidValueError("This tokenizer names no token to end documents with. Pass --eos-token.")
    columns = (
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    console, start = Console(stderr=True), time.perf_counter()
    reports: list[int] = []  # The first count of bytes done, and the latest.
    with plain_warnings(), bars.Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)

        def show(done: int, total: int) -> None:
            (bar.update if reports else bar.reset)(task, completed=done, total=total)
            reports[1:] = [done]

        manifest = tokenize_corpus(
            inputs,
            out,
            tok,
            field=("messages" if chat else "text") if field is None else field,
            lines=lines,
            skip_bad=skip_bad,
            shard_bytes=shard_bytes,
            add_special_tokens=special_tokens,
            split_special_tokens=split_special_tokens,
            ray=ray,
            ray_gpus=device != "cpu",
            progress=show,
            chat=chat,
            quotes=quotes,
            include=include or (),
            exclude=exclude or (),
        )
    seconds, megabytes = time.perf_counter() - start, (reports[-1] - reports[0]) / 1e6
    print(
        f"{manifest['documents']:,} documents and {manifest['tokens']:,} {manifest['dtype']} tokens, "
        f"in {len(manifest['shards']):,} shards in {out}. Skipped {manifest['skipped']:,} bad records.\n"
        f"This run read {megabytes:,.1f} MB in {seconds:,.1f} s ({megabytes / seconds:,.0f} MB/s)."
    )
