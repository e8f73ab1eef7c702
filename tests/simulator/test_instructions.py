"""Holds the simulator to the CPU's results, on plain Triton kernels. A real card must agree."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(bool(torch.version.hip), reason="these kernels are written for NVIDIA"),
]

COUNT = 1024
FLOATS = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


def assert_same(result, expected, tolerance=0):
    result, expected = (
        x.cpu().double() if x.itemsize == 1 else x.cpu() for x in (result, expected)
    )
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@triton.jit
def matmul(a, b, c, am, ak, bk, bn, M: tl.constexpr, N: tl.constexpr, BLOCK_K: tl.constexpr):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, BLOCK_K)
    acc = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, 256, BLOCK_K):
        left = tl.load(a + m * am + (start + k[None, :]) * ak)
        right = tl.load(b + (start + k[:, None]) * bk + n * bn)
        acc = tl.dot(left, right, acc, out_dtype=c.dtype.element_ty)
    tl.store(c + m * N + n, acc)


@pytest.mark.parametrize("dtype", [*FLOATS[:3], torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("tile", "transposed"),
    [((16, 32, 32), False), ((64, 16, 32), True), ((128, 128, 64), False), ((64, 128, 64), True)],
    ids=str,
)
def test_a_product_of_small_integers_is_exact(dtype, tile, transposed):
    a, b = torch.randint(-4, 5, (tile[0], 256)), torch.randint(-4, 5, (tile[1], 256)).T
    if transposed:
        a, b = a.T.contiguous().T, b.contiguous()
    x, y = a.to(dtype).cuda(), b.to(dtype).cuda()
    result = torch.empty(tile[:2], dtype=torch.int32 if dtype == torch.int8 else None).cuda()
    matmul[(1,)](x, y, result, *x.stride(), *y.stride(), *tile, num_stages=3)
    assert_same(result, (a @ b).to(result.dtype))


@triton.jit
def described_matmul(a, b, c):
    acc = tl.zeros((64, 64), tl.float32)
    for k in range(0, 200, 64):
        acc = tl.dot(a.load([0, k]), b.load([0, k]).T, acc)
    c.store([0, 0], acc.to(tl.float16))


def test_descriptors_pad_with_zeros():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no copy engine")
    a, b = torch.randint(-2, 3, (2, 56, 200)).half()
    tensors = a.cuda(), b.cuda(), torch.empty(56, 56).half().cuda()
    described_matmul[(1,)](*(TensorDescriptor.from_tensor(x, [64, 64]) for x in tensors))
    assert_same(tensors[-1], (a.float() @ b.float().T).half())


@triton.jit
def each_of(x, y, results, functions: tl.constexpr, COUNT: tl.constexpr):
    i = tl.arange(0, COUNT)
    values = functions(tl.load(x + i), tl.load(y + i))
    for n in tl.static_range(len(values)):
        tl.store(results + n * COUNT + i, values[n])


def check(functions, expected, x, y, tolerance=0):
    """`functions` gives a tuple of values, as `expected` does on the CPU."""
    expected = torch.stack(expected(x, y))
    results = torch.empty_like(expected, device="cuda")
    each_of[(1,)](x.cuda(), y.cuda(), results, functions, COUNT, enable_fp_fusion=False)
    assert_same(results, expected, tolerance)


@triton.jit
def integer_ops(x, y):
    return x + y, x - y, x * y, x // y, x % y, x >> (y & 7), x << (y & 7), tl.where(x < y, x, ~y)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers_wrap_and_round_toward_zero(dtype):
    def expected(x, y):
        quotient, shifts = x.div(y, rounding_mode="trunc"), (x >> (y & 7), x << (y & 7))
        return x + y, x - y, x * y, quotient, x.fmod(y), *shifts, torch.where(x < y, x, ~y)

    x, y = torch.randint(-(2**62), 2**62, (2, COUNT)).to(dtype)
    check(integer_ops, expected, x, (y >> 3 << 2) | 1)


def every_magnitude(dtype):
    """With ties, denormals, infinities and NaN."""
    values = torch.randint(-4096, 4097, (COUNT,)) * 2.0 ** torch.randint(-40, 8, (COUNT,))
    values[:5] = torch.tensor([0, -0.0, torch.inf, -torch.inf, torch.nan])
    return values.to(dtype)


@triton.jit
def float_ops(x, y):
    return (
        x + y,
        x * y,
        tl.minimum(x, y),
        tl.maximum(x, y, tl.PropagateNan.ALL),
        tl.where(x > y, x, y),
    )


@pytest.mark.parametrize("dtype", [*FLOATS[:2], torch.float32, torch.float64], ids=str)
def test_floats_round_correctly(dtype):
    def expected(x, y):
        return x + y, x * y, x.fmin(y), x.maximum(y), torch.where(x > y, x, y)

    check(float_ops, expected, every_magnitude(dtype), every_magnitude(dtype).roll(2))


@triton.jit
def round_trip(x, y):
    return (x.to(y.dtype).to(tl.float32),)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.int64], ids=str)
def test_conversions_round_correctly(dtype):
    x = every_magnitude(torch.float32)
    if not dtype.is_floating_point:
        x = x.nan_to_num(0, 0, 0)
    elif dtype.itemsize == 1:  # a GPU saturates
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    check(round_trip, lambda x, y: (x.to(dtype).float(),), x, x.to(dtype))


@triton.jit
def library_functions(x, y):
    return (
        libdevice.sin(x),
        libdevice.cos(x),
        libdevice.fmod(x, y),
        libdevice.erf(y),
        libdevice.exp(y),
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-15)])
def test_libdevice_with_the_calls_that_reduce_a_large_angle(dtype, tolerance):
    x, y = torch.randn(2, COUNT, dtype=dtype)
    x *= 10.0 ** torch.randint(0, 25, (COUNT,))
    check(
        library_functions,
        lambda x, y: (x.sin(), x.cos(), x.fmod(y), y.erf(), y.exp()),
        x,
        y,
        tolerance,
    )


@triton.jit
def across_lanes(x, y):
    return tl.cumsum(x, 0), x * tl.max(y) + tl.sum(y), tl.flip(x, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_scans_and_reductions(dtype):
    x, y = torch.randint(-99, 100, (2, COUNT)).to(dtype)
    check(
        across_lanes,
        lambda x, y: (x.cumsum(0, dtype=dtype), x * y.max() + y.sum(), x.flip(0)),
        x,
        y,
    )


@triton.jit
def histogram(bins, totals, largest):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.atomic_add(totals + tl.load(bins + i), 1.0)
    tl.atomic_max(largest + tl.load(bins + i), i)


def test_atomics():
    bins, totals, largest = (
        torch.arange(COUNT) % 7,
        torch.zeros(7).cuda(),
        torch.zeros(7).int().cuda(),
    )
    histogram[(COUNT // 128,)](bins.cuda(), totals, largest)
    assert_same(totals, bins.bincount().float())
    assert largest.tolist() == [max(range(n, COUNT, 7)) for n in range(7)]
