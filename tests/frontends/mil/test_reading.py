import contextlib
import random
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fuser.errors import FuserError
from fuser.frontends.read import read

SIGNAL = Path(__file__).parents[2] / "fixtures/signal.mil"
TEXT = SIGNAL.read_text()


def classified(signal):
    indices = [0, 1, 2, 3, 3, 2, 1, 0, 1, 0, 3, 2]
    kernel = torch.tensor([-1, -0.5, 0.25, 1.5])[indices].view(2, 2, 3)
    features = F.conv1d(signal, kernel, torch.tensor([0.75, -0.25]), stride=2, padding=1)
    return torch.cat([features, features.relu()], 1).mean(-1).softmax(1).half()


@pytest.fixture
def written(tmp_path):
    def write(text, **options):
        (tmp_path / "model.mil").write_bytes(text.encode())
        return read(tmp_path, **options)

    return write


SPELLINGS = {
    "as written": TEXT,
    "crlf": TEXT.replace("\n", "\r\n"),
    "byte-order mark": "\ufeff" + TEXT,
    "comments": "// program { (\n" + TEXT.replace("\n", ' // a "note;\n'),
    "one line": re.sub(r"\s*([=,;(){}\[\]])\s*", r"\1", TEXT),
    "spaced out": re.sub(r"([=,;(){}\[\]<])", r"\t\1\n ", TEXT),
    "version 1.3": re.sub(r"tensor<(\w+), \[\]>", r"\1", TEXT).replace("(1.0)", "(1.3)"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(written, results_of, spelling):
    signal = torch.randn(1, 2, 9)
    (result,) = results_of(written(SPELLINGS[spelling]), signal)
    torch.testing.assert_close(result, classified(signal), atol=2e-3, rtol=0)


def test_flexible_shapes_plan_at_their_default_or_else_their_largest(written):
    assert read(SIGNAL).capture().graph.inputs[0].shape == (1, 2, 12)
    chosen = written(TEXT.replace("[1, 2, 1]", "[1, 2, 5]"))
    assert chosen.capture().graph.inputs[0].shape == (1, 2, 5)


def test_shape_arithmetic_is_done_while_reading(function, results_of):
    program = function(
        "tensor<fp32, [?, 2]> x",
        """tensor<int32, [2]> sizes = shape(x = x);
        int32 rows = gather(x = sizes, indices = int32(0));
        int32 half = floor_div(x = rows, y = int32(2));
        tensor<int32, [2]> wanted = concat(values = (half, int32(-1)), axis = int32(0));
        tensor<fp32, [?, ?]> r = reshape(x = x, shape = wanted);""",
    )
    assert results_of(program, torch.ones(6, 2))[0].shape == (3, 4)


def test_everything_unsupported_is_named_at_once(function):
    statements = """fp32 a = random_normal(shape = x);
        fp32 b = relu(x = a, slope = a);
        fp32 r = cond(pred = x){ block0() { } -> (a); block1() { } -> (b); };"""
    with pytest.raises(FuserError) as raised:
        function("list<fp32, ?> x", statements)
    for what in ("random_normal, first at", "`slope` of relu", "cond, first at", "type list<"):
        assert what in str(raised.value)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("relu(x = ", "relu(x\u200b = ", r":12:52: .*found `\\u200b`"),
        ("relu(x = ", "relu(x ", r":12:53: syntax error: expected `=`, but found `features"),
        ("relu(x = features", "relu(x = lost", ":12:46: relu: the value lost is not defined"),
        ("relu(x = features", "relu(x = x, x = x", ":12:58: `x` is given twice"),
        ("> active =", "> bias =", ":12:44: relu: the value bias is defined twice"),
        ("-> (probabilities", "-> (half", ":4:10: the result half is no tensor"),
        ("ios16", "ios14", "the opset ios14"),
        ("-2.5e-1", "-2.5e-1, 1", ":8:38: const: .* has 3 values"),
        ("228", "328", ":7:46: .* no uint8"),
        ("[2]>([0x", "[99999, 99999]>([0x", ":8:38: .* past the limit of 4 GiB"),
        ("[2]>([0x", f"[{10**9}, {10**9}]>([0x", "past the limit of 32 axes and 2\\^48 elements"),
        ("([2])", "([" * 100_000, ":9:.* nest deeper than the limit of 64"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_input_is_refused_with_its_place(written, old, new, message):
    with pytest.raises(FuserError, match=message):
        written(TEXT.replace(old, new)).capture()


def test_a_cut_off_file(written):
    start, end = TEXT.index("tensor<int32, []> one"), TEXT.index("(1)];")
    for length in range(start, end, 7):
        with pytest.raises(FuserError, match=r":1[23]:\d+: the file is cut off"):
            written(TEXT[:length])
        program = written(TEXT[:length], partial=True)
        (result,) = program.capture().graph.outputs
        assert result.origin.op == "relu" and program.notices
    for ending in ("(probabilities);", "-> (prob"):
        program = written(TEXT[: TEXT.index(ending) + len(ending)], partial=True)
        assert [node.shape for node in program.capture().graph.outputs] == [(1, 4)]


def test_a_package_is_refused_with_how_to_compile_it(tmp_path):
    (tmp_path / "model.mlpackage").mkdir()
    with pytest.raises(FuserError, match="coremlcompiler compile"):
        read(tmp_path / "model.mlpackage")


def damaged(text, rng):
    tokens = re.findall(r'"[^"]*"|[-+\w.]+|\s+|.', text)
    words = [at for at, token in enumerate(tokens) if token[-1].isalnum()]
    first, second = sorted(rng.sample(rng.choice([words, range(len(tokens))]), 2))
    match rng.randrange(5):
        case 0:
            return text[: rng.randrange(len(text))]
        case 1:
            del tokens[first : first + rng.randint(1, 6)]
        case 2:
            tokens[first], tokens[second] = tokens[second], tokens[first]
        case 3:
            tokens[first] = tokens[second]
        case 4:
            numbers = [at for at in words if tokens[at].lstrip("-").isdigit()]
            tokens[rng.choice(numbers)] = rng.choice(["0", "-1", "7", "?", "nan", str(2**31 - 1)])
    return "".join(tokens)


@pytest.mark.parametrize("count", [200, pytest.param(8000, marks=pytest.mark.slow)])
def test_damaged_text_raises_only_fuser_errors(written, count):
    rng = random.Random(count)
    for _ in range(count):
        with contextlib.suppress(FuserError):
            dict(written(damaged(TEXT, rng), partial=rng.random() < 0.5).capture().weights)
