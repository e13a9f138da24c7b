"""`gputok verify`: the only place where the package asks a reference library to encode."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gputok.cli.common import KINDS_HELP, DeviceOption, FieldOption, TokenizerOption, load, visible
from gputok.errors import InvalidValueError, MissingExtraError, UnsupportedError

if TYPE_CHECKING:
    from gputok.spec import RowCuts, Source

Reference = Callable[[list[str]], list[list[int]]]


def verify(
    file: Annotated[Path, typer.Argument(help=f"A file of {KINDS_HELP}. Each line of text is a text.")],
    tokenizer: TokenizerOption = None,
    device: DeviceOption = None,
    field: FieldOption = "text",
) -> None:
    """Compare the ids of your texts with the reference library's. Exits with 1 if any differ."""
    from gputok.cli.documents import documents

    tok, checked = load(tokenizer, device), 0
    source = tok._source
    try:
        reference = _reference(source, tok._vocabulary.spec.row_cuts)
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"verify needs the reference library: pip install {error.name}") from error
    has_template = source.kind == "tokenizers"
    for texts in documents([file], field):
        ours = tok.encode_batch(
            texts, add_special_tokens=has_template, split_special_tokens=not has_template, dropout=0.0
        )
        for text, found, expected in zip(texts, ours.tolist(), reference(texts)):
            checked += 1
            if found == expected:
                continue
            at = next(
                (k for k, (a, b) in enumerate(zip(found, expected)) if a != b), min(len(found), len(expected))
            )
            print(f"Text {checked} differs at token {at}: {visible(text[:200])}")
            for name, ids in (("gputok", found), (source.kind, expected)):
                print(
                    f"  {name:>13}:",
                    *(f"{index} {tok.id_to_token(index)!r}" for index in ids[max(at - 2, 0) : at + 4]),
                    sep="  ",
                )
            raise typer.Exit(1)
    if not checked:
        raise InvalidValueError(f"{file} holds no text.")
    print(f"All {checked:,} texts have the same ids as in {source.kind}.")


def _reference(source: "Source", cuts: "RowCuts | None") -> Reference:
    if source.parts.get("normalizer") or "pre_tokenizer" in source.parts:
        raise UnsupportedError(
            f"{source.name} was saved with a normaliser or pre-tokenizer from with_pipeline, which "
            f"{source.kind} cannot run. Verify the tokenizer that it was made from."
        )
    if source.kind == "sentencepiece":
        from sentencepiece import SentencePieceProcessor

        return SentencePieceProcessor(model_proto=source.data).encode
    return _tokenizers_reference(source) if source.kind == "tokenizers" else _tiktoken_reference(source, cuts)


def _tiktoken_reference(source: "Source", cuts: "RowCuts | None") -> Reference:
    """Kimi's class cuts a long text before tiktoken sees it."""
    from tiktoken import Encoding

    from gputok.formats.tekken import tekken_parts
    from gputok.formats.tiktoken_ranks import read_ranks
    from gputok.inputs.row_cuts import cut

    is_tekken = source.kind == "tekken"
    ranks, pattern = tekken_parts(source.data)[:2] if is_tekken else (read_ranks(source.data), source.pattern)
    encode = Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}).encode_ordinary_batch
    if cuts is None:
        return encode
    return lambda texts: [list(chain.from_iterable(encode(cut(text, cuts)))) for text in texts]


def _tokenizers_reference(source: "Source") -> Reference:
    import tokenizers

    from gputok.formats.checks import parse_json
    from gputok.formats.hf_version2 import is_version2

    compiles = hasattr(tokenizers.Tokenizer, "compile")  # From 1.0 on, only a compiled tokenizer encodes.
    if not compiles and is_version2(parse_json(source.data)):
        raise MissingExtraError(
            f"{source.name} has version 2.0, so verify needs tokenizers 1.0 or later, "
            f"and {tokenizers.__version__} is installed."
        )
    try:
        reference: Any = tokenizers.Tokenizer.from_str(source.data.decode("utf-8-sig"))
        if compiles:
            encode = reference.compile().encode_batch
            return lambda texts: [encoding.ids for encoding in encode(texts, padding=None, truncation=None)]
    except Exception as error:  # tokenizers raises nothing more specific.
        raise InvalidValueError(f"The installed tokenizers cannot read {source.name}: {error}") from error
    reference.no_padding()
    reference.no_truncation()
    if getattr(reference.model, "dropout", None):
        reference.model.dropout = None
    return lambda texts: [encoding.ids for encoding in reference.encode_batch_fast(texts)]
