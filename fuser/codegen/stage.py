"""Renders a template into a stage: one group's share of one launch."""

import textwrap
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from fuser.codegen.body import Body, Pointer
from fuser.codegen.counts import several
from fuser.codegen.prefetch import prefetch_weights
from fuser.codegen.printer import Printer
from fuser.codegen.scalars import triton_type
from fuser.codegen.sizes import Argument
from fuser.fusion.geometry import power_of_two

_PACKAGE = Path(__file__).parents[1]
# Every program passes this once. Above it, a kernel may be running beside the one before it, so
# it writes nothing and reads only weights. In a launch that does not overlap it does nothing.
_WAIT = "gdc_wait()\ngdc_launch_dependents()"

# A wheel holds the templates inside the package; a checkout holds them beside it.
ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader([_PACKAGE / "templates", _PACKAGE.parent / "templates"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
ENVIRONMENT.globals |= {
    "several": several,
    "power_of_two": power_of_two,
    "triton_type": triton_type,
}
ENVIRONMENT.filters["dedent"] = textwrap.dedent


@dataclass(frozen=True)
class Stage:
    """Source that runs for each `pid` below `programs`, and what it needs around it."""

    body: str
    pointers: tuple[Pointer, ...]
    programs: int
    # How many fp32 partial results it keeps in memory of its own.
    scratch: int
    arguments: tuple[Argument, ...]
    helpers: frozenset[str]
    # The definitions of its own that the body calls.
    functions: tuple[str, ...]
    # The range of each variable that a config may say is varying.
    ranges: tuple[tuple[str, int], ...]


def render_stage(
    template: str, body: Body, programs: int, scratch: int = 0, /, **context: Any
) -> Stage:
    printer, functions = body.printer, []

    def define(caller: jinja2.runtime.Macro) -> str:
        functions.append(_without_blank_lines(caller()))
        return ""

    hooks = {
        "scratch": body.scratch,
        "counters": body.counters,
        "define": define,
        "prefetch": partial(prefetch_weights, body, programs),
        "suffix": body.suffix,
        "wait": _WAIT if body.target.can_overlap else "",
    }
    return Stage(
        render_text(template, printer, **context, **hooks),
        tuple(body.pointers.values()),
        programs,
        int(scratch),
        tuple(printer.arguments),
        frozenset(printer.helpers),
        tuple(functions),
        tuple(body.ranges.items()),
    )


def render_text(template: str, printer: Printer, /, **context: Any) -> str:
    hooks = ("size", "number", "digits", "times", "joined", "index", "helper")
    context |= {name: getattr(printer, name) for name in hooks}
    return _without_blank_lines(ENVIRONMENT.get_template(f"{template}.py.jinja").render(context))


def _without_blank_lines(text: str) -> str:
    """Hooks and macros with nothing to say leave them behind."""
    return "\n".join(line for line in text.splitlines() if line.strip())
