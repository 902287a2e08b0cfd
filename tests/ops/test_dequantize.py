import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import BF16, COLUMN, E4M3, E5M2, F16, F32, ROW, TILE, f64, random_quantized

from jaxbf16 import Quantized, dequantize

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("block", [ROW, COLUMN, TILE])
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_matches_the_reference(block, dtype, rng):
    q = random_quantized(rng, (2, 130, 200), block)
    expected = reference.decode(q).astype(F32).astype(dtype)
    reference.assert_same_bits(dequantize(q, dtype), expected)
    reference.assert_same_bits(dequantize(q.mT, dtype), expected.mT)


def test_saturates_only_what_was_finite():
    q = Quantized(np.array([[-2, np.inf, np.nan]], E5M2), np.array([[1e5]], F32), ROW)
    np.testing.assert_array_equal(f64(dequantize(q, F16)), [[-65504, np.inf, np.nan]])


def test_leading_axes_map_and_scan(rng):
    q = random_quantized(rng, (3, 130, 200), TILE)
    expected = reference.decode(q).astype(F32)
    np.testing.assert_array_equal(jax.vmap(dequantize)(q), expected)
    np.testing.assert_array_equal(jax.lax.map(dequantize, q), expected)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"values": np.ones((4, 200), F32)}, TypeError, "values must be float8.*got float32"),
        ({"values": np.ones(200, E4M3)}, ValueError, "values must have rank 2"),
        ({"scales": np.ones((4, 2), BF16)}, TypeError, "scales must be float32, got bfloat16"),
        ({"scales": np.ones((4, 1), F32)}, ValueError, r"scales must .* \(4, 2\) .* got \(4, 1\)"),
        ({"scales": None}, TypeError, "scales must be an array, got NoneType"),
        ({"block": (64, 64)}, ValueError, r"block must be .*, got \(64, 64\)"),
    ],
)
def test_bad_input(fields, error, message):
    good = {"values": np.ones((4, 200), E4M3), "scales": np.ones((4, 2), F32), "block": ROW}
    with pytest.raises(error, match=f"dequantize: q.{message}"):
        dequantize(Quantized(**{**good, **fields}))


def test_not_differentiable():
    values = jnp.ones((1, 4), E4M3)
    with pytest.raises(TypeError, match=r"dequantize is not differentiable. Use jaxbf16\.matmul"):
        jax.grad(lambda s: dequantize(Quantized(values, s, ROW)).sum())(jnp.ones((1, 1)))
