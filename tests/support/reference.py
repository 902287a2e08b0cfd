"""The library's arithmetic in float64 NumPy, and data that exposes a wrong blocking."""

import compiling
import ml_dtypes
import numpy as np

from jaxbf16 import Quantized

BF16, F16, F32 = map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32))
E4M3, E5M2 = map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))
ROW, COLUMN, TILE = (1, 128), (128, 1), (128, 128)
TOP = {E4M3: 448.0, E5M2: 57344.0}
BOUND = {F32: 3e-4, F16: 6e-4, BF16: 3e-3}


def f64(x):
    return np.asarray(x).astype(np.float64)


def varied(rng, shape, dtype=BF16, octaves=20):
    """Gaussian data under magnitudes that vary by row and by column."""
    rows = rng.uniform(-octaves, 0, (*shape[:-1], 1))
    columns = rng.uniform(-octaves, 0, shape[-1])
    return (rng.standard_normal(shape) * np.exp2(rows + columns + octaves / 4)).astype(dtype)


def spread(scales, block, shape):
    rows, columns = np.ogrid[: shape[-2], : shape[-1]]
    return scales[..., rows // block[0], columns // block[1]]


def quantize(x, block, dtype=E4M3, power_of_two=True):
    x, top = f64(x), TOP[np.dtype(dtype)]
    x = np.where(np.abs(x) < 2.0**-126, np.copysign(0.0, x), x)
    amax = np.abs(x)
    for axis in (-2, -1):
        amax = np.maximum.reduceat(amax, np.arange(0, x.shape[axis], block[axis]), axis)
    if power_of_two:
        scales = np.exp2(np.ceil(np.log2(np.maximum(amax / top, 2.0**-126))))
    else:
        scales = np.maximum(amax * f64(np.float32(1 / top)), 2.0**-126)
    scales = np.where(np.isfinite(amax), scales, np.nan).astype(F32)
    scaled = (x * spread(f64(1 / scales), block, x.shape)).astype(F32)
    return Quantized(np.clip(scaled, -top, top).astype(dtype), scales, block)


def decode(q):
    return f64(q.values) * spread(f64(q.scales), q.block, q.shape)


def random_quantized(rng, shape, block, dtype=E4M3):
    """Has a different scale in every block, and none a power of two."""
    values, scales, _ = vars(quantize(rng.standard_normal(shape), block, dtype)).values()
    return Quantized(values, (scales * rng.uniform(0.1, 1, scales.shape)).astype(F32), block)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def linear(x, w, dy, recipe):
    """y, dx and dw of `x[T, K] @ w[K, N]`."""

    def rounded(array, block, dtype):
        return decode(quantize(array, block, dtype, recipe.power_of_two))

    def in_bf16(array):
        return f64(np.asarray(array).astype(BF16))

    forward, gradient = recipe.forward_dtype, recipe.gradient_dtype
    w8 = rounded(w, TILE, forward)
    y = rounded(x, ROW, forward) @ w8
    dx = rounded(dy, ROW, gradient) @ w8.T if recipe.dgrad == "fp8" else in_bf16(dy) @ in_bf16(w).T
    if recipe.wgrad == "bf16":
        return y, dx, in_bf16(x).T @ in_bf16(dy)
    x8 = rounded(x, COLUMN if recipe.wgrad == "vector" else TILE, forward)
    return y, dx, x8.T @ rounded(dy, COLUMN, gradient)


def ragged_linear(x, w, dy, sizes, recipe):
    """The same for `w[G, K, N]`, one group at a time."""
    y, dx, dw = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(w.shape)
    first = 0
    for group, size in enumerate(sizes):
        rows = slice(first, min(first + max(int(size), 0), len(x)))
        if rows.stop > first:
            y[rows], dx[rows], dw[group] = linear(x[rows], w[group], dy[rows], recipe)
        first = rows.stop
    return y, dx, dw


def assert_close(actual, expected, bound=None):
    """Relative error in norm, under the bound that the docs give for `actual`'s dtype."""
    assert actual.shape == expected.shape
    error, size = np.linalg.norm(f64(actual) - f64(expected)), np.linalg.norm(f64(expected))
    assert error <= (bound or BOUND[actual.dtype]) * size, f"relative error {error / size:.2e}"


def assert_same_bits(actual, expected):
    assert not compiling.is_quick(), "mark this test as optimized"
    actual, expected = np.ascontiguousarray(actual), np.ascontiguousarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8))


def assert_same_quantized(actual, expected):
    assert actual.block == expected.block
    assert_same_bits(actual.scales, expected.scales)
    assert_same_bits(actual.values, expected.values)
