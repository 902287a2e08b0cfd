"""With `Recipe(batch_invariant=True)`, a token's bits depend on that token alone."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import mixtures
import numpy as np
import pytest
import reference
from jax import P
from meshes import AB, AUTO, EXPLICIT, make_mesh, run_sharded
from programs import lowered_for_cuda
from reference import BF16, E4M3, E5M2, F16, F32, ROW, TILE, assert_close, assert_same_bits, decode

import jaxbf16
from jaxbf16 import Quantized, Recipe, autocast, matmul, moe, quantize, ragged_dot, swiglu
from jaxbf16._ops.gemm.invariant import invariant_product
from jaxbf16._runtime import extension

pytestmark = pytest.mark.optimized

# Full scales round at every block, so another order shows in a float32 result at once.
INVARIANT = Recipe(power_of_two=False, batch_invariant=True)
COUNTS = {"xla": [1, 150], "cuda": [1, 17, 32, 33, 129, 700, 16384]}


@pytest.fixture
def recipe(kernel_backend):
    return dataclasses.replace(INVARIANT, backend=kernel_backend)


def normal(rng, *shape, dtype=F32):
    return (rng.standard_normal(shape, F32) * shape[-2] ** -0.5).astype(dtype)


def stored(w):
    return quantize(w.mT, TILE, power_of_two=False).mT


def check_invariance(layer, of_tokens, weights, recipe):
    """`layer(of_tokens, weights)` gives the last tokens the bits that they have among all."""
    counts, run = COUNTS[recipe.backend], jax.jit(layer)
    of_tokens, weights = jax.device_put((of_tokens, weights))
    whole, in_fp8 = np.asarray(run(of_tokens, weights)), list(map(stored, weights))

    @functools.partial(jax.jit, static_argnums=2)
    def differentiated(of_tokens, weights, first):
        y, pullback = jax.vjp(lambda own: layer(of_tokens, weights[:first] + own), weights[first:])
        return y, pullback(y)

    # Only the last weight is differentiated, and then all are.
    for count, way in zip(counts, itertools.cycle([-1, 0])):
        last = jax.tree.map(lambda x: x[-count:], of_tokens)  # noqa: B023
        if count < counts[-1]:
            assert_same_bits(run(last, in_fp8), whole[-count:])
        assert_same_bits(differentiated(last, weights, way)[0], whole[-count:])
    return whole


def tokens_for(rng, recipe, width, dtype):
    shape = max(COUNTS[recipe.backend]), width
    return rng.standard_normal(shape, F32).astype(dtype)


@pytest.mark.parametrize(("dtype", "n"), [(F32, 75), (BF16, 1024)])
def test_matmul(dtype, n, recipe, rng):
    k = 400 if recipe.backend == "xla" else 4240
    x, w = tokens_for(rng, recipe, k, dtype), normal(rng, k, n)
    y = check_invariance(lambda x, ws: matmul(x, *ws, recipe=recipe), x, [w], recipe)
    assert_close(y[:150], reference.linear(x[:150], w, y[:150], recipe)[0])


@pytest.mark.parametrize("dtype", [BF16, F32, pytest.param(F16, marks=pytest.mark.gpu)])
def test_swiglu(dtype, recipe, rng):
    k, hidden = (144, 272) if recipe.backend == "xla" else (1168, 2064)
    x = tokens_for(rng, recipe, k, dtype)
    weights = [normal(rng, k, hidden), normal(rng, k, hidden), normal(rng, hidden, 200)]
    y = check_invariance(lambda x, ws: swiglu(x, *ws, recipe=recipe), x, weights, recipe)
    ordinary = dataclasses.replace(recipe, batch_invariant=False)
    assert_close(
        y[:150], jax.jit(swiglu, static_argnames="recipe")(x[:150], *weights, recipe=ordinary), 2e-2
    )


def test_ragged_dot(recipe, rng):
    x, w = tokens_for(rng, recipe, 400, F32), normal(rng, 4, 400, 272)
    groups = np.sort(np.append(rng.integers(0, 4, len(x) - 1), 3)).astype(np.int32)

    def layer(of_tokens, weights):
        sizes = jnp.bincount(of_tokens[1], length=4)
        return ragged_dot(of_tokens[0], *weights, sizes, recipe=recipe)

    y = check_invariance(layer, (x, groups), [w], recipe)
    assert_close(y, reference.ragged_linear(x, w, y, np.bincount(groups), recipe)[0])


def experts_layer(of_tokens, weights, **options):
    return moe(of_tokens[0], *weights, *of_tokens[1:], **options)


def experts_case(rng, tokens, dtype):
    case = mixtures.random_case(rng, tokens, 8, 3, 128, 128, dtype, F32)
    return mixtures.gaussian(rng, case)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.gpu)])
def test_moe(dtype, recipe, rng):
    case = experts_case(rng, max(COUNTS[recipe.backend]), dtype)
    case.experts[-2, 1] = -1
    layer = functools.partial(experts_layer, recipe=recipe)
    y = check_invariance(layer, (case.x, case.experts, case.weights), list(case[1:4]), recipe)
    assert_close(y, mixtures.expected_passes(case, recipe)[0], mixtures.BOUND)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 7])
def test_few_choices_get_the_bits_of_sorted_rows(tokens, rng):
    """With seven tokens, each CTA takes several tiles, and skips those of invalid choices."""
    case = mixtures.gaussian(rng, mixtures.random_case(rng, 100, 64, 4, 1280, 384))
    case.experts[0, 1:], case.experts[3] = [-1, 64, case.experts[0, 0]], -(2**31)
    case.weights[0, 1:3] = np.nan
    run = jax.jit(functools.partial(experts_layer, recipe=INVARIANT))
    of_tokens, weights = (case.x, case.experts, case.weights), list(map(stored, case[1:4]))
    few = run([a[:tokens] for a in of_tokens], weights)
    assert_same_bits(few, run(of_tokens, weights)[:tokens])
    expected = mixtures.expected_passes(case, INVARIANT)[0]
    assert_close(few, expected[:tokens], mixtures.BOUND)


def test_on_a_gpu_few_choices_are_not_sorted(rng):
    case = experts_case(rng, 1, BF16)
    layer = functools.partial(experts_layer, recipe=INVARIANT)
    text = lowered_for_cuda(layer, (case.x, case.experts, case.weights), case[1:4])
    assert re.findall(r"@jaxbf16_moe_(\w+)", text) == ["few_tokens_invariant", "combine"]


def test_an_unmodified_function_under_autocast(recipe, rng):
    def mlp(weights, x):
        return (jax.nn.silu(x @ weights[0]) * (x @ weights[1])) @ weights[2]

    x, weights = tokens_for(rng, recipe, 256, BF16), [normal(rng, 256, 256, dtype=BF16)] * 3
    run = jax.jit(autocast(mlp, fp8=recipe))
    expected = jax.jit(functools.partial(swiglu, recipe=recipe))(x, *weights)
    assert_same_bits(run(weights, x[:1]), expected[:1])


@pytest.mark.parametrize("formats", [(E4M3, E4M3), (E5M2, E4M3), (E5M2, E5M2)], ids=str)
def test_in_plain_jax_the_order_within_a_chunk_changes_nothing(formats, rng):
    """The values are any finite ones, and one row has the largest in every place."""

    def operand(rows, dtype, block):
        values = rng.integers(0, 256, (rows, 64), np.uint8).view(dtype)
        values[~np.isfinite(values.astype(F32))] = 0
        values[0] = reference.TOP[dtype]
        return Quantized(values, np.ones((-(-rows // block[0]), 1), F32), block)

    a, b = operand(40, formats[0], ROW), operand(30, formats[1], TILE)
    order, product = rng.permutation(64), jax.jit(invariant_product, static_argnums=2)
    shuffled = (Quantized(q.values[:, order], q.scales, q.block) for q in (a, b))
    assert_same_bits(product(*shuffled, F32), product(a, b, F32))
    error = np.abs(product(a, b, F32) - decode(a) @ decode(b).T)
    assert (error <= 2**-21 * (np.abs(decode(a)) @ np.abs(decode(b)).T)).all()


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.filterwarnings("ignore:.*the op needs all of it")
@pytest.mark.parametrize(
    ("tokens", "up", "types"),
    [(P(), P(None, "b"), EXPLICIT), (P("a"), P("a", "b"), AUTO), (P(None, "b"), P("b"), AUTO)],
)
def test_a_dense_layer_has_one_devices_bits_on_any_mesh(tokens, up, types, rng):
    x = rng.standard_normal((2, 512), F32)
    args = x, normal(rng, 512, 512), normal(rng, 512, 512), normal(rng, 512, 512)
    layer, down = functools.partial(swiglu, recipe=INVARIANT), P(*(*up, None)[1::-1])
    y, _ = run_sharded(layer, args, (tokens, up, up, down), P(), types)
    assert_same_bits(y, jax.jit(layer)(*args))


@pytest.mark.usefixtures("on_cpu")
def test_a_contracted_axis_is_gathered_with_a_warning_even_if_it_is_one_of_several(rng):
    x, w = rng.standard_normal((2, 4, 128), F32), normal(rng, 4, 128, 64)
    layer = functools.partial(jaxbf16.einsum, "thd,hdo->to", recipe=INVARIANT)
    with pytest.warns(UserWarning, match="the op needs all of it"):
        y, _ = run_sharded(layer, (x, w), (P(None, "b"), P("b")), P())
    assert_same_bits(y, jax.jit(layer)(x, w))


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("is_manual", [False, True])
def test_under_expert_parallelism_the_devices_add_in_one_order(is_manual, rng):
    case = experts_case(rng, 64, F32)
    layer = functools.partial(experts_layer, recipe=INVARIANT, axis_name=AB if is_manual else None)
    if is_manual:
        layer = jax.shard_map(layer, mesh=make_mesh(), in_specs=P(AB), out_specs=P(AB))
    results = []
    for count in (64, 8):
        args = [a[-count:] for a in (case.x, case.experts, case.weights)], list(case[1:4])
        y, collectives = run_sharded(layer, args, ([P(AB)] * 3, [P(AB)] * 3), P(AB))
        # Those two would leave the order to the communication library.
        assert not {"all-reduce", "reduce-scatter"} & {own.kind for own in collectives}
        results.append(y)
    assert_same_bits(results[1], results[0][-8:])
    assert_close(results[0], mixtures.expected_passes(case, INVARIANT)[0], mixtures.BOUND)


@pytest.mark.parametrize("m", [1, 100, 512])  # "auto" gives the last to cuBLASLt otherwise.
def test_on_a_gpu_only_the_forward_product_is_constrained(m):
    def passes(x, w):
        y, pullback = jax.vjp(functools.partial(matmul, recipe=INVARIANT), x, w)
        return y, pullback(y)

    x, w = jax.ShapeDtypeStruct((m, 4096), BF16), jax.ShapeDtypeStruct((4096, 4096), F32)
    gemms = re.findall(r"custom_call @jaxbf16_fp8_gemm(\w*)", lowered_for_cuda(passes, x, w))
    assert sorted(name.endswith("_invariant") for name in gemms) == [False, False, True]


def test_no_plan_splits_k_or_multiplies_the_scales_in_tf32():
    try:
        native = extension.load()
    except extension.Unavailable as error:
        pytest.skip(str(error))
    kinds = {False: set(), True: set()}
    sizes = itertools.product([1, 17, 100, 300, 1000, 16384], [75, 1024, 14336], [128, 14336])
    for (m, n, k), of_w, invariant in itertools.product(sizes, [1, 3], kinds):
        plan = native.gemm_plan(1, m, n, k, 1, of_w, False, invariant, 132)
        _, columns, column_scales, _, _, splits, _ = plan
        kinds[invariant].add("split" if splits > 1 else "tf32" * (column_scales and columns > 128))
    assert kinds == {False: {"", "split", "tf32"}, True: {""}}


def test_the_flag_may_be_a_numpy_bool():
    assert Recipe(batch_invariant=np.True_).batch_invariant is True


def test_what_cannot_be_invariant_says_so():
    with pytest.raises(ValueError, match=r"batch_invariant needs .* got 'cublaslt'"):
        Recipe(backend="cublaslt", batch_invariant=True)
    with pytest.raises(TypeError, match="batch_invariant"):
        Recipe(batch_invariant="no")
    with pytest.raises(ValueError, match="loss is not batch invariant"):
        jaxbf16.linear_cross_entropy(
            jnp.ones((1, 4)), jnp.ones((4, 4)), np.int32([0]), recipe=INVARIANT
        )
