"""Statements to the core's instructions. An opcode or a modifier that is not understood is an error."""

import functools
import re
from typing import Any

from . import cost
from .native import C, Step
from .parser import Entry, PtxError, Statement, literal

Symbols = dict[str, tuple[str, int]]  # Each variable's space, and its address there.
POISON = 0xA5A5A5A5A5A5A5A5
LAUNCH_REGISTERS = [f"%{name}.{axis}" for name in ("nctaid", "ntid") for axis in "xyz"]

_TYPE = re.compile(r"pred|[bus](?:8|16|32|64)|f32|f64")
_ADDRESS = re.compile(r"\[([^+]+)(?:\+(-?\w+))?\]")
_FIXED: dict[str | int, int] = {
    f"%{name.lower()}".replace("id_", "id."): row
    for name, row in C.items()
    if re.fullmatch(r"(TID|CTAID|LANEMASK)_\w+|LANEID|WARPID|SMID", name)
}
# Opcodes of the form `op.type d, a, ...`, with how many sources they take.
_INTEGER = dict.fromkeys(["abs", "neg", "not", "popc", "clz", "brev", "bfind"], 1)
_INTEGER |= dict.fromkeys(["add", "sub", "div", "rem", "min", "max", "and", "or", "xor", "shl", "shr"], 2)
_INTEGER |= {"bmsk": 2, "szext": 2, "bfe": 3, "prmt": 3, "shf": 3, "selp": 3, "bfi": 4, "lop3": 4}
_FLOAT = {"abs": 1, "neg": 1, "sqrt": 1, "rcp": 1, "fma": 3, "mad": 3}
_FLOAT |= dict.fromkeys(["add", "sub", "mul", "div", "min", "max", "copysign"], 2)
_FLAGS = {"l": C["LEFT"], "r": 0, "clamp": C["CLAMP"], "wrap": 0, "shiftamt": C["SHIFTAMT"]}
_ROUNDING = {"rn": 0, "rz": C["RZ"], "rm": C["RM"], "rp": C["RP"]}
_FLOAT_FLAGS = _ROUNDING | {"ftz": C["FTZ"], "sat": C["SAT"]}
# Masks of the core's Relation.
_RELATIONS = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "ne": 5, "ge": 6}
_RELATIONS |= {f"{name}u": mask | 8 for name, mask in _RELATIONS.items()}
_RELATIONS |= {"lo": 1, "ls": 3, "hi": 4, "hs": 6, "num": 7, "nan": 8}
_SPACES = ("global", "shared", "local", "param", "const")
_COMBINERS = ("add", "min", "max", "and", "or", "xor")
# Every access is seen at once by all threads, so ordering and caching change nothing.
_HINTS = re.compile(
    r"volatile|weak|relaxed|acquire|release|acq_rel|sc|cta|gpu|gl|sys|nc|ca|cg|cs|cv|lu|wb|wt|L[12](::\w+)?"
)


class Decoder:
    """`code` is an entry's instructions in their written order; `initial`, each row's first value."""

    def __init__(self, name: str, entry: Entry, symbols: Symbols) -> None:
        self.entry, self.symbols = entry, symbols
        self.rows: dict[str | int, int] = {"_": C["SINK"], 0: C["ZERO"], **_FIXED}
        self.initial = [0] * C["FIXED_ROWS"]
        self.code: list[Step] = []
        starts = []
        for statement in entry.statements:
            starts.append(len(self.code))
            try:
                self._decode(statement)
            except ValueError as error:
                text = f"{statement.opcode} {', '.join(statement.operands)}"
                raise PtxError(f"{name}, line {statement.line}: {error}: {text}") from None
            self.code[starts[-1]].counted = 1
        starts.append(len(self.code))
        self.code.append(Step(C["EXIT"]))
        for step in self.code:
            if step.op == C["BRA"]:
                step.target = starts[step.target]

    def _decode(self, statement: Statement) -> None:
        self.statement = statement
        self.name, self.types, modifiers, self.kind, self.bits = _split(statement.opcode)
        self.modifiers = [*modifiers]
        method = getattr(self, f"op_{self.name}", None)
        if self.kind == "f" and self.name in _FLOAT:
            method = self._float
        elif not method and self.name in _INTEGER:
            method = self._integer
        if not method:
            raise ValueError("unknown instruction")
        try:
            method(*statement.operands)
        except TypeError:
            raise ValueError("unsupported operands") from None
        if self.modifiers:
            raise ValueError(f"unsupported modifier .{self.modifiers[0]}")

    # ---- Operands and modifiers ----

    def _row(self, key: str | int) -> int:
        """A constant's row is known by its value, and any other by its name."""
        if key not in self.rows:
            self.rows[key] = len(self.initial)
            self.initial.append(key if isinstance(key, int) else POISON)
        return self.rows[key]

    def _operand(self, text: str | int) -> int:
        if text in self.rows:
            return self.rows[text]
        if isinstance(text, int):
            return self._row(text % 2**64)
        if text in self.entry.registers or text in LAUNCH_REGISTERS or text[0] == "#":
            return self._row(text)
        if text[0] == "!":
            self._emit("NOT", ["#not"], [text[1:]], bits=1)
            return self._row("#not")
        name, _, offset = text.partition("+")
        if name in self.symbols:
            return self._operand(self.symbols[name][1] + int(offset or "0", 0))
        if text[0] not in "-0123456789" and text != "WARP_SZ":
            raise ValueError(f"unknown operand {text}")
        return self._row(32 if text == "WARP_SZ" else literal(text, self.bits * (self.kind == "f")))

    def _take(self, *choices: str, required: bool = False) -> str:
        for choice in choices:
            if choice in self.modifiers:
                self.modifiers.remove(choice)
                return choice
        if required:
            raise ValueError(f"unsupported without one of .{' .'.join(choices)}")
        return ""

    def _flags(self, known: dict[str, int]) -> int:
        return sum(flag for name, flag in known.items() if self._take(name)) if self.modifiers else 0

    def _emit(self, op: str, results: list[str], sources: list[Any], **fields: int) -> None:
        for name in results:
            if name not in self.entry.registers and name[0] not in "#_":
                raise ValueError("the result is not a declared register")
        step = Step(C[op], self.statement.line, is_signed=self.kind == "s", bits=self.bits)
        for name, value in fields.items():
            setattr(step, name, value)
        step.to_bits = step.to_bits or step.bits
        if guard := self.statement.guard:
            step.guard, step.negated = self._operand(guard.lstrip("!")), guard.startswith("!")
        step.d = (*map(self._operand, results), *step.d[len(results) :])
        step.s = (*map(self._operand, sources), *step.s[len(sources) :])
        step.clocks, step.latency = cost.weigh(op, step)
        self.code.append(step)

    # ---- Arithmetic ----

    def _integer(self, d: str, *sources: str) -> None:
        if len(sources) != _INTEGER[self.name]:
            raise TypeError
        if self.name in ("add", "sub") and self._take("cc"):
            return self._emit(f"{self.name}c".upper(), [d, "#carry"], [*sources])
        self._emit(self.name.upper(), [d], [*sources], flags=self._flags(_FLAGS))

    def _float(self, d: str, *sources: str) -> None:
        if len(sources) != _FLOAT[self.name]:
            raise TypeError
        op = "FMA" if len(sources) == 3 else self.name.upper()
        self._emit(f"F{op}" if f"F{op}" in C else op, [d], [*sources], flags=self._flags(_FLOAT_FLAGS))

    def op_addc(self, d: str, a: str, b: str) -> None:
        self._emit(self.name.upper(), [d, "#carry" if self._take("cc") else "_"], [a, b, "#carry"])

    op_subc = op_addc

    def op_mad(self, d: str, a: str, b: str, c: str) -> None:
        self._emit(
            "MAD_HI" if self._take("lo", "hi", "wide", required=True) == "hi" else "MAD", [d], [a, b, c]
        )

    def op_mul(self, d: str, a: str, b: str) -> None:
        self.op_mad(d, a, b, "0")

    def op_dp4a(self, d: str, a: str, b: str, c: str) -> None:
        self._emit("DP4A", [d], [a, b, c], to_signed=self.types[0] == "s32")

    def op_setp(self, d: str, a: str, b: str, c: str = "") -> None:
        mode, (p, _, q) = _RELATIONS[self._take(*_RELATIONS, required=True)], d.partition("|")
        joiner = self._take("and", "or", "xor", required=bool(c)).upper()
        op, flags = "FSETP" if self.kind == "f" else "SETP", self._flags({"ftz": C["FTZ"]})
        if not (q or c):
            return self._emit(op, [p], [a, b], mode=mode, flags=flags)
        self._emit(op, ["#holds"], [a, b], mode=mode, flags=flags)
        self._emit("MOV", ["#other"], [c or 0], bits=1)
        for result, source in ((p, "#holds"), (q or "_", "!#holds")):
            self._emit(joiner or "MOV", [result], [source, "#other"], bits=1)

    def op_mov(self, d: str, a: str) -> None:
        results, sources = _vector(d), _vector(a)
        if a in ("%clock", "%clock64"):
            self._emit("CLOCK", [d], [])
        elif len(sources) > 1:
            self._emit("PACK", [d], [*sources], bits=self.bits // len(sources), count=len(sources))
        else:
            self._emit("UNPACK" if len(results) > 1 else "MOV", results, [*sources], count=len(results))

    def op_cvt(self, d: str, a: str) -> None:
        if len(self.types) != 2:
            raise ValueError("unsupported type")
        kind, bits = _type(self.types[0])
        whole = self._take(*(f"{name}i" for name in _ROUNDING))
        flags = self._flags(_FLOAT_FLAGS) | _ROUNDING.get(whole[:2], 0)
        if self.kind == "f":
            op = "F2I" if kind != "f" else "FROUND" if whole else "F2F"
        else:
            op = "I2F" if kind == "f" else "CVT"
        self._emit(op, [d], [a], to_bits=bits, to_signed=kind == "s", flags=flags)

    # ---- Memory ----

    def op_cvta(self, d: str, a: str) -> None:
        window = _window(self._take(*_SPACES, required=True))
        self._emit("SUB" if self._take("to") else "ADD", [d], [a, window])
        self.code[-1].clocks = self.code[-1].latency = 0

    def op_isspacep(self, d: str, a: str) -> None:
        self._emit("ISSPACE", [d], [a], bits=64, space=C[self._take(*_SPACES, required=True).upper()])

    def _access(self, op: str, results: list[str], address: str, values: list[str], mode: int = 0) -> None:
        found = _ADDRESS.fullmatch(address)
        count = int((self._take("v2", "v4") or "v1")[1])
        if not found or not self.types or (op != "ATOM" and len(results + values) != count):
            raise ValueError("unsupported type or address")
        base, offset = found[1], int(found[2] or "0", 0)
        space = C[(self._take(*_SPACES) or self.symbols.get(base, ("generic",))[0]).upper()]
        flags = C["ATOMIC"] if self._take("volatile", "relaxed", "acquire", "release") else 0
        flags |= self._flags({"nc": C["NONCOHERENT"]})
        self.op_fence(emit=False)
        self._emit(
            op, results, [base, *values], space=space, count=count, offset=offset, mode=mode, flags=flags
        )

    def op_ld(self, d: str, address: str) -> None:
        self._access("LD", _vector(d), address, [])

    def op_st(self, address: str, a: str) -> None:
        self._access("ST", [], address, _vector(a))

    def op_atom(self, d: str, address: str, *values: str) -> None:
        mode = self._take(*_COMBINERS, "exch", "cas", "inc", "dec", required=True).upper()
        if len(values) != 1 + (mode == "CAS") or "{" in values[0]:
            raise TypeError
        self._access(
            "ATOM", [d], address, [*values], C["FADD" if self.kind == "f" and mode == "ADD" else mode]
        )

    def op_red(self, address: str, a: str) -> None:
        self.op_atom("_", address, a)

    def op_fence(self, *_: str, emit: bool = True) -> None:
        self.modifiers = [m for m in self.modifiers if m not in _SPACES and not _HINTS.fullmatch(m)]
        if emit:
            self._emit("NOP", [], [])

    op_membar = op_prefetch = op_nanosleep = op_fence

    # ---- Lanes and warps together ----

    def _together(self, modes: tuple[str, ...], d: str, sources: list[Any], mask: str) -> None:
        self._take("sync", required=True)
        mode = C[self._take(*modes, required=True).upper()]
        self._emit(self.name.upper(), d.split("|"), [*sources, mask], mode=mode)

    def op_shfl(self, d: str, a: str, b: str, c: str, mask: str) -> None:
        self._together(("up", "down", "bfly", "idx"), d, [a, b, c], mask)

    def op_vote(self, d: str, a: str, mask: str) -> None:
        self._together(("all", "any", "uni", "ballot"), d, [a, 0, 0], mask)

    def op_match(self, d: str, a: str, mask: str) -> None:
        self._together(("all", "any"), d, [a, 0, 0], mask)

    def op_redux(self, d: str, a: str, mask: str) -> None:
        if self.kind == "f":
            raise ValueError("unsupported type")
        self._together(_COMBINERS, d, [a, 0, 0], mask)

    def op_activemask(self, d: str) -> None:
        self._emit("ACTIVEMASK", [d], [])

    def op_bar(self, *operands: str) -> None:
        self._take("cta"), self._take("aligned")
        reduces = self._take("sync", "red", required=True) == "red"
        if len(operands) != (3 if reduces else 1):
            raise ValueError("a barrier for part of a block is unsupported")
        if self._take("warp"):
            self._emit("SYNCWARP", [], [0, 0, 0, *operands])
        elif reduces:
            mode = C[self._take("popc", "and", "or", required=True).upper()]
            self._emit("BAR", [operands[0]], [*operands[1:]], mode=mode)
        else:
            self._emit("BAR", [], [*operands])

    op_barrier = op_bar

    def op_bra(self, label: str) -> None:
        if label not in self.entry.labels:
            raise ValueError("unknown label")
        self._take("uni")
        self._emit("BRA", [], [], target=self.entry.labels[label])

    def op_brx(self, index: str, table: str) -> None:
        """A test for each target, of which only the first costs anything."""
        self._take("idx", required=True), self._take("uni")
        if self.statement.guard or table not in self.entry.jump_tables:
            raise TypeError
        first, always = len(self.code), self.statement
        for k, label in enumerate(self.entry.jump_tables[table]):
            self._emit("SETP", ["#taken"], [index, k], mode=C["EQUAL"])
            self.statement = always._replace(guard="#taken")
            self.op_bra(label)
            self.statement = always
        self._emit("TRAP", [], [])
        for step in self.code[first + 2 :]:
            step.clocks = step.latency = 0

    def op_exit(self) -> None:
        self._take("uni")
        self._emit("TRAP" if self.name == "trap" else "EXIT", [], [])

    op_ret = op_trap = op_exit


@functools.cache
def _split(opcode: str) -> tuple[str, tuple[str, ...], tuple[str, ...], str, int]:
    """The name, the types and the modifiers, and then the kind and the width of the last type."""
    name, *parts = opcode.replace("::cta", "").split(".")
    types = tuple(part for part in parts if _TYPE.fullmatch(part))
    modifiers = tuple(part for part in parts if part not in types)
    return name, types, modifiers, *_type(types[-1] if types else "b32")


def _type(name: str) -> tuple[str, int]:
    return ("b", 1) if name == "pred" else (name[0], int(name[1:]))


def _vector(operand: str) -> list[str]:
    return operand.strip("{}").split(",")


def _window(space: str) -> int:
    """Where a space lies among generic addresses. Global addresses are the host's own."""
    return 0 if space == "global" else C[space.upper()] << C["WINDOW_SHIFT"]
