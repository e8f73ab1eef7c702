from typer.testing import CliRunner

from perf.__main__ import app


def perf(*arguments):
    """`python -m perf`, in this process."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
