"""A `Program` for each function of a MIL file."""

from collections.abc import Sequence
from pathlib import Path

from fuser.errors import FuserError
from fuser.frontends.limits import MALFORMED
from fuser.frontends.mil.constants import DTYPES, Constants, WeightFiles
from fuser.frontends.mil.importer import Importer, faults
from fuser.frontends.mil.syntax import Function, is_shape_of, parse
from fuser.frontends.partial import CutOff, computed
from fuser.frontends.program import Argument, Program
from fuser.frontends.source import Source
from fuser.frontends.trace import Trace
from fuser.ir.index import Shape
from fuser.ir.nodes import Input, Node

_OPSETS = ("ios15", "ios16", "ios17", "ios18")


def read_mil(source: Source, weights: Path | None, *, partial: bool = False) -> list[Program]:
    functions, cut = parse(source, partial=partial)
    if not functions:
        raise FuserError("the file has no function", place=source.place(0))
    files = WeightFiles(source.path.parent, weights)
    return [_program(function, source, files, cut) for function in functions]


def _program(function: Function, source: Source, files: WeightFiles, cut: CutOff | None) -> Program:
    place = source.place(function.offset)
    unsupported = {} if function.opset in _OPSETS else {f"the opset {function.opset}": place}
    arguments, defaults = [], _default_shapes(function, place)
    for name, declared in function.parameters:
        # A state is an argument that the program may write to.
        type = declared.parameters[0] if declared.kind == "state" else declared
        if type.kind == "tensor" and type.element in DTYPES:
            default = defaults.get(name) if None in type.sizes else None
            if default is not None and not is_shape_of(type, default):
                raise FuserError(f"the default shape of {name} does not fit {type}", place=place)
            arguments.append(Argument(name, type.sizes, DTYPES[type.element], place, default))
        else:
            unsupported[f"an argument of type {declared}"] = place
    if len(dict(function.parameters)) != len(function.parameters):
        raise FuserError("two arguments have one name", place=place)
    for statement in function.statements:
        for what in faults(statement):
            unsupported.setdefault(what, source.place(statement.offset))

    def lower(trace: Trace, inputs: Sequence[Input]) -> list[Node]:
        importer = Importer(source, Constants(trace, files))
        importer.run(function, inputs)
        if cut and not function.outputs:
            unused = [x for name, x in importer.values.items() if name not in importer.used]
            return computed([x for x in unused if isinstance(x, Node) and x not in inputs])
        for name in function.outputs:
            if not isinstance(importer.values.get(name), Node):
                raise FuserError(f"the result {name} is no tensor of the function", place=place)
        return [importer.values[name] for name in function.outputs]

    return Program(
        path=source.path,
        entry=function.name,
        arguments=tuple(arguments),
        lower=lower,
        result_names=tuple(map(str, function.outputs)),
        unsupported=unsupported,
        notices=(cut.notice,) if cut else (),
        weight_files=lambda: files.named_by(function),
    )


def _default_shapes(function: Function, place: str) -> dict[str, Shape]:
    """The shapes that a function with flexible arguments suggests for them.

    Where nobody chose a default it is the least of a range, often too small to run, so the
    top of the range is used.
    """
    information = function.attributes.get("FlexibleShapeInformation")
    try:
        sections = dict(information.value) if information else {}
        shapes = {key: list(map(int, sizes)) for key, sizes in sections.get('"DefaultShapes"', [])}
        for key, ranges in sections.get('"RangeDims"', []):
            least, most = ([int(ends[side]) for ends in ranges] for side in (0, 1))
            if shapes.get(key, least) == least:
                shapes[key] = list(map(max, least, most))  # an open range ends at -1
        return {key.strip('"'): tuple(sizes) for key, sizes in shapes.items()}
    except MALFORMED:
        raise FuserError("its FlexibleShapeInformation is malformed", place=place) from None
