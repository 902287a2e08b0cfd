import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P
from meshes import AB, AUTO, EXPLICIT, SUM, run_sharded, summary
from programs import compiled_opcodes, custom_calls, lowered_for_cuda, value_and_pullback
from reference import BF16, F16, F32, assert_close, f64

from jaxbf16 import bf16_gemm, config
from jaxbf16._runtime import extension

sizes = st.sampled_from([9, 16, 64, 131])
batches = st.sampled_from([((), ()), ((3,), (3,)), ((2, 3), ()), ((), (2,)), ((2, 1, 3), (4, 1))])


@pytest.fixture(params=["xla", pytest.param("cublaslt", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(BF16)


def summed_to(shape, x):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def exact(a, b, dy):
    a, b, dy = map(f64, (a, b, dy))
    return a @ b.mT, summed_to(a.shape, dy @ b), summed_to(b.shape, dy.mT @ a)


@given(batches, sizes, sizes, sizes, st.sampled_from([BF16, F16, F32]))
def test_values_and_gradients_match_float64(backend, batch, m, n, k, out_dtype):
    rng = np.random.default_rng(m)
    a, b = normal(rng, *batch[0], m, k), normal(rng, *batch[1], n, k)
    dy = normal(rng, *np.broadcast_shapes(*batch), m, n).astype(out_dtype)
    fn = functools.partial(bf16_gemm, out_dtype=out_dtype, backend=backend)
    results = jax.jit(value_and_pullback(fn))(a, b, dy)
    assert [result.dtype for result in results] == [out_dtype, BF16, BF16]
    jax.tree.map(assert_close, results, exact(a, b, dy))


@pytest.mark.optimized
@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (2, 3, 0), (1, 1, 1)])
def test_empty_and_tiny(backend, m, n, k):
    arrays = [np.ones(shape, BF16) for shape in [(m, k), (n, k), (m, n)]]
    results = value_and_pullback(functools.partial(bf16_gemm, backend=backend))(*arrays)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.map(f64, results), exact(*arrays))


@pytest.mark.parametrize("axes", [(1, None), (None, 2), (0, 1)])
def test_vmap_and_forward_mode(backend, axes, rng):
    a, b = (normal(rng, *(9,) * (2 if axis is None else 3)) for axis in axes)
    fn = jax.vmap(functools.partial(bf16_gemm, out_dtype=F32, backend=backend), axes)
    y, tangent = jax.jvp(fn, (a, b), (a, b))
    a, b = (
        f64(x if axis is None else np.moveaxis(x, axis, 0))
        for x, axis in zip((a, b), axes, strict=True)
    )
    assert_close(y, a @ b.mT)
    assert_close(tangent, 2 * a @ b.mT)


def test_a_shared_operands_gradient_is_one_product(rng):
    both = value_and_pullback(jax.vmap(bf16_gemm, (0, None)))
    text = lowered_for_cuda(both, normal(rng, 3, 8, 16), normal(rng, 32, 16), normal(rng, 3, 8, 32))
    assert len(custom_calls(text, "bf16_gemm")) == 3
    assert "stablehlo.reduce" not in text


@pytest.mark.parametrize("allowed", [False, True])
def test_the_backward_pass_uses_the_flag_of_the_forward_one(allowed, rng):
    def both(a, b, dy):
        with config(allow_bf16_reduced_precision_reduction=allowed):
            y, pullback = jax.vjp(bf16_gemm, a, b)
        with config(allow_bf16_reduced_precision_reduction=not allowed):
            return y, pullback(dy)

    text = lowered_for_cuda(both, *[normal(rng, 8, 8)] * 3)
    assert text.count(f"bf16_sums = {str(allowed).lower()}") == 3


@pytest.mark.gpu
def test_the_flag_reaches_the_plan_and_its_cache_key(rng):
    a, b = normal(rng, 24, 65536), normal(rng, 40, 65536)  # So long a K is split.
    assert_close(bf16_gemm(a, b), f64(a) @ f64(b).T)
    with config(allow_bf16_reduced_precision_reduction=True):
        assert_close(bf16_gemm(a, b), f64(a) @ f64(b).T, 2e-2)
    plans = {
        mask: chosen
        for *shape, mask, chosen in extension.load().cached_plans()
        if shape == [24, 40, 65536]
    }
    none, compute_type, every = 0, 2, 7  # cublasLtReductionScheme_t
    assert set(plans) == {compute_type, every}
    assert plans[compute_type] in (none, compute_type)


@pytest.mark.gpu
def test_gradients_need_no_transpose(rng):
    arrays = normal(rng, 2, 64, 128), normal(rng, 256, 128), normal(rng, 2, 64, 256)
    assert not {"fusion", "transpose", "copy"} & set(
        compiled_opcodes(value_and_pullback(bf16_gemm), *arrays)
    )


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
@pytest.mark.parametrize(
    "specs", [(P(AB), P(), P(AB)), (P(), P("b"), P(None, "b")), (P(None, AB), P(None, AB), P())]
)
def test_sharded(specs, types, rng):
    arrays = [normal(rng, 32, 32) for _ in range(3)]
    results, collectives = run_sharded(
        value_and_pullback(bf16_gemm), arrays, specs, (specs[2], *specs[:2]), types
    )
    jax.tree.map(assert_close, results, exact(*arrays))
    assert summary(collectives) == SUM


@pytest.mark.usefixtures("on_cpu")
def test_a_replicated_operand_under_shard_map(rng):
    arrays = [normal(rng, 32, 32) for _ in range(3)]
    fn = jax.shard_map(bf16_gemm, in_specs=(P("b"), P()), out_specs=P("b"))
    results, collectives = run_sharded(
        value_and_pullback(fn), arrays, (P("b"), P(), P("b")), (P("b"), P("b"), P())
    )
    jax.tree.map(assert_close, results, exact(*arrays))
    assert summary(collectives) == SUM


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": np.ones((2, 4), F32)}, TypeError, "a must be bfloat16, got float32"),
        ({"b": np.ones(4, BF16)}, ValueError, "b must have rank 2 or more"),
        ({"b": np.ones((4, 2), BF16)}, ValueError, r".* the same K, got .* \(2, 4\) .* \(4, 2\)"),
        ({"out_dtype": jnp.int32}, TypeError, "out_dtype must be .* got int32"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=f"bf16_gemm: {message}"):
        bf16_gemm(**{"a": np.ones((2, 4), BF16), "b": np.ones((3, 4), BF16), **arguments})
