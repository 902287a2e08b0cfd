"""Every back end of `fp8_gemm` against float64 and against "xla", on seeded random problems."""

import functools
import itertools

import jax
import ml_dtypes
import numpy as np
import pytest
import reference
from reference import BF16, E4M3, E5M2, F16, F32, ROW, TILE, assert_close, decode, f64

from jaxbf16 import fp8_gemm

# From docs/numerics.md: the error in norm on operands of one sign, and the most that any element
# can be off, as a share of the sum of its terms' magnitudes.
ONE_SIGN = {F32: 2e-3, F16: 2e-3, BF16: 3e-3}
WORST = 2.0**-6

KINDS = ["gaussian", "one sign", "addends cancel", "product cancels"]
MIXES = list(
    itertools.product([BF16, F16, F32], [None, BF16, F16, F32], [False, True], [None, "gelu"])
)


def random_problem(rng, kind, out_dtype, bias_dtype, accumulates):
    # Half of the shapes are ones that cuBLASLt takes as they are.
    multiple = rng.choice([1, 16])
    m, n, k = multiple * rng.integers(16 // multiple, 520 // multiple, 3)
    batches = [((), ()), ((), ()), ((2,), ()), ((2,), (2,))][rng.integers(4)]
    a, b = (
        rng.standard_normal((*batch, r, k)) / 32 for batch, r in zip(batches, (m, n), strict=True)
    )
    if kind == "one sign":
        a, b = abs(a), abs(b)
    if kind == "product cancels":  # Every element of the product is near -8.
        a, b = (np.concatenate([np.zeros((*x.shape[:-1], 128)), x], -1) for x in (a, b))
        a[..., 0], b[..., 0] = 4, -2
    a, b = (
        reference.quantize(x, [ROW, TILE][rng.integers(2)], rng.choice([E4M3, E4M3, E5M2]), False)
        for x in (a, b)
    )

    options, cancels = {}, "cancel" in kind
    if bias_dtype is not None:
        offset = 8 if cancels else 0
        options["bias"] = (offset + rng.standard_normal(n) / 32).astype(bias_dtype)
    if accumulates:
        shape = (*batches[0], m, n)
        rest = f64(options.get("bias", 0)) - 8 * (kind == "product cancels")
        options["accumulate"] = (rng.standard_normal(shape) / 32 - rest * cancels).astype(out_dtype)
    return a, b, options


def cases():
    """The native back ends get every mix with every kind of data. "xla" alone gets a sample."""
    for i, (mix, kind) in enumerate(itertools.product(MIXES, KINDS)):
        yield pytest.param(i, *mix, kind, ["cuda", "cublaslt", "auto"], marks=pytest.mark.gpu)
        if i % 17 == 0:
            yield i, *mix, kind, ["xla"]


@pytest.mark.parametrize(
    ("seed", "out_dtype", "bias_dtype", "accumulates", "activation", "kind", "backends"),
    list(cases()),
)
def test_each_rounds_once_and_is_within_the_bounds(
    seed, out_dtype, bias_dtype, accumulates, activation, kind, backends
):
    rng = np.random.default_rng(seed)
    a, b, addends = random_problem(rng, kind, out_dtype, bias_dtype, accumulates)
    sm_count = rng.choice([None, 20])

    def on(backend, a, b, addends):
        gemm = functools.partial(fp8_gemm, a, b, backend=backend, sm_count=sm_count)
        return gemm(out_dtype=F32), gemm(out_dtype=out_dtype, activation=activation, **addends)

    names = {"xla", *backends}
    results = jax.jit(lambda *args: {name: on(name, *args) for name in names})(a, b, addends)
    exact, terms = (f(decode(a)) @ f(decode(b)).mT for f in (np.positive, np.abs))
    for name, (product, y) in jax.tree.map(f64, results).items():
        for other in (exact, f64(results["xla"][0])):
            assert_close(product, other, ONE_SIGN[F32] if kind == "one sign" else 3e-4)
            assert (np.abs(product - other) <= WORST * terms).all(), name

        # The back end's own product is the reference here, so that a second rounding stands out.
        total = product + sum(map(f64, addends.values()))
        expected = reference.gelu(total) if activation else total
        half_an_ulp = float(ml_dtypes.finfo(out_dtype).eps) / 2 * np.abs(expected) + 2.0**-24
        in_float32 = 2.0**-20 * (terms + sum(np.abs(f64(x)) for x in addends.values()))
        tanh = 2.0**-11 * np.abs(total) if activation else 0
        assert (np.abs(y - expected) <= half_an_ulp + in_float32 + tanh).all(), name


@pytest.mark.parametrize("out_dtype", [BF16, F16, F32])
@pytest.mark.parametrize("data", ["half-normal", "uniform", "constant", "negative"])
def test_the_bounds_for_operands_of_one_sign(data, out_dtype, gemm_backend, rng):
    shape = (2, 128, 2048)
    x = {"uniform": rng.uniform(size=shape), "constant": np.full(shape, 1.875)}.get(data)
    x = np.abs(rng.standard_normal(shape)) if x is None else x
    a, b = (
        reference.quantize(x[0] * (-1 if data == "negative" else 1), ROW),
        reference.quantize(x[1], TILE),
    )
    y = fp8_gemm(a, b, out_dtype=out_dtype, backend=gemm_backend)
    assert_close(y, decode(a) @ decode(b).T, ONE_SIGN[out_dtype])


@pytest.mark.parametrize("small", [2.0**-7 * 0.9375, 2.0**-6 * 0.6875, 2.0**-9])
def test_the_bound_for_any_operands(small, gemm_backend):
    """One large term in each run of 128 makes the tensor cores cut all the others."""
    x = np.where(np.arange(512) % 128, small, 1.0) * np.ones((16, 1))
    a, b = reference.quantize(x, ROW), reference.quantize(x, TILE)
    exact = decode(a) @ decode(b).T
    assert_close(fp8_gemm(a, b, out_dtype=F32, backend=gemm_backend), exact, WORST)
