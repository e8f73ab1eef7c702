"""MLIR's tokens, read on demand so that long constants are never split into them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fuser.errors import FuserError
from fuser.frontends.limits import DEEPEST_NESTING
from fuser.frontends.partial import CutOff
from fuser.frontends.source import Source, quoted

SPACE = r"(?:\s++|//[^\n]*+)*+"
STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
NAME = r"(?:[\w$.]++|-(?!>))++"
_TOKEN = re.compile(
    rf"""{SPACE}(?:
        (?P<value>%{NAME}(?:\#\d{{1,9}})?)
      | (?P<word>[A-Za-z_][\w$.]*+)
      | (?P<number>[-+]?(?:0x[0-9A-Fa-f]++|\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?))
      | (?P<string>{STRING})
      | (?P<symbol>@(?:{NAME}|{STRING}))
      | (?P<bang>![\w$.]++)
      | (?P<hash>\#[\w$.]++)
      | (?P<label>\^{NAME})
      | (?P<unfinished>"[^\n]*+\s*+\Z|@"[^\n]*+\s*+\Z)
      | (?P<mark>->|::|\{{-\#|\#-\}}|.)
      | (?P<end>\Z))""",
    re.VERBOSE | re.ASCII,
)
_BRACKET = re.compile(rf"{STRING}|//[^\n]*+|->|>=(?=\s*-?\d)|[<>()\[\]{{}}]")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_REST_OF_A_TOKEN = re.compile(r"[-#]?\s*+\Z")


class Scanner:
    """The tokeniser. The current token is `token`, at `start`; punctuation is its own `kind`."""

    def __init__(self, source: Source) -> None:
        self.source, self.text = source, source.text
        self.kind = self.token = ""
        self.start = self.end = self.previous_end = self.depth = 0
        self.advance()

    def advance(self) -> str:
        """Moves to the next token, and returns the one left behind."""
        passed, self.previous_end = self.token, self.end
        match = _TOKEN.match(self.text, self.end)
        assert match and match.lastgroup
        kind = match.lastgroup
        self.token = match[kind]
        self.kind = self.token if kind == "mark" else kind
        self.start, self.end = match.span(kind)
        return passed

    def move_to(self, offset: int) -> None:
        self.end = offset
        self.advance()

    def accept(self, token: str) -> bool:
        if self.token != token:
            return False
        self.advance()
        return True

    def expect(self, kind: str, described: str = "") -> str:
        if self.kind != kind:
            raise self.unexpected(described or f"`{kind}`")
        return self.advance()

    def separated(self, closer: str) -> Iterator[None]:
        """Stops at each of the comma-separated things before `closer`, then passes it."""
        with self.nested():
            if self.kind != closer:
                yield
                while self.accept(","):
                    yield
        self.expect(closer, f"`,` or `{closer}`")

    def skip_brackets(self) -> None:
        """Passes the current opening bracket, and everything up to its partner."""
        depth = 0
        for match in _BRACKET.finditer(self.text, self.start):
            depth += (match[0] in "<([{") - (match[0] in ">)]}")
            if depth > DEEPEST_NESTING:
                raise self._too_deep()
            if not depth:
                return self.move_to(match.end())
        raise self.unclosed(self.start)

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self.depth >= DEEPEST_NESTING:
            raise self._too_deep()
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def unexpected(self, wanted: str) -> FuserError:
        if self.depth and _REST_OF_A_TOKEN.match(self.text, self.end) and self.kind != "}":
            return self.cut_off()
        if self.kind in ("end", "unfinished"):
            return self.cut_off()
        return self.error(f"syntax error: expected {wanted}, but found {quoted(self.token)}")

    def unclosed(self, offset: int) -> FuserError:
        """For a bracket at `offset` that has no partner."""
        if self.text.rstrip().endswith("\n}"):
            return self.error("syntax error: this bracket is never closed", offset)
        return self.cut_off()

    def cut_off(self) -> CutOff:
        return CutOff(self.source)

    def error(self, cause: str, offset: int | None = None) -> FuserError:
        return FuserError(cause, place=self.source.place(self.start if offset is None else offset))

    def _too_deep(self) -> FuserError:
        return self.error(f"brackets and regions nest deeper than the limit of {DEEPEST_NESTING}")


def unquote(token: str) -> str:
    """The text of a string literal. A name without quotes is returned as it is."""
    if not token.startswith('"'):
        return token
    if "\\" not in token:
        return token[1:-1]
    return _ESCAPE.sub(_unescape, token[1:-1].encode()).decode(errors="replace")


def _unescape(match: re.Match[bytes]) -> bytes:
    if len(match[1]) == 2:
        return bytes.fromhex(match[1].decode())
    return {b"n": b"\n", b"t": b"\t"}.get(match[1], match[1])
