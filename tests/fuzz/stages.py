"""Plans a graph without rendering kernels, and keeps the graph that each pass gives."""

import functools
import inspect
from types import SimpleNamespace
from unittest import mock

from fuser import passes
from fuser.ir.graph import Graph
from fuser.runtime import schedule

_graphs = []


def _kept(rewrite):
    def run(*args, **kwargs):
        _graphs.append((rewrite.__name__, rewrite(*args, **kwargs)))
        return _graphs[-1][1]

    return run


@functools.cache
def _passes_in(module):
    """Any function that returns a graph, so that a new pass is checked without being listed."""
    return {
        name: _kept(function)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__annotations__.get("return") in (Graph, "Graph")
    }


def plan_in_stages(graph, target, precision, frozen, choices):
    """The schedule, whose steps have no kernels, and `(pass, graph)` for each pass that ran."""
    unrendered = {"render": lambda *_: None}
    config = SimpleNamespace(library=None)
    _graphs.clear()
    with (
        mock.patch.dict(vars(passes), _passes_in(passes)),
        mock.patch.dict(vars(schedule), _passes_in(schedule) | unrendered),
    ):
        planned = schedule.make_schedule(
            graph, target, precision, frozen, choices, lambda *_: config
        )
    return planned, list(_graphs)
