"""Compiles a template to Python that runs several times as fast as Jinja's sandbox, with the same text.

The sandbox checks every read and every call. But a template is given plain data, so nearly all of them
are a dict's key, a string's method or a macro, which are safe. The generated code tests for those
types inline, and leaves all else to the sandbox:

    message.content    (t.get('content', absent_0) if type(t := message) is dict else <the sandbox>)

The code appends its text to `out`, and notes in `steps` where each pass of a loop starts and ends.
Its variables must be a `defaultdict` that gives Jinja's `missing`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context, Macro
from jinja2.utils import missing
from jinja2.visitor import NodeTransformer

# Variables that each rendering must have: two empty lists. No template can spell their names.
OUT, STEPS = "<out>", "<steps>"
# One run of a loop's body: `[the pass around it or None, its item]`.
Pass: TypeAlias = list[Any]

_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_METHODS = dict.fromkeys(("get", "items", "keys", "values"), "dict") | {
    name: "str" for name in dir(str) if not name.startswith(("_", "format"))
}
_INLINE_TESTS = {"string": "isinstance({}, str)", "defined": "(not isinstance({}, Undefined))"}
# What `loop.<name>` is, in terms of the variables that `numbered` gives.
_LOOP_ATTRIBUTES = {
    "index0": "index",
    "index": "index + 1",
    "first": "index == 0",
    "last": "index == final",
    "length": "final + 1",
    "revindex0": "final - index",
    "revindex": "final - index + 1",
    "previtem": "items[index - 1] if index",
    "nextitem": "items[index + 1] if index != final",
}
_LOOP_VARIABLES = "index", "final", "items"


class Namespace(jinja2.utils.Namespace):
    """Jinja's own looks each attribute up in Python. As in transformers, no name may start with `_`."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *items: Any, **values: Any) -> None:
        for name, value in dict(*items, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise jinja2.exceptions.SecurityError(f"A namespace's names cannot start with '_': {name!r}.")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


# What the generated code calls.


def call(context: Context, function: Any, /, *arguments: object, **keywords: object) -> object:
    if function is Namespace:
        return Namespace(*arguments, **keywords)
    if type(function) is Macro and not context.eval_ctx.autoescape:
        omitted = len(function.arguments) - len(arguments)
        if keywords or omitted < 0 or function.caller or function.catch_kwargs or function.catch_varargs:
            return function(context.eval_ctx, *arguments, **keywords)
        return function._func(*arguments, *[missing] * omitted)
    return context.environment.call(context, function, *arguments, **keywords)  # type: ignore[attr-defined]


def method(context: Context, value: object, name: str) -> Callable[..., object]:
    return functools.partial(call, context, context.environment.getattr(value, name))


def claim(current: Pass, value: object) -> object:
    """In a loop over indices, a pass is for the first dict that it fetches by its index."""
    if type(value) is dict and type(current[1]) is not dict:
        current[1] = value
    return value


def numbered(values: Iterable[object]) -> Iterator[tuple[int, int, list[object], object]]:
    items = list(values)
    return zip(itertools.count(), itertools.repeat(len(items) - 1), itertools.repeat(items), items)


class FasterLoops(NodeTransformer):
    """Replaces the `loop` object with counters, and ends a search once it can do no more."""

    def __init__(self, environment: jinja2.Environment) -> None:
        self._environment, self._loops = environment, 0

    def visit_For(self, node: nodes.For) -> nodes.For:
        self.generic_visit(node)
        _break_when_idle(node)
        uses = list(_uses_of_loop(node.body))
        is_simple = all(isinstance(use, nodes.Getattr) and use.attr in _LOOP_ATTRIBUTES for use in uses)
        if not uses or not is_simple or node.test or node.recursive or node.find(nodes.Block):
            return node
        self._loops += 1
        names = {name: f"_gputok_{name}{self._loops}" for name in _LOOP_VARIABLES}
        replacer = _Replace({id(use): self._counted(use, names) for use in uses})
        node.body = [replacer.visit(statement) for statement in node.body]
        counters = [nodes.Name(name, "store") for name in names.values()]
        node.target = nodes.Tuple([*counters, node.target], "store")
        node.iter = nodes.Filter(node.iter, "_gputok_numbered", [], [], None, None)
        return node

    def _counted(self, use: Any, names: dict[str, str]) -> nodes.Node:
        output: Any = self._environment.parse("{{ " + _LOOP_ATTRIBUTES[use.attr] + " }}").body[0]
        for name in output.find_all(nodes.Name):
            name.name = names[name.name]
        return output.nodes[0]


class _Replace(NodeTransformer):
    def __init__(self, replacements: dict[int, nodes.Node]) -> None:
        self._replacements = replacements

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        return self._replacements.get(id(node)) or self.generic_visit(node)


def _uses_of_loop(body: Iterable[nodes.Node]) -> Iterator[nodes.Node]:
    """Each `loop.name`, and each other `loop`. The body of an inner loop has a `loop` of its own."""
    for node in body:
        named = node.node if isinstance(node, nodes.Getattr) else node
        if isinstance(named, nodes.Name) and named.name == "loop":
            yield node
        else:
            yield from _uses_of_loop(node.iter_child_nodes(("body",) if isinstance(node, nodes.For) else ()))


def _break_when_idle(loop: nodes.For) -> None:
    """Templates scan ahead with a flag in place of `break`, which makes them quadratic.

    Once the flag keeps a pass from doing anything, nothing can change it, so the loop may end.
    """
    if loop.else_ or loop.test or not loop.body or not isinstance(branch := loop.body[-1], nodes.If):
        return
    before, test = loop.body[:-1], branch.test
    while isinstance(test, nodes.And) and branch.body:
        test = test.left
    flag = test.node if isinstance(test, nodes.Not) else test
    if not isinstance(flag, nodes.Getattr) or not isinstance(flag.node, nodes.Name):
        return
    # Only names of the pass's own may be set before the test, and with no call, which could do anything.
    calls = [call for node in before for call in node.find_all((nodes.Call, nodes.Filter))]
    if not all(isinstance(call, nodes.Filter) and call.name == "length" for call in calls):
        return
    targets = [loop.target, *(node.target if isinstance(node, nodes.Assign) else None for node in before)]
    if flag.node.name == "loop" or not all(
        isinstance(target, nodes.Name) and target.name != flag.node.name for target in targets
    ):
        return
    if not branch.body:
        branch.body = [nodes.Break()]
    elif not branch.elif_ and not branch.else_:
        branch.else_ = [nodes.If(nodes.Not(test), [nodes.Break()], [], [])]


class Generator(CodeGenerator):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._absent: dict[str, str] = {}  # For each key, a global: what a dict that lacks it gives.
        self._namespaces: set[str] = set()
        self._bodies: dict[int, nodes.For] = {}  # The loops whose passes are noted, by their body's id.
        self._open_loops: list[nodes.For] = []
        self._peeks: set[int] = set()  # The ids of expressions of which only the role is read.

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        for assign in node.find_all(nodes.Assign):
            maker = assign.node.node if isinstance(assign.node, nodes.Call) else None
            if getattr(maker, "name", None) == "namespace" and isinstance(assign.target, nodes.Name):
                self._namespaces.add(assign.target.name)
        super().visit_Template(node, frame)
        self.writeline(f"from {__name__} import Namespace, call, claim, method")
        for key, name in self._absent.items():
            self.writeline(f"{name} = Undefined(obj={{}}, name={key!r})")

    def blockvisit(self, body: Iterable[nodes.Node], frame: Frame) -> None:
        if frame.rootlevel and frame.buffer is None:
            frame.buffer = "out"
            self.writeline("resolve = context.parent.__getitem__")
            self.writeline(f"out, steps, pass0 = resolve({OUT!r}), resolve({STEPS!r}), [None, None]")
        if (loop := self._bodies.get(id(body))) is None:
            return super().blockvisit(body, frame)
        self._open_loops.append(loop)
        depth, item = len(self._open_loops), _item_of(loop)
        self.writeline(f"pass{depth} = [pass{depth - 1}, {frame.symbols.ref(item) if item else None}]")
        self.writeline(f"steps.append((len(out), pass{depth}))")
        super().blockvisit(body, frame)
        self._open_loops.pop()

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        writes = any(node.find_all((nodes.Output, nodes.CallBlock, nodes.FilterBlock)))
        if frame.buffer != "out" or node.recursive or not writes:
            return super().visit_For(node, frame)
        self._bodies[id(node.body)] = node
        super().visit_For(node, frame)
        self.writeline(f"steps.append((len(out), pass{len(self._open_loops)}))")

    def pop_assign_tracking(self, frame: Frame) -> None:
        """Jinja notes what a loop sets, for functions that ask for the context. Templates have none."""
        if frame.loop_frame:
            self._assign_stack.pop()
        else:
            super().pop_assign_tracking(frame)

    def visit_NSRef(self, node: nodes.NSRef, frame: Frame) -> None:
        if node.attr.startswith("_"):
            return super().visit_NSRef(node, frame)
        self.writeline(f"{frame.symbols.ref(node.name)}.__dict__[{node.attr!r}]")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        self._read(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str):
            return self._read(node.node, node.arg.value, "getitem", frame)
        loop = self._open_loops[-1] if self._open_loops and frame.buffer == "out" else None
        is_by_index = loop and isinstance(node.arg, nodes.Name) and node.arg.name == _item_of(loop)
        claims = is_by_index and id(node) not in self._peeks
        self.write(f"claim(pass{len(self._open_loops)}, " if claims else "(")
        super().visit_Getitem(node, frame)
        self.write(")")

    def _read(self, owner: nodes.Expr, key: str, sandboxed: str, frame: Frame) -> None:
        if key == "role":
            self._peeks.add(id(owner))
        if isinstance(owner, nodes.Name) and owner.name in self._namespaces:
            found, kind = f"t.__dict__[{key!r}]", f"Namespace and {key!r} in t.__dict__"
        elif key in _DICT_ATTRIBUTES:  # Such as `items`, where the sandbox chooses between key and method.
            found, kind = "None", "None"
        else:
            absent = self._absent.setdefault(key, f"absent_{len(self._absent)}")
            found, kind = f"t.get({key!r}, {absent})", "dict"
        self.write(f"({found} if type(t := ")
        self.visit(owner, frame)
        self.write(f") is {kind} else environment.{sandboxed}(t, {key!r}))")

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name not in _INLINE_TESTS or node.args or node.kwargs or node.dyn_args or node.dyn_kwargs:
            return super().visit_Test(node, frame)
        before, after = _INLINE_TESTS[node.name].split("{}")
        self.write(before)
        self.visit(node.node, frame)
        self.write(after)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        function = node.node
        is_positional = not (node.kwargs or node.dyn_args or node.dyn_kwargs or forward_caller)
        if not (is_positional and isinstance(function, nodes.Getattr) and function.attr in _SAFE_METHODS):
            self.write("call(context, ")
            self.visit(function, frame)
            self.signature(node, frame, {"caller": "caller"} if forward_caller else None)
            self.write(")")
            return
        name = function.attr
        if name == "get" and node.args[:1] == [nodes.Const("role")]:
            self._peeks.add(id(function.node))
        self.write(f"(t.{name} if type(t := ")
        self.visit(function.node, frame)
        self.write(f") is {_SAFE_METHODS[name]} else method(context, t, {name!r}))(")
        for argument in node.args:
            self.visit(argument, frame)
            self.write(", ")
        self.write(")")


def _item_of(loop: nodes.For) -> str | None:
    """The name of a loop's item, unless it is unpacked."""
    is_counted = isinstance(loop.iter, nodes.Filter) and loop.iter.name == "_gputok_numbered"
    target = loop.target.items[-1] if is_counted and isinstance(loop.target, nodes.Tuple) else loop.target
    return target.name if isinstance(target, nodes.Name) else None
