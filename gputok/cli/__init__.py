"""The `gputok` command.

Help and usage errors should not wait for torch. So a command imports the rest of gputok, and
whatever else is slow to import, only when it runs.
"""

import sys
from typing import Any

import typer
from typer.core import TyperCommand

from gputok.cli import codec, compare, compile, corpus, inspect, train, verify
from gputok.errors import GputokError


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The last of a repeated option wins, which for --field would leave text out unnoticed."""
        options = args[: args.index("--")] if "--" in args else args
        if sum(option.partition("=")[0] == "--field" for option in options) > 1:
            ctx.fail("--field can be given only once.")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Exact tokenization on tensors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables are slow to import, and cut long flags short.
)
for command in (
    codec.encode,
    codec.decode,
    inspect.inspect,
    verify.verify,
    corpus.corpus,
    train.train,
    compare.compare,
    compile.compile,
):
    app.command(cls=_Command)(command)


def main() -> None:
    """Exits with 2 on an error, since 1 is how `verify` reports a difference."""
    try:
        app(prog_name="gputok")
    except (GputokError, OSError) as error:
        print(f"gputok: {error}", file=sys.stderr)
        sys.exit(2)
