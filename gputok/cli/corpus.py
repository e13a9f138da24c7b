"""`gputok corpus`."""

import time
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import progress as bars
from rich.console import Console

from gputok.cli.common import DeviceOption, FieldOption, TokenizerOption, load
from gputok.corpus.run import SHARD_BYTES, tokenize_corpus
from gputok.errors import InvalidValueError


def corpus(
    inputs: Annotated[
        list[str], typer.Argument(help="Files, folders or globs of text, JSON Lines or Parquet.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for the shards. Run again to resume.")],
    tokenizer: TokenizerOption = None,
    device: DeviceOption = None,
    field: FieldOption = "text",
    lines: Annotated[bool, typer.Option("--lines", help="Each line of a text file is a document.")] = False,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Skip and count bad records.")] = False,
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
    if not (tok.eos_token or tok.sep_token):
        raise InvalidValueError("This tokenizer names no token to end documents with. Pass --eos-token.")
    columns = (
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    console, start = Console(stderr=True), time.perf_counter()
    reports: list[int] = []  # The first count of bytes done, and the latest.
    with bars.Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)

        def show(done: int, total: int) -> None:
            (bar.update if reports else bar.reset)(task, completed=done, total=total)
            reports[1:] = [done]

        manifest = tokenize_corpus(
            inputs,
            out,
            tok,
            field=field,
            lines=lines,
            skip_bad=skip_bad,
            shard_bytes=shard_bytes,
            add_special_tokens=special_tokens,
            split_special_tokens=split_special_tokens,
            ray=ray,
            ray_gpus=device != "cpu",
            progress=show,
        )
    seconds, megabytes = time.perf_counter() - start, (reports[-1] - reports[0]) / 1e6
    print(
        f"{manifest['documents']:,} documents and {manifest['tokens']:,} {manifest['dtype']} tokens, "
        f"in {len(manifest['shards']):,} shards in {out}. Skipped {manifest['skipped']:,} bad records.\n"
        f"This run read {megabytes:,.1f} MB in {seconds:,.1f} s ({megabytes / seconds:,.0f} MB/s)."
    )
