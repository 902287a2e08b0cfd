import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from meshes import AB, AUTO, EXPLICIT, run_sharded
from reference import BF16, F16, F32, assert_close, assert_same_bits, f64

from jaxbf16 import all_gather, clip_by_global_norm, global_norm


def clip(tree, max_norm, **options):
    return clip_by_global_norm(max_norm, **options).update(tree, optax.EmptyState())[0]


def exact_norm(tree):
    return np.sqrt(sum(np.sum(f64(leaf) ** 2) for leaf in jax.tree.leaves(tree)))


def mixed_tree(rng):
    return {dtype.name: rng.standard_normal((8, 64)).astype(dtype) for dtype in (BF16, F16, F32)}


def assert_clipped(clipped, tree, max_norm):
    for got, leaf in zip(*map(jax.tree.leaves, (clipped, tree)), strict=True):
        assert got.dtype == leaf.dtype
        assert_close(got, f64(leaf) * max_norm / exact_norm(tree))


def test_a_thousand_bf16_ones():
    norm = global_norm([jnp.ones(1, BF16)] * 1000)
    assert (norm.dtype, float(norm)) == (F32, pytest.approx(1000**0.5))


def test_clips_a_mixed_tree(rng):
    tree = mixed_tree(rng)
    assert float(global_norm(tree)) == pytest.approx(exact_norm(tree))
    assert_clipped(jax.jit(clip)(tree, 2.0), tree, 2)


def test_leaves_of_every_size(rng):
    tree = [
        rng.standard_normal(s).astype(BF16) for s in [(), (0, 3), (20000,), (40, 512), (9000, 3)]
    ]
    assert float(global_norm(tree)) == pytest.approx(exact_norm(tree), 1e-5)


@pytest.mark.optimized
def test_under_the_limit_nothing_changes(rng):
    tree = [mixed_tree(rng), np.array([-0.0, 1e-40], F32), np.zeros(3, BF16)]
    jax.tree.map(assert_same_bits, jax.jit(lambda tree: clip(tree, 100))(tree), tree)
    assert_same_bits(clip(tree[2], 0), tree[2])


@pytest.mark.parametrize("size", [1e18, 1e20, 1e30, 3e38])
@pytest.mark.parametrize("max_norm", [1e-3, 1e6])
def test_huge_finite_gradients_are_clipped(size, max_norm, rng):
    tree = [(size * rng.uniform(-1, 1, 1000)).astype(dtype) for dtype in (BF16, F32)]
    norm, clipped = jax.jit(lambda tree: (global_norm(tree), clip(tree, max_norm)))(tree)
    assert float(norm) == (pytest.approx(exact_norm(tree), 1e-5) if size < 1e38 else np.inf)
    assert_clipped(clipped, tree, max_norm)


@pytest.mark.parametrize("size", [1e-36, 1e-25, 1e-19, 1e-10])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_tiny_gradients_have_their_norm_and_are_clipped(size, dtype):
    tree = [np.full(100, size, dtype)]
    norm, clipped = jax.jit(lambda tree: (global_norm(tree), clip(tree, 5 * size)))(tree)
    assert float(norm) == pytest.approx(exact_norm(tree), rel=1e-6, abs=0)
    assert_clipped(clipped, tree, 5 * size)


@pytest.mark.parametrize(("size", "max_norm"), [(1e60, 1), (1e300, 1), (1e-200, 1e-201)])
def test_float64_gradients_of_any_size_are_clipped(size, max_norm):
    with jax.enable_x64():
        wide, zeros = clip([jnp.array([3 * size, 4 * size]), jnp.zeros(2, BF16)], max_norm)
    np.testing.assert_allclose(wide, [0.6 * max_norm, 0.8 * max_norm], rtol=1e-12)
    assert (zeros.dtype, zeros.tolist()) == (BF16, [0, 0])


@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("max_norm", [1.0, np.inf])
def test_a_non_finite_gradient_makes_every_leaf_nan(poison, max_norm, rng):
    tree = mixed_tree(rng)
    tree["float16"][3, 3] = poison
    assert all(np.isnan(f64(leaf)).all() for leaf in jax.tree.leaves(clip(tree, max_norm)))


def test_other_leaves_pass_through():
    others = [jnp.arange(3), jax.random.key(0), np.zeros(2, jax.dtypes.float0), None]
    *kept, clipped = clip([*others, jnp.array([3.0, 4])], 1)
    assert all(a is b for a, b in zip(kept, others, strict=True))
    np.testing.assert_allclose(clipped, [0.6, 0.8], rtol=1e-6)
    assert (float(global_norm({})), clip({}, 1)) == (0, {})


# Replicated as after data parallelism, by tensor, by pipeline stage, and by both.
SPECS = {"bfloat16": P(), "float16": P(None, "b"), "float32": P("a"), "both": P(*AB)}
OVER = {"bfloat16": None, "float16": "b", "float32": "a", "both": AB}


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("types", "check_vma", "over"),
    [
        (AUTO, None, None),
        (EXPLICIT, None, None),
        (AUTO, True, None),
        (AUTO, False, OVER),
        (AUTO, True, OVER),
    ],
)
def test_across_devices(types, check_vma, over, rng):
    tree = {**mixed_tree(rng), "both": rng.standard_normal((8, 64)).astype(BF16)}

    def fn(tree):
        return global_norm(tree, sharded_over=over), clip(tree, 2, sharded_over=over)

    if check_vma is not None:
        fn = jax.shard_map(fn, in_specs=(SPECS,), out_specs=(P(), SPECS), check_vma=check_vma)
    (norm, clipped), _ = run_sharded(fn, [tree], [SPECS], (P(), SPECS), types)
    assert float(norm) == pytest.approx(exact_norm(tree))
    assert_clipped(clipped, tree, 2)


@pytest.mark.usefixtures("on_cpu")
def test_a_gathered_leaf_counts_once(rng):
    x = rng.standard_normal(8, F32)

    @jax.shard_map(in_specs=P("b"), out_specs=P())
    def fn(x):
        return global_norm([all_gather(x, "b", tiled=True), (x, x)], sharded_over=[None, "b"])

    assert float(run_sharded(fn, [x], [P("b")], P())[0]) == pytest.approx(exact_norm([x] * 3))


def test_pmap(rng):
    x, shared = rng.standard_normal((8, 4), F32), rng.standard_normal(4, F32)
    fn = jax.pmap(
        lambda x: global_norm((x, shared), sharded_over=("i", None)),
        "i",
        devices=jax.devices("cpu"),
    )
    np.testing.assert_allclose(fn(x), exact_norm([x, shared]), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: clip_by_global_norm(-1), ValueError, "max_norm must be 0 or more, got -1"),
        (lambda: clip_by_global_norm(np.nan), ValueError, "max_norm must be 0 or more, got nan"),
        (lambda: clip_by_global_norm("1"), TypeError, "max_norm must be a number, got '1'"),
        (lambda: global_norm([1.0], sharded_over="i"), ValueError, "sharded_over must name axes"),
        (lambda: global_norm([1.0], sharded_over={"w": None}), ValueError, "must be a prefix"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
