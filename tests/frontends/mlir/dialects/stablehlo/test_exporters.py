"""What today's JAX and torch-xla write."""

import numpy as np
import pytest
import torch

import fuser
from fuser.errors import FuserError

X = torch.tensor([[3.0, -1, 4, 1, -5], [9, 2, -6, 5, 3]])
T = "tensor<2x5xf32>"
WIDE = np.array([0, 1, 7, 2**32 + 5, 2**63 - 1, 2**63, 2**63 + 9, 2**64 - 1], np.uint64)


def module(tmp_path, top, body, results=T):
    (path := tmp_path / "m.mlir").write_text(
        f"module {{ {top}\nfunc.func @main(%x: {T}) -> ({results}) {{\n{body}\n}} }}"
    )
    return fuser.compile(path)


def test_sharding_hints_change_nothing(tmp_path):
    sharding = '<@mesh, [{"d"}, {?}]>'
    body = f"""
    %a = sdy.sharding_constraint %x {sharding} : {T}
    %b = sdy.reshard %a {sharding} : {T}
    sdy.sharding_group %b group_id=0 : {T}
    %c = sdy.propagation_barrier %b allowed_direction=NONE : {T}
    %d = sdy.named_computation<"negated">(%c) (%v: {T}) {{
      %n = stablehlo.negate %v {{sdy.sharding = #sdy.sharding_per_value<[{sharding}]>}} : {T}
      sdy.return %n : {T}
    }} : ({T}) -> {T}
    %e = sdy.manual_computation(%d) in_shardings=[{sharding}] out_shardings=[{sharding}]
        manual_axes={{"d"}} (%w: SHARD) {{
      %s = stablehlo.add %w, %w : SHARD
      sdy.return %s : SHARD
    }} : ({T}) -> {T}
    return %e : {T}"""
    fast = module(tmp_path, 'sdy.mesh @mesh = <["d"=1]>', body.replace("SHARD", T))
    assert torch.equal(fast(X), -2 * X)
    with pytest.raises(FuserError, match="one of several devices"):
        module(tmp_path, 'sdy.mesh @mesh = <["d"=2]>', body.replace("SHARD", "tensor<1x5xf32>"))(X)


@pytest.mark.parametrize(
    "text",
    [
        "stablehlo.transpose %a, dims = [1, 0] {result_layout = dense<[0, 1]> : tensor<2xindex>, "
        'source_layout = dense<[1, 0]> : tensor<2xindex>, xla_shape = "f32[5,2]{0,1}"} : $all',
        '"stablehlo.transpose"(%a) <{permutation = array<i64: 1, 0>}> {_xla_host = "0"} : $all',
        "%t = stablehlo.transpose %a, dims = [1, 0] : $all\n"
        "%r = stablehlo.custom_call @LayoutConstraint(%t) {result_layouts = [dense<[0, 1]> : "
        "tensor<2xindex>], output_operand_aliases = []} : ($r) -> $r",
    ],
)
def test_layout_hints_change_nothing(agrees, text):
    agrees(text, [X], X.T)


@pytest.mark.parametrize(("direction", "largest"), [("GT", True), ("LT", False)])
def test_approximate_top_k_is_exact(tmp_path, direction, largest):
    scalars = "%a: tensor<f32>, %b: tensor<f32>, %i: tensor<i32>, %j: tensor<i32>"
    comparator = f"""func.func private @before({scalars}) -> tensor<i1> {{
      %c = stablehlo.compare {direction}, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
      return %c : tensor<i1> }}"""
    results = "tensor<2x2xf32>, tensor<2x2xi32>"
    body = f"""
    %f = stablehlo.constant dense<0.0> : tensor<f32>
    %n = stablehlo.constant dense<-1> : tensor<i32>
    %i = stablehlo.iota dim = 1 : tensor<2x5xi32>
    %r:2 = stablehlo.custom_call @ApproxTopK(%x, %i, %f, %n) {{called_computations = [@before],
        mhlo.backend_config = {{reduction_dim = 1 : i64, top_k = 2 : i64}}}}
        : ({T}, tensor<2x5xi32>, tensor<f32>, tensor<i32>) -> ({results})
    return %r#0, %r#1 : {results}"""
    values, positions = X.topk(2, largest=largest)
    fast = module(tmp_path, comparator, body, results)
    torch.testing.assert_close(fast(X), (values, positions.int()))


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("stablehlo.divide %a, %b", np.floor_divide),
        ("stablehlo.remainder %a, %b", np.remainder),
        ("stablehlo.multiply %a, %b", np.multiply),
        ("stablehlo.maximum %a, %b", np.maximum),
        ("stablehlo.shift_right_logical %a, %b", np.right_shift),
        ("stablehlo.compare LT, %a, %b, UNSIGNED", np.less),
    ],
)
def test_ui64(agrees, text, function):
    a, b = np.meshgrid(WIDE, WIDE[1:])
    agrees(f"{text} : $all", [torch.tensor(a), torch.tensor(b)], torch.tensor(function(a, b)))


def test_ui64_constants_casts_and_extremes(agrees):
    x = torch.tensor(WIDE)
    for dtype in (np.float32, np.uint32):
        agrees("stablehlo.convert %a : $all", [x], torch.tensor(WIDE.astype(dtype)))
    text = f"%c = stablehlo.constant dense<{2**64 - 2}> : $a\n%r = stablehlo.minimum %a, %c : $a"
    agrees(text, [x], torch.tensor(np.minimum(WIDE, np.uint64(2**64 - 2))))
    text = """%c = stablehlo.constant dense<0> : $r
    %r = stablehlo.reduce(%a init: %c) applies stablehlo.maximum across dimensions = [0]
        : ($a, $r) -> $r"""
    agrees(text, [x], torch.tensor(WIDE.max(keepdims=True)).reshape(()))


def counted_loop(tmp_path, count, step):
    body = f"""
    %first = stablehlo.constant dense<0> : tensor<i32>
    %step = stablehlo.constant dense<{step}> : tensor<i32>
    %count = stablehlo.constant dense<{count}> : tensor<i32>
    %r:2 = stablehlo.while(%v = %x, %i = %first) : {T}, tensor<i32>
    cond {{
      %c = stablehlo.compare LT, %i, %count : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %c : tensor<i1>
    }} do {{
      %w = stablehlo.add %v, %x : {T}
      %j = stablehlo.add %i, %step : tensor<i32>
      stablehlo.return %w, %j : {T}, tensor<i32>
    }}
    return %r#0 : {T}"""
    return module(tmp_path, "", body)(X)


@pytest.mark.slow
def test_a_loop_of_thousands_of_iterations(tmp_path):
    assert torch.equal(counted_loop(tmp_path, 5000, 1), 5001 * X)


@pytest.mark.parametrize("step", [1, 0, -1])
def test_a_loop_that_would_pass_the_limit_is_refused_early(tmp_path, step):
    with pytest.raises(FuserError, match="limit of 1000000 ops"):
        counted_loop(tmp_path, 10**6, step)
