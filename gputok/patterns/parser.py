"""Parses a pattern. Whatever could match differently from the reference is refused."""

import re
from typing import NoReturn

from gputok.errors import UnsupportedError
from gputok.limits import MAX_PATTERN_CHARS, MAX_PATTERN_NESTING, MAX_PATTERN_NODES
from gputok.patterns import classes
from gputok.patterns.syntax import Ahead, Atomic, Behind, Chain, Either, Node, Repeat, can_be_empty
from gputok.spec import Pattern
from gputok.unicode.charset import CODE_POINTS, EVERYTHING, CharSet

_NEWLINE = CharSet.of("\n")
_START = Behind(EVERYTHING, negated=True)
_END = Ahead(EVERYTHING, negated=True)
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "v": "\v", "a": "\a", "e": "\x1b"}
_COUNT = r"\{(?:(\d{1,9})|(\d{1,9}),(\d{0,9})|,(\d{1,9}))\}"
_HEX = r"x\{([0-9a-fA-F]{1,8})\}|x([0-7][0-9a-fA-F])|u([0-9a-fA-F]{4})"
# Ignoring case, Oniguruma lets one character, such as ß or a ligature, match these pairs.
_LIGATURES = "ss|st|ff|fi|fl"


def parse(pattern: Pattern) -> Node:
    if len(pattern.source) > MAX_PATTERN_CHARS:
        refuse(pattern, f"it is longer than {MAX_PATTERN_CHARS:,} characters")
    if pattern.dialect == "literal":
        return Chain(tuple(map(CharSet.of, pattern.source)))
    parser = _Parser(pattern)
    node = parser.alternatives(depth=0, caseless=False)
    if parser.at < len(pattern.source):
        parser.refuse("an unmatched )")
    return node


def refuse(pattern: Pattern, reason: str) -> NoReturn:
    shown = pattern.source if len(pattern.source) <= 200 else pattern.source[:200] + "..."
    raise UnsupportedError(f"The pattern {shown!r} is not supported: {reason}.")


class _Parser:
    def __init__(self, pattern: Pattern) -> None:
        self.pattern, self.source, self.at = pattern, pattern.source, 0
        self.onig = pattern.dialect != "tiktoken"
        # The engine is fancy-regex, which imitates Oniguruma in most things when it is asked to.
        self.fancy = pattern.dialect in ("tiktoken", "converted onig")

    def refuse(self, construct: str) -> NoReturn:
        refuse(self.pattern, f"it has {construct} near position {self.at}")

    def peek(self, expression: str) -> re.Match[str] | None:
        return re.compile(expression, re.ASCII | re.DOTALL).match(self.source, self.at)

    def take(self, expression: str) -> re.Match[str] | None:
        found = self.peek(expression)
        self.at = found.end() if found else self.at
        return found

    def char(self) -> str:
        return (self.take(".") or self.refuse("an unexpected end"))[0]

    def alternatives(self, depth: int, caseless: bool) -> Node:
        if depth > MAX_PATTERN_NESTING:
            self.refuse(f"more than {MAX_PATTERN_NESTING} levels of nesting")
        # Only at the start of a group do the dialects agree on the reach of a bare flag.
        start, caseless = self.at, bool(self.take(r"\(\?i\)")) or caseless
        options = [self.chain(depth, caseless)]
        while self.take(r"\|"):
            options.append(self.chain(depth, caseless))
        if caseless and self.onig:
            letters = re.sub(r"\\.|\[[^]]*\]", "-", self.source[start : self.at])
            if re.search(_LIGATURES, re.sub(r"[()]|\?:|\{1(,1)?\}", "", letters), re.IGNORECASE):
                self.refuse("a case-insensitive ss, st, ff, fi or fl")
        return options[0] if len(options) == 1 else Either(tuple(options))

    def chain(self, depth: int, caseless: bool) -> Node:
        parts = []
        while not self.peek(r"[|)]|\Z"):
            parts.append(self.repeated(self.atom(depth, caseless)))
        return parts[0] if len(parts) == 1 else Chain(tuple(parts))

    def repeated(self, node: Node) -> Node:
        for stacked in range(3):
            found = self.take(f"[?*+]|{_COUNT}")
            if not found:
                return node
            if stacked and not self.onig:
                break
            least, most = self.bounds(found)
            if can_be_empty(node) and (most != 1 or not isinstance(node, Chain | Either | Repeat)):
                self.refuse("a repetition of something that can be empty")
            # To Oniguruma, the second sign in x{2}? and x{2,3}+ is another repetition.
            counted = self.onig and found[0].startswith("{")
            if not (counted and found[1] and not self.fancy) and self.take(r"\?"):
                node = Repeat(node, least, most, greedy=False)
            elif not counted and self.take(r"\+"):
                node = Atomic(Repeat(node, least, most))
            elif stacked and not _is_counted(node):
                break
            else:
                node = Repeat(node, least, most)
        self.refuse("a repetition of a repetition")

    def bounds(self, found: re.Match[str]) -> tuple[int, int | None]:
        if not found[0].startswith("{"):
            return int(found[0] == "+"), 1 if found[0] == "?" else None
        least, most = int(found[1] or found[2] or 0), found[1] or found[3] or found[4]
        if max(least, int(most or 0)) > MAX_PATTERN_NODES or (most and int(most) < least):
            self.refuse(f"the count {found[0]}")
        return least, int(most) if most else None

    def atom(self, depth: int, caseless: bool) -> Node:
        if self.take(r"\("):
            return self.group(depth + 1, caseless)
        if self.peek(f"[?*+]|{_COUNT}") or (not self.onig and self.peek(r"\{")):
            self.refuse("nothing to repeat")
        if anchor := self.take(r"[$^]|\\[AzZbB]"):
            return self.anchor(anchor[0])
        if self.take(r"\."):
            return ~_NEWLINE
        if self.take(r"\["):
            return self.bracket(depth + 1, caseless)
        member = self.member(bracketed=False)
        return self.cased(CharSet.of(member) if isinstance(member, str) else member, caseless)

    def cased(self, chars: CharSet, caseless: bool) -> CharSet:
        folded = classes.ignoring_case(chars) if caseless else chars
        return self.refuse("a case-insensitive letter beyond ASCII") if folded is None else folded

    def anchor(self, sign: str) -> Node:
        if sign == r"\A" or (sign == "^" and not self.onig):
            return _START
        if sign == r"\z" or (sign == "$" and not self.onig):
            return _END
        if sign == "^":
            return Either((_START, Chain((Behind(_NEWLINE), Ahead(EVERYTHING)))))
        if sign == "$":
            return Ahead(~_NEWLINE, negated=True)
        if sign == r"\Z":
            last_newline = Ahead(Chain((_NEWLINE, _END)))
            return self.refuse(sign) if self.fancy else Either((_END, last_newline))
        word = classes.shorthand("w", self.pattern.dialect, bracketed=False) or CharSet()
        differs = sign == r"\b"
        after_word = Chain((Behind(word), Ahead(word, negated=differs)))
        return Either((after_word, Chain((Behind(word, True), Ahead(word, negated=not differs)))))

    def group(self, depth: int, caseless: bool) -> Node:
        opening = self.take(r"\?(?:[:=!>]|<[=!]|-?i:|<[A-Za-z_]\w*>)")
        kind = opening[0] if opening else ""
        if not kind and self.peek(r"\?"):
            self.refuse(f"the group ({self.source[self.at : self.at + 3]}")
        body = self.alternatives(depth, {"?i:": True, "?-i:": False}.get(kind, caseless))
        if not self.take(r"\)"):
            self.refuse("an unclosed group")
        if kind in ("?<=", "?<!"):
            options = body.options if isinstance(body, Either) else (body,)
            sets = [option for option in options if isinstance(option, CharSet)]
            if len(sets) < len(options):
                self.refuse("a look-behind of other than one character")
            return Behind(CharSet.union(sets), negated=kind == "?<!")
        if kind in ("?=", "?!"):
            return Ahead(body, negated=kind == "?!")
        return Atomic(body) if kind == "?>" else body

    def bracket(self, depth: int, caseless: bool) -> CharSet:
        if depth > MAX_PATTERN_NESTING:
            self.refuse(f"more than {MAX_PATTERN_NESTING} levels of nesting")
        negated = self.take(r"\^")
        chars = self.bracket_union(depth, caseless, first=True)
        while self.take("&&"):
            if caseless:
                self.refuse("a case-insensitive intersection")
            chars &= self.bracket_union(depth, caseless, first=False)
        self.char()
        chars = self.cased(chars, caseless)
        return ~chars if negated else chars

    def bracket_union(self, depth: int, caseless: bool, first: bool) -> CharSet:
        parts: list[CharSet] = []
        while (first and not parts and self.peek(r"\]")) or not self.peek(r"\]|&&"):
            if self.fancy and self.peek("--|~~"):
                self.refuse("a difference of classes")
            if posix := self.take(r"\[:(\^?)(alpha|upper|lower|digit|space|cntrl):\]"):
                chars = self.refuse("a POSIX class") if self.fancy else self.named(posix[2])
                parts.append(~chars if posix[1] else chars)
            elif self.peek(r"\[:"):
                self.refuse("that POSIX class")
            elif self.take(r"\["):
                parts.append(self.bracket(depth + 1, caseless=False))
            else:
                parts.append(self.bracket_range())
                continue
            if self.peek(r"-[^]]"):
                self.refuse("a range that starts with a class")
        return CharSet.union(parts) if parts else self.refuse("an empty class")

    def bracket_range(self) -> CharSet:
        low = self.member(bracketed=True)
        if not self.take(r"-(?!\])"):
            return CharSet.of(low) if isinstance(low, str) else low
        high = None if self.peek(r"\[|&&") else self.member(bracketed=True)
        if not isinstance(low, str) or not isinstance(high, str) or high < low:
            self.refuse("an unclear range")
        return CharSet((ord(low), ord(high) + 1))

    def member(self, bracketed: bool) -> str | CharSet:
        """One character, or an escape that stands for a set."""
        if not self.take(r"\\"):
            return self.char()
        if found := self.take(r"([pP])\{(\^?)([^}]*)\}"):
            chars = self.named(found[3])
            return ~chars if (found[1] == "P") != bool(found[2]) else chars
        if found := self.take(_HEX):
            code = int(found[1] or found[2] or found[3], 16)
            if code >= CODE_POINTS or 0xD800 <= code < 0xE000:
                self.refuse(f"the code point {code:#x}")
            return chr(code)
        char = self.char()
        if char in _CONTROLS:
            return _CONTROLS[char]
        if (char.isascii() and char.isalnum()) or (char in "<>" and not self.onig):
            chars = classes.shorthand(char, self.pattern.dialect, bracketed) or CharSet()
            return chars or self.refuse(f"the escape \\{char}")
        return char

    def named(self, name: str) -> CharSet:
        return classes.property_class(name, self.pattern.dialect) or self.refuse(f"\\p{{{name}}}")


def _is_counted(node: Node) -> bool:
    return isinstance(node, Repeat) and node.greedy and node.least > 0 and node.most is not None
