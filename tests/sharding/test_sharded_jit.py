import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import P
from jax.sharding import AxisType, NamedSharding
from meshes import (
    AB,
    AUTO,
    EXPLICIT,
    FP8_GATHER,
    GATHER,
    MIXED,
    SCATTER,
    SUM,
    bytes_sent,
    make_mesh,
    run_sharded,
    summary,
)
from programs import value_and_pullback
from reference import BF16, COLUMN, F32, ROW, TILE, assert_close, decode, f64, varied
from traffic import compile_and_list

import jaxbf16
from jaxbf16 import Recipe, dequantize, einsum, fp8_gemm, matmul, quantize, split
from jaxbf16._sharding.specs import as_spec, shard_count

pytestmark = pytest.mark.usefixtures("on_cpu")
either_type = pytest.mark.parametrize("types", [AUTO, EXPLICIT], ids=["auto", "explicit"])


class Layout(NamedTuple):
    x: P
    w: P
    y: P
    forward: list
    backward: list


LAYOUTS = {
    "batch": Layout(P("b"), P(), P("b"), [], SUM),
    "sequence": Layout(P(None, AB), P(), P(None, AB), [], SUM),
    "batch and sequence": Layout(P("b", "a"), P(), P("b", "a"), [], SUM),
    "columns": Layout(P(), P(None, "b"), P(None, None, "b"), [], SUM),
    "contraction": Layout(P(None, None, "b"), P("b"), P(), SUM, []),
    "contraction on a tuple": Layout(P(None, None, AB[::-1]), P(AB[::-1]), P(), SUM, []),
    "fully sharded": Layout(P("b"), P("b"), P("b"), [FP8_GATHER], [SCATTER]),
    "fully sharded by column": Layout(P("b"), P(None, "b"), P("b"), [FP8_GATHER], [SCATTER]),
    "fully sharded on a tuple": Layout(P(*AB), P(AB), P(*AB), [FP8_GATHER], [SCATTER]),
    "fully sharded columns": Layout(
        P("a"), P(*AB), P("a", None, "b"), [FP8_GATHER], [*SUM, SCATTER]
    ),
    "fully sharded contraction": Layout(
        P("a", None, "b"), P("b", "a"), P("a"), [FP8_GATHER, *SUM], [SCATTER]
    ),
    "scattered to the sequence": Layout(
        P(None, None, "b"), P("b"), P(None, "b"), [SCATTER], [FP8_GATHER] * 2
    ),
    "gathered from the sequence": Layout(
        P(None, "b"), P(None, "b"), P(None, None, "b"), [FP8_GATHER], [FP8_GATHER, SCATTER]
    ),
}
GATHERS_TOKENS = ["scattered to the sequence", "gathered from the sequence"]


def arrays(tokens, k=1024, n=512, dtype=BF16):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(s).astype(dtype) for s in [(*tokens, k), (k, n), (*tokens, n)]]


def exact(x, w, dy, recipe=Recipe()):  # noqa: B008
    results = reference.linear(x.reshape(-1, x.shape[-1]), w, dy.reshape(-1, w.shape[1]), recipe)
    return [y.reshape(like.shape) for y, like in zip(results, (dy, x, w), strict=True)]


@functools.cache
def aligned(name):
    """Sequences of 1024, and no more of anything else than gives each shard whole blocks."""
    layout, mesh = LAYOUTS[name], make_mesh()
    batch, k, n = (
        shard_count(mesh, axes) for axes in (as_spec(layout.x, 3)[0], *as_spec(layout.w, 2))
    )
    inputs = arrays((max(batch, 2), 1024), 128 * max(k, 2), 128 * n)
    return inputs, exact(*inputs)


@functools.cache
def bytes_in_bf16(name):
    return bytes_sent(run_layer(jnp.einsum, aligned(name)[0], LAYOUTS[name], AUTO, run=False)[1])


def run_layer(product, inputs, layout, types, run=True):
    fn = functools.partial(
        product, "...k,kn->...n", out_sharding=layout.y if types == EXPLICIT else None
    )
    specs = layout.x, layout.w, layout.y
    return run_sharded(
        value_and_pullback(fn), inputs, specs, (layout.y, layout.x, layout.w), types, run
    )


@either_type
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, types):
    layout, (inputs, expected) = LAYOUTS[name], aligned(name)
    results, collectives = run_layer(einsum, inputs, layout, types)
    jax.tree.map(assert_close, list(results), expected)
    assert summary(collectives) == sorted(layout.forward + layout.backward)

    ours, theirs = bytes_sent(collectives), bytes_in_bf16(name)
    scales = bytes_sent(c for c in collectives if c.dtype == "f32")
    if name in GATHERS_TOKENS:  # Two orientations in FP8 weigh as much as bf16, without scales.
        assert ours - scales == theirs
    else:
        assert ours < theirs if "fully" in name else ours <= theirs


@pytest.mark.parametrize("name", LAYOUTS)
def test_forward_pass_alone(name):
    layout, (inputs, expected) = LAYOUTS[name], aligned(name)
    y, collectives = run_sharded(matmul, inputs[:2], (layout.x, layout.w), layout.y)
    assert_close(y, expected[0])
    assert summary(collectives) == sorted(layout.forward)


@either_type
@pytest.mark.parametrize("wgrad", ["vector", "tile", "bf16"])
@pytest.mark.parametrize(
    ("tokens", "spec"), [((8, 24), P(AB)), ((2, 256), P("a", "b")), ((400,), P("b"))]
)
def test_token_blocks_start_anew_at_each_shard(tokens, spec, wgrad, types):
    rng, recipe = np.random.default_rng(0), Recipe(wgrad=wgrad)
    x, w, dy = (varied(rng, s, F32) for s in [(*tokens, 256), (256, 128), (*tokens, 128)])
    layout = Layout(spec, P(), spec, [], [])
    (y, dx, dw), collectives = run_layer(
        functools.partial(einsum, recipe=recipe), (x, w, dy), layout, types
    )
    assert [(c.kind, c.size) for c in collectives] == [("all-reduce", w.size)]
    jax.tree.map(assert_close, [y, dx], exact(x, w, dy, recipe)[:2])
    slices = NamedSharding(make_mesh(), spec).devices_indices_map(x.shape).values()
    shards = {str(index): index for index in slices}.values()
    assert_close(dw, sum(exact(x[index], w, dy[index], recipe)[2] for index in shards))


@pytest.mark.parametrize("name", GATHERS_TOKENS)
def test_short_sequences_are_gathered_once(name):
    inputs = arrays((2, 128))
    results, collectives = run_layer(einsum, inputs, LAYOUTS[name], AUTO)
    jax.tree.map(assert_close, list(results), exact(*inputs))
    assert summary(collectives) == [GATHER, SCATTER]


def test_long_sequences_are_kept_in_fp8():
    x, w = jax.device_put(arrays((2, 1024), 128, 128)[:2], NamedSharding(make_mesh(), P("a")))
    kept = jax.tree.leaves(jax.eval_shape(lambda x, w: jax.vjp(matmul, x, w)[1], x, w))
    assert [leaf.dtype.itemsize for leaf in kept if leaf.size >= w.size and leaf.dtype != F32] == [
        1,
        1,
    ]


@either_type
@pytest.mark.parametrize("name", ["columns", "contraction", "fully sharded"])
def test_bf16_gradient_products_add_safely_too(name, types):
    recipe, inputs = Recipe(dgrad="bf16", wgrad="bf16"), arrays((4, 64))
    results, collectives = run_layer(
        functools.partial(einsum, recipe=recipe), inputs, LAYOUTS[name], types
    )
    jax.tree.map(assert_close, list(results), exact(*inputs, recipe))
    assert {c.kind for c in collectives} <= {"all-gather", "all-to-all"}


def test_the_flag_allows_the_devices_own_sum_and_recompiles():
    layout, mesh = LAYOUTS["columns"], make_mesh()
    inputs = [
        jax.device_put(x, NamedSharding(mesh, s))
        for x, s in zip(arrays((2, 8)), layout, strict=False)
    ]
    both = jax.jit(value_and_pullback(matmul))

    def kinds(fn, *args):
        return {(c.kind, c.dtype) for c in compile_and_list(fn.lower(*args))[1]}

    assert kinds(both, *inputs) == {("all-to-all", "u16"), ("all-gather", "u16")}
    with jaxbf16.config(allow_bf16_reduced_precision_reduction=True):
        assert kinds(both, *inputs) == {("all-reduce", "bf16")}
        _, pullback = jax.vjp(matmul, *inputs[:2])
    assert kinds(jax.jit(lambda f, dy: f(dy)), pullback, inputs[2]) == {("all-reduce", "bf16")}


@pytest.mark.parametrize("n", [8, 3], ids=["divides", "padded"])
def test_parts_are_added_in_float32_and_rounded_once(n):
    x, w = np.zeros((1, 1024), BF16), np.ones((1024, n), BF16)
    x[0, ::128] = [256, 1, 1, 1, 1, 1, 1, 1]
    y, collectives = run_sharded(matmul, (x, w), (P(None, AB), P(AB)), P())
    assert f64(y).tolist() == [[264] * n]
    assert summary(collectives) == SUM


@pytest.mark.parametrize("sizes", [(2, 4), (3, 2)])
def test_shardings_given_to_jit_alone(sizes):
    devices = jax.devices("cpu")[::-1][: np.prod(sizes)]
    mesh = jax.sharding.Mesh(np.reshape(devices, sizes), AB)
    x, w, y = (NamedSharding(mesh, s) for s in (P("a"), P(*AB), P("a", None, "b")))
    inputs = arrays((6, 128), 768, 512)
    lowered = jax.jit(value_and_pullback(matmul), in_shardings=(x, w, y), out_shardings=(y, x, w))
    compiled, collectives = compile_and_list(lowered.lower(*inputs))
    jax.tree.map(assert_close, list(compiled(*inputs)), exact(*inputs))
    assert set(summary(collectives)) == {FP8_GATHER, *SUM}


def test_mixed_axis_types():
    layout, inputs = LAYOUTS["fully sharded columns"], arrays((2, 512))
    results, collectives = run_layer(einsum, inputs, layout, MIXED)
    jax.tree.map(assert_close, list(results), exact(*inputs))
    assert summary(collectives) == sorted(layout.forward + layout.backward)


def test_an_explicit_mesh_of_one_device():
    inputs = arrays((2, 70), 200, 72)
    with jax.set_mesh(
        jax.make_mesh((1,), ("a",), (AxisType.Explicit,), devices=jax.devices("cpu")[:1])
    ):
        x, w, dy = jax.device_put(inputs, [P(None, "a"), P("a"), P(None, "a")])
        results = value_and_pullback(matmul)(x, w, dy)
    jax.tree.map(assert_close, list(results), exact(*inputs))


@pytest.mark.optimized
@either_type
@pytest.mark.parametrize("policy", [None, jaxbf16.saveable])
def test_inside_scan_checkpoint_and_vmap(policy, types, rng):
    x, w, dy = (
        rng.integers(-1, 2, s).astype(F32)
        for s in [(2, 4, 16, 512), (2, 512, 512), (2, 4, 16, 512)]
    )

    def stack(product, x, w):
        each = jax.checkpoint(jax.vmap(product, (0, None)), policy=policy)
        return jax.lax.map(lambda pair: each(*pair), (x, w))

    specs = P(None, None, "b"), P(None, "b"), P(None, None, "b")
    both = value_and_pullback(functools.partial(stack, matmul))
    results, collectives = run_sharded(both, (x, w, dy), specs, (specs[2], *specs[:2]), types)
    expected = value_and_pullback(functools.partial(stack, jnp.dot))(x, w, dy)
    jax.tree.map(np.testing.assert_array_equal, results, expected)
    assert set(summary(collectives)) == {FP8_GATHER, ("reduce-scatter", 4)}


@pytest.mark.optimized
@either_type
@pytest.mark.parametrize("mapped", [False, True])
def test_heads_and_experts(mapped, types, rng):
    x, w, dy = (
        rng.integers(-1, 2, s).astype(F32)
        for s in [(2, 8, 4, 128), (2, 4, 128, 4, 128), (2, 8, 4, 128)]
    )

    def experts(product, x, w):
        explicit = types == EXPLICIT
        if mapped:
            spec = P(None, "b") if explicit else None
            return jax.vmap(functools.partial(product, "thk,hkgd->tgd", out_sharding=spec))(x, w)
        return product(
            "ethk,ehkgd->etgd", x, w, out_sharding=P("a", None, "b") if explicit else None
        )

    specs = P("a", None, "b"), P(*AB), P("a", None, "b")
    both = value_and_pullback(functools.partial(experts, einsum))
    results, _ = run_sharded(both, (x, w, dy), specs, (specs[2], *specs[:2]), types)
    expected = value_and_pullback(functools.partial(jnp.einsum, "ethk,ehkgd->etgd"))(x, w, dy)
    jax.tree.map(np.testing.assert_array_equal, results, expected)


@pytest.mark.optimized
@either_type
@pytest.mark.parametrize("block", [ROW, COLUMN, TILE])
def test_quantize_and_dequantize_stay_where_they_are(block, types, rng):
    x = varied(rng, (256, 512))

    def round_trip(x):
        q = quantize(x, block)
        return q, q.mT, dequantize(q)

    (q, transposed, decoded), collectives = run_sharded(
        round_trip, [x], [P(*AB)], (P(*AB), P("b", "a"), P(*AB)), types
    )
    reference.assert_same_quantized(q, reference.quantize(x, block))
    reference.assert_same_quantized(transposed, reference.quantize(x.T, block[::-1]))
    np.testing.assert_array_equal(decoded, decode(q))
    assert not collectives


@either_type
def test_a_stored_weight_is_gathered_once_as_fp8(types, rng):
    x, _, dy = arrays((4, 16))
    stored = reference.random_quantized(rng, (512, 1024), TILE)

    def y_and_dx(x, stored, dy):
        y, pullback = jax.vjp(lambda x: matmul(x, stored.mT), x)
        return y, *pullback(dy)

    results, collectives = run_sharded(y_and_dx, (x, stored, dy), [P("b")] * 3, P("b"), types)
    assert_close(results[0], decode(reference.quantize(x, ROW)) @ decode(stored).T)
    assert_close(results[1], decode(reference.quantize(dy, ROW)) @ decode(stored))
    assert summary(collectives) == [FP8_GATHER]


@either_type
@pytest.mark.parametrize("out_dtype", [BF16, F32])
@pytest.mark.parametrize(
    ("a", "b", "out"),
    [(P("a"), P("b"), P(*AB)), (P(None, AB), P(None, AB), P()), (P(*AB), P(None, "b"), P(*AB))],
)
def test_the_epilogue_is_applied_once(a, b, out, out_dtype, types, rng):
    operands = [reference.random_quantized(rng, (512, 1024), block) for block in (ROW, TILE)]
    bias, total = (
        8 * rng.standard_normal(512, F32),
        (8 * rng.standard_normal((512, 512))).astype(out_dtype),
    )

    def fn(a, b, bias, total):
        return fp8_gemm(a, b, out_dtype=out_dtype, bias=bias, activation="gelu", accumulate=total)

    y, collectives = run_sharded(fn, (*operands, bias, total), (a, b, P(), out), out, types)
    assert_close(y, reference.gelu(decode(operands[0]) @ decode(operands[1]).T + bias + f64(total)))
    assert FP8_GATHER not in summary(collectives)


@pytest.mark.optimized
@either_type
@pytest.mark.parametrize(("spec", "moves"), [(P(AB), False), (P(*AB), True)])
def test_split(spec, moves, types, rng):
    x, dy = rng.standard_normal((8, 48), F32), rng.standard_normal((8, 16), F32)

    def both(x, rank, dy):
        y, pullback = jax.vjp(lambda x: split(x, rank, 3), x)
        return y, *pullback(dy)

    rows = P(spec[0])
    with pytest.warns(UserWarning, match="needs all of it") if moves else contextlib.nullcontext():
        (y, dx), collectives = run_sharded(
            both, (x, np.int32(1), dy), (spec, P(), rows), (rows, spec), types
        )
    np.testing.assert_array_equal(y, x[:, 16:32])
    np.testing.assert_array_equal(dx, np.pad(dy, [(0, 0), (16, 16)]))
    assert bool(collectives) == moves


@either_type
def test_eager_and_empty(types):
    inputs = arrays((8,))
    x, w = jax.device_put(inputs[:2], NamedSharding(make_mesh(types), P("b")))
    assert_close(matmul(x, w), exact(*inputs)[0])
    assert matmul(jax.device_put(inputs[0][:0], x.sharding), w).shape == (0, 512)


@pytest.mark.parametrize(
    ("out_sharding", "error", "message"),
    [
        ("a", TypeError, "must be a PartitionSpec or a NamedSharding"),
        (P("b"), ValueError, "must name distinct explicit axes"),
        (P(None, "a"), ValueError, r"does not divide a result of shape \(4, 3\)"),
    ],
)
def test_bad_out_sharding(out_sharding, error, message):
    numbers = (((1,), (0,)), ((), ()))
    with jax.set_mesh(make_mesh(MIXED)), pytest.raises(error, match=f"dot_general: .*{message}"):
        jaxbf16.dot_general(jnp.ones((4, 8)), jnp.ones((8, 3)), numbers, out_sharding=out_sharding)


@pytest.mark.optimized
@either_type
def test_a_shared_activations_gradient_is_not_added_in_bf16(types, rng):
    x, w, dy = (rng.integers(-1, 2, s).astype(BF16) for s in [(4, 8), (8, 8, 2), (8, 4, 2)])
    both = value_and_pullback(jax.vmap(matmul, (None, 0)))
    specs = P(), P(AB), P(AB)
    (_, dx, _), collectives = run_sharded(both, (x, w, dy), specs, (specs[2], *specs[:2]), types)
    np.testing.assert_array_equal(f64(dx), (f64(dy) @ f64(w).mT).sum(0))
    assert summary(collectives) == [("all-reduce", 4)]


def test_out_sharding_brings_its_own_mesh():
    x, w, dy = arrays((8,), 128, 128)
    sharding = NamedSharding(make_mesh(EXPLICIT), P("b"))
    y = jax.jit(functools.partial(einsum, "tk,kn->tn", out_sharding=sharding))(x, w)
    assert y.sharding.is_equivalent_to(sharding, 2)
    assert_close(y, exact(x, w, dy)[0])


def test_reduced_types_are_refused_by_name():
    with jax.set_mesh(make_mesh(EXPLICIT)), pytest.raises(ValueError, match="typed as reduced"):
        matmul(jnp.ones((2, 8)), jax.device_put(np.ones((8, 2), F32), P(None, None, reduced={"a"})))
