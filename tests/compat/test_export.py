import io
import json
import zipfile

import torch

from fuser.compat.export import deserialise, stored_dtype
from fuser.compat.pytorch import is_op, parameter_names


def test_a_program_is_deserialised_from_its_json_and_its_tensors():
    model, x = torch.nn.Linear(2, 3).half(), torch.ones(2).half()
    torch.export.save(torch.export.export(model, (x,)), buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as archive:
        program = json.loads(archive.read("archive/models/model.json"))
    exported = deserialise(program, dict(model.named_parameters()), {})
    assert torch.equal(exported.module()(x), model(x))
    number = program["graph_module"]["graph"]["tensor_values"]["input"]["dtype"]
    assert stored_dtype(number) == torch.float16


def test_only_a_registered_op_has_parameter_names():
    assert parameter_names(torch.ops.aten.neg.default) == ["self"]
    assert is_op(torch.ops.aten.neg.default) and not is_op(torch.ops.aten.neg)
