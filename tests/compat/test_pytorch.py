"""Each private name of PyTorch that tracing and guards use does what they rely on."""

import sys
import threading

import pytest
import torch
from torch import nn

from fuser.compat import pytorch

aten = torch.ops.aten


class Listing(pytorch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


def test_below_autograd_a_composite_op_arrives_whole():
    x = torch.ones(2, 2)
    with pytorch.below_autograd(), Listing() as mode:
        nn.functional.linear(x, x)
        with pytorch.without_modes():
            x.neg()
    assert mode.ops == [aten.linear.default] and isinstance(mode.ops[0], pytorch.OpOverload)
    assert pytorch.composite_of(aten.linear.default) and not pytorch.composite_of(aten.mm.default)
    assert aten.silu.default in pytorch.decomposition_table


def test_modes_and_switches():
    assert not (pytorch.is_any_autocast_enabled() or pytorch.function_mode_count())
    with torch.autocast("cpu"), torch.device("meta"):
        assert pytorch.is_any_autocast_enabled() and pytorch.function_mode_count() == 1
        assert list(map(type, pytorch.function_modes())) == [pytorch.DeviceContext]
        with pytorch.without_function_modes():
            assert torch.empty(0).is_cpu
            with pytorch.with_function_modes():
                assert torch.empty(0).is_meta
    assert pytorch.has_kernel("aten::mm", "AutocastCPU") and pytorch.has_any_kernel("aten::mm")
    assert pytorch.fp32_precision("cuda", "matmul") == torch.backends.cuda.matmul.fp32_precision
    with pytorch.compiling():
        assert torch.compiler.is_compiling() and torch.compiler.is_exporting()
    assert not torch.compiler.is_compiling()


def test_guards():
    table, x = {}, torch.ones(2)
    version = pytorch.dict_version(table)
    is_unwritten = pytorch.version_guard([{} for _ in range(99)] + [table])
    assert is_unwritten()
    table["key"] = 1
    assert not is_unwritten()
    guard = pytorch.TensorGuards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    assert pytorch.dict_version(table) != version and guard.check(x) and not guard.check(x.half())
    assert "_default_pg" in pytorch.process_groups()


def test_modules():
    codes = []
    with nn.modules.module.register_module_forward_pre_hook(
        lambda *_: codes.append(sys._getframe(2).f_code)
    ):
        assert pytorch.has_global_hooks()
        nn.Identity()(0)
    assert codes == [pytorch.MODULE_CALL] and not pytorch.has_global_hooks()


def test_tensors():
    x, seen = torch.ones(2), []
    assert pytorch.shares_storage(x, x[1:]) and pytorch.storage_id(x) == pytorch.storage_id(x[1:])
    kinds = torch.Tensor, nn.Parameter, type("Subclass", (torch.Tensor,), {}), pytorch.FakeTensor
    assert list(map(pytorch.overrides_ops, kinds)) == [False, False, True, True]
    torch.vmap(lambda row: seen.append(pytorch.is_functorch_wrapper(row)) or row)(x)
    assert seen == [True] and pytorch.pytree.tree_leaves({"x": [x]}) == [x]


def test_symbols():
    mode = pytorch.new_fake_mode()
    (rows, columns), strides = pytorch.symbolic_layout(mode, torch.ones(5, 3), {0})
    assert pytorch.expression_of(rows).is_Symbol and (columns, strides) == (3, (3, 1))
    with mode, pytorch.enable_python_dispatcher():
        assert pytorch.is_faking() and pytorch.tensor_of_symbols([rows]).shape == (1,)
        with pytest.raises(Exception) as caught:
            bool(torch.empty(()))
    assert pytorch.is_data_dependent(caught.value) and not pytorch.is_faking()
    with pytorch.symbols_as_numbers(lambda frame: frame.f_globals is globals()):
        is_int, text = isinstance(rows, int), str(rows)
    assert (is_int, text, isinstance(rows, int)) == (True, "5", False)


def test_fake_results_and_views():
    mode, storage = pytorch.FakeTensorMode(), torch.UntypedStorage(0, device="meta")
    view = pytorch.fake_view(mode, torch.ones(1).half(), storage, 3, [2], [4])
    assert (view.storage_offset(), view.stride(), view.dtype) == (3, (4,), torch.half)
    with pytorch.fake_results_through(lambda y, op, *_: view if op is aten.neg.default else y):
        assert view.neg() is view


def test_a_patch_is_of_one_thread():
    owner, seen = type("Owner", (), {"get": staticmethod(lambda: "usual")}), []
    with pytorch.patched_in_this_thread(owner, "get", lambda: "new"):
        (thread := threading.Thread(target=lambda: seen.append(owner.get()))).start()
        thread.join()
        assert [*seen, owner.get()] == ["usual", "new"]
