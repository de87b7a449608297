"""Parses MLIR text.

No op has a grammar of its own here. An op is read as the items up to where the next op starts, and
`forms` then sorts those items. So unknown ops parse too, and can all be reported at once.
"""

from __future__ import annotations

import re
from functools import cache
from itertools import pairwise
from typing import Any, NoReturn

import tilefit.frontends.mlir.stablehlo.forms  # noqa: F401  (adds custom forms)
from tilefit.frontends.mlir.dense import Dense
from tilefit.frontends.mlir.forms import FormError, attribute, sort_items
from tilefit.frontends.mlir.syntax import (
    BLOCK,
    BadNumberError,
    Dictionary,
    Group,
    Number,
    Ref,
    Word,
    is_parameter,
    is_word,
    split,
    table_name,
    unquote,
)
from tilefit.frontends.mlir.text import Text
from tilefit.frontends.tree import Operation, Region
from tilefit.ir.limits import MOST_ALIASED, MOST_NESTING, MOST_RESULTS
from tilefit.wording import bare

_GAP = rb"(?:\s|//[^\n]*)*+"
_NAME = rb"[\w$.-]++"
_STRING = rb'"(?:0x[^"]*+|(?:[^"\\\n]|\\.)*+)"'
_TOKEN = re.compile(
    _GAP
    + rb"(?:%(?P<ref>" + _NAME + rb"(?:#\d+)?)"
    + rb"|(?P<number>-?(?:0x[0-9a-fA-F]+|\d+(?:\.\d*(?:[eE][-+]?\d+)?)?))"
    + rb"|(?P<end>\{-#|#-\}|\Z)"
    + rb"|(?P<word>[A-Za-z_][\w$.]*+|[#!@^]" + _NAME + rb"|@" + _STRING + rb")"
    + rb"|(?P<string>" + _STRING + rb")"
    + rb"|(?P<sign>->|<\{|[][(){}<>,:=*?+|-])"
    + rb"|(?P<stray>.))",
    re.DOTALL,
)  # fmt: skip
_ANGLE = re.compile(rb'->| >=| <=|[<>]|%b|"[^\n]++' % _STRING)
_RESULT = rb"%" + _NAME + rb"(?::\d+)?"
_RESULT_LIST = rb"%b(?:%b,%b%b)*+" % (_RESULT, _GAP, _GAP, _RESULT)
_RESULTS = re.compile(rb'(%b)%b=(?=%b["A-Za-z_])' % (_RESULT_LIST, _GAP, _GAP))
_OP_START = re.compile(
    rb'"[\w$]+\.[\w$.]+"\s*\(|[A-Za-z_][\w$]*\.|(?:return|call|module)\b|func\s+@'
    rb"|[#!]%b\s*=|\^" % _NAME
)
# What follows a `{` tells a dictionary and a list of values from a region.
_KEY = rb"(?!\w*\.?(?:return|yield)\s*\})(?:[A-Za-z_][\w$.]*+|%b)" % _STRING
_DICTIONARY = re.compile(rb"%b(?:\}|%b%b[=,}])" % (_GAP, _KEY, _GAP))
_PROPERTY = re.compile(rb"\s*\w+\s*=")  # custom forms list these as `<key = value, ...>`
_SPACED = re.compile(rb" +(?=<)")
_VALUE_LIST = re.compile(rb"\s*+%[^={}]*+\}")
# It matches every name and string, so that no search starts anew inside one.
_RESOURCE = re.compile(rb'(%b|%b)(?:\s*+:\s*+"0x([^"]*+)")?|"[^\n]*+' % (_STRING, _NAME))
_CLOSING = {"(": ")", "[": "]", "{": "}"}


class _Spliced(tuple[Any, ...]):
    """An alias that stands for several items, such as a parameter with its type."""


def parse(text: Text) -> list[Operation]:
    return _Parser(text).document()


class _Parser:
    def __init__(self, text: Text) -> None:
        self.text, self.data = text, text.data
        self.aliases: dict[str, Any] = {}
        self.resources: dict[str, memoryview] = {}  # they stand at the end of the file
        # These repeat, and the tree keeps them all.
        self.word, self.number, self.name = cache(Word), cache(Number), cache(str)
        self.depth = self.deepest = 0
        # Aliases of aliases can stand for far more than the file holds.
        self.alias_sizes: dict[str, tuple[int, int]] = {}  # the items and the depth of each
        self.item_count, self.most_items = 0, len(text.data) + MOST_ALIASED
        self.jump(0)

    def jump(self, offset: int) -> None:
        """Make the first token from `offset` on the current one."""
        token = _TOKEN.match(self.data, offset)
        assert token and token.lastgroup
        self.kind = token.lastgroup
        self.start, self.end = token.span(self.kind)
        if self.kind == "ref":
            self.start -= 1
        self.value = "" if self.kind == "string" else token[self.kind].decode(errors="replace")

    def fail(self, message: str, offset: int | None = None) -> NoReturn:
        at_end = offset is None and self.start == len(self.data)
        message = "the file ends too early; it may be cut short" if at_end else message
        raise self.text.location(self.start if offset is None else offset).error(message)

    def at(self, *signs: str) -> bool:
        return self.kind == "sign" and self.value in signs

    def expect(self, sign: str) -> None:
        if not self.at(sign):
            self.fail(f"expected '{sign}'")
        self.jump(self.end)

    def document(self) -> list[Operation]:
        operations = []
        while self.kind != "end":
            if self.kind == "word" and self.value[0] in "#!":
                self.alias()
            else:
                operations.append(self.operation())
        if self.value == "{-#":
            end = self.end
            for match in _RESOURCE.finditer(self.data, end):
                if match.start(2) >= 0:
                    name, end = unquote(match[1]), match.end()
                    self.resources[name] = self.data[slice(*match.span(2))]
            if not re.compile(b"#-}").search(self.data, end):
                self.fail("the resources have no end; the file may be cut short", self.start)
        return operations

    def alias(self) -> None:
        name = self.value
        self.jump(self.end)
        self.expect("=")
        before, self.deepest = self.item_count, 0
        items = self.items_of_operation()
        self.alias_sizes[name] = self.item_count - before, self.deepest + (len(items) > 1)
        if len(items) > 1 and is_parameter(items[0]):
            self.aliases[name] = _Spliced(items)
        else:
            self.aliases[name] = items[0] if len(items) == 1 else self.attribute(items)

    def count(self, items: int, depth: int = 0) -> None:
        self.item_count += items
        self.deepest = max(self.deepest, self.depth + depth)
        if self.deepest > MOST_NESTING:
            self.fail(f"brackets are nested more than {MOST_NESTING} deep")
        if self.item_count > self.most_items:
            self.fail(f"aliases and result counts add more than {MOST_ALIASED:,} items to the text")

    def attribute(self, items: list[Any]) -> Any:
        try:
            return attribute(items)
        except BadNumberError as error:
            self.fail(f"in the attribute before this, {error}", self.start)

    def operation(self) -> Operation:
        results = list[str]()
        if listed := _RESULTS.match(self.data, self.start):
            for name, count in re.findall(
                r"%([^\s,:]+)(?::(\d{1,9}))?", listed[1].decode("latin-1")
            ):
                if len(results) + int(count or 1) > MOST_RESULTS:
                    self.fail(f"an op has more than {MOST_RESULTS:,} results")
                self.count(int(count or 1))
                results += [name, *(f"{name}#{n}" for n in range(1, int(count or 1)))]
            self.jump(listed.end())
        if self.kind != "string" and not (self.kind == "word" and self.value[0].isalpha()):
            self.fail("expected an operation")
        is_generic = self.kind == "string"
        start, name = self.start, self.name(unquote(self.data[self.start : self.end]))
        operation = Operation(name, results=results)
        self.jump(self.end)
        # What these begin with would pass for the start of the next op, or of the next block.
        has_head = operation.name == "torch.operator" or operation.name.endswith(".br")
        items = [self.item()] if has_head and not is_generic else []
        items += self.items_of_operation()
        try:
            sort_items(operation, items, is_generic=is_generic)
        except BadNumberError as error:
            self.fail(str(error), start)
        except FormError:
            self.fail(f"this is not a form of {bare(operation.name)}", start)
        operation.location = self.text.location(start, table_name(operation))
        return operation

    def items_of_operation(self) -> list[Any]:
        items: list[Any] = []
        while self.kind != "end" and not self.at("}"):
            pattern = _RESULTS if self.kind == "ref" else _OP_START
            # No op ends in , or :, and looking ahead from each value of a list is quadratic.
            may_end = self.kind != "sign" and not (
                items and is_word(items[-1], ",", ":", "applies")
            )
            if may_end and pattern.match(self.data, self.start):
                break
            if self.at("<") and _PROPERTY.match(self.data, self.end):
                self.jump(self.end)
                items.append(self.entries("<", ">"))
                self.expect(">")
            else:
                self.add_item(items)
        return items

    def items_until(self, *ends: str) -> list[Any]:
        items: list[Any] = []
        while not self.at(*ends):
            self.add_item(items)
        return items

    def add_item(self, items: list[Any]) -> None:
        item = self.item()
        if type(item) is Word and item == "loc" and self.at("("):
            self.item()
        elif type(item) is _Spliced:
            items += item
        else:
            items.append(item)

    def item(self) -> Any:
        kind, value, start, end = self.kind, self.value, self.start, self.end
        self.item_count += 1
        if kind in ("end", "stray") or self.at(")", "]", "}"):
            self.fail("a string has no end" if value == '"' else f"unexpected {value!r}")
        if self.at("(", "[", "{", "<{"):
            return self.bracketed()
        if self.at("<") or (kind == "word" and bytes(self.data[end : end + 1]) == b"<"):
            return self.angled(start, start if kind == "sign" else end)
        if value == "tensor" and kind == "word" and (spaced := _SPACED.match(self.data, end)):
            return self.angled(start, spaced.end())
        if value in self.aliases and kind == "word":
            self.count(*self.alias_sizes[value])
        self.jump(end)
        if kind == "ref":
            return Ref(value.removesuffix("#0"))
        if kind == "string":
            return self.name(unquote(self.data[start:end]))
        if value.startswith('@"'):
            return Word("@" + unquote(self.data[start + 1 : end]))
        return self.number(value) if kind == "number" else self.aliases.get(value, self.word(value))

    def angled(self, start: int, opening: int) -> Any:
        depth = 0
        for match in _ANGLE.finditer(self.data, opening):
            if match.end() - match.start() == 1:
                depth += 1 if match[0] == b"<" else -1
            if depth > MOST_NESTING:
                self.fail(f"brackets are nested more than {MOST_NESTING} deep", match.start())
            if depth == 0:
                self.jump(match.end())
                name = bytes(self.data[start:opening]).decode()
                if name in ("dense", "dense_resource", "sparse", "opaque"):
                    return Dense(name, self.data[opening + 1 : match.start()], self.resources)
                return self.word(str(self.data[start : match.end()], "utf-8", "replace"))
        return self.fail("this '<' is never closed; the file may be cut short", opening)

    def bracketed(self) -> Any:
        opening, self.depth = self.value, self.depth + 1
        self.count(0)
        is_dictionary = opening == "<{" or (
            opening == "{" and _DICTIONARY.match(self.data, self.end)
        )
        is_list = opening in "([" or _VALUE_LIST.match(self.data, self.end)
        self.jump(self.end)
        result: Any
        if is_dictionary:
            result = self.entries(opening, "}")
        elif is_list:
            result = Group(opening, self.items_until(_CLOSING[opening]))
        else:
            result = self.region()
        self.expect(_CLOSING[opening[-1]])
        if opening == "<{":
            self.expect(">")
        self.depth -= 1
        return result

    def entries(self, bracket: str, end: str) -> Dictionary:
        items = self.items_until(end)
        entries = Dictionary(
            {self.name(str(x[0])): self.attribute(x[2:]) for x in split(items) if x}
        )
        entries.bracket, entries.items_spelt = bracket, tuple(items)
        return entries

    def region(self) -> Region:
        region = Region()
        while not self.at("}"):
            if self.value.startswith("^"):
                label, offset = self.value, self.start
                self.jump(self.end)
                parts = split(self.item().items) if self.at("(") else []
                self.expect(":")
                if not all(len(part) >= 3 and type(part[0]) is Ref for part in parts):
                    self.fail("expected arguments of the form %name: type", offset)
                names, types = [part[0] for part in parts], [str(part[2]) for part in parts]
                if region.operations:
                    block = Operation(BLOCK, [], names, types, {"label": label})
                    block.location = self.text.location(offset, label)
                    region.operations.append(block)
                else:
                    region.arguments = list(zip(names, types, strict=True))
            else:
                region.operations.append(self.operation())
        _return_last(region.operations)
        return region


def _return_last(operations: list[Operation]) -> None:
    """Moves a block that returns to the end, where the function's result types are looked for."""
    starts = [n for n, operation in enumerate(operations) if operation.name == BLOCK]
    if starts and not operations[-1].name.endswith("return"):
        for start, end in pairwise(starts):
            if operations[end - 1].name.endswith("return"):
                operations[start:] = operations[end:] + operations[start:end]
                return
