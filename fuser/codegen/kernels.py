"""Assembles the groups of a bundle into the source files of its launches."""

import hashlib
import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from fuser.codegen.body import Body, Pointer, Window
from fuser.codegen.printer import Printer
from fuser.codegen.scalars import ScalarPrinter
from fuser.codegen.sizes import Draft, Number, Operands, Placeholders
from fuser.codegen.stage import ENVIRONMENT, Stage, render_text
from fuser.codegen.templates import TEMPLATES
from fuser.fusion.siblings import Bundle
from fuser.ir.nodes import short_name
from fuser.targets import Target
from fuser.targets.config import Config

# Past this many points, a tile's variables could overflow 32 bits.
_NARROW_SPACE = (1 << 31) - (1 << 24)


@dataclass(frozen=True)
class Kernel:
    """One launch of `programs` programs. Each pointer comes with the number of its group.

    `numbers` are the arguments after the pointers.
    """

    name: str
    source: str
    pointers: tuple[tuple[int, Pointer], ...]
    programs: int
    config: Config
    # Whether every access lies within 2 GiB of its pointer, as AMD's buffer instructions need.
    near: bool
    numbers: tuple[Number, ...] = ()
    # Whether it waits for the launch before it, and so may start beside that one.
    waits: bool = False

    @property
    def windows(self) -> list[Window | None]:
        return [pointer.window for _, pointer in self.pointers]

    @cached_property
    def key(self) -> str:
        """Equal for kernels that compile to the same binary."""
        types = [(p.dtype, p.aligned, p.window and p.window.block) for _, p in self.pointers]
        config = self.config
        knobs = config.warps, config.stages, config.waves, config.mfma, config.kpack, self.near
        return hashlib.sha256(repr((self.source, types, knobs)).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Rendering:
    """A bundle's launches, and the fp32 elements of scratch memory that each group needs."""

    kernels: tuple[Kernel, ...]
    scratch: tuple[int, ...]


@dataclass
class _Section:
    """Siblings with one body. `choices` lists, for each of its pointers, every sibling's."""

    stage: Stage
    choices: dict[str, list[str]]
    copies: int = 0
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + self.stage.programs * self.copies


def bundle_signature(bundle: Bundle) -> Hashable:
    """Equal for bundles that the same kernels compute."""
    number: dict[object, int] = {}
    sharing = tuple(number.setdefault(node, len(number)) for g in bundle for node in g.tensors)
    return tuple(group.signature for group in bundle), sharing


def render(bundle: Bundle, config: Config, target: Target) -> Rendering:
    """The bundle's kernels, in which the operands that the config lifts are arguments."""
    return _render(bundle, config, target, Operands(config.lifted))[0]


def draft(bundle: Bundle, config: Config, target: Target) -> Draft:
    """The bundle's kernels apart from their sizes, to compare with those of another bundle."""
    operands = Placeholders()
    rendering, stages = _render(bundle, config, target, operands)
    ranges = frozenset(pair for own in stages for stage in own for pair in stage.ranges)
    return Draft(tuple(k.source for k in rendering.kernels), tuple(operands.recorded), ranges)


def _render(
    bundle: Bundle, config: Config, target: Target, operands: Operands
) -> tuple[Rendering, list[list[Stage]]]:
    stages = exact = _stages(bundle, config, target, operands)
    if not operands.are_literal and len({group.signature for group in bundle}) > 1:
        exact = _stages(bundle, config, target, Operands())
    kernels = []
    for turn in range(max(map(len, stages))):
        # Siblings share code where it would be equal with every operand a literal.
        code: dict[Stage, Stage] = {}
        shares = {
            number: code.setdefault(exact[number][turn], own[turn])
            for number, own in enumerate(stages)
            if turn < len(own)
        }
        kernels.append(_kernel(bundle, shares, config, turn, Printer(target, operands)))
    return Rendering(tuple(kernels), tuple(own[0].scratch for own in stages)), stages


def _stages(
    bundle: Bundle, config: Config, target: Target, operands: Operands
) -> list[list[Stage]]:
    """For each group, its share of each launch."""
    template, rendered = TEMPLATES[config.template], dict[str, list[Stage]]()
    for number, group in enumerate(bundle, 1):
        if group.signature not in rendered:
            printer = ScalarPrinter(target, operands, gluon=template.gluon)
            body = Body(group, printer, config.varying, str(number) if len(bundle) > 1 else "")
            rendered[group.signature] = template.render(body, config)
    return [rendered[group.signature] for group in bundle]


def _kernel(
    bundle: Bundle, stages: dict[int, Stage], config: Config, turn: int, printer: Printer
) -> Kernel:
    alone = len(stages) == 1
    parameters: dict[Hashable, tuple[str, int, Pointer]] = {}
    sections: dict[Hashable, _Section] = {}
    for number, stage in stages.items():
        empty = _Section(stage, {pointer.name: [] for pointer in stage.pointers})
        # A program can choose between pointers, but not between descriptors.
        described = any(pointer.window for pointer in stage.pointers)
        section = sections.setdefault(number if described else stage, empty)
        section.copies += 1
        for pointer in stage.pointers:
            slot = pointer.slot
            tensor = bundle[number].tensors[slot] if isinstance(slot, int) else (number, slot)
            name = pointer.name if alone else f"g{number}_{pointer.name}"
            section.choices[pointer.name].append(
                parameters.setdefault((tensor, pointer.window), (name, number, pointer))[0]
            )
    programs = 0
    for section in sections.values():
        section.start = programs
        programs = section.end
    ops = list(dict.fromkeys(_as_text(op) for group in bundle for op in group.ops))
    words = dict.fromkeys([config.template, *(short_name(op).strip("_") for op in ops[:4])])
    name = "_".join(words)[:60] + ("_merge" if turn else "_kernel")
    parts = [section.stage for section in sections.values()]
    body = parts[0].body if alone else render_text("siblings", printer, sections=sections.values())
    arguments = dict.fromkeys([*(a for part in parts for a in part.arguments), *printer.arguments])
    source = ENVIRONMENT.get_template("module.py.jinja").render(
        name=name,
        template=config.template,
        ops=ops,
        gluon=TEMPLATES[config.template].gluon,
        nvidia=printer.target.backend == "cuda",
        overlaps=printer.target.can_overlap,
        helpers=frozenset().union(*(part.helpers for part in parts)),
        functions=dict.fromkeys(function for part in parts for function in part.functions),
        parts=[] if alone else parts,
        pointers=[name for name, _, _ in parameters.values()],
        arguments=arguments,
        body=body,
        wide=any(math.prod(group.space) >= _NARROW_SPACE for group in bundle),
    )
    pointers = tuple((number, pointer) for _, number, pointer in parameters.values())
    extent = max(max(bundle[n].extent_bytes, 4 * stage.scratch) for n, stage in stages.items())
    numbers = tuple(argument.value for argument in arguments)
    near, waits = extent < 1 << 31, printer.target.can_overlap
    return Kernel(name, source, pointers, int(programs), config, near, numbers, waits)


def _as_text(name: str) -> str:
    """An op's name may come from a file, and must not become code."""
    return re.sub(r"[^A-Za-z0-9_.]", "_", name)
