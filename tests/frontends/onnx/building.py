"""Small ONNX models, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

import fuser

RUNTIME = "com.microsoft"


def randn(*shape):
    return torch.randn(shape).numpy()


def declared(name, array, open_axes=()):
    shape = [f"n{axis}" if axis in open_axes else n for axis, n in enumerate(array.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def model_of(nodes, inputs, weights=None, results="y", opset=21, open_axes=(), **fields):
    graph = helper.make_graph(
        nodes,
        "graph",
        [declared(name, array, open_axes) for name, array in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in results.split()],
        [
            value
            if isinstance(value, onnx.TensorProto)
            else numpy_helper.from_array(np.asarray(value), name)
            for name, value in (weights or {}).items()
        ],
    )
    opsets = [helper.make_opsetid(*each) for each in (("", opset), (RUNTIME, 1), ("local", 1))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, **fields)


def parsed(text, opset=21):
    """A model in ONNX's own text syntax."""
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>{text}'
    )


def agrees(model, path, *calls):
    """Runs generated kernels on each list of arrays, and returns the compiled model."""
    onnx.save(model, path)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, fast = onnxruntime.InferenceSession(path, options), fuser.compile(path)
    for arrays in calls:
        names = [each.name for each in session.get_inputs()]
        expected = session.run(None, dict(zip(names, arrays, strict=True)))
        results = fast(*arrays)
        results = list(results) if isinstance(results, tuple) else [results]
        most = 2e-3 if results[0].dtype == torch.float16 else 1e-4
        torch.testing.assert_close(results, list(map(torch.tensor, expected)), rtol=most, atol=most)
    return fast
