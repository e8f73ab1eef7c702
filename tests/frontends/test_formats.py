import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fuser


def folder_with(name):
    return lambda path: path.mkdir() or (path / name).write_text("{}")


def starting(head):
    return lambda path: path.write_bytes(head + bytes(64))


def cut_zip(path):
    torch.save({}, path)
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("write", "what", "remedy"),
    [
        (folder_with("config.json"), "Hugging Face model", "fuser.compile"),
        (folder_with("model_index.json"), "Hugging Face pipeline", "fuser.compile"),
        (folder_with("net.onnx"), "a folder", "net.onnx"),
        (folder_with("saved_model.pb"), "SavedModel", "tf2onnx"),
        (lambda path: torch.save({"w": torch.ones(1)}, path), "checkpoint", "fuser.compile"),
        (lambda path: path.write_bytes(pickle.dumps({})), "pickle", "fuser.compile"),
        (lambda path: save_file({"w": torch.ones(1)}, path), "weight file", "--weights"),
        (lambda path: np.savez(path.open("wb"), np.ones(1)), "NumPy", "--inputs"),
        (lambda path: path.write_bytes(gzip.compress(b"text")), "gzip", "Unpack"),
        (starting(b"GGUF\3\0\0\0"), "GGUF", "fuser.compile"),
        (starting(b"\x1c\0\0\0TFL3"), "TFLite", "tf2onnx"),
        (starting(b"version https://git-lfs.github.com/spec/v1"), "LFS pointer", "git lfs pull"),
        (cut_zip, "cut off", "Copy it again"),
    ],
)
def test_what_is_not_read_is_named_whatever_it_is_called(tmp_path, write, what, remedy):
    write(path := Path(tmp_path, "model.mlir"))
    with pytest.raises(fuser.FuserError) as raised:
        fuser.compile(path)
    assert what in raised.value.cause and remedy in raised.value.remedy
