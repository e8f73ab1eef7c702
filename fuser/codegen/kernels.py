"""Assembles the groups of a bundle into the source files of its launches."""

import hashlib
import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

from fuser.codegen.body import Pointer, Window
from fuser.codegen.literals import Number, Text
from fuser.codegen.stage import ENVIRONMENT, Stage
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

    body: str
    programs: int
    choices: dict[str, list[str]]
    functions: tuple[str, ...]
    copies: int = 0
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + self.programs * self.copies


def bundle_signature(bundle: Bundle) -> Hashable:
    """Equal for bundles that the same kernels compute."""
    number: dict[object, int] = {}
    sharing = tuple(number.setdefault(node, len(number)) for g in bundle for node in g.tensors)
    return tuple(group.signature for group in bundle), sharing


def render(bundle: Bundle, config: Config, target: Target) -> Rendering:
    rendering, _ = draft(bundle, config, target)
    if not (config.varying or config.lifted):
        return rendering
    kernels, first = [], 0
    for kernel in rendering.kernels:
        text = Text.of(kernel.source)
        source, numbers = text.lifted(config.lifted, first)
        source = _with_parameters(source, kernel.name, list(numbers))
        kernels.append(replace(kernel, source=source, numbers=tuple(numbers.values())))
        first += len(text.literals)
    return replace(rendering, kernels=tuple(kernels))


def draft(bundle: Bundle, config: Config, target: Target) -> tuple[Rendering, set[tuple[str, int]]]:
    """The kernels with nothing lifted and counts still marked, and their variables' ranges."""
    distinct = {group.signature: group for group in bundle}
    template = TEMPLATES[config.template]
    rendered = {key: template.render(g, config, target) for key, g in distinct.items()}
    stages = [rendered[group.signature] for group in bundle]
    kernels = tuple(
        _kernel(
            bundle, {n: own[turn] for n, own in enumerate(stages) if turn < len(own)}, config, turn
        )
        for turn in range(max(map(len, stages)))
    )
    sizes = {size for own in rendered.values() for stage in own for size in stage.sizes}
    return Rendering(kernels, tuple(own[0].scratch for own in stages)), sizes


def _with_parameters(source: str, name: str, declarations: list[str]) -> str:
    """The kernel takes them, and hands them on to its siblings' parts."""
    declared = "".join(f", {each}" for each in declarations)
    source = re.sub(rf"(?m)^(def {name}\(.*)\):$", rf"\1{declared}):", source)
    named = re.sub(r": [\w.]+", "", declared)
    return re.sub(r"(?m)^((?:def| +) part\d+\(.*)\)(:?)$", rf"\1{named})\2", source)


def _kernel(bundle: Bundle, stages: dict[int, Stage], config: Config, turn: int) -> Kernel:
    alone = len(stages) == 1
    parameters: dict[Hashable, tuple[str, int, Pointer]] = {}
    sections: dict[Hashable, _Section] = {}
    for number, stage in stages.items():
        choices: dict[str, list[str]] = {pointer.name: [] for pointer in stage.pointers}
        empty = _Section(stage.body, stage.programs, choices, stage.functions)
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
    source = ENVIRONMENT.get_template("module.py.jinja").render(
        name=name,
        template=config.template,
        ops=ops,
        alone=alone,
        parameters=[name for name, _, _ in parameters.values()],
        sections=list(sections.values()),
        used="\n".join(text for s in sections.values() for text in (*s.functions, s.body)),
        wide=any(math.prod(group.space) >= _NARROW_SPACE for group in bundle),
    )
    pointers = tuple((number, pointer) for _, number, pointer in parameters.values())
    extent = max(max(bundle[n].extent_bytes, 4 * stage.scratch) for n, stage in stages.items())
    return Kernel(name, source, pointers, int(programs), config, near=extent < 1 << 31)


def _as_text(name: str) -> str:
    """An op's name may come from a file, and must not become code."""
    return re.sub(r"[^A-Za-z0-9_.]", "_", name)
