"""What a saved build has promised to every later release."""

import dataclasses
import json
import types
import typing

import pytest
import torch
from safetensors.torch import load_file

import fuser
from fuser.frontends.capture import Capture
from fuser.frontends.fallbacks import OpCall
from fuser.frontends.mil import torch_ops
from fuser.frontends.saved import schema
from fuser.ir import bounds, index, nodes
from fuser.ir.scalar import OPS
from fuser.passes.precision import Precision
from tests.saved import version1
from tests.saved.editing import VERSION_1, edited

PROMISED = json.loads(VERSION_1.with_name("version1.json").read_text())


def test_version_1_opens_and_gives_what_pytorch_gave(device):
    expected = load_file(VERSION_1.with_name("version1_expected.safetensors"), str(device))
    fast = fuser.load(VERSION_1, tune="off")
    for batch in (2, 3):
        args, kwargs = version1.call(batch, device)
        output = fast(*args, **kwargs)
        for name, value in version1.observed(output, fast.state["total"]).items():
            torch.testing.assert_close(value, expected[f"{name}{batch}"], rtol=1e-4, atol=1e-4)
        assert output.extras["tokens"] is args[1]
        assert (output.loss, output.extras["shown"][1:]) == (None, ["text", 2.5])


def test_the_fixture_has_every_kind_of_node(path):
    with edited(VERSION_1, path) as (_, computation):
        kinds = {node["kind"] for node in computation["nodes"]}
    assert kinds == {kind.__name__.lower() for kind in schema.Node.__subclasses__()}


def described(record):
    return {
        name: type_text(field.annotation) + ("" if field.is_required() else f" = {field.default!r}")
        for name, field in record.model_fields.items()
    }


def type_text(kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return type_text(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(type_text, arguments))
    if origin:
        return f"{origin.__name__}[{', '.join(map(type_text, arguments))}]"
    return "..." if kind is ... else getattr(kind, "__name__", repr(kind))


def records():
    found = (kind for kind in vars(schema).values() if isinstance(kind, type))
    kinds = [kind for kind in found if issubclass(kind, schema.Entry)]
    for kind in kinds:
        kind.model_rebuild(force=True)
    return {kind.__name__: described(kind) for kind in kinds}


def test_the_records_are_those_of_their_version():
    """A change here needs a new `VERSION`, and a reader that still opens the old files."""
    assert (schema.VERSION, records()) == (1, PROMISED["records"])


def test_the_ops_that_files_name_are_still_there():
    assert PROMISED["scalar_ops"].items() <= {name: op.arity for name, op in OPS.items()}.items()
    mil = (torch_ops.mil_argsort, torch_ops.mil_topk, torch_ops.mil_lstm)
    assert [str(op._schema) for op in mil] == PROMISED["mil_ops"]


SAVED = {
    nodes.Node: "shape dtype operands origin",
    nodes.Input: "name",
    nodes.Weight: "name strides aligned",
    nodes.Constant: "data",
    nodes.Fill: "value",
    nodes.Iota: "index",
    nodes.Map: "op",
    nodes.View: "index mask fill",
    nodes.Concat: "axis",
    nodes.Gather: "index clamp",
    nodes.Reduce: "op axes",
    nodes.Contract: "batch_rank depth_rank convolution",
    nodes.Opaque: "call position",
    nodes.Origin: "op place",
    nodes.TorchCall: "name reason run",
    index.Var: "name size",
    index.Div: "inner by",
    index.Mod: "inner by",
    bounds.Bound: "index limit upper",
    OpCall: "op arguments kept changed autocast layouts device",
    Capture: "graph weights rebuild result_strides writes hidden_inputs",
    Precision: "tf32_matmul tf32_conv fp16 fp8",
}
SET_ONLY_BY_PASSES = {nodes.Reduce: "partial carried covers", nodes.Contract: "tf32"}


@pytest.mark.parametrize("kind", SAVED, ids=lambda kind: kind.__name__)
def test_the_ir_has_no_field_that_a_saved_build_would_lose(kind):
    """Teach fuser/frontends/saved a new field, or say above that no frontend sets it."""
    inherited = SAVED[nodes.Node] if issubclass(kind, nodes.Node) else ""
    known = f"{inherited} {SAVED[kind]} {SET_ONLY_BY_PASSES.get(kind, '')}".split()
    assert {field.name for field in dataclasses.fields(kind)} == set(known)


def test_the_ir_has_no_node_that_a_saved_build_would_lose():
    assert set(nodes.Node.__subclasses__()) - set(SAVED) == {nodes.Attention}
