"""The `fuser` command: its flags and exit statuses. PyTorch is imported only to do the work."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from fuser.cli.request import BAD_INPUT, Request, notify
from fuser.errors import FuserError

app = typer.Typer(
    help="Compile ONNX, MLIR, Core ML MIL and exported PyTorch programs into fused Triton kernels.",
    epilog="Exit status: 0 done, 1 a check failed, 2 bad or unsupported input.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
)

File = Annotated[
    Path,
    typer.Argument(metavar="FILE", help="ONNX, MLIR or MIL text, a .mlmodelc, a .pt2 or a .fuser."),
]
Inputs = Annotated[
    Path | None,
    typer.Option(
        metavar="IN.npz", help="Arrays named after the arguments, or arr_0, arr_1, ...; or a .npy."
    ),
]
Weights = Annotated[
    str | None,
    typer.Option(
        metavar="PATH|random",
        help="A weight file, index or folder; or seeded values for absent weights.",
    ),
]
Entry = Annotated[str | None, typer.Option(metavar="NAME", help="The function to compile.")]
Partial = Annotated[
    bool, typer.Option("--partial", help="Read a cut-off file up to its last complete op.")
]
Precision = Annotated[
    Literal["tf32", "fp16", "fp8"] | None,
    typer.Option(help="Run fp32 products in TF32 or fp16; fp8 is fp16 with large matmuls in e4m3."),
]
Tune = Annotated[Literal["off", "quick", "full"], typer.Option(help="How far to search on a GPU.")]
Device = Annotated[
    Literal["cpu", "cuda"] | None, typer.Option(help="By default cuda, if there is a GPU.")
]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fuser {version('fuser')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    file: File,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option(metavar="OUT.npz", help="Where to write the results.")
    ] = None,
    device: Device = None,
    weights: Weights = None,
    entry: Entry = None,
    partial: Partial = False,
    precision: Precision = None,
    tune: Tune = "quick",
) -> None:
    """Run a program, and evaluate its own checks."""
    with _reporting_errors():
        from fuser.cli.running import run_programs

        request = Request(file, inputs, weights, entry, partial, precision, tune)
        status = run_programs(request, device, output)
    raise typer.Exit(status)


@app.command()
def explain(
    file: File,
    target: Annotated[
        str, typer.Option(metavar="T", help="sm80, sm89, sm90, sm100, gfx942 or gfx950.")
    ] = "sm90",
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="F", help="Write a page of the groups and their kernels.")
    ] = None,
    build: Annotated[
        bool, typer.Option("--build", help="Compile every kernel for the target.")
    ] = False,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each kernel's source there.")
    ] = None,
    inputs: Inputs = None,
    weights: Weights = None,
    entry: Entry = None,
    partial: Partial = False,
    precision: Precision = None,
    tune: Annotated[
        Literal["off", "quick", "full"],
        typer.Option(help="No effect: the plan is the untuned one."),
    ] = "off",
) -> None:
    """Show the kernels that a program becomes. It needs no GPU and no weights."""
    with _reporting_errors():
        from fuser.cli.explaining import explain_program

        request = Request(file, inputs, weights, entry, partial, precision, tune)
        explain_program(request, target, as_json=as_json, html=html, build=build, dump=dump)


@app.command()
def check(
    file: File,
    inputs: Inputs = None,
    device: Device = None,
    reproducer: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write one, if a group departs.")
    ] = None,
    weights: Weights = None,
    entry: Entry = None,
    partial: Partial = False,
    precision: Precision = None,
    tune: Tune = "quick",
) -> None:
    """Compare every group with a float64 reference, and name the first that departs."""
    with _reporting_errors():
        from fuser.cli.running import check_programs

        request = Request(file, inputs, weights, entry, partial, precision, tune)
        status = check_programs(request, device, reproducer)
    raise typer.Exit(status)


@app.command()
def bench(
    file: File,
    inputs: Inputs = None,
    device: Device = None,
    weights: Weights = None,
    entry: Entry = None,
    partial: Partial = False,
    precision: Precision = None,
    tune: Tune = "quick",
) -> None:
    """Time a call, and on a GPU each kernel in it."""
    with _reporting_errors():
        from fuser.cli.running import bench_program

        bench_program(Request(file, inputs, weights, entry, partial, precision, tune), device)


@app.command()
def build(
    file: File,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.fuser", help="Where to write it.")
    ],
    inputs: Inputs = None,
    device: Device = None,
    weights: Weights = None,
    entry: Entry = None,
    partial: Partial = False,
    precision: Precision = None,
    tune: Tune = "quick",
) -> None:
    """Compile and tune a program, and save it with its weights as one file."""
    with _reporting_errors():
        from fuser.cli.running import build_program

        request = Request(file, inputs, weights, entry, partial, precision, tune)
        build_program(request, device, output)


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Empty it.")] = False) -> None:
    """Show the cache of compiled kernels and tuning records."""
    with _reporting_errors():
        from rich.filesize import decimal

        from fuser.runtime.cache import Cache

        store = Cache()
        if clear:
            store.trim(0)
        sizes = [status.st_size for status in store.entries().values()]
        print(f"{store.folder}: {len(sizes)} entries, {decimal(sum(sizes))}")


@contextmanager
def _reporting_errors() -> Iterator[None]:
    """Every failure becomes a message and a status, never a traceback."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # the reader has gone, as after `| head`, and typer exits quietly
    except (FuserError, OSError) as error:
        notify(f"error: {error}")
        raise typer.Exit(BAD_INPUT) from None
    except Exception as error:
        notify(f"error: {type(error).__name__}: {error}")
        notify("this is a fault in fuser, or the machine ran out of something: please report it")
        raise typer.Exit(BAD_INPUT) from None
