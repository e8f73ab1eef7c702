"""A program's text, and places in it."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_LONGEST_QUOTE = 60


@dataclass(frozen=True)
class Source:
    """A program's text, with no byte-order mark and with plain newlines."""

    path: Path
    text: str

    def place(self, offset: int) -> str:
        """`file:line:column`, counting from 1."""
        line = bisect_right(self._line_starts, offset)
        return f"{self.path}:{line}:{offset - self._line_starts[line - 1] + 1}"

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]


def quoted(text: str) -> str:
    """For a message. What cannot be seen, or would steer a terminal, is written as its escape."""
    shown = (c if c.isprintable() else repr(c)[1:-1] for c in text[:_LONGEST_QUOTE])
    return f"`{''.join(shown)}`"
