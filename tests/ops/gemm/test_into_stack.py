import functools

import jax
import numpy as np
import pytest
from programs import custom_calls, lowered_for_cuda
from reference import E4M3, E5M2, F32, ROW, TILE, assert_close, decode, f64, random_quantized

from jaxbf16._ops.gemm.into_stack import add_product

LARGE = pytest.param((), 2304, 4352, 1024, marks=pytest.mark.gpu)  # CTAs take several tiles.


@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [((), 200, 136, 300), ((2,), 128, 64, 2048), ((), 16, 260, 128), ((), 8, 30, 16), LARGE],
)
@pytest.mark.parametrize(
    ("blocks", "dtype"), [((ROW, ROW), E4M3), ((TILE, ROW), E5M2), ((ROW, TILE), E4M3)], ids=str
)
def test_one_entry_gains_the_product_and_the_others_stay(
    rng, gemm_backend, batch, m, n, k, blocks, dtype
):
    a = random_quantized(rng, (*batch, m, k), blocks[0])
    b = random_quantized(rng, (*batch, n, k), blocks[1], dtype)
    stack, index = rng.standard_normal((*batch, 3, m, n)).astype(F32), int(rng.integers(3))
    at = np.full((1,) * len(batch), index, np.uint32)
    after = jax.jit(add_product, static_argnums=0)(gemm_backend, stack, at, a, b)
    expected = f64(stack)[..., index, :, :] + decode(a) @ decode(b).mT
    assert_close(after[..., index, :, :], expected)
    np.testing.assert_array_equal(np.delete(after, index, -3), np.delete(stack, index, -3))


@pytest.mark.parametrize(("depth", "n", "calls"), [(3, 128, 1), (1, 128, 0), (3, 30, 0)])
def test_the_kernel_takes_stacks_whose_rows_are_aligned(rng, depth, n, calls):
    a, b = (random_quantized(rng, (rows, 128), ROW) for rows in (128, n))
    operands = np.ones((depth, 128, n), F32), np.uint32(0), a, b
    text = lowered_for_cuda(functools.partial(add_product, "auto"), *operands)
    assert len(custom_calls(text, "fp8_gemm_into_stack")) == calls
