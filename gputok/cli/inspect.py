"""`gputok inspect`."""

from collections import Counter
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text as Styled

from gputok.backends.cpu.stepwise import pieces_after_each_step
from gputok.cli.common import DeviceOption, TokenizerOption, coloured, load, visible
from gputok.formats.settings import ROLES
from gputok.spec import FIRST_TEXT, PieceDecoder, Spec
from gputok.tokenizer import Tokenizer


def inspect(
    text: Annotated[str | None, typer.Argument(help="A text to follow through the stages.")] = None,
    tokenizer: TokenizerOption = None,
    device: DeviceOption = None,
) -> None:
    """Show a tokenizer's pipeline, model and tables, and what each stage does to a text."""
    tok, console = load(tokenizer, device), Console(highlight=False)
    spec = tok._vocabulary.spec
    sizes: Counter[str] = Counter()
    for name, tensor in tok.tables.items():
        sizes[".".join(name.split(".")[: 1 + name[0].isdigit()])] += tensor.nbytes
    roles = {role: token for role in ROLES if (token := getattr(tok, role))}
    sections: dict[str, list[tuple[str, str | Styled]]] = {
        "Pipeline": _pipeline(tok, spec),
        "Model": [
            (name, str(value))
            for name, value in {"vocab_size": len(tok), **tok.model_details(), **roles}.items()
        ],
        f"Tables on {tok.device}": [(name, f"{size / 1024:,.0f} KiB") for name, size in sizes.items()],
    }
    if text is not None:
        ids = tok.encode(text)
        stages = [(name, _shown(pieces, console)) for name, pieces in pieces_after_each_step(spec, text)]
        tokens = [tok.id_to_token(index) or "" for index in ids]
        sections["Text"] = [
            *stages,
            ("model, template", _shown(tokens, console)),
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


def _shown(pieces: list[str], console: Console) -> str | Styled:
    return coloured(pieces) if console.is_terminal else "|".join(pieces)


def _pipeline(tok: Tokenizer, spec: Spec) -> list[tuple[str, str | Styled]]:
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
