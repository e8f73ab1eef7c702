"""Lifts numbers out of a kernel's source into its arguments, so that one binary serves many sizes.

A kernel is always rendered for its exact sizes first. Lifting only moves a number, so whichever
are lifted, the kernel computes the same.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fuser.codegen.counts import MARK
from fuser.targets.config import Lift

Number = int | float

# Triton needs to know these as it compiles: a tile's shape, an unrolled loop, an axis.
_FIXED = r"tl\.(?:arange|static_range|program_id)\([^)]*\)|\(\d+, \d+\)|\d, keep_dims|axis=\d"
_TOKEN = re.compile(
    rf"#.*|{_FIXED}|0x\w+|[A-Za-z_]\w*|(?P<mark>{MARK})?(?P<number>\d+(?:\.\d+)?(?:e[+-]\d+)?)"
)
# No access is vectorised along these variables, so their limits' factors are of no use.
_OUTER_LIMIT = re.compile(r"\b(?:batch|image|pixel|query|row|tap|tile)\d*\)? (?://|%|<|>=) $")
_INT32_LIMIT = 1 << 31
_FACTORS = (16, 8, 4)


@dataclass(frozen=True)
class Literal:
    """`kind` is the type that it would have as an argument, or empty if it cannot be one."""

    text: str
    kind: str
    is_count: bool
    may_align: bool

    @property
    def value(self) -> Number:
        return int(self.text) if self.text.isdigit() else float(self.text)


@dataclass(frozen=True)
class Text:
    """Source as the numbers in it, and the `frame` of text around them."""

    frame: tuple[str, ...]
    literals: tuple[Literal, ...]

    @classmethod
    def of(cls, source: str) -> "Text":
        frame, literals, start = [], [], 0
        for token in _TOKEN.finditer(source):
            if number := token["number"]:
                if number.isdigit():
                    kind = "int32" if int(number) < _INT32_LIMIT else ""
                else:
                    kind = (
                        "float64" if source.startswith(", tl.float64", token.end()) else "float32"
                    )
                frame.append(source[start : token.start()])
                may_align = kind == "int32" and not _OUTER_LIMIT.search(frame[-1][-20:])
                literals.append(Literal(number, kind, bool(token["mark"]), may_align))
                start = token.end()
        return cls((*frame, source[start:]), tuple(literals))

    def has_frame_of(self, other: "Text") -> bool:
        kinds = ([literal.kind for literal in text.literals] for text in (self, other))
        return self.frame == other.frame and next(kinds) == next(kinds)

    def lifted(self, lifts: Iterable[Lift], first: int) -> tuple[str, dict[str, Number]]:
        """The source, and each new parameter's declaration with its value.

        `first` is the position of its first literal. One that its lift does not fit stays as it is.
        """
        texts = [literal.text for literal in self.literals]
        arguments: dict[int, tuple[str, str, Number]] = {}
        for position, argument, factor in lifts:
            if not 0 <= position - first < len(texts):
                continue
            literal = self.literals[position - first]
            value, is_size = literal.value, literal.kind == "int32"
            if is_size and value % factor == 0:
                value //= factor
            elif not literal.kind or factor != 1:
                continue
            fresh = f"{'size' if is_size else 'scale'}_{len(arguments) + 1}", literal.kind, value
            name, *held = arguments.setdefault(argument, fresh)
            if held == [literal.kind, value]:
                texts[position - first] = name if factor == 1 else f"({name} * {factor})"
        source = "".join(map(str.__add__, self.frame, [*texts, ""]))
        return source, {f"{name}: tl.{kind}": value for name, kind, value in arguments.values()}


def lifts_for(examples: Sequence[Sequence[Text]]) -> tuple[Lift, ...]:
    """What makes one source of the first example's kernels and those of all that have its frame.

    A literal keeps a factor that all its values share, if that lets Triton vectorise. Literals
    that then agree in every example share an argument.
    """
    alike = [
        [literal for text in example for literal in text.literals]
        for example in examples
        if len(example) == len(examples[0]) and all(map(Text.has_frame_of, example, examples[0]))
    ]
    arguments: dict[object, int] = {}
    lifts = []
    for position, column in enumerate(zip(*alike, strict=True)):
        kind, values = column[0].kind, [literal.value for literal in column]
        # Counts agree by chance too often to be taken at their word.
        if column[0].is_count:
            lifts.append((position, arguments.setdefault(position, len(arguments)), 1))
        elif kind and len(set(values)) > 1:
            factors = _FACTORS if column[0].may_align else ()
            factor = next((f for f in factors if not any(value % f for value in values)), 1)
            course = kind, *(value / factor for value in values)
            lifts.append((position, arguments.setdefault(course, len(arguments)), factor))
    return tuple(lifts)
