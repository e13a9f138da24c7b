"""`gputok compile`."""

from typing import Annotated

import typer

from gputok.cli.common import TokenizerOption, load


def compile(
    tokenizer: TokenizerOption = None,
    cuda: Annotated[
        bool | None,
        typer.Option(
            help="Also compile for CUDA. No GPU is needed.", show_default="if torch was built for it"
        ),
    ] = None,
) -> None:
    """Compile every kernel that a tokenizer can need, and build its tables, as for a Docker image."""
    import torch

    from gputok.cli import ahead_of_time

    folder = ahead_of_time.writable_cache()
    ahead_of_time.build_kernels(load(tokenizer, "cpu"), bool(torch.version.cuda) if cuda is None else cuda)
    print(f"{ahead_of_time.store_kernels()} compiled kernels are in {folder}.")
