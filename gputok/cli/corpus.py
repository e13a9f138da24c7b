"""`gputok corpus`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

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
from gputok.errors import InvalidValueError

if TYPE_CHECKING:
    from gputok.corpus.manifest import Manifest


def corpus(
    inputs: Annotated[list[str], typer.Argument(help=f"Files, folders or globs of {KINDS_HELP}.")],
    out: Annotated[Path, typer.Option(help="The folder for the shards. Run again to resume.")],
    tokenizer: TokenizerOption = None,
    device: DeviceOption = None,
    field: Annotated[
        list[str] | None,
        typer.Option(help=FIELD_HELP, show_default="text, or with --chat, as the fields tell"),
    ] = None,
    chat: Annotated[
        bool,
        typer.Option(
            "--chat",
            help="Records are messages, ShareGPT, prompts and completions, or Alpaca. Store labels too.",
        ),
    ] = False,
    max_length: Annotated[
        int | None, typer.Option(min=1, help="Fit each conversation into so many tokens, by dropping turns.")
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(help="A Jinja file, in place of the tokenizer's chat template.")
    ] = None,
    split: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Of a folder, read this split, such as train; or all."),
    ] = None,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
    quotes: QuotesOption = None,
    lines: LinesOption = False,
    skip_bad: SkipBadOption = False,
    shard_bytes: Annotated[
        int | None, typer.Option(help="Bytes of input for each shard.", show_default="256 MiB")
    ] = None,
    special_tokens: Annotated[bool, typer.Option(help="Apply the template. EOS is added either way.")] = True,
    split_special_tokens: Annotated[
        bool | None,
        typer.Option(
            "--split-special-tokens/--match-special-tokens",
            help="Whether special tokens that a document spells are only text.",
            show_default="they are text",
        ),
    ] = None,
    eos_token: Annotated[str | None, typer.Option(help="The token that ends each document.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads for tokenizing.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Do the work on this Ray cluster.")
    ] = None,
) -> None:
    """Tokenize a corpus into shards in Megatron's indexed format."""
    if field and len(set(field)) > 1:
        raise InvalidValueError(
            f"--field takes one name, but was given {', '.join(field)}. For prompts and completions, pass "
            "--chat alone. To join fields, call tokenize_corpus with transform=."
        )
    import torch
    from rich import progress as bars
    from rich.console import Console

    from gputok.corpus.manifest import SHARD_BYTES
    from gputok.corpus.run import tokenize_corpus
    from gputok.formats.checks import decode_text, naming, read_file

    if threads:
        torch.set_num_threads(threads)
    tok = load(tokenizer, "cpu" if ray else device)
    if eos_token:
        tok.eos_token = eos_token
    if chat_template:
        with naming(chat_template):
            tok.chat_template = decode_text(read_file(chat_template))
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
            field=field[0] if field else None,
            max_length=max_length,
            split="+".join(split) if split else None,
            lines=lines,
            skip_bad=skip_bad,
            shard_bytes=SHARD_BYTES if shard_bytes is None else shard_bytes,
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
    print(_summary(manifest, out))
    print(f"This run read {megabytes:,.1f} MB in {seconds:,.1f} s ({megabytes / seconds:,.0f} MB/s).")
    print(
        f"The tokenizer is {tokenizer}."
        if tokenizer
        else f"The tokenizer is the small embedded model ({len(tok):,} tokens). For yours, pass --tokenizer."
    )


def _summary(manifest: "Manifest", out: Path) -> str:
    summary = (
        f"{manifest['documents']:,} documents and {manifest['tokens']:,} {manifest['dtype']} tokens "
        f"({manifest['labelled_tokens']:,} labelled), in {len(manifest['shards']):,} shards in {out}. "
        f"Skipped {manifest['skipped']:,} bad records."
    )
    if longest := manifest["options"]["max_length"]:
        summary += f" Left out {manifest['too_long']:,} conversations that do not fit in {longest:,} tokens."
    return summary
