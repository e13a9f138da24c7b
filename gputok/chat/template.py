"""Renders chat templates in Jinja's sandbox, with the names that transformers gives them."""

import functools
import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from gputok.errors import InvalidValueError

SPAN_MARKS = "_gputok_span_marks"  # A variable: what to put around each {% generation %} block.
LOOP_WATCHER = "_gputok_loop_watcher"  # A variable: the object that `_ReportLoops` reports to.


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_mark", [nodes.ContextReference()])
        return nodes.CallBlock(call, [], [], body).set_lineno(line)

    def _mark(self, context: Any, caller: Any) -> str:
        before, after = context.get(SPAN_MARKS, ("", ""))
        return f"{before}{caller()}{after}"


class _ReportLoops(NodeTransformer):
    """Makes a template report its loops, and the fields that it reads. Its text does not change.

    The reports are filters, since the sandbox makes a call many times slower than a filter.
    """

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self.generic_visit(node)
        target = node.target
        item = nodes.Name(target.name, "load") if isinstance(target, nodes.Name) else nodes.Const(None)
        node.body.insert(0, nodes.ExprStmt(self._report("start_pass", item)))
        return [nodes.ExprStmt(self._report("start_loop")), node, nodes.ExprStmt(self._report("end_loop"))]

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        self.generic_visit(node)
        node.node = self._report("read", node.node, nodes.Const(node.attr))
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.arg, nodes.Const):
            node.node = self._report("read", node.node, node.arg)
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        method, name = node.node, node.args[0] if node.args else None
        if isinstance(method, nodes.Getattr) and method.attr == "get" and isinstance(name, nodes.Const):
            method.node = self._report("read", method.node, name)
        return node

    def _report(self, event: str, *arguments: nodes.Expr) -> nodes.Filter:
        return nodes.Filter(nodes.Name(LOOP_WATCHER, "load"), f"_{event}", list(arguments), [], None, None)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter would escape HTML and sort keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.lru_cache(maxsize=32)
def _compiled(template: str, watcher: type | None) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    tree = environment.parse(template)
    if watcher:
        for event in ("_start_loop", "_start_pass", "_end_loop", "_read"):
            environment.filters[event] = getattr(watcher, event)
        tree = _ReportLoops().visit(tree).set_environment(environment).set_lineno(1)
    return environment.from_string(tree)


def render(template: str, row: int, variables: dict[str, Any]) -> Iterator[str]:
    """The text in parts, each as soon as the template has written it."""
    watcher: Any = type(variables[LOOP_WATCHER]) if LOOP_WATCHER in variables else None
    try:
        yield from _compiled(template, watcher).generate(variables)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InvalidValueError(f"The chat template failed on conversation {row}: {error}") from error
