"""Checks a `.pt2`'s program, as JSON, against a list of what is known to be harmless.

PyTorch writes its names into Python source, evaluates its sizes and guards, looks up its ops by
name, and imports the modules that its call structures name.
"""

import ast
import json
import re
from typing import Any

import torch

from fuser.compat.pytorch import is_op, parameter_names
from fuser.errors import FuserError
from fuser.frontends.limits import BARRED_OPS
from fuser.frontends.source import quoted

# Text that cannot end a string literal, make a call or name one of Python's own attributes.
_PLAIN = re.compile(r"(?!.*(?:^|\.)__\w*__(?:\.|$))[\w .,:;=+*/<>\[\]@#-]*")
_NAME = re.compile(r"(?!__\w*__$)(?:[^\W\d]\w*)?")
_OP = re.compile(r"torch\.ops\.(?:aten|prims|quantized_decomposed)\.\w+\.\w+")
_OTHER_OP = re.compile(
    r"torch\.ops\.higher_order\.(?:cond|while_loop|map_impl|scan|associative_scan|flex_attention"
    r"|invoke_subgraph|out_dtype|wrap_with_autocast|wrap_with_set_grad_enabled)"
    r"|_operator\.(?:add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|[lr]shift|eq|ne|[lg][te]"
    r"|and_|or_|not_|getitem)"
    r"|math\.(?:trunc|floor|ceil)|torch\._?sym_\w+"
)
_SIZE_FUNCTION = re.compile(
    r"Symbol|Integer|Float|Rational|Add|Mul|Pow|Abs|Max|Min|Mod|floor|ceiling|And|Or|Not|Piecewise"
    r"|ExprCondPair|Eq|Ne|[LG][te]|Equality|Unequality|(?:Strict)?(?:Less|Greater)Than"
    r"|(?:Floor|Ceil|Clean|IntTrue|FloatTrue)Div|(?:Floor|Ceil|Trunc|Round)ToInt|(?:Trunc)?ToFloat"
    r"|PythonMod|ModularIndexing|PowByNatural|FloatPow|RoundDecimal|[LR]Shift|Where|Identity"
    r"|IsNonOverlappingAndDenseIndicator|OpaqueUnaryFn_\w+"
)
_GUARD_FUNCTION = re.compile(
    r"abs|min|max|round|int|float|math\.[a-z]\w*|torch\._?sym_\w+|.*\.(?:size|stride|storage_offset)"
)
_ARITHMETIC = (
    *(
        ast.Expression,
        ast.Load,
        ast.Name,
        ast.Tuple,
        ast.IfExp,
        ast.Compare,
        ast.cmpop,
    ),
    *(ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop, ast.BoolOp, ast.boolop),
)


def unsafe(what: str) -> FuserError:
    return FuserError(
        f"this .pt2 holds {what}, and fuser runs no code from a file",
        remedy="If you trust it, pass torch.export.load(path) to fuser.compile.",
    )


def checked_program(value: Any, key: str = "") -> Any:
    """`value`, the field `key`, with its devices set to the CPU and its debugging data dropped."""
    if key == "metadata":
        return {name: text for name, text in value.items() if name == "nn_module_stack"}
    if key in ("device", "as_device"):
        return {"type": "cpu"}
    if key == "nodes":
        return list(map(_checked_node, value))
    if isinstance(value, dict):
        # The keys of these are the model's own names, not fields.
        is_map = key.endswith(("_values", "_constraints", "_to_argument", "_namedtuple_fields"))
        return {
            _matching(_PLAIN, name): checked_program(item, "" if is_map else name)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [checked_program(item, key) for item in value]
    if not isinstance(value, str):
        return value
    match key:
        case "target" | "as_operator":
            return _checked_op(value)
        case "expr_str":
            return _checked_expression(value, _SIZE_FUNCTION, _NAME)
        case "guards_code":
            return _checked_expression(value, _GUARD_FUNCTION, _PLAIN)
        case "in_spec" | "out_spec":
            protocol, structure = json.loads(value)
            return json.dumps([protocol, _plain_structure(structure)])
        case "name" | "as_name" | "forward_arg_names" | "user_input_name":
            return _matching(_NAME, value)
    return _matching(_PLAIN, value)


def _matching(pattern: re.Pattern[str], text: str) -> str:
    if not pattern.fullmatch(text):
        raise unsafe(f"the text {quoted(text)} where a name belongs")
    return text


def _checked_node(node: dict[str, Any]) -> dict[str, Any]:
    """A string that is an op's argument, such as an assertion's message, may be anything."""

    def checked_input(given: dict[str, Any]) -> dict[str, Any]:
        is_text = list(given["arg"]) == ["as_string"] and isinstance(given["arg"]["as_string"], str)
        if not is_text:
            return checked_program(given)
        return checked_program(given | {"arg": None}) | {"arg": given["arg"]}

    inputs = list(map(checked_input, node["inputs"]))
    return checked_program(node | {"inputs": []}) | {"inputs": inputs}


def _checked_op(name: str) -> str:
    if _OP.fullmatch(name) and not BARRED_OPS.match(name.removeprefix("torch.ops.")):
        op: Any = torch
        for part in name.split(".")[1:]:
            op = getattr(op, part, None)
        if is_op(op) and "filename" not in parameter_names(op):
            return name
    elif _OTHER_OP.fullmatch(name):
        return name
    raise unsafe(f"a call of {quoted(name)}")


def _checked_expression(text: str, functions: re.Pattern[str], strings: re.Pattern[str]) -> str:
    """Arithmetic, and calls of `functions`. A guard may also index into the call's arguments."""
    tree, is_guard = ast.parse(text, mode="eval"), functions is _GUARD_FUNCTION
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=function):
                is_harmless = functions.fullmatch(ast.unparse(function)) is not None
            case ast.Constant(value=str() as string):
                # SymPy evaluates strings again, so one must be a single name or number.
                is_harmless = bool(strings.fullmatch(string) or re.fullmatch(r"[\d.e+-]+", string))
            case ast.Constant(value=value):
                is_harmless = isinstance(value, int | float | None)
            case ast.Attribute(attr=name):
                is_harmless = is_guard and not name.startswith("__")
            case ast.keyword(value=value):  # `max(..., key=f)` would call f
                is_harmless = isinstance(value, ast.Constant)
            case _:
                is_harmless = isinstance(node, _ARITHMETIC + (ast.Subscript,) * is_guard)
        if not is_harmless:
            raise unsafe(f"the expression {quoted(text)}")
    return ast.unparse(tree)


def _plain_structure(node: dict[str, Any]) -> dict[str, Any]:
    """A call structure with a tuple in place of each container but lists and dicts of names."""
    children = list(map(_plain_structure, node["children_spec"]))
    if node["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    if node["type"] in ("builtins.dict", "collections.OrderedDict"):
        keys = json.loads(node["context"])
        if all(type(key) is int or (isinstance(key, str) and _NAME.fullmatch(key)) for key in keys):
            return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    kind = "builtins.list" if node["type"] == "builtins.list" else "builtins.tuple"
    return {"type": kind, "context": "null", "children_spec": children}
