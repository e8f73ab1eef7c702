import inspect
import sys

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from fuser.compat import triton as private
from fuser.runtime.interpreter import interpret


@triton.jit
def doubled(x):
    return x * 2


@triton.jit
def total(x_ptr, out_ptr):
    tl.store(out_ptr, doubled(tl.sum(tl.load(x_ptr + tl.arange(0, 16)))))


def test_a_kernel_runs_with_its_helpers_and_its_module_is_left_alone():
    x, out = torch.arange(16.0), torch.zeros(1)
    interpret(total, 1, [x, out], [None, None])
    assert out.item() == 240
    assert total.fn.__globals__["tl"] is triton.language


def test_triton_compiles_in_the_middle_of_an_interpreted_launch(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = triton.compiler.ASTSource(total, {"x_ptr": "*fp32", "out_ptr": "*fp32"})
    with private.launching(1, None):
        assert "tt.reduce" in triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ttir"]


def test_no_module_of_the_copy_is_visible_to_the_rest_of_the_process():
    copies = {id(module) for module in private._copies.values()}
    assert id(private.tl.core) in copies
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "triton":
            held = [module, *filter(inspect.ismodule, vars(module).values())]
            assert copies.isdisjoint(map(id, held)), name
