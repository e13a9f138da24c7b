"""The `gputok` command."""

import sys

import typer

from gputok.cli import codec, compare, compile, corpus, inspect, train, verify
from gputok.errors import GputokError

app = typer.Typer(
    help="Exact tokenization on tensors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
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
    app.command()(command)


def main() -> None:
    """Exits with 2 on an error, since 1 is how `verify` reports a difference."""
    try:
        app(prog_name="gputok")
    except (GputokError, OSError) as error:
        print(f"gputok: {error}", file=sys.stderr)
        sys.exit(2)
