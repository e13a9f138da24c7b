"""`gputok inspect`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from gputok.cli.common import DeviceOption, TokenizerOption, coloured, load, visible

if TYPE_CHECKING:
    from rich.text import Text as Styled

    from gputok.tokenizer import Tokenizer


def inspect(
    text: Annotated[str | None, typer.Argument(help="A text to follow through the stages.")] = None,
    tokenizer: TokenizerOption = None,
    device: DeviceOption = None,
    offsets: Annotated[
        bool, typer.Option("--offsets", help="Show the schedule that also finds offsets.")
    ] = False,
    cuda: Annotated[bool, typer.Option("--cuda", help="Show CUDA's schedule, even with no GPU.")] = False,
) -> None:
    """Show a tokenizer's pipeline, schedule, model and tables, and what each step does to a text."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text as Styled

    from gputok.backends.trace import pieces_after_each_step
    from gputok.compile.lowering import lower
    from gputok.compile.schedule import Mode
    from gputok.formats.settings import ROLES

    tok, console = load(tokenizer, device), Console(highlight=False)
    spec, backend = tok._vocabulary.spec, tok._encoder.backend
    is_cuda = cuda or backend.device.type == "cuda"
    schedule = lower(backend.pipeline, "cuda" if is_cuda else "cpu", Mode(positions=offsets))
    sizes: Counter[str] = Counter()
    for name, tensor in tok.tables.items():
        sizes[".".join(name.split(".")[: 1 + name[0].isdigit()])] += tensor.nbytes
    roles = {role: token for role in ROLES if (token := getattr(tok, role))}
    sections: dict[str, list[tuple[str, str | Styled]]] = {
        "Pipeline": _pipeline(tok),
        f"Schedule for {schedule.mode}, on {schedule.target}": list(schedule.describe()),
        "Model": [
            (name, str(value))
            for name, value in {"vocab_size": len(tok), **tok.model_details(), **roles}.items()
        ],
        f"Tables on {tok.device}": [(name, f"{size / 1024:,.0f} KiB") for name, size in sizes.items()],
    }
    if text is not None:
        ids = tok.encode(text)
        stages = [
            (name, _shown(pieces, console.is_terminal)) for name, pieces in pieces_after_each_step(spec, text)
        ]
        tokens = [tok.id_to_token(index) or "" for index in ids]
        sections["Text"] = [
            *stages,
            ("model, template", _shown(tokens, console.is_terminal)),
            ("ids", str(ids)),
            ("decoded", tok.decode(ids)),
        ]
    for title, rows in sections.items():
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim", no_wrap=True)
        table.add_column(overflow="fold")
        for name, value in rows:
            table.add_row(f"  {name}", Styled(visible(value)) if isinstance(value, str) else value)
        console.print(Styled(title, "bold"), table, "")


def _shown(pieces: list[str], in_colour: bool) -> "str | Styled":
    return coloured(pieces) if in_colour else "|".join(pieces)


def _pipeline(tok: "Tokenizer") -> list[tuple[str, "str | Styled"]]:
    from gputok.spec import FIRST_TEXT, PieceDecoder

    spec = tok._vocabulary.spec
    slots = (
        "$A" if slot.id == FIRST_TEXT else str(tok.id_to_token(slot.id)) for slot in spec.templates.single
    )
    decoders = (
        ["sentencepiece"] if isinstance(spec.decoder, PieceDecoder) else [step.name for step in spec.decoder]
    )
    return [
        ("added tokens", str(len(spec.added_tokens))),
        *(("normaliser", repr(step)[:300]) for step in spec.normalizers),
        *(("pre-tokenizer", repr(step)[:300]) for step in spec.pre_tokenizers),
        ("model", tok.model_details()["model_type"]),
        ("template", " ".join(slots)),
        ("decoder", ", ".join(decoders)),
    ]
