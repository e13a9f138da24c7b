"""The two kinds of chat template: Jinja text, with the names that transformers gives it, and functions."""

import collections
import contextlib
import functools
import inspect
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Protocol, TypeAlias

import jinja2
import numpy as np
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import missing

from gputok.chat import codegen
from gputok.chat.control import Guard
from gputok.chat.messages import ANSWER, CALL, QUESTION, RESULT, SYSTEM
from gputok.chat.options import TemplateFunction
from gputok.chat.plain import plain
from gputok.collate.parts import Markup, as_parts
from gputok.errors import InvalidTypeError, InvalidValueError
from gputok.formats.settings import ChatTemplate

# Variables: what to write at the start and at the end of each {% generation %} block.
BLOCK_START, BLOCK_END = "_gputok_block_start", "_gputok_block_end"
_MISSING = itertools.repeat(missing).__next__
_SEARCHES = "split", "rsplit", "partition", "rpartition", "startswith", "endswith", "find", "rfind", "replace"


# The text in pieces, and from which piece on each pass of a loop was running.
Output: TypeAlias = tuple[list[str], list[tuple[int, codegen.Pass]]]


class Template(Protocol):
    searched: tuple[str, ...]  # The strings that it looks for in a message.
    has_blocks: bool  # Whether it has {% generation %} blocks.
    is_function: bool

    def spelling(self) -> str:
        """All that it spells out, with a null character between any two strings."""

    def mentions(self, name: str) -> bool:
        """Whether it may use a variable of this name."""

    def render(self, variables: Mapping[str, Any], guard: Guard) -> Output:
        """A template is a program, so this can raise anything."""


def choose_template(given: object, own: ChatTemplate | None, has_tools: bool) -> str | TemplateFunction:
    """`given` is a template, or the name of one of the tokenizer's."""
    named = own if isinstance(own, Mapping) else {} if own is None else {"default": own}
    if given is None:
        given = "tool_use" if has_tools and "tool_use" in named else "default"
    if callable(given):
        return given
    if not isinstance(given, str):
        raise InvalidTypeError(f"chat_template must be a string or a function, not {type(given).__name__}.")
    if given not in named and "{{" not in given and "{%" not in given:
        lacking = "default chat template" if given == "default" else f"chat template named {given!r:.60}"
        names = f" It has {', '.join(map(repr, named))}." if named else ""
        raise InvalidValueError(f"This tokenizer has no {lacking}.{names} Pass or assign chat_template.")
    return named.get(given, given)


def compile_template(template: str | TemplateFunction) -> Template:
    try:
        return FunctionTemplate(template) if callable(template) else _jinja_template(template)
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        line = f" on line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise InvalidValueError(f"The chat template has an error{line}: {error}") from error


class JinjaTemplate:
    is_function = False

    def __init__(self, source: str) -> None:
        environment = _environment()
        tree = environment.parse(source)
        constants = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
        self._spelling = "\0".join([*constants, *(node.data for node in tree.find_all(nodes.TemplateData))])
        self.searched = tuple(dict.fromkeys(_searched(tree)))
        self.has_blocks = any(name.name == BLOCK_START for name in tree.find_all(nodes.Name))
        tree = codegen.FasterLoops(environment).visit(tree).set_environment(environment).set_lineno(1)
        self._source, self._compiled = source, environment.from_string(tree)

    def spelling(self) -> str:
        return self._spelling

    def mentions(self, name: str) -> bool:
        return name in self._source

    def render(self, variables: Mapping[str, Any], guard: Guard) -> Output:
        compiled = self._compiled
        pieces: list[str] = []
        steps: list[tuple[int, codegen.Pass]] = []
        names = collections.defaultdict(_MISSING, compiled.environment.globals)
        names.update(variables)
        names[codegen.OUT], names[codegen.STEPS] = pieces, steps
        for piece in compiled.root_render_func(Context(compiled.environment, names, None, compiled.blocks)):
            pieces.append(piece)
        return pieces, steps


_jinja_template = functools.lru_cache(maxsize=32)(JinjaTemplate)


def _searched(tree: nodes.Template) -> Iterable[str]:
    sought = [node.expr for node in tree.find_all(nodes.Compare) if node.ops[0].op in ("in", "notin")]
    for call in tree.find_all(nodes.Call):
        sought += call.args[:1] if getattr(call.node, "attr", None) in _SEARCHES else ()
    return [node.value for node in sought if isinstance(node, nodes.Const) and isinstance(node.value, str)]


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start, end = (nodes.Output([nodes.Name(name, "load")]) for name in (BLOCK_START, BLOCK_END))
        return nodes.Scope([start, *body, end]).set_lineno(line)


class _Dict:
    """`dict` itself would bring the methods that change one."""

    def __call__(self, /, *items: Any, **values: object) -> dict[object, object]:
        return dict(*items, **values)

    def fromkeys(self, keys: Iterable[object], value: object = None) -> dict[object, object]:
        return dict.fromkeys(keys, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML and sort keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
        extensions=[_Generation, "jinja2.ext.loopcontrols"],
    )
    environment.code_generator_class = codegen.Generator
    environment.filters |= {"tojson": _to_json, "_gputok_numbered": codegen.numbered}
    environment.globals |= {
        "raise_exception": _raise_exception,
        "dict": _Dict(),
        "namespace": codegen.Namespace,
        BLOCK_START: "",
        BLOCK_END: "",
    }
    return environment


class FunctionTemplate:
    """A function of the messages and keywords that returns parts, as `encode_parts` takes them."""

    searched: tuple[str, ...] = ()
    has_blocks, is_function = False, True

    def __init__(self, function: TemplateFunction) -> None:
        self._function = function

    def spelling(self) -> str:
        """The markup that it writes for some sample conversations."""
        markup: list[str] = []
        for messages in ([SYSTEM, QUESTION, ANSWER, QUESTION], [QUESTION], [QUESTION, CALL, RESULT]):
            with contextlib.suppress(Exception):  # It need not take every kind of message.
                parts = self._parts({"messages": messages, "add_generation_prompt": True})
                markup += [part for part in parts if isinstance(part, Markup)]
        return "\0".join(markup)

    def mentions(self, name: str) -> bool:
        return name == "messages" or name in inspect.signature(self._function).parameters

    def render(self, variables: Mapping[str, Any], guard: Guard) -> Output:
        return [guard.text_of(part) for part in self._parts(variables)], []

    def _parts(self, variables: Mapping[str, Any]) -> list[str | np.ndarray]:
        keywords = dict(variables)
        messages = plain(keywords.pop("messages"))  # A copy, since nothing stops it from changing them.
        return as_parts(self._function(messages, **keywords))
