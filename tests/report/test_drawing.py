import itertools
import re

import networkx as nx
from hypothesis import given
from hypothesis import strategies as st

from fuser.report.drawing import draw

VERTICES = 14
PAIRS = list(itertools.combinations(range(VERTICES), 2))


def corners(path):
    """A curve stays between its ends, so its ends stand for it."""
    points = []
    for command, numbers in re.findall(r"([MHVC])([\d ]+)", path):
        *_, x, y = [None, *map(int, numbers.split())]
        match command:
            case "H":
                points.append((y, points[-1][1]))
            case "V":
                points.append((points[-1][0], y))
            case _:
                points.append((x, y))
    return points


def stretches(path):
    """The left, right, top and bottom of each."""
    for (x, y), (to_x, to_y) in itertools.pairwise(corners(path)):
        yield *sorted((x, to_x)), *sorted((y, to_y))


def enters(box, left, right, top, bottom):
    across = left < box.left + box.width and right > box.left
    return across and top < box.top + box.height and bottom > box.top


@given(st.sets(st.sampled_from(PAIRS), max_size=30))
def test_wires_join_their_boxes_cross_none_and_share_no_lane(edges):
    graph = nx.empty_graph(VERTICES, nx.DiGraph)
    graph.add_edges_from(edges)
    drawing = draw(graph, lambda vertex: 40 + 17 * (vertex % 3))
    boxes = drawing.boxes

    for a, b in itertools.combinations(boxes.values(), 2):
        assert not enters(a, b.left, b.left + b.width, b.top, b.top + b.height)
    assert drawing.wires.keys() == edges
    lanes = []
    for (a, b), path in drawing.wires.items():
        first, *middle, (x, y) = corners(path)
        assert first == boxes[a].outlet and y == boxes[b].top
        assert boxes[b].left < x < boxes[b].left + boxes[b].width
        assert all(0 < x < drawing.width and 0 < y < drawing.height for x, y in middle)
        assert not any(enters(box, *each) for box in boxes.values() for each in stretches(path))
        lanes += [(a, each) for each in list(stretches(path))[2:3]]
    for (a, (x, _, top, bottom)), (b, (other, _, above, below)) in itertools.combinations(lanes, 2):
        assert a == b or x != other or bottom < above or below < top
