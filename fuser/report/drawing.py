"""Lays a graph out down a page, in pixels.

Vertices keep their order, and share a row if neither reads the other. An edge that skips rows runs
down a lane at the side, one lane for all the edges of a vertex. So no wire crosses a box, and a
model with hundreds of layers and long shortcuts stays about as narrow as a small one.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import networkx as nx

_BOXES_IN_A_ROW = 2
_BOX_WIDTH, _GUTTER, _MARGIN = 264, 16, 16
# Between lanes, and between the level runs in the gap above a row.
_PITCH = 6
_LEAST_GAP = 24
# Past this, lanes move closer together.
_WIDEST_LANES = 150

Point = tuple[int, int]


@dataclass(frozen=True)
class Box:
    """A node's rectangle."""

    left: int
    top: int
    width: int
    height: int

    @property
    def outlet(self) -> Point:
        return self.left + self.width // 2, self.top + self.height

    def inlet(self, number: int, count: int) -> Point:
        """The last is in the middle of the top, so that a chain of boxes has a straight spine."""
        pitch = min(4 * _PITCH, self.width / 2 / count)
        return round(self.outlet[0] - pitch * (count - 1 - number)), self.top


@dataclass(frozen=True)
class Drawing:
    """A laid-out graph: its size, boxes and edges."""

    width: int
    height: int
    boxes: dict[Hashable, Box]
    # Each edge, as an SVG path.
    wires: dict[tuple[Hashable, Hashable], str]


def draw(graph: nx.DiGraph, height_of: Callable[..., int]) -> Drawing:
    """The graph's own order of vertices must be topological."""
    rows = _rows(graph)
    row_of = {vertex: number for number, row in enumerate(rows) for vertex in row}
    long = dict.fromkeys((a, b) for a, b in graph.edges if row_of[b] - row_of[a] > 1)
    lanes = _lanes([(a, row_of[a] + 1, row_of[b]) for a, b in long])
    lane_count = max(lanes.values(), default=-1) + 1
    lanes_width = min(_WIDEST_LANES, _PITCH * lane_count)
    rows_width = max(map(_width, rows), default=0)

    # In the gap above each row, every lane that is left or joined there has a level of its own.
    levels: dict[int, dict[Hashable, int]] = defaultdict(dict)
    for a, b in sorted(long, key=lambda edge: lanes[edge[0]]):
        levels[row_of[b]].setdefault(a, len(levels[row_of[b]]))
    for a in lanes:
        gap = levels[row_of[a] + 1]
        gap[a] = len(gap)

    boxes: dict[Hashable, Box] = {}
    tops, bottom = [], 0
    for number, row in enumerate(rows):
        tops.append(bottom + _LEAST_GAP + _PITCH * len(levels[number]))
        left = _MARGIN + lanes_width + _PITCH + (rows_width - _width(row)) // 2
        height = max(map(height_of, row))
        for place, vertex in enumerate(row):
            boxes[vertex] = Box(left + place * (_BOX_WIDTH + _GUTTER), tops[-1], _BOX_WIDTH, height)
        bottom = tops[-1] + height

    def level(vertex: Hashable, row: int) -> int:
        return tops[row] - _LEAST_GAP // 2 - _PITCH * (levels[row][vertex] + 1) + _PITCH // 2

    def approach(edge: tuple[Hashable, Hashable]) -> tuple[int, int]:
        """Inlets are taken from left to right in this order, so that few wires cross."""
        a, b = edge
        return (0, levels[row_of[b]][a]) if edge in long else (1, boxes[a].left)

    wires = {}
    for b in graph:
        edges = sorted(graph.in_edges(b), key=approach)
        for number, (a, _) in enumerate(edges):
            (x, y), (to_x, to_y) = boxes[a].outlet, boxes[b].inlet(number, len(edges))
            if (a, b) in long:
                lane = round(_MARGIN + lanes_width * (1 - lanes[a] / lane_count))
                out, back = level(a, row_of[a] + 1), level(a, row_of[b])
                wires[a, b] = f"M{x} {y}V{out}H{lane}V{back}H{to_x}V{to_y}"
            else:
                turn = (y + to_y) // 2
                wires[a, b] = f"M{x} {y}C{x} {turn} {to_x} {turn - _PITCH} {to_x} {to_y - _PITCH}"
                wires[a, b] += f"V{to_y}"
    width = 2 * _MARGIN + lanes_width + _PITCH + rows_width
    return Drawing(width, bottom + _LEAST_GAP, boxes, wires)


def _rows(graph: nx.DiGraph) -> list[list[Hashable]]:
    rows: list[list[Hashable]] = []
    for vertex in graph:
        is_full = not rows or len(rows[-1]) == _BOXES_IN_A_ROW
        if is_full or any(graph.has_edge(other, vertex) for other in rows[-1]):
            rows.append([])
        rows[-1].append(vertex)
    return rows


def _width(row: list[Hashable]) -> int:
    return len(row) * (_BOX_WIDTH + _GUTTER) - _GUTTER


def _lanes(spans: list[tuple[Hashable, int, int]]) -> dict[Hashable, int]:
    """A lane for each vertex, free over all its spans of gaps. The shortest get the innermost."""
    needed: dict[Hashable, int] = defaultdict(int)  # a bit for each gap
    for vertex, first, last in spans:
        needed[vertex] |= (2 << last) - (1 << first)
    taken: dict[int, int] = defaultdict(int)
    lanes = {}
    for vertex, gaps in sorted(needed.items(), key=lambda item: item[1].bit_count()):
        lanes[vertex] = next(lane for lane in itertools.count() if not taken[lane] & gaps)
        taken[lanes[vertex]] |= gaps
    return lanes
