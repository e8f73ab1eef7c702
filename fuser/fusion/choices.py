"""The fusions that are close calls. The tuner tries each the other way, on whole replays."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Choices:
    """Which of the optional fusions a plan uses."""

    # A norm or softmax runs in the epilogue of a small contraction whose tile spans its row.
    row_epilogues: bool = True
    # Any other norm is carried from one contraction to the next as row statistics.
    carried_norms: bool = False
    # Two small contractions share a kernel, and the value between them stays on the chip.
    chains: bool = False
    # An attention over few keys computes its own queries, which then never reach memory.
    own_queries: bool = False


USUAL = Choices()
