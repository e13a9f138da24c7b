"""Translates a kernel, and each function that it calls, from Python's syntax tree to LLVM IR.

The tree is walked once, as an interpreter would walk it, but what an expression gives is one of
the `values`. A function is translated anew for each set of argument types, so it needs no
annotations. Each name holds one SSA value at a time, and where paths meet it gets a phi:

    if at < stop:      then:  %1 = add i64 %at, 1
        at += 1        met:   %2 = phi i64 [%1, %then], [%at, %else]

A name that some path leaves unset cannot be read after the paths meet.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import linecache
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from gputok.errors import DeviceError
from gputok.runtime import values
from gputok.runtime.host import Processor
from gputok.runtime.language import DEVICE_FUNCTIONS
from gputok.runtime.values import BOOL, WORD, Call, Kind, Pointer, Value, common_kind, convert, kind_of

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}

_signature = functools.cache(inspect.signature)

Names = dict[str, Value]
Branches = tuple[list[ir.Block], list[ir.Block]]  # The open blocks in which a test holds, and fails.


class _Path(NamedTuple):
    """One way to reach a place: a block that has no terminator yet, and what the names hold there."""

    block: ir.Block
    names: Names


@dataclass
class _Loop:
    breaks: list[_Path] = field(default_factory=list)
    continues: list[_Path] = field(default_factory=list)


class _Translated(NamedTuple):
    function: ir.Function
    used: list[int]  # Which scalars of its arguments it reads. Only those are passed.
    result: Kind


class Module:
    """The IR of one kernel, for one processor."""

    def __init__(self, processor: Processor) -> None:
        self.ir, self.processor = ir.Module(), processor
        self._callable = set(DEVICE_FUNCTIONS)
        self._translated: dict[tuple[FunctionType, Kind], _Translated] = {}
        # Unrolling a loop of unknown length costs a GPU registers, and a CPU compile time, for no gain.
        hint = self.ir.add_metadata([ir.MetaDataString(self.ir, "llvm.loop.unroll.runtime.disable")])
        self.loop_hints = self.ir.add_metadata([hint])
        self.loop_hints.operands = self.loop_hints, hint  # LLVM wants it to name itself first.

    def call(self, builder: ir.IRBuilder, callee: Value, *arguments: Value, **keywords: Value) -> Value:
        """Emits a call of anything that a kernel may call."""
        if isinstance(callee, MethodType):
            return self.call(builder, callee.__func__, callee.__self__, *arguments, **keywords)
        if isinstance(callee, functools.partial):
            return self.call(builder, callee.func, *callee.args, *arguments, **callee.keywords | keywords)
        if isinstance(callee, type) and hasattr(callee, "_fields"):
            return callee(*arguments, **keywords)
        if callee in values.BUILTINS:
            return values.BUILTINS[callee](builder, *arguments, **keywords)
        if callee not in self._callable and callee not in values.INTRINSICS:
            raise TypeError(f"A kernel cannot call {callee!r:.80}. Is it marked with @device?")
        bound = _signature(callee).bind(*arguments, **keywords)
        bound.apply_defaults()
        arguments = tuple(bound.arguments.values())
        if callee in values.INTRINSICS:
            return values.INTRINSICS[callee](Call(builder, self.processor, arguments))
        key = callee, kind_of(arguments)
        if key not in self._translated:
            self._translated[key] = _Function(self, callee).translate(key[1])
        function, used, result = self._translated[key]
        given = list(values.scalars(arguments))
        returned = builder.call(function, [convert(builder, given[k], kind_of(given[k])) for k in used])
        positions = iter(range(len(function.ftype.return_type)))
        return values.new_value(result, lambda _: builder.extract_value(returned, next(positions)))


class _Function:
    """Translates one function, for one set of argument types."""

    def __init__(self, module: Module, function: FunctionType) -> None:
        self.module, self.function = module, function
        # Its LLVM type is known only at the end, so its blocks are collected in a stand-in.
        name = module.ir.get_unique_name(function.__name__ + ".draft")
        self.draft = ir.Function(module.ir, ir.FunctionType(ir.VoidType(), []), name)
        self.builder = ir.IRBuilder(self.draft.append_basic_block())
        self.names: Names = {}
        self.is_reachable = True
        self.loops: list[_Loop] = []
        self.returns: list[tuple[ir.Block, Value]] = []

    def translate(self, kinds: Kind) -> _Translated:
        definition = _definition(self.function.__code__)
        arguments = values.new_value(kinds, functools.partial(ir.Argument, self.draft))
        self.names = dict(zip(self.function.__code__.co_varnames, arguments))
        self.run(definition.body)
        if self.is_reachable:
            self.returns.append((self.builder.block, None))
        with self.located(definition):
            result = self.merged(self.returns)
        parts = [convert(self.builder, part, kind_of(part)) for part in values.scalars(result)]
        packed = ir.LiteralStructType([part.type for part in parts])(ir.Undefined)
        for position, part in enumerate(parts):
            packed = self.builder.insert_value(packed, part, position)
        self.builder.ret(packed)
        return self.finished(list(values.scalars(arguments)), packed.type, kind_of(result))

    def finished(self, parameters: list[ir.Argument], returned: ir.Type, result: Kind) -> _Translated:
        read: set[int] = set()
        for instruction in (each for block in self.draft.blocks for each in block.instructions):
            read.update(map(id, instruction.operands))
            read.update(id(value) for value, _ in getattr(instruction, "incomings", ()))
        used = [position for position, parameter in enumerate(parameters) if id(parameter) in read]
        kind = ir.FunctionType(returned, [parameters[position].type for position in used])
        function = ir.Function(self.module.ir, kind, self.draft.name + ".done")
        function.args, function.blocks = tuple(parameters[position] for position in used), self.draft.blocks
        del self.module.ir.globals[self.draft.name]
        function.linkage, is_gpu = "internal", self.module.processor.is_gpu
        is_outlined = hasattr(self.function, "is_outlined") and not is_gpu
        function.attributes.update(["nounwind", "noinline" if is_outlined else "alwaysinline"])
        if is_gpu:
            function.attributes.add("convergent")  # Any function may hold a barrier.
        return _Translated(function, used, result)

    @contextlib.contextmanager
    def located(self, node: ast.stmt) -> Iterator[None]:
        """An error gets a note of its line in each function that it passes through."""
        try:
            yield
        except Exception as error:
            place = f"In {self.function.__qualname__}, {self.function.__code__.co_filename}:"
            if not any(note.startswith(place) for note in getattr(error, "__notes__", ())):
                error.add_note(f"{place}{node.lineno}")
            raise

    # Paths.

    def leave(self) -> list[_Path]:
        """Ends the present path, if there is one, and returns it for `meet`."""
        was_reachable, self.is_reachable = self.is_reachable, False
        return [_Path(self.builder.block, self.names)] if was_reachable else []

    def enter(self, blocks: Sequence[ir.Block]) -> None:
        """Carries on where these open blocks meet."""
        self.is_reachable = bool(blocks)
        if len(blocks) > 1:
            met = self.draft.append_basic_block()
            for block in blocks:
                ir.IRBuilder(block).branch(met)
            self.builder.position_at_end(met)
        elif blocks:
            self.builder.position_at_end(blocks[0])

    def meet(self, paths: Sequence[_Path]) -> None:
        self.enter([path.block for path in paths])
        self.names = {}
        for name in paths[0].names if paths else ():
            if all(name in path.names for path in paths):
                with contextlib.suppress(TypeError):  # It is an error only if the name is read.
                    self.names[name] = self.phi([(path.block, path.names[name]) for path in paths])

    def merged(self, arrivals: Sequence[tuple[ir.Block, Value]]) -> Value:
        self.enter([block for block, _ in arrivals])
        return self.phi(arrivals)

    def phi(self, arrivals: Sequence[tuple[ir.Block, Value]]) -> Value:
        """The value that came with whichever block was taken."""
        if all(value is arrivals[0][1] for _, value in arrivals):
            return arrivals[0][1]
        result = values.new_value(common_kind([kind_of(value) for _, value in arrivals]), self.builder.phi)
        for block, value in arrivals:
            _add_incoming(result, block, value)
        return result

    def split(self, value: Value) -> Branches:
        if values.is_constant(value):
            return ([self.builder.block], []) if value else ([], [self.builder.block])
        holds, fails = self.draft.append_basic_block(), self.draft.append_basic_block()
        self.builder.cbranch(convert(self.builder, value, BOOL), holds, fails)
        return [holds], [fails]

    def test(self, node: ast.expr) -> Branches:
        """As `split(evaluate(node))`, but `and`, `or` and `not` become only branches."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self.test(node.operand)[::-1]
        if not isinstance(node, ast.BoolOp):
            return self.split(self.evaluate(node))
        order = 1 if isinstance(node.op, ast.And) else -1
        undecided, decided = [self.builder.block], []
        for operand in node.values:
            if undecided:
                self.enter(undecided)
                undecided, more = self.test(operand)[::order]
                decided += more
        return (undecided, decided) if order == 1 else (decided, undecided)

    # Statements.

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if self.is_reachable:
                with self.located(statement):
                    self.execute(statement)

    def execute(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target=target, value=value) if value:
                self.assign(target, self.evaluate(value))
            case ast.AugAssign(target=ast.Subscript(value=base, slice=index)):
                place = self.evaluate(base), self.evaluate(index)
                self.call(operator.setitem, *place, self.calculate(node.op, self.item(*place), node.value))
            case ast.AugAssign(target=target):
                self.assign(target, self.calculate(node.op, self.evaluate(target), node.value))
            case ast.Expr(value=value):
                self.evaluate(value)
            case ast.If():
                names, paths = self.names, []
                for blocks, body in zip(self.test(node.test), (node.body, node.orelse)):
                    self.enter(blocks)
                    self.names = dict(names)
                    self.run(body)
                    paths += self.leave()
                self.meet(paths)
            case ast.While(orelse=[]):
                self.loop(node, lambda: self.test(node.test))
            case ast.For(iter=ast.Call(func=ast.Name(id="range"), args=bounds), orelse=[]):
                self.count(node, *(convert(self.builder, bound, WORD) for bound in self.evaluate_all(bounds)))
            case ast.For(orelse=[]):
                self.unroll(node, self.evaluate(node.iter))
            case ast.Break():
                self.loops[-1].breaks += self.leave()
            case ast.Continue():
                self.loops[-1].continues += self.leave()
            case ast.Return(value=value):
                result = self.evaluate(value) if value else None
                self.returns += [(path.block, result) for path in self.leave()]
            case ast.Pass():
                pass
            case _:
                raise TypeError(f"A kernel cannot hold this statement: {ast.unparse(node):.80}")

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(id=name):
                self.names[name] = value
            case ast.Tuple(elts=parts):
                for part, item in zip(parts, value, strict=True):
                    self.assign(part, item)
            case ast.Subscript(value=base, slice=index):
                self.call(operator.setitem, self.evaluate(base), self.evaluate(index), value)
            case _:
                raise TypeError(f"A kernel cannot assign to {ast.unparse(target)}.")

    def count(self, node: ast.For, *bounds: ir.Value) -> None:
        """A loop over a `range`. Its counter is a name that no source can spell."""
        start, stop, step = (WORD(0), *bounds, WORD(1)) if len(bounds) == 1 else (*bounds, WORD(1))[:3]
        builder, counter = self.builder, f"range {len(self.loops)}"

        def has_more() -> Branches:
            below, above = (builder.icmp_signed(sign, self.names[counter], stop) for sign in "<>")
            return self.split(builder.select(builder.icmp_signed(">", step, WORD(0)), below, above))

        def advance() -> None:
            self.names[counter] = builder.add(self.names[counter], step, flags=["nsw"])

        self.names[counter] = start
        self.loop(node, has_more, counter, advance)
        self.names.pop(counter, None)

    def loop(
        self,
        node: ast.For | ast.While,
        test: Callable[[], Branches],
        counter: str = "",
        advance: Callable[[], None] = lambda: None,
    ) -> None:
        """Each name that the loop assigns gets a phi. If its type widens, the loop is translated again."""
        (entry,), blocks, returns = self.leave(), len(self.draft.blocks), len(self.returns)
        assigned = {counter} | {
            each.id
            for each in ast.walk(node)
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
        }
        fixed = {name: value for name, value in entry.names.items() if name not in assigned}
        kinds = {name: kind_of(value) for name, value in entry.names.items() if name in assigned}
        while True:
            self.enter([header := self.draft.append_basic_block()])
            phis = {name: values.new_value(kind, self.builder.phi) for name, kind in kinds.items()}
            self.names = fixed | phis
            holds, fails = test()
            self.enter(holds)
            if isinstance(node, ast.For):
                self.assign(node.target, self.names[counter])
            breaks = self.run_body(node.body)
            if self.is_reachable:
                advance()
            again = self.leave()
            needed = _widened(kinds, again)
            if needed == kinds:
                break
            kinds = needed
            del self.draft.blocks[blocks:], self.returns[returns:]
        for block, names in (entry, *again):
            jump = ir.IRBuilder(block).branch(header)
            if block is not entry.block:
                jump.set_metadata("llvm.loop", self.module.loop_hints)
            for name, phi in phis.items():
                _add_incoming(phi, block, names[name])
        self.meet([*(_Path(block, fixed | phis) for block in fails), *breaks])

    def unroll(self, node: ast.For, items: tuple[Value, ...]) -> None:
        breaks = []
        for item in items:
            self.assign(node.target, item)
            breaks += self.run_body(node.body)
        self.meet([*self.leave(), *breaks])

    def run_body(self, body: Sequence[ast.stmt]) -> list[_Path]:
        """One round of a loop. Returns the paths that break out of it."""
        self.loops.append(loop := _Loop())
        self.run(body)
        self.loops.pop()
        self.meet([*self.leave(), *loop.continues])
        return loop.breaks

    # Expressions.

    def evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Name(id=name):
                return self.names[name] if name in self.names else self.outer(name)
            case ast.Constant(value=value):
                return value
            case ast.BinOp(left=left, right=right):
                return self.calculate(node.op, self.evaluate(left), right)
            case ast.Attribute(value=base, attr=name):
                owner = self.evaluate(base)
                if isinstance(owner, tuple | ModuleType | type):
                    return _plain(getattr(owner, name))
            case ast.Call(func=callee, args=arguments, keywords=keywords):
                function, given = self.evaluate(callee), self.evaluate_all(arguments)
                named = {str(keyword.arg): self.evaluate(keyword.value) for keyword in keywords}
                return self.module.call(self.builder, function, *given, **named)
            case ast.Subscript(value=base, slice=index):
                return self.item(self.evaluate(base), self.evaluate(index))
            case ast.Tuple(elts=parts):
                return self.evaluate_all(parts)
            case ast.Compare():
                return self.first_that_is(False, self.comparisons(node), len(node.ops))
            case ast.BoolOp(op=op, values=operands):
                return self.first_that_is(isinstance(op, ast.Or), map(self.evaluate, operands), len(operands))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return values.negative(self.builder, self.evaluate(operand))
            case ast.UnaryOp(op=ast.Invert(), operand=operand):
                return values.calculate(self.builder, operator.xor, self.evaluate(operand), -1)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return values.compare(self.builder, operator.eq, self.evaluate(operand), 0)
            case ast.IfExp():
                arrivals = []
                for blocks, side in zip(self.test(node.test), (node.body, node.orelse)):
                    if blocks:
                        self.enter(blocks)
                        result = self.evaluate(side)
                        arrivals.append((self.builder.block, result))
                return self.merged(arrivals)
        raise TypeError(f"A kernel cannot hold this expression: {ast.unparse(node):.80}")

    def evaluate_all(self, nodes: Sequence[ast.expr]) -> tuple[Value, ...]:
        results: list[Value] = []
        for node in nodes:
            results += self.evaluate(node.value) if isinstance(node, ast.Starred) else [self.evaluate(node)]
        return tuple(results)

    def outer(self, name: str) -> Value:
        """A constant, a function or a module, from a closure or the globals."""
        code = self.function.__code__
        if name in code.co_varnames:
            raise TypeError(f"On some path to here, {name} is not set, or has another type.")
        if name in code.co_freevars:
            return _plain((self.function.__closure__ or ())[code.co_freevars.index(name)].cell_contents)
        scope = self.function.__globals__
        return _plain(scope[name]) if name in scope else getattr(builtins, name)

    def call(self, function: Callable[..., object], *arguments: Value) -> Value:
        return self.module.call(self.builder, function, *arguments)

    def calculate(self, op: ast.operator, left: Value, right: ast.expr) -> Value:
        if type(op) not in _OPERATORS:
            raise TypeError(f"A kernel has no operator {type(op).__name__}.")
        return values.calculate(self.builder, _OPERATORS[type(op)], left, self.evaluate(right))

    def item(self, base: Value, index: Value) -> Value:
        if isinstance(base, Pointer):
            return self.call(operator.getitem, base, index)
        if values.is_constant(index):
            return _plain(base[index])
        result = base[-1]
        for position, value in enumerate(base[:-1]):
            is_chosen = values.compare(self.builder, operator.eq, index, position)
            result = values.select(self.builder, is_chosen, value, result)
        return result

    def comparisons(self, node: ast.Compare) -> Iterator[Value]:
        left = self.evaluate(node.left)
        for op, operand in zip(node.ops, node.comparators):
            if type(op) not in _OPERATORS:
                raise TypeError(f"A kernel has no operator {type(op).__name__}.")
            right = self.evaluate(operand)
            yield values.compare(self.builder, _OPERATORS[type(op)], left, right)
            left = right

    def first_that_is(self, truth: bool, operands: Iterator[Value], count: int) -> Value:
        """`or` if `truth`, else `and`. An operand is evaluated only where those before it decide nothing."""
        arrivals = []
        for number, value in enumerate(operands, 1):
            if number == count:
                arrivals.append((self.builder.block, value))
                break
            decided, undecided = self.split(value)[:: 1 if truth else -1]
            arrivals += [(block, truth if kind_of(value) == BOOL else value) for block in decided]
            if not undecided:
                break
            self.enter(undecided)
        return self.merged(arrivals)


def _plain(value: Value) -> Value:
    return value.item() if isinstance(value, np.generic) else value


def _add_incoming(phis: Value, block: ir.Block, value: Value) -> None:
    """Tells each phi what it holds when it is reached from `block`, which has its terminator."""
    builder = ir.IRBuilder()
    builder.position_before(block.terminator)
    for phi, part in zip(values.scalars(phis), values.scalars(value)):
        phi.add_incoming(convert(builder, part, phi.type), block)


def _widened(kinds: dict[str, Kind], paths: Sequence[_Path]) -> dict[str, Kind]:
    """The kinds that also hold what the paths bring. A name that has none is left out."""
    widened = {}
    for name, kind in kinds.items():
        with contextlib.suppress(KeyError, TypeError):
            widened[name] = common_kind([kind, *(kind_of(path.names[name]) for path in paths)])
    return widened


def _definition(code: CodeType) -> ast.FunctionDef:
    """A function's syntax tree. Builds are cached under its bytecode, so the two must agree."""
    definitions, codes = _parsed(code.co_filename)
    if code not in codes:
        raise DeviceError(
            f"{code.co_filename} is missing, or has changed since it was imported, so {code.co_name} "
            "cannot be compiled. Start the program again."
        )
    return definitions[code.co_firstlineno]


@functools.cache
def _parsed(filename: str) -> tuple[dict[int, ast.FunctionDef], set[CodeType]]:
    """A file's functions by their first lines, and all the code objects that it compiles to."""
    source = "".join(linecache.getlines(filename))
    definitions, nodes = {}, list(ast.parse(source, filename).body)
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            definitions[node.decorator_list[0].lineno if node.decorator_list else node.lineno] = node
        nodes += [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.stmt)]
    codes = [compile(source, filename, "exec", dont_inherit=True)]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return definitions, set(codes)
