"""Renders `templates/pages/` into pages that need no other file, and in which names stay text."""

from typing import Any

from rich.filesize import decimal

from fuser.codegen.stage import ENVIRONMENT
from fuser.ir.printer import format_type

_PAGES = ENVIRONMENT.overlay(autoescape=True, lstrip_blocks=True)
_PAGES.filters = _PAGES.filters | {
    "bytes": decimal,
    "count": "{:,}".format,
    "flops": lambda count: decimal(count).replace("bytes", "B").replace("B", "FLOP"),
    "type": format_type,
}


def render_page(template: str, **context: Any) -> str:
    """The text is ASCII, so it can be saved in any encoding, whatever the names in it."""
    page = _PAGES.get_template(f"pages/{template}.html.jinja").render(context)
    return page.encode("ascii", "xmlcharrefreplace").decode()
