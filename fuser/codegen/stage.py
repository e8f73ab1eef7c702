"""Renders a template into one group's share of one launch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from fuser.codegen import tiles
from fuser.codegen.body import Body, Pointer
from fuser.codegen.counts import several
from fuser.codegen.scalars import triton_type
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
    auto_reload=False,
)
ENVIRONMENT.globals |= {
    "digits": tiles.digits,
    "joined": tiles.joined,
    "times": tiles.times,
    "several": several,
    "power_of_two": power_of_two,
    "triton_type": triton_type,
}


@dataclass(frozen=True)
class Stage:
    """`body` runs for each `pid` below `programs`. `scratch` counts fp32 partial results."""

    body: str
    pointers: tuple[Pointer, ...]
    programs: int
    scratch: int = 0
    # What the body calls. A `$` in their names stands for whatever keeps siblings' apart.
    functions: tuple[str, ...] = ()
    # The range of each variable that a config may say is varying.
    sizes: tuple[tuple[str, int], ...] = ()


def render_stage(
    template: str, body: Body, programs: int, scratch: int = 0, /, **context: Any
) -> Stage:
    hooks = {
        "scratch": body.scratch,
        "counters": body.counters,
        "wait": _WAIT if body.target.can_overlap else "",
    }
    text = ENVIRONMENT.get_template(f"{template}.py.jinja").render(context | hooks)
    # Hooks and macros with nothing to say leave empty lines behind.
    lines = (line for line in text.splitlines() if line.strip())
    pointers, sizes = tuple(body.pointers.values()), tuple(body.sizes.items())
    return Stage("\n".join(lines), pointers, programs, int(scratch), sizes=sizes)
