import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.errors import FuserError
from fuser.ir.nodes import Contract, Gather, Reduce


def generic(loops, maps, arguments, body, outputs=1):
    """`loops` are letters, with a `+` before those that reduce. The operands are %a, %b, ..."""
    parallel, _, reducing = loops.partition("+")
    dimensions = ", ".join(parallel + reducing)
    kinds = ['"parallel"'] * len(parallel) + ['"reduction"'] * len(reducing)
    listed = ", ".join(f"affine_map<({dimensions}) -> ({at})>" for at in maps)
    names = "abcdef"[: len(maps)]
    ins, outs = (
        f"({', '.join('%' + n for n in group)} : {', '.join('$' + n for n in group)})"
        for group in (names[:-outputs], names[-outputs:])
    )
    return f"""%r:{outputs} = linalg.generic
        {{indexing_maps = [{listed}], iterator_types = [{", ".join(kinds)}]}} ins{ins} outs{outs} {{
        ^bb0({arguments}):
            {body}
        }} -> ($r)"""


THREE_FLOATS = "%x: f32, %y: f32, %total: f32"
MULTIPLY_ADD = """%product = arith.mulf %x, %y : f32
    %next = arith.addf %total, %product : f32
    linalg.yield %next : f32"""


def of_kind(graph, kind):
    return [node for node in graph if isinstance(node, kind)]


def test_maps_broadcast_permute_and_stride(agrees):
    a, b, c = torch.randn(3, 1), torch.randn(9), torch.randn(4, 3)
    text = generic("ij", ["i, 0", "j * 2 + 1", "j, i"], THREE_FLOATS, MULTIPLY_ADD)
    agrees(text, [a, b, c], c + (a * b[1::2]).T)


@pytest.mark.parametrize(
    ("loops", "maps"),
    [
        ("mn+k", ["m, k", "k, n", "m, n"]),
        ("nbm+k", ["b, k, m", "n, k", "n, b, m"]),
        ("bmn+kl", ["b, l, m, k", "k, b, n, l", "m, n, b"]),
    ],
)
def test_a_multiply_add_is_a_contraction(agrees, loops, maps):
    sizes = {"b": 2, "m": 3, "n": 4, "k": 5, "l": 6}
    terms = [at.replace(", ", "") for at in maps]
    a, b, c = (torch.randn([sizes[letter] for letter in term]) for term in terms)
    expected = c + torch.einsum("{},{}->{}".format(*terms), a, b)
    graph = agrees(generic(loops, maps, THREE_FLOATS, MULTIPLY_ADD), [a, b, c], expected)
    assert len(of_kind(graph, Contract)) == 1 and not of_kind(graph, Reduce)


def test_factors_may_be_computed_in_the_body(agrees):
    a, b, c = torch.randn(3, 5), torch.randint(-9, 9, (4, 5)).char(), torch.randn(3, 4)
    body = """%y = arith.sitofp %q : i8 to f32
        %next = math.fma %x, %y, %total : f32
        linalg.yield %next : f32"""
    text = generic("mn+k", ["m, k", "n, k", "m, n"], "%x: f32, %q: i8, %total: f32", body)
    assert of_kind(agrees(text, [a, b, c], c + a @ b.float().T), Contract)


def test_windows_make_a_convolution(agrees):
    kernel, x = torch.randn(4, 5, 3, 2), torch.randn(2, 5, 9, 8)
    expected = F.conv2d(x, kernel, stride=(2, 1), dilation=(1, 2))
    maps = ["f, c, u, v", "n, c, h * 2 + u, w + v * 2", "n, f, h, w"]
    text = generic("nfhw+cuv", maps, THREE_FLOATS, MULTIPLY_ADD)
    (conv,) = of_kind(agrees(text, [kernel, x, expected * 0], expected), Contract)
    assert conv.convolution
    assert (conv.batch, conv.rows, conv.columns, conv.depth) == ((1,), (2, 4, 6), (4,), (3, 2, 5))


def test_windows_make_a_depthwise_convolution(agrees):
    x, kernel = torch.randn(2, 5, 9), torch.randn(5, 3)
    expected = F.conv1d(x, kernel[:, None], groups=5)
    text = generic("ncw+u", ["n, c, w + u", "c, u", "n, c, w"], THREE_FLOATS, MULTIPLY_ADD)
    (conv,) = of_kind(agrees(text, [x, kernel, expected * 0], expected), Contract)
    assert conv.convolution and (conv.batch, conv.depth) == ((5,), (3, 1))


def test_a_row_by_row_product_stays_a_reduction(agrees):
    a, b, c = torch.randn(3, 5), torch.randn(3, 5), torch.randn(3)
    text = generic("i+k", ["i, k", "i, k", "i"], THREE_FLOATS, MULTIPLY_ADD)
    assert not of_kind(agrees(text, [a, b, c], c + (a * b).sum(1)), Contract)


def test_a_term_counts_at_every_step_though_it_does_not_vary(agrees):
    a, b, c = torch.randn(3), torch.randn(5), torch.randn(3)
    body = "%next = arith.subf %total, %x : f32\n linalg.yield %next : f32"
    agrees(generic("i+k", ["i", "k", "i"], THREE_FLOATS, body), [a, b, c], c - 5 * a)


ROWS = torch.tensor(list(itertools.product([-math.inf, 1, 2, math.nan], repeat=4)))
BITS = torch.tensor(list(itertools.product([False, True], repeat=4)))
BYTES = torch.tensor(list(itertools.product([-128, -1, 0, 5], repeat=4)), dtype=torch.int8)


@pytest.mark.parametrize(
    ("name", "step", "rows"),
    [
        ("mulf", torch.mul, ROWS),
        ("maximumf", torch.maximum, ROWS),
        ("minnumf", torch.fmin, ROWS),
        ("addi", torch.add, BYTES),
        ("minsi", torch.minimum, BYTES),
        ("maxui", lambda a, b: torch.maximum(a.byte(), b.byte()).char(), BYTES),
        ("andi", torch.logical_and, BITS),
        ("ori", torch.logical_or, BITS),
        ("xori", torch.logical_xor, BITS),
    ],
)
def test_reduce_in_its_short_form(agrees, name, step, rows):
    expected = step(step(step(rows[:, 0], rows[:, 1]), rows[:, 2]), rows[:, 3])
    text = f"linalg.reduce {{ arith.{name} }} ins(%a : $a) outs(%b : $b) dimensions = [1]"
    agrees(text, [rows[:, 1:], rows[:, 0]], expected)


def test_reduce_and_map_with_bodies(agrees):
    a, b = torch.randn(2, 3, 4), torch.randn(3)
    text = """linalg.reduce ins(%a : $a) outs(%b : $b) dimensions = [0, 2] (%x: f32, %total: f32) {
        %next = arith.addf %x, %total : f32
        linalg.yield %next : f32
    }"""
    agrees(text, [a, b], b + a.sum((0, 2)))
    agrees("linalg.map { arith.subf } ins(%a, %b : $a, $b) outs(%a : $a)", [a, -a], 2 * a)
    text = """linalg.map ins(%a : $a) outs(%a : $a) (%x: f32) {
        %y = math.exp %x : f32
        linalg.yield %y : f32
    }"""
    agrees(text, [a], a.exp())


@pytest.mark.parametrize(
    ("comparison", "wins", "update", "step"),
    [
        ("ogt, %x, %best", torch.gt, "select %wins, %x, %best", None),
        ("oge, %x, %best", torch.ge, "select %wins, %x, %best", None),
        ("ogt, %best, %x", torch.lt, "select %wins, %x, %best", None),
        ("ogt, %x, %best", torch.gt, "maximumf %x, %best", torch.maximum),
        ("ole, %x, %best", torch.le, "minimumf %best, %x", torch.minimum),
    ],
)
def test_an_extreme_and_its_position_match_the_loop(agrees, comparison, wins, update, step):
    best, where = ROWS[:, 0], torch.full((len(ROWS),), -7)
    inputs = [ROWS[:, 1:], best, where]
    for position, x in enumerate(inputs[0].T):
        where = torch.where(wins(x, best), position, where)
        best = step(x, best) if step else x.where(wins(x, best), best)
    body = f"""%k = linalg.index 1 : index
        %here = arith.index_cast %k : index to i64
        %wins = arith.cmpf {comparison} : f32
        %next = arith.{update} : f32
        %there = arith.select %wins, %here, %where : i64
        linalg.yield %next, %there : f32, i64"""
    text = generic("i+k", ["i, k", "i", "i"], "%x: f32, %best: f32, %where: i64", body, outputs=2)
    agrees(text, inputs, best, where)


def lookup(limit):
    body = f"""%limit = arith.constant {limit} : index
        %row = arith.index_cast %id : i32 to index
        %column = linalg.index 1 : index
        %fits = arith.cmpi slt, %row, %limit : index
        cf.assert %fits, "too large"
        %x = tensor.extract %c[%row, %column] : $c
        linalg.yield %x : f32"""
    return generic("ij", ["i", "i, j"], "%id: i32, %unused: f32", body)


def test_assertions_about_data(agrees):
    ids, table = torch.tensor([4, 0, 2], dtype=torch.int32), torch.randn(6, 5)
    inputs = [ids, torch.zeros(3, 5), table]
    assert len(of_kind(agrees(lookup(6), inputs, table[ids]), Gather)) == 1
    agrees(lookup(5), inputs, table[ids])
    with pytest.raises(FuserError, match="too large"):
        agrees(lookup(4), inputs, table[ids])
    with pytest.raises(FuserError, match="out of range"):
        agrees(lookup(6), [ids + 2, *inputs[1:]], table[ids])


RECURRENCE = MULTIPLY_ADD.replace("%x, %y", "%total, %y").replace(
    "%total, %product", "%x, %product"
)


@pytest.mark.parametrize(
    ("maps", "body", "cause"),
    [
        (["i, k", "k, i", "i"], RECURRENCE, "no reduction that fuser knows"),
        (["i, k", "k, i", "i"], "linalg.yield %x : f32", "no reduction that fuser knows"),
        (["i, k", "k, i + 1", "i"], MULTIPLY_ADD, "reaches outside"),
        (["i, k", "i, k", "i"], MULTIPLY_ADD, "give d0 the sizes 3 and 5"),
        (["i, k", "k, i", "0"], MULTIPLY_ADD, "each of its elements exactly once"),
    ],
)
def test_refusal(agrees, maps, body, cause):
    inputs = [torch.ones(3, 5), torch.ones(5, 3), torch.ones(3)]
    with pytest.raises(FuserError, match=cause) as raised:
        agrees(generic("i+k", maps, THREE_FLOATS, body), inputs, inputs[2])
    assert "program.mlir:2:" in raised.value.place


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32])
@pytest.mark.parametrize("name", ["and", "or", "xor"])
def test_bitwise_reductions(agrees, name, dtype):
    limits, combine = torch.iinfo(dtype), getattr(torch, f"bitwise_{name}")
    x, start = (torch.randint(limits.min, limits.max, size, dtype=dtype) for size in [(2, 9), (9,)])
    text = f"linalg.reduce {{ arith.{name}i }} ins(%a : $a) outs(%b : $b) dimensions = [0]"
    agrees(text, [x, start], combine(combine(*x), start))


def test_its_attributes_may_be_an_alias(tmp_path):
    (tmp_path / "m").write_text("""
    #same = affine_map<(i) -> (i)>
    #trait = {indexing_maps = [#same, #same], iterator_types = ["parallel"], doc = "negate"}
    func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
      %y = linalg.generic #trait ins(%x : tensor<3xf32>) outs(%x : tensor<3xf32>)
          attrs = {__internal_linalg_transform__ = "tiled"} {
      ^bb0(%v: f32, %o: f32):
        %n = arith.negf %v : f32
        linalg.yield %n : f32
      } -> tensor<3xf32>
      return %y : tensor<3xf32>
    }""")
    assert fuser.compile(tmp_path / "m")(torch.arange(3.0)).tolist() == [0, -1, -2]
