"""The parser of ops, regions and files. `records.Operation` has the rules for custom forms."""

import re
from dataclasses import dataclass, field
from typing import Any

from fuser.frontends.mlir.attribute_reader import AttributeReader
from fuser.frontends.mlir.records import Elements, Operation, Region, Type, is_terminator
from fuser.frontends.mlir.scanner import NAME, SPACE, STRING, unquote
from fuser.frontends.partial import CutOff
from fuser.frontends.source import Source, quoted

_SHORT_NAMES = {
    "module": "builtin.module",
    "func": "func.func",
    "call": "func.call",
    "return": "func.return",
}
_FILLERS = frozenset({"to", "into", "across", "attributes", "reducer"})
_OPENERS = frozenset({"value", "string", "hash", "bang", "{-#", "unfinished", "end"})
_CLOSERS = frozenset({"}", "label", "end", "{-#", "unfinished"})

_RESULT = rf"%{NAME}{SPACE}(?::{SPACE}\d++{SPACE})?"
_DEFINITION = re.compile(rf'{_RESULT}(?:,{SPACE}{_RESULT})*+={SPACE}[A-Za-z_"]')
_GENERIC_NAME = re.compile(rf'"\w++\.[\w$.]++"{SPACE}\(')
_ALIAS = re.compile(rf"[#!][\w$.]++{SPACE}=")
_BEGINS_LAST_LINE = re.compile(r'[ \t]*\n\s*+(?://[^\n]*+\s*+)*+(?:%[^\n=]*+=? *)?"?[\w.]*+"?\Z')
_DICTIONARY = re.compile(rf"\{{{SPACE}(?:\}}|([\w$.]++|{STRING}){SPACE}[=,}}])")
_PROPERTIES = re.compile(rf"{SPACE}(?:\{{|\Z)")
_SIZES = re.compile(rf"\{{{SPACE}%{NAME}(?:{SPACE},{SPACE}%{NAME})*+{SPACE}\}}")
_ARGUMENTS = re.compile(rf"\({SPACE}%{NAME}{SPACE}[:=]")
_KEY = re.compile(rf"{SPACE}([=(\[<])")
_ATTRIBUTE_WORDS = frozenset({"dense", "dense_resource", "opaque", "sparse", "affine_map", "array"})


@dataclass
class File:
    """A parsed file. `resources` holds the hexadecimal text of each `dense_resource`, by name."""

    source: Source
    body: Region = field(default_factory=Region)
    resources: dict[str, str] = field(default_factory=dict)
    cut_off: CutOff | None = None


def parse(source: Source, *, partial: bool = False) -> File:
    """With `partial`, a file that is cut off gives the ops that are complete."""
    parser = _Parser(source)
    try:
        parser.read_file()
    except CutOff as cut:
        if not partial:
            raise
        parser.file.cut_off = cut
        _drop_unfinished(parser.file.body)
    return parser.file


def is_function(op: Operation) -> bool:
    return op.name in ("func.func", "util.func", "builtin.func")


def _drop_unfinished(region: Region) -> None:
    """Only a module or a function is of use without its end."""
    if not region.operations:
        return
    last = region.operations[-1]
    if last.finished:
        last.finished = not region.cut_off  # the end of a line may be the middle of an op
    elif last.regions and (is_function(last) or last.name == "builtin.module"):
        _drop_unfinished(last.regions[-1])
    else:
        region.operations.pop()


class _Parser(AttributeReader):
    """A recursive-descent parser for one file."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.file = File(source)
        # Written before the region that they belong to.
        self.arguments: list[tuple[str, Type | None]] = []

    def read_file(self) -> None:
        if self.kind not in _OPENERS and not self._at_op_name():
            first_line = self.text[self.start :].partition("\n")[0]
            raise self.error(f"this is not MLIR or MIL text: it begins with {quoted(first_line)}")
        while self.kind != "end":
            if self.kind in ("hash", "bang"):
                self.alias_definition()
            elif self.accept("{-#"):
                self._metadata("#-}")
            else:
                self._operation(self.file.body)

    def _metadata(self, closer: str) -> None:
        for _ in self.separated(closer):
            if self.kind not in ("word", "string"):
                raise self.unexpected("a resource's name")
            key = unquote(self.advance())
            self.expect(":")
            if self.accept("{"):
                self._metadata("}")
            elif self.kind == "string":
                self.file.resources[key] = self.advance()[1:-1]
            else:
                self.attribute()

    def _operation(self, region: Region) -> None:
        results = self._results() if self.kind == "value" else []
        op = Operation("", self.start, results, generic=self.kind == "string")
        if not (op.generic or self._at_op_name()):
            raise self.unexpected("an op's name")
        name = unquote(self.advance())
        op.name = _SHORT_NAMES.get(name, name)
        outer, self.operands, self.arguments = self.operands, op.operands, []
        op.finished = False
        region.operations.append(op)
        if op.name == "torch.operator" and self.kind == "string":
            op.positional.append(self.attribute())
        op.result_types, op.finished = self._body(op), True
        self.operands = outer

    def _results(self) -> list[tuple[str, int]]:
        results = []
        while True:
            name = self.expect("value", "a result's name")
            count = self.number() if self.accept(":") else 1
            if not isinstance(count, int) or count < 1:
                raise self.error("syntax error: a count of results must be a positive integer")
            results.append((name, count))
            if not self.accept(","):
                self.expect("=")
                return results

    def _body(self, op: Operation) -> tuple[Type, ...]:
        """Reads what follows the op's name, and returns its result types."""
        types: tuple[Type, ...] = ()
        while not self._at_next_op(has_types=bool(types) or op.states_results):
            if self.accept(":"):
                types = self.type_list()
                if op.positional and len(types) == 1 and isinstance(op.positional[-1], int):
                    op.positional[-1] = self.number_as(op.positional[-1], types[0])
            elif self.kind == "->" or (types and self.token in ("to", "into")):
                self.advance()
                types, op.states_results = self.type_list(), True
            else:
                self._item(op)
                if not types and op.positional and isinstance(op.positional[-1], Elements):
                    types = (op.positional[-1].type,)
        # Inside a region, only the end of a line shows that the last op is whole.
        in_last_line = self.kind == "end" and "\n" not in self.text[self.previous_end :]
        if in_last_line and (self.depth or not (op.regions or op.generic)):
            raise self.cut_off()
        return types if op.states_results else types[-max(op.result_count, 1) :]

    def _at_op_name(self) -> bool:
        return self.kind == "word" and ("." in self.token or self.token in _SHORT_NAMES)

    def _at_next_op(self, has_types: bool) -> bool:
        kind = self.kind
        if kind in _CLOSERS:
            return True
        if kind == "value":
            if has_types or _DEFINITION.match(self.text, self.start):
                return True
        elif kind == "word":
            if self._at_op_name():
                return True
        elif kind == "string":
            if _GENERIC_NAME.match(self.text, self.start):
                return True
        elif kind != "%":
            return kind in ("hash", "bang") and bool(_ALIAS.match(self.text, self.start))
        return bool(self.depth and _BEGINS_LAST_LINE.match(self.text, self.previous_end))

    def _item(self, op: Operation) -> None:
        match self.kind:
            case "value":
                self.value()
                if self.kind == "value" and not self._at_next_op(has_types=False):
                    raise self.unexpected("`,`")
            case "," | "=":
                self.advance()
                if self.kind in (",", ":", ")", "}", "end"):
                    raise self.unexpected("an operand or an attribute")
                if self.kind == "value":  # no op starts here, so there is no need to look ahead
                    self._item(op)
            case "(":
                self._parentheses(op)
            case "{":
                self._braces(op)
            case "<" if not _PROPERTIES.match(self.text, self.end):
                op.positional.append(self.parameters())
            case "<":
                self.advance()
                op.attributes |= self.dictionary()
                self.expect(">")
            case "word" if not self.at_type():
                self._word(op)
            case _:
                op.positional.append(self.attribute(typed=False))

    def _word(self, op: Operation) -> None:
        word = self.token
        if word == "loc":
            return self.location()
        if word in _FILLERS:
            self.advance()
            return
        key = _KEY.match(self.text, self.end)
        if word in _ATTRIBUTE_WORDS or not (key or word == "applies"):
            op.positional.append(self.attribute())
            return
        self.advance()
        if self.accept("("):
            op.attributes[word] = self._group()
        else:
            self.accept("=")
            op.attributes[word] = self.attribute(typed=False)

    def _group(self) -> list[Any]:
        """The inside of `ins(%a, %b : A, B)`."""
        items = []
        for _ in self.separated(")"):
            items.append(self.attribute())
            if self.accept(":"):
                self.type_list()
        return items

    def _parentheses(self, op: Operation) -> None:
        if _ARGUMENTS.match(self.text, self.start):
            self.arguments += self._block_arguments()
            return
        self.advance()
        with self.nested():
            while not self.accept(")"):
                if not self.accept(":"):
                    self._item(op)
                elif self.kind != "value":
                    self.type_list()

    def _block_arguments(self) -> list[tuple[str, Type | None]]:
        """`(%a: A, %b: B)`, or a loop's `(%a = %first)`."""
        self.expect("(")
        arguments: list[tuple[str, Type | None]] = []
        for _ in self.separated(")"):
            name = self.expect("value", "an argument's name")
            if self.accept("="):
                self.attribute()
                arguments.append((name, None))
            else:
                self.expect(":")
                arguments.append((name, self.type()))
                self.annotations()
        return arguments

    def _braces(self, op: Operation) -> None:
        entry = _DICTIONARY.match(self.text, self.start)
        if entry and not (entry[1] and is_terminator(_SHORT_NAMES.get(entry[1], entry[1]))):
            op.attributes |= self.dictionary()
        elif _SIZES.match(self.text, self.start):  # `tensor<?xf32>{%n}` restates known sizes
            self.skip_brackets()
        else:
            self._region(op)

    def _region(self, op: Operation) -> None:
        arguments = self.arguments
        region = Region(arguments, cut_off=True)
        op.regions.append(region)
        self.advance()
        with self.nested():
            while not self.accept("}"):
                if self.kind != "label":
                    self._operation(region)
                    continue
                self.advance()
                declared = self._block_arguments() if self.kind == "(" else []
                self.expect(":")
                if not region.operations:
                    region.arguments = declared or arguments
        region.cut_off = False
        self.arguments = arguments
