"""Follows a model from one state to the next, and captures it in one that holds still."""

from collections.abc import Callable, Hashable, Set
from typing import Any

from fuser.api.watch import Watch
from fuser.errors import FuserError
from fuser.frontends.capture import Capture
from fuser.ir.printer import format_graph

_MOST_CAPTURES = 5


class States:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._watch: Watch | None = None
        # For the state that tracing left the model in, the state that it found.
        self._traced: dict[Hashable, Hashable] = {}

    def present(self) -> Watch:
        if not (self._watch and self._watch.holds()):
            self._watch = watch = Watch(self._model)
            watch.description = self._traced.get(watch.description, watch.description)
        return self._watch

    def captured(
        self, capture_in: Callable[[Watch], Capture], discard: Callable[[Watch], None]
    ) -> tuple[Watch, Capture]:
        """It starts again if the model changes meanwhile, as another thread may make it."""
        previous: tuple[Capture, Watch] | None = None
        for _ in range(_MOST_CAPTURES):
            before = self.present()
            capture = capture_in(before)
            if before.holds():
                return before, capture
            if previous and _same(capture, previous[0]):
                watch, found = self.present(), previous[1]
                if (watch.paths, watch.addresses) == (found.paths, found.addresses):
                    # Tracing has run the model's Python, which keeps a log. That is no new state.
                    self._traced[watch.description] = found.description
                    watch.description = found.description
                return watch, capture
            previous = capture, before
            discard(before)
        raise FuserError(
            "what the model computes changes each time that it is traced",
            remedy="Keep a count of its calls in a buffer. If another thread keeps changing the "
            "model, let a first call finish before it does.",
        )

    def forget_all_but(self, descriptions: Set[Hashable]) -> None:
        self._traced = {k: found for k, found in self._traced.items() if found in descriptions}


def _same(a: Capture, b: Capture) -> bool:
    weights = [list(map(id, each.weights.values())) for each in (a, b)]
    return format_graph(a.graph) == format_graph(b.graph) and weights[0] == weights[1]
