"""The `onnx` package's own node tests. `python -m tests.frontends.onnx.node_tests` counts them."""

import collections
import functools
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import fuser
from fuser.ir.reference import evaluate

# Ops for training, random ops, and those whose result's shape depends on values.
LEFT_OUT = re.compile(
    r"test_(adagrad|adam|(nesterov_)?momentum|training_|bernoulli|.*_training_mode"
    r"|compress|nonzero|unique|nonmaxsuppression|image_decoder|tfidf)"
)
# The positions of inputs that are only shapes, axes or counts, and so are bound as constants.
STATIC = {
    **dict.fromkeys(["Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split", "TopK"], (1,)),
    **dict.fromkeys(["CumSum", "CumProd", "OneHot", "Trilu", "AffineGrid", "CenterCropPad"], (1,)),
    **dict.fromkeys(["ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"], (0,)),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], (4,)),
    "Pad": (1, 3),
    "Slice": (1, 2, 3, 4),
    "Resize": (1, 2, 3),
    "Range": (0, 1, 2),
    "Unpack": (1,),
}


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        every = {case.name: case for case in load_model_tests(kind="node")}
    return {name: case for name, case in every.items() if is_in_scope(case)}


def is_in_scope(case):
    graph = case.model.graph
    types = [value.type for value in (*graph.input, *graph.output)]
    ops = [node.op_type for node in graph.node]
    return not (
        LEFT_OUT.match(case.name)
        or any(node.domain == "ai.onnx.ml" for node in graph.node)
        or any(
            re.match("Optional|.*Sequence$|Sequence", op) and op != "ReverseSequence" for op in ops
        )
        or any(t.tensor_type.elem_type in (0, onnx.TensorProto.STRING) for t in types)
    )


def static_inputs(case):
    """An expanded test binds the inputs that the test of the op itself does."""
    node = cases().get(case.name.partition("_expanded")[0], case).model.graph.node[0]
    positions = (1,) if node.op_type.startswith("Reduce") else STATIC.get(node.op_type, ())
    return {name for position, name in enumerate(node.input) if position in positions}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value)


def as_tensor(value):
    array = as_array(value)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.copy())


def by_reference(program, inputs):
    capture = program.capture(inputs)
    return evaluate(capture.graph, inputs, capture.weights)


def by_kernels(program, inputs, device="cpu"):
    fast = fuser.compile(program.with_checks(), tune="off").to(device)
    return [result.cpu() for result in fast(*(x.to(device) for x in inputs)).results]


def bound(case):
    """Its model with the static inputs as initializers, its other inputs, and its results."""
    ((values, expected),) = case.data_sets
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    named = dict(zip((each.name for each in model.graph.input), values, strict=True))
    for name in sorted(static_inputs(case) & named.keys()):
        model.graph.initializer.append(numpy_helper.from_array(as_array(named.pop(name)), name))
    return model, named.values(), expected


def check(case, path, run=by_reference):
    """Raises `FuserError` if it is refused, and `AssertionError` if a result is wrong."""
    model, inputs, expected = bound(case)
    onnx.save(model, path)
    results = run(fuser.read(path), list(map(as_tensor, inputs)))
    for result, wanted in zip(results, map(as_tensor, expected), strict=True):
        # The expected values are rounded after each NumPy step, and ours only once.
        rounding = 2 * torch.finfo(wanted.dtype).eps if wanted.is_floating_point() else 0
        rtol, atol = (max(case.rtol, rounding), max(case.atol, rounding)) if rounding else (0, 0)
        torch.testing.assert_close(result, wanted, rtol=rtol, atol=atol, equal_nan=True)


def verdicts(path, pattern="", run=by_reference):
    """The names of the tests, with their messages, under "passed", "refused" and "wrong"."""
    found = collections.defaultdict(dict)
    for name in filter(re.compile(pattern).search, cases()):
        try:
            check(cases()[name], path, run)
            found["passed"][name] = ""
        except fuser.FuserError as error:
            found["refused"][name] = error.cause
        except Exception as error:
            found["wrong"][name] = f"{type(error).__name__}: {error}"
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = verdicts(Path(folder, "model"), *sys.argv[1:])
    for name, message in (found["refused"] | found["wrong"]).items():
        print("wrong" if name in found["wrong"] else "refused", name, " ".join(message.split()))
    print({verdict: len(names) for verdict, names in found.items()})
