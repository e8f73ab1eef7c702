"""No output replaces an input."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fuser import FuserError, check, compile
from tests.cli.test_commands import fuser
from tests.frontends.weights.test_weights import EXTERNAL, WEIGHTED, irpa, raw

MIL = """program(1.3) { func main<ios18>(tensor<fp32, [2]> x) {
  tensor<fp32, [2]> w = const()[val = tensor<fp32, [2]>(BLOBFILE(
      path = string("@model_path/weights/weight.bin"), offset = uint64(64)))];
  tensor<fp32, [2]> y = add(x = x, y = w);
} -> (y); }"""
WRITERS = [("run", "--output"), ("explain", "--html"), ("build", "-o")]


@pytest.fixture(autouse=True)
def files(scratch):
    for folder in ("m.mlmodelc/weights", "loose/weights", "shards"):
        Path(folder).mkdir(parents=True)
    for folder in ("m.mlmodelc", "loose"):
        Path(folder, "model.mil").write_text(MIL)
        Path(folder, "weights/weight.bin").write_text("weights")
    Path("m.mlmodelc/metadata.json").write_text("{}")
    Path("m.mlir").write_text(WEIGHTED)
    for name in ("m.safetensors", "shards/1.safetensors"):
        save_file({"w": torch.ones(2)}, name)
    Path("shards/index").write_text(json.dumps({"weight_map": {"w": "1.safetensors"}}))
    Path("side.bin").write_bytes(raw([1.0, 2.0]))
    Path("w.irpa").write_bytes(irpa([("w", EXTERNAL, ("side.bin", 0, 8), b"")]))
    np.save("x.npy", np.ones((1, 2), np.float32))


def refuses(victim, *arguments):
    before = Path(victim).read_bytes()
    assert "would replace the input" in fuser(*arguments, status=2).stderr
    assert Path(victim).read_bytes() == before


@pytest.mark.parametrize(("command", "flag"), WRITERS)
@pytest.mark.parametrize(
    ("victim", "arguments"),
    [
        ("m.mlir", "m.mlir --inputs x.npy"),
        ("x.npy", "m.mlir --inputs x.npy"),
        ("m.safetensors", "m.mlir --inputs x.npy"),
        ("shards/index", "m.mlir --inputs x.npy --weights shards/index"),
        ("shards/1.safetensors", "m.mlir --inputs x.npy --weights shards/index"),
        ("shards/1.safetensors", "m.mlir --inputs x.npy --weights shards"),
        ("side.bin", "m.mlir --inputs x.npy --weights w.irpa"),
        ("m.mlmodelc/model.mil", "m.mlmodelc"),
        ("m.mlmodelc/metadata.json", "m.mlmodelc"),
        ("loose/weights/weight.bin", "loose/model.mil"),
    ],
)
def test_each_input_is_kept(command, flag, victim, arguments):
    refuses(victim, command, *arguments.split(), flag, victim)


@pytest.mark.parametrize(("command", "flag"), WRITERS)
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_through_a_link(command, flag, link):
    link("m.mlir", "other")
    refuses("m.mlir", command, "m.mlir", "--inputs", "x.npy", flag, "other")


def test_by_the_files_written_into_a_folder():
    fuser("explain", "m.mlir", "--inputs", "x.npy", "--dump", "out")
    (kernel,) = Path("out").iterdir()
    for name, command, flag in [
        (kernel, "explain", "--dump"),
        ("out/run.py", "check", "--reproducer"),
    ]:
        Path(name).write_text(WEIGHTED)
        refuses(name, command, name, "--inputs", "x.npy", flag, "out")


def test_a_build_may_be_replaced_only_by_a_build():
    fuser("build", "m.mlir", "--inputs", "x.npy", "-o", "m.fuser")
    fuser("build", "m.fuser", "-o", "m.fuser")
    for command, flag in WRITERS[:2]:
        refuses("m.fuser", command, "m.fuser", flag, "m.fuser")


def test_in_python_too():
    x = torch.ones(1, 2)
    for victim in ("m.mlir", "m.safetensors"):
        with pytest.raises(FuserError, match="would replace the input"):
            compile("m.mlir", (x,)).save(victim)
    Path("run.py").write_text(WEIGHTED)
    with pytest.raises(FuserError, match="would replace the input"):
        check("run.py", (x,), reproducer=".")
