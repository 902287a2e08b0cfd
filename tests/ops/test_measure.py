import jax
import numpy as np
import pytest
import reference
from reference import BF16, COLUMN, E4M3, E5M2, F16, F32, ROW, TILE, decode, f64, varied

from jaxbf16._ops.measure import measure
from jaxbf16._ops.quantize import Quantize


def totals_in_numpy(x, block, dtype, power_of_two):
    def by_block(terms, ufunc=np.add):
        for axis in (-2, -1):
            terms = ufunc.reduceat(terms, np.arange(0, x.shape[axis], block[axis]), axis)
        return terms

    rounded, x = decode(reference.quantize(x, block, dtype, power_of_two)), f64(x)
    amax = by_block(np.where(np.isfinite(x), np.abs(x), 0), np.maximum)
    with np.errstate(invalid="ignore"):
        squares = [
            np.nan_to_num(by_block(t**2) / amax**2, posinf=0)
            for t in (x - rounded, x + 0 * rounded)
        ]
    counted = x != 0, (x != 0) & (rounded == 0), ~np.isfinite(x)
    return amax, *squares, *(by_block(f64(t)) for t in counted)


@pytest.mark.parametrize(
    ("shape", "given", "blocks", "dtype", "power_of_two"),
    [
        ((256, 384), BF16, (ROW, COLUMN), E4M3, True),
        ((2, 130, 203), F32, (ROW, TILE), E5M2, False),
        ((3, 300, 260), F32, (TILE, TILE), E4M3, True),
        ((5, 7, 136), F16, (ROW, None), E4M3, False),
        ((2, 200, 1), BF16, (None, COLUMN), E5M2, True),
    ],
)
def test_the_totals_of_each_block(shape, given, blocks, dtype, power_of_two, kernel_backend, rng):
    x = varied(rng, shape, given, octaves=12 if given == F16 else 30)
    x[..., 1, :] = 0
    x.reshape(-1)[[3, -1]] = np.nan, -np.inf
    quantizer = Quantize(kernel_backend, dtype, power_of_two, *blocks)
    results = jax.jit(lambda x: measure(quantizer, x))(x)
    for totals, block in zip(results, quantizer.blocks, strict=True):
        expected = totals_in_numpy(x, block, dtype, power_of_two)
        for name, actual, wanted in zip(totals._fields, totals, expected, strict=True):
            tolerance = {"rtol": 1e-3, "atol": 1e-9} if name in ("error", "norm") else {"rtol": 0}
            np.testing.assert_allclose(actual, wanted, **tolerance, err_msg=name)
