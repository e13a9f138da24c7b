"""PTX text to entries: their variables, and their statements with line numbers."""

import functools
import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple


class PtxError(Exception):
    """PTX that the simulator does not know, or a fault while it runs."""


class Variable(NamedTuple):
    space: str
    name: str
    size: int  # 0 for dynamic shared memory.
    align: int
    initial: bytes


class Statement(NamedTuple):
    line: int
    guard: str  # "", "%p1" or "!%p1".
    opcode: str
    operands: list[str]


@dataclass
class Entry:
    variables: list[Variable] = field(default_factory=list)  # Parameters first, in order.
    registers: set[str] = field(default_factory=set)
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # To an index in `statements`.
    jump_tables: dict[str, list[str]] = field(default_factory=dict)
    bounds: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Of .maxntid and .reqntid.


_COMMENT = re.compile(r'//[^\n]*|/\*.*?\*/|"[^"\n]*"', re.S)
_PART = re.compile(
    r"""\s*(?:
      (?P<ignored> \.(?:version|target|file|loc)\b[^\n]* | \.address_size\s+64 | \.pragma[^;]*;
                 | \.section[^{]*\{[^}]*\} | \.(?:minnctapersm|maxnreg)\s+\d+ )
    | \.(?P<bound>maxntid|reqntid) (?P<shape>[\s\d,]+)
    | (?:\.(?:visible|weak)\s+)? \.entry\s+ (?P<entry>[\w$]+) \s* (?:\((?P<params>[^)]*)\))?
    | (?P<brace>[{}])
    | (?P<label>[\w$]+)\s*:(?!:) (?:\s*\.branchtargets(?P<targets>[^;]*);)?
    | (?P<statement>[^;\s][^;]*);
    )""",
    re.X,
)
_VARIABLE = re.compile(
    r"""(?:\.(?:visible|weak|extern(?=\s+\.shared))\s+)? \.(?P<space>param|local|shared|const|global)\s+
    (?:\.align\s+(?P<align>\d+)\s+)? \.[busf](?P<bits>8|16|32|64)\s+
    (?:\.ptr\s*(?:\.\w+\s+)?\.align\s+\d+\s+)?
    (?P<name>[\w$]+) (?:\[(?P<count>\d*)\])? (?:\s*=\s*\{?(?P<values>[^{}]*)\}?)?""",
    re.X,
)
_NAME = re.compile(r"(?<![\w$.])[%a-zA-Z_$][\w$]*")
_REGISTERS = re.compile(r"\.reg\s+\.(?:pred|[busf](?:8|16|32|64))\s+(.*)", re.S)
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", re.S)
_OPERAND = re.compile(r"\{.*?\}|[^,]+")


@functools.lru_cache(maxsize=4096)
def literal(text: str, float_bits: int = 0) -> int:
    """A number's bits. With `float_bits`, a double is narrowed as the instruction's type asks."""
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        if float_bits == 32 and text[1] in "dD":
            return int.from_bytes(struct.pack("<f", *struct.unpack(">d", bytes.fromhex(text[2:]))), "little")
        return int(text[2:], 16)
    if float_bits:
        return int.from_bytes(struct.pack("<f" if float_bits == 32 else "<d", float(text)), "little")
    return int(text.rstrip("U"), 8 if re.fullmatch(r"-?0\d+U?", text) else 0) % 2**64


def parse(ptx: str) -> tuple[dict[str, Entry], list[Variable]]:
    """The entries by name, and the variables outside them."""
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), ptx).rstrip()
    entries: dict[str, Entry] = {}
    entry = module = Entry()
    scopes: list[dict[str, str]] = []  # A register of an inner scope is renamed, to keep it apart.
    at, line = 0, 1
    while at < len(text):
        part = _PART.match(text, at)
        rest = (part[0] if part else text[at:]).lstrip()
        end = part.end() if part else len(text)
        line += text.count("\n", at, end - len(rest))
        try:
            if not part:
                raise ValueError("cannot be read")
            if part["statement"]:
                _add(entry, scopes, part["statement"].strip(), line)
            elif part["entry"]:
                entry = entries[part["entry"]] = Entry()
                entry.variables += [
                    _variable(p.strip()) for p in (part["params"] or "").split(",") if p.strip()
                ]
            elif part["bound"]:
                entry.bounds[part["bound"]] = tuple(map(int, part["shape"].split(",")))
            elif part["brace"] == "{":
                scopes.append({})
            elif part["brace"]:
                scopes.pop()
                entry = entry if scopes else module
            elif part["targets"]:
                entry.jump_tables[part["label"]] = re.findall(r"[\w$]+", part["targets"])
            elif part["label"]:
                index = len(entry.statements)
                if entry.labels.setdefault(part["label"], index) != index:
                    raise ValueError("a label is used twice")
        except (ValueError, IndexError) as error:
            raise PtxError(f"line {line}: {error}: {rest.splitlines()[0]}") from None
        at, line = end, line + rest.count("\n")
    return entries, module.variables


def _add(entry: Entry, scopes: list[dict[str, str]], text: str, line: int) -> None:
    if declared := _REGISTERS.fullmatch(text):
        for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", declared[1]):
            for name in [f"{stem}{k}" for k in range(int(count))] if count else [stem]:
                if len(scopes) > 1:
                    scopes[-1][name] = name = f"{name}${len(entry.registers)}"
                entry.registers.add(name)
    elif text.startswith("."):
        entry.variables.append(_variable(text))
    else:
        found = _INSTRUCTION.fullmatch(text)
        if not found or not scopes:
            raise ValueError("cannot be read")
        guard, opcode, operands = found[1] or "", found[2], "".join(found[3].split())
        for scope in reversed(scopes[1:]):
            guard, operands = (_NAME.sub(lambda m, s=scope: s.get(m[0], m[0]), t) for t in (guard, operands))
        entry.statements.append(Statement(line, guard, opcode, _OPERAND.findall(operands)))


def _variable(text: str) -> Variable:
    found = _VARIABLE.fullmatch(text)
    if not found:
        raise ValueError("unsupported declaration (functions must be inlined)")
    width = int(found["bits"]) // 8
    values = [literal(value.strip()) for value in found["values"].split(",")] if found["values"] else []
    count = 1 if found["count"] is None else int(found["count"] or len(values))
    initial = b"".join(value.to_bytes(8, "little")[:width] for value in values)
    return Variable(found["space"], found["name"], count * width, int(found["align"] or width), initial)
