"""A plan as one page: a drawing of its data flow, and beside it all that is known of a group."""

import re
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import networkx as nx
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer
from pygments.token import Token

from fuser.ir.nodes import Origin, Weight, short_name
from fuser.ir.printer import format_type
from fuser.report.drawing import draw
from fuser.report.flow import Result, Vertex, data_flow, stops
from fuser.report.pages import render_page
from fuser.runtime.schedule import Fallback, Generated, Schedule, Step

# A box's size, as `plan.css` sets its text.
_LINE_HEIGHT, _PADDING, _LINE_CHARACTERS, _MOST_OP_LINES = 17, 10, 33, 3
_FOLDERS = re.compile(r"^.*/(?=.*:\d+:\d+$)")
_COLOURED = Token.Keyword, Token.Comment, Token.Literal, Token.Name.Function, Token.Name.Decorator


@dataclass(frozen=True)
class Caption:
    """What a box says. Its `id` is ours, and never a program's name."""

    id: str
    kind: str
    title: str
    type: str
    ops: tuple[str, ...] = ()

    @property
    def height(self) -> int:
        return _PADDING + _LINE_HEIGHT * (2 + len(self.ops))


def plan_page(schedule: Schedule, facts: dict[str, Any], title: str) -> str:
    """`facts` are those of `Plan.to_dict`."""
    flow = data_flow(schedule)
    described = dict(zip(schedule.steps, facts["groups"], strict=True))
    captions: dict[Vertex, Caption] = {s: _caption(s, each) for s, each in described.items()}
    for number, node in enumerate(schedule.graph.inputs):
        captions[node] = Caption(f"input_{number}", "input", node.name, format_type(node))
    for result in (vertex for vertex in flow if isinstance(vertex, Result)):
        name = f"result_{result.number}"
        captions[result] = Caption(name, "result", name, format_type(result.node))
    uses: dict[str, list[Step]] = defaultdict(list)
    for step in schedule.generated:
        for kernel in step.kernels:
            uses[kernel.key].append(step)
    sources = dict.fromkeys(kernel.source for kernel in schedule.kernels)
    return render_page(
        "plan",
        title=title,
        plan=facts,
        kinds=Counter(group["template"] for group in facts["groups"]),
        captions=captions,
        drawing=draw(flow, lambda vertex: captions[vertex].height),
        groups={step: each | _details(flow, step) for step, each in described.items()},
        flow=flow,
        kernels=sorted(schedule.kernels, key=lambda kernel: -len(uses[kernel.key])),
        uses=uses,
        sources={source: number for number, source in enumerate(sources)},
        highlighted=_highlighted,
    )


def _caption(step: Step, group: dict[str, Any]) -> Caption:
    ops = " ".join(dict.fromkeys(map(short_name, group["ops"])))
    lines = textwrap.wrap(ops, _LINE_CHARACTERS, max_lines=_MOST_OP_LINES, placeholder=" ...")
    title = group["name"] + f" x{group['siblings']}" * (group["siblings"] > 1)
    largest = max((n for each in step.bundle for n in each.outputs), key=lambda n: n.nbytes)
    return Caption(group["name"], group["template"], title, format_type(largest), tuple(lines))


def _details(flow: nx.DiGraph, step: Step) -> dict[str, Any]:
    inputs = dict.fromkeys(node for group in step.bundle for node in group.inputs)
    origins = (origin for group in step.bundle for origin in group.origins)
    return {
        # A program is one file, whose folders would fill the narrow column again for each op.
        "origins": dict.fromkeys(Origin(o.op, _FOLDERS.sub("", o.place)) for o in origins),
        "weights": [node for node in inputs if isinstance(node, Weight)],
        "stops": stops(flow, step),
        "is_returned": any(isinstance(reader, Result) for reader in flow.succ[step]),
        "fallback": step.node.call if isinstance(step, Fallback) else None,
        "chosen": step.config if isinstance(step, Generated) else None,
        "kernels": step.kernels if isinstance(step, Generated) else (),
    }


def _highlighted(source: str) -> Markup:
    """Names and punctuation go unmarked, which makes a large plan's page much smaller."""
    tokens = (
        (kind if any(kind in each for each in _COLOURED) else Token.Text, text)
        for kind, text in PythonLexer().get_tokens(source)
    )
    return Markup(pygments.format(tokens, HtmlFormatter(nowrap=True)))
