import random
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from fuser.errors import FuserError
from fuser.frontends.read import read, read_entries
from fuser.ir.nodes import Fill, Weight
from fuser.ir.reference import evaluate

FIXTURES = Path(__file__).parents[2] / "fixtures"
LAYER = (FIXTURES / "layer.mlir").read_text()
INPUTS = [torch.linspace(-1, 1, 12).view(4, 3), torch.tensor(0.5)]
LOGITS = INPUTS[0] @ torch.tensor([[1, -2], [0.5, 3], [-1.5, 0.25]]) + torch.tensor([1, -2])
T = "tensor<2xf32>"


@pytest.fixture
def written(tmp_path):
    def write(text):
        path = tmp_path / "p.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def call(program, inputs=()):
    capture = program.capture(inputs)
    values = evaluate(capture.graph, [*inputs, *capture.hidden_inputs], capture.weights)
    return capture.rebuild(values, inputs)


def function(*lines, name="@main"):
    return "\n".join([f"func.func {name}(%x: {T}) -> {T} {{", *lines, f"return %y : {T}", "}", ""])


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r").rstrip(),
        lambda text: text.replace("\n", ' // a } comment > "\n\n'),
        lambda text: re.sub(r"//.*\n|\s+", " ", text),
        lambda text: text.replace(" ", "\n\t"),
        lambda text: re.sub(r"(?<!-)([<>(),\[\]])", r" \1 ", text),
        lambda text: re.sub(r" *([=:,(\[]|->) *", r"\1", text),
    ],
)
def test_spacing_does_not_matter(written, respell):
    program = read(written(respell(re.sub("//.*", "", LAYER))))
    torch.testing.assert_close(call(program, INPUTS), (LOGITS / 2).softmax(1))


def test_a_module_wholly_in_generic_form(written):
    text = f""""builtin.module"() ({{
        "func.func"() <{{function_type = ({T}) -> {T}, sym_name = "f"}}> ({{
        ^bb0(%x: {T}):
            %y = "stablehlo.negate"(%x) : ({T}) -> {T}
            "func.return"(%y) : ({T}) -> ()
        }}) : () -> ()
    }}) : () -> ()"""
    assert call(read(written(text)), [torch.ones(2)]).tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (INPUTS[:1], "takes 2 inputs, but was given 1"),
        ([torch.ones(4, 2), INPUTS[1]], r"x: float32\[\?, 3\] was given float32\[4, 2\]"),
        ([INPUTS[0].double(), INPUTS[1]], r"was given float64\[4, 3\]"),
        (None, "sizes that only an input can give"),
    ],
)
def test_inputs_that_do_not_fit(inputs, message):
    with pytest.raises(FuserError, match=f"layer.mlir:7:3: .*{message}"):
        read(FIXTURES / "layer.mlir").capture(inputs)


def test_named_splats_are_distinct_weights_and_a_literal_splat_is_a_fill(written):
    text = "".join(f"util.global private @{name} = dense<1.0> : {T}\n" for name in "ab")
    text += function(
        *(f"%{name} = util.global.load @{name} : {T}" for name in "ab"),
        f"%c = stablehlo.constant dense<1.0> : {T}",
        f"%y = stablehlo.clamp %a, %b, %c : {T}",
    )
    graph = read(written(text)).capture().graph
    assert {weight.name for weight in graph.weights} == {"@a", "@b"}
    assert sum(isinstance(node, Fill) for node in graph) == 1


def test_parameters_are_not_needed_to_plan(written, tmp_path):
    path = written(
        f'util.global private @w = #flow.parameter.named<"model"::"key"> : {T}\n'
        + function(f"%y = util.global.load immutable @w : {T}")
    )
    assert isinstance(read(path).capture().graph.outputs[0], Weight)
    with pytest.raises(FuserError, match=r"(?s)p.txt:1:1: .*'key': missing"):
        call(read(path), [torch.ones(2)])
    assert call(read(path, weights="random"), [torch.ones(2)]).isfinite().all()
    save_file({"key": torch.tensor([3.0, 4])}, tmp_path / "weights.safetensors")
    assert call(read(path), [torch.ones(2)]).tolist() == [3, 4]
    with pytest.raises(FuserError, match="no such weight file"):
        read(path, weights=tmp_path / "other.safetensors")


def test_weights_of_one_name_are_never_confused(written, tmp_path):
    save_file({"w": torch.tensor([3.0, 4])}, tmp_path / "weights.safetensors")
    text = f"""util.global @w = dense<1.0> : {T}
        util.global @v = #flow.parameter.named<"one"::"w"> : {T}\n"""
    text += function(
        *(f"%{name} = util.global.load @{name} : {T}" for name in "wv"),
        f"%y = stablehlo.add %w, %v : {T}",
    )
    assert call(read(written(text)), [torch.ones(2)]).tolist() == [4, 5]
    with pytest.raises(FuserError, match="two scopes"):
        read(written(text.replace("dense<1.0>", '#flow.parameter.named<"two"::"w">'))).capture()


def test_checks_run_on_hidden_inputs():
    programs = read_entries(FIXTURES / "self_checking.mlir")
    assert all(len(program.capture().hidden_inputs) == 1 for program in programs)
    verdicts = [call(program.with_checks()).verdicts[0] for program in programs]
    assert [(v.misses, v.passed()) for v in verdicts] == [(0, True), (2, True), (1, False)]
    assert call(programs[0]) == ()


def test_entries():
    path = FIXTURES / "self_checking.mlir"
    assert read(path, entry="wrong").entry == "wrong"
    for entry in (None, "absent"):
        with pytest.raises(FuserError, match="exact, within_the_floor, wrong"):
            read(path, entry=entry)


def test_every_unsupported_op_is_named_at_once(written):
    text = function(
        f"%a = stablehlo.fft %x, type = FFT, length = [2] : ({T}) -> {T}",
        f"%b = stablehlo.custom_call @lapack(%a) : ({T}) -> {T}",
        f"%y = call @inner(%b) : ({T}) -> {T}",
    ) + function(f'%y = "mine.op"(%x) : ({T}) -> {T}', name="private @inner")
    text += function(f'%y = "never.called"(%x) : ({T}) -> {T}', name="private @unused")
    with pytest.raises(FuserError) as caught:
        read(written(text))
    listed = re.findall(r"  (.*), first at .*p.txt:(\d+)", str(caught.value))
    assert listed == [
        ("stablehlo.fft", "2"),
        ("stablehlo.custom_call lapack", "3"),
        ("mine.op", "8"),
    ]


def calls(depth, times):
    step = f"%y = call @f{{}}(%x) : ({T}) -> {T}"
    names = ["@main", *(f"private @f{n}" for n in range(depth))]
    text = "".join(function(*[step.format(n)] * times, name=names[n]) for n in range(depth))
    return text + function(f"%y = stablehlo.abs %x : {T}", name=names[-1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"ML\xefR\x01\x00", "bytecode(.|\n)*iree-opt"),
        (b"module {\n\xff}", "p.txt:2:1: this is not UTF-8"),
        (b"PK\x03\x04\x00\x9f", "zip archive(.|\n)*cut off"),
        ("", "no public function"),
        ("Some notes\nabout a model", "not MLIR or MIL text.*`Some notes`$"),
        ("\x1b[1mmodule {}", r"begins with `\\x1b\[1mmodule"),
        (function(f"%y = stablehlo.abs\xa0%x : {T}"), r"2:19: syntax error.*found `\\xa0`"),
        ("in.mlir:3:1: error: failed to legalize\n  %0 = a.b\n  ^\n", "compiler's error log"),
        (function(f"%y = stablehlo.abs %z : {T}"), "2:6: .*%z is not defined"),
        (function(f"%y = stablehlo.abs %x oops : {T}"), "2:6: syntax error.*oops"),
        (function(f"%y = stablehlo.convert %x : ({T}) -> tensor<2xui4>"), "2:6: .*not supported"),
        (function(f"%y = stablehlo.convert %x : ({T}) -> tensor<2xf16>"), "1:1: .*declared as"),
        (function(f"%y = call @main(%x) : ({T}) -> {T}"), "2:6: calls are recursive"),
        (calls(100, 1), "limit of 64"),
        (calls(40, 2), "limit of 1000000 ops"),
    ],
    ids=lambda text: str(text)[-30:],
)
def test_bad_programs(written, text, message):
    with pytest.raises(FuserError, match=message):
        read(written(text)).capture()


def test_what_is_not_a_program_file(tmp_path):
    with pytest.raises(FuserError, match="coremlcompiler compile"):
        read(tmp_path / "model.mlpackage")
    with pytest.raises(FuserError, match="cannot be read"):
        read(tmp_path / "absent.mlir")


def test_a_partial_file_yields_the_values_that_nothing_uses(written):
    text = LAYER.replace("dense_resource<bias>", "dense<[1.0, -2.0]>")
    path = written(text[: text.index("init:")])
    with pytest.raises(FuserError, match=r"p.txt:24:\d+: the file is cut off"):
        read(path)
    torch.testing.assert_close(call(read(path, partial=True), INPUTS), (LOGITS / 2).exp())


def test_a_by_product_is_no_result_of_a_partial_file(written):
    text = function(
        f"%top:2 = chlo.top_k(%x, k = 2) : {T} -> ({T}, tensor<2xi32>)",
        f"%y = stablehlo.negate %top#0 : {T}",
    )
    program = read(written(text[: text.index("return")]), partial=True)
    assert call(program, [torch.tensor([1.0, 2])]).tolist() == [-2, -1]


def test_a_cut_anywhere_keeps_every_complete_op(written):
    lines = [f"%a = stablehlo.negate %x : {T}", '%y = "stablehlo.add"(%a, %a) {my.note = "a b"}']
    text = function(lines[0], f"{lines[1]} : ({T}, {T}) -> {T}")
    second, end = text.index("%y"), text.index("return")
    for length in range(second, len(text) - 2):
        path = written(text[:length])
        with pytest.raises(FuserError, match="cut off"):
            read(path)
        result = call(read(path, partial=True), [torch.ones(2)])
        assert list(result) == [-2 if length >= end else -1] * 2, text[:length]


def mutated(text, rng):
    pieces = re.findall(r"\w+|\s+|.", text) if rng.random() < 0.7 else text.splitlines(True)
    first, second = rng.randrange(len(pieces)), rng.randrange(len(pieces))
    match rng.choice(["cut", "delete", "swap", "repeat"]):
        case "cut":
            return text[: rng.randrange(len(text))]
        case "delete":
            del pieces[first : first + rng.choice([1, 1, 3, 20])]
        case "swap":
            pieces[first], pieces[second] = pieces[second], pieces[first]
        case "repeat":
            pieces[first] = pieces[second]
    return "".join(pieces)


def survives_damage(written, text, rounds, inputs=None):
    rng = random.Random(0)
    for _ in range(rounds):
        try:
            for program in read_entries(written(mutated(text, rng)), partial=rng.random() < 0.5):
                program.capture(inputs)
        except FuserError as error:
            assert error.place


@pytest.mark.parametrize("rounds", [200, pytest.param(1500, marks=pytest.mark.slow)])
def test_damaged_programs_raise_only_fuser_errors(written, rounds):
    survives_damage(written, LAYER, rounds, INPUTS)
    survives_damage(written, (FIXTURES / "self_checking.mlir").read_text(), rounds // 3)


@pytest.mark.slow
def test_damaged_corpus_programs_raise_only_fuser_errors(written, shared):
    for path in sorted((shared / "corpus").glob("*/*.mlir")):
        if path.stat().st_size < 20_000:
            survives_damage(written, path.read_text(), 60)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("v_diffusion.linalg.mlir", "cut off"),
        ("sdxl_unet.torch.mlir", "cut off"),
        ("failed_dispatch.log.mlir", "compiler's error log"),
    ],
)
def test_target_programs_that_are_not_whole(shared, name, message):
    path = shared / "programs" / name
    line = len(path.read_text().splitlines()) if message == "cut off" else 1
    with pytest.raises(FuserError, match=f"{name}:{line}:.*{message}"):
        read(path)
