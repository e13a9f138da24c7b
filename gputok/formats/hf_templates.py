"""The post-processors of a `tokenizer.json`, in the spelling of either version."""

from typing import Any

from gputok.errors import UnsupportedError
from gputok.formats.checks import check_ids, field
from gputok.spec import FIRST_TEXT, SECOND_TEXT, Slot, Templates


def templates(nodes: list[dict[str, Any]]) -> Templates:
    found: list[tuple[Any, Any]] = []
    trims = []
    for node in nodes:
        kind = node["type"]
        if kind in ("ByteLevel", "RobertaProcessing") and field(node, "trim_offsets", bool, True):
            if found:
                raise UnsupportedError("A post-processor that trims offsets after a template.")
            trims.append(field(node, "add_prefix_space", bool, True))
        if kind == "TemplateProcessing":
            found.append((_template(node, "single"), _template(node, "pair")))
        elif kind in ("BertProcessing", "RobertaProcessing"):
            cls, sep = (_special_id(node, name) for name in ("cls", "sep"))
            single = Slot(cls), Slot(FIRST_TEXT), Slot(sep)
            bert, roberta = ((Slot(SECOND_TEXT, 1), Slot(sep, 1)), (Slot(sep), Slot(SECOND_TEXT), Slot(sep)))
            found.append((single, single + (bert if kind == "BertProcessing" else roberta)))
        elif kind != "ByteLevel":
            raise UnsupportedError(f"The post-processor {kind!r} is not supported.")
    if len(found) > 1:
        raise UnsupportedError("A sequence of post-processors with more than one template.")
    return Templates(*found[0], tuple(trims)) if found else Templates(trims=tuple(trims))


def _special_id(node: dict[str, Any], name: str) -> int:
    entry = field(node, name, list)
    check_ids(entry[1:] if len(entry) == 2 else [None])
    return int(entry[1])


def _template_piece(node: dict[str, Any], piece: Any) -> list[Slot]:
    if (text := field(piece, "seq", str, None)) or "ids" in piece:  # Version 2.0's spelling.
        type_id, ids = field(piece, "type_id", int, 0), [] if text else field(piece, "ids", list)
    elif content := field(piece, "Sequence", dict, None):
        text, type_id, ids = field(content, "id", str), field(content, "type_id", int), []
    else:
        content = field(piece, "SpecialToken", dict)
        entry = field(field(node, "special_tokens", dict), field(content, "id", str), dict)
        text, type_id, ids = None, field(content, "type_id", int), field(entry, "ids", list)
    check_ids([type_id, *ids])
    if text is not None:
        ids = [FIRST_TEXT if text == "A" else SECOND_TEXT]
    return [Slot(index, type_id) for index in ids]


def _template(node: dict[str, Any], name: str) -> tuple[Slot, ...]:
    slots = [slot for piece in field(node, name, list) for slot in _template_piece(node, piece)]
    texts = [slot.id for slot in slots if slot.id < 0]
    if name == "single" and texts != [FIRST_TEXT]:
        raise UnsupportedError("A template for a single text that does not hold it exactly once.")
    return tuple(slots)
