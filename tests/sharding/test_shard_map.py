import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import P
from meshes import (
    AB,
    AUTO,
    EXPLICIT,
    FP8_GATHER,
    GATHER,
    SCATTER,
    SUM,
    make_mesh,
    run_sharded,
    summary,
)
from programs import value_and_pullback
from reference import BF16, F32, ROW, TILE, assert_close, assert_same_bits, assert_same_quantized

from jaxbf16 import Recipe, all_gather, config, matmul, prequantize, psum, quantize, split_across

pytestmark = pytest.mark.usefixtures("on_cpu")
checked_or_not = pytest.mark.parametrize("check_vma", [True, False])


def arrays(tokens=1024, k=512, n=512):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(s).astype(BF16) for s in [(tokens, k), (k, n), (tokens, n)]]


def check_layer(fn, specs, expected_collectives, recipe=None, types=AUTO, dtype=BF16):
    (x, w, y), inputs = specs, [array.astype(dtype) for array in arrays()]
    results, collectives = run_sharded(value_and_pullback(fn), inputs, specs, (y, x, w), types)
    jax.tree.map(assert_close, results, reference.linear(*inputs, recipe or Recipe()))
    if expected_collectives is not None:
        assert summary(collectives) == sorted(expected_collectives)


@checked_or_not
@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
@pytest.mark.parametrize("specs", [(P("b"), P(), P("b")), (P(), P(None, "b"), P(None, "b"))])
def test_a_replicated_operands_gradient(specs, types, check_vma):
    # Unchecked, it is shard_map that adds up the gradient.
    fn = jax.shard_map(matmul, in_specs=specs[:2], out_specs=specs[2], check_vma=check_vma)
    check_layer(fn, specs, SUM if check_vma else None, types=types)


def test_a_sharded_contraction():
    specs = P(None, "b"), P("b")
    fn = jax.shard_map(lambda x, w: psum(matmul(x, w), "b"), in_specs=specs, out_specs=P())
    check_layer(fn, (*specs, P()), SUM)


@checked_or_not
@pytest.mark.parametrize(("axes", "axis"), [("b", 0), ("b", 1), (AB[::-1], 0)])
def test_prequantized_weights_travel_once_as_fp8(axes, axis, check_vma):
    mesh = make_mesh()
    inputs = arrays(k=1024)

    def body(x, w):
        return matmul(x, all_gather(prequantize(w), axes, axis=axis, tiled=True))

    x, w = P(axes), P(*[None] * axis, axes)
    fn = jax.shard_map(body, mesh=mesh, in_specs=(x, w), out_specs=x, check_vma=check_vma)
    results, collectives = run_sharded(value_and_pullback(fn), inputs, (x, w, x), (x, x, w))
    jax.tree.map(assert_close, results, reference.linear(*inputs, Recipe()))
    assert [c for c in summary(collectives) if check_vma or c[0] != "all-reduce"] == [
        FP8_GATHER,
        SCATTER,
    ]


def test_prequantized_for_a_bf16_dx_travels_in_bf16_too():
    recipe = Recipe(dgrad="bf16")

    @jax.shard_map(in_specs=P("b"), out_specs=P("b"))
    def body(x, w):
        return matmul(x, all_gather(prequantize(w, recipe=recipe), "b", tiled=True), recipe=recipe)

    check_layer(body, (P("b"),) * 3, [FP8_GATHER, GATHER, SCATTER], recipe)


@checked_or_not
@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
def test_partly_manual(types, check_vma):
    # JAX 0.10 hands an op the operands of explicit axes whole, there.
    counted = check_vma and (types == AUTO or jax.__version_info__ >= (0, 11))
    fn = jax.shard_map(
        matmul, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"}, check_vma=check_vma
    )
    # Unchecked, shard_map adds up dw itself, and XLA's CPU back end aborts on that sum in bf16.
    dtype = BF16 if check_vma else F32
    check_layer(
        fn, (P("a"), P(None, "b"), P(*AB)), SUM * 2 if counted else None, None, types, dtype
    )


@pytest.mark.optimized
@checked_or_not
def test_gradient_of_scan_checkpoint_and_vmap_inside(check_vma, rng):
    x, w = (rng.integers(-1, 2, s).astype(F32) for s in [(8, 4, 128), (2, 128, 128)])

    def gradients(product, x, w):
        def step(total, w):
            return total + jax.checkpoint(jax.vmap(product, (0, None)))(x, w), None

        return jax.grad(lambda x, w: jax.lax.scan(step, 0 * x, w)[0].sum(), 1)(x, w)

    def body(x, w):
        dw = gradients(matmul, x, w)
        return dw if check_vma else psum(dw, AB)

    fn = jax.shard_map(body, in_specs=(P(AB), P()), out_specs=P(), check_vma=check_vma)
    dw, _ = run_sharded(fn, (x, w), (P(AB), P()), P())
    np.testing.assert_array_equal(dw, gradients(jnp.dot, x, w))


@pytest.mark.optimized
def test_pmap():
    x, w, dy = arrays()

    @functools.partial(jax.pmap, axis_name="i", in_axes=(0, None, 0), devices=jax.devices("cpu"))
    def step(x, w, dy):
        y, dx, dw = value_and_pullback(matmul)(x, w, dy)
        return y, dx, psum(dw, "i"), split_across(w, "i")

    y, dx, dw, parts = jax.device_get(step(x.reshape(8, 128, -1), w, dy.reshape(8, 128, -1)))
    results = y.reshape(dy.shape), dx.reshape(x.shape), dw[3]
    jax.tree.map(assert_close, results, reference.linear(x, w, dy, Recipe()))
    assert_same_bits(np.concatenate(parts, axis=1), w)


def test_eager_shard_map():
    x, w, dy = arrays(512, 128, 128)
    fn = jax.shard_map(matmul, mesh=make_mesh(), in_specs=(P("b"), P()), out_specs=P("b"))
    jax.tree.map(
        assert_close, value_and_pullback(fn)(x, w, dy), reference.linear(x, w, dy, Recipe())
    )


@pytest.mark.optimized
@checked_or_not
@pytest.mark.parametrize("axes", ["b", AB, AB[::-1]])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_split_across_a_replicated_array(dtype, axes, check_vma, rng):
    x, dy = rng.standard_normal((2, 3, 16)).astype(dtype)
    body = functools.partial(split_across, axis_name=axes)
    fn = jax.shard_map(body, in_specs=P(), out_specs=P(None, axes), check_vma=check_vma)

    def derivatives(x, dy):
        return jax.jvp(fn, [x], [x])[1], jax.vjp(fn, x)[1](dy)[0]

    specs = P(), P(None, axes)
    (tangent, dx), collectives = run_sharded(derivatives, (x, dy), specs, specs[::-1])
    assert_same_bits(tangent, x)
    assert_same_bits(dx, dy)
    assert [c.kind for c in collectives] == ["all-gather" if check_vma else "all-reduce"]


@pytest.mark.optimized
def test_split_across_a_varying_array(rng):
    x = rng.standard_normal((4, 16)).astype(BF16)
    fn = jax.shard_map(lambda x: split_across(x, "b"), in_specs=P("b"), out_specs=P("b"))
    y, collectives = run_sharded(fn, [x], [P("b")], P("b"))
    assert_same_bits(y, np.stack([x[i, 4 * i : 4 * i + 4] for i in range(4)]))
    assert not collectives


@pytest.mark.optimized
@pytest.mark.parametrize("to", ["varying", "invarying"])
@pytest.mark.parametrize("block", [ROW, TILE])
def test_a_quantized_array_splits_and_gathers_with_its_scales(block, to, rng):
    x = reference.varied(rng, (130, 512))

    def body(x):
        part = split_across(quantize(x, block), "b")
        return all_gather(part, "b", axis=-1, tiled=True, to=to), all_gather(part, "b", to=to)

    fn = jax.shard_map(body, in_specs=P(), out_specs=P(), check_vma=to == "invarying")
    (tiled, stacked), collectives = run_sharded(fn, [x], [P()], P())
    assert_same_quantized(tiled, reference.quantize(x, block))
    assert_same_quantized(stacked, reference.quantize(np.stack(np.split(x, 4, axis=1)), block))
    assert summary(collectives) == [FP8_GATHER] * 2


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("shape", "spec"), [((8,), P("a")), ((3, 6), P(None, "a")), ((2, 8, 4), P("a"))]
)
def test_a_sum_of_arrays_that_other_axes_shard(shape, spec, rng):
    x = rng.integers(-99, 99, (4, *shape)).astype(BF16)
    fn = jax.shard_map(lambda x: psum(x[0], "b"), in_specs=P("b"), out_specs=P(), axis_names={"b"})
    total, _ = run_sharded(fn, [x], [P("b", *spec)], spec, EXPLICIT)
    assert_same_bits(total, reference.f64(x).sum(0).astype(BF16))


def test_under_a_vmap_that_names_a_mesh_axis():
    inner = jax.shard_map(matmul, in_specs=(P(), P(None, "b")), out_specs=P(None, "b"))
    mapped = jax.vmap(inner, (0, None), spmd_axis_name="a")

    def fn(x, w):
        return mapped(x.reshape(2, -1, 512), w).reshape(-1, 512)

    with jax.checking_leaks():
        check_layer(fn, (P("a"), P(None, "b"), P(*AB)), SUM * 2)


def test_a_gathers_gradient_keeps_the_flag_that_it_was_traced_with():
    @jax.jit
    @jax.shard_map(in_specs=P("b"), out_specs=P("b"))
    def fn(x, w):
        with config(allow_bf16_reduced_precision_reduction=False):
            return matmul(x, all_gather(prequantize(w), "b", tiled=True))

    with config(allow_bf16_reduced_precision_reduction=True):
        check_layer(fn, (P("b"),) * 3, [FP8_GATHER, SCATTER])


def test_gathering_an_empty_quantized_array():
    fn = jax.shard_map(
        lambda x: all_gather(quantize(x), "b", tiled=True), in_specs=P(), out_specs=P("b")
    )
    q, _ = run_sharded(fn, [np.zeros((0, 4), BF16)], [P()], P())
    assert (q.shape, q.scales.shape) == ((0, 4), (0, 1))
