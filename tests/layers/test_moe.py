import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from explained import rows_of
from mixtures import BOUND, check, expected_passes, gaussian, passes, random_case
from programs import custom_calls, equations, lowered_for_cuda
from reference import BF16, E4M3, E5M2, F16, F32, TILE, assert_close, assert_same_bits, f64

from jaxbf16 import Quantized, Recipe, autocast, moe, monitor, prequantize, saveable, swiglu
from jaxbf16._layers.moe.operands import Inputs
from jaxbf16._layers.moe.plain import PlainExperts
from jaxbf16._layers.moe.sm90 import Sm90Experts
from jaxbf16._layers.weights import GemmWeight
from jaxbf16._sharding.cuts import Cuts


@functools.partial(jax.jit, static_argnums=1)
def run(case, recipe):
    return passes(functools.partial(moe, recipe=recipe), *case)


def stored(w, dtype=E4M3):
    """As a checkpoint has it, `[E, out, in]`."""
    return reference.quantize(w.swapaxes(-1, -2), TILE, dtype)


def targets(fn, *args):
    calls = custom_calls(lowered_for_cuda(fn, *args), "")
    return sorted(call.split("@jaxbf16_")[1].split("(")[0] for call in calls)


ROUTINGS = {
    "random": lambda experts: experts,
    "all on one expert": lambda experts: np.full_like(experts, 3),
    "idle experts": lambda experts: experts // 2 * 2,
    "repeated": lambda experts: experts[:, [0, 1, 0]],
    "whole blocks": lambda experts: np.arange(experts.size).reshape(-1, 3) // 128,
    "invalid": lambda experts: np.int32([-(2**31), -1, 4, 5, 2**31 - 1])[experts],
    "none valid": lambda experts: experts + 5,
}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_any_routing_matches_float64(routing, kernel_backend, rng):
    case, recipe = random_case(rng, 150, 5, 3, 256, 384), Recipe(backend=kernel_backend)
    # This leaves NaN in the memory that the next run gets.
    jax.block_until_ready(run(case._replace(x=case.x * BF16.type(np.nan)), recipe))
    case = case._replace(experts=ROUTINGS[routing](case.experts).astype(np.int32))
    invalid = (case.experts < 0) | (case.experts >= 5)
    case.weights[invalid] = np.nan
    case.x[invalid.all(1)], case.dy[invalid.all(1)] = np.nan, np.inf
    check(run(case, recipe), expected_passes(case, recipe))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "count", "k", "width", "hidden"),
    [
        (1, 8, 2, 128, 128),
        (700, 512, 8, 128, 128),
        (300, 1030, 2, 128, 128),  # This is more than the kernels sort.
        (5000, 3, 1, 512, 512),  # Its CTAs multicast, and take several tiles each.
        (2000, 2, 2, 256, 256),
        (1500, 7, 11, 384, 768),
        (200, 4, 2, 200, 72),
    ],
)
def test_any_shape_on_the_gpu(tokens, count, k, width, hidden, rng):
    case, recipe = random_case(rng, tokens, count, k, width, hidden), Recipe(backend="cuda")
    first, again = run(case, recipe), run(case, recipe)
    check(first, expected_passes(case))
    jax.tree.map(assert_same_bits, first, again)


@pytest.mark.gpu
@pytest.mark.parametrize(("wgrad", "w_dtype"), [("vector", BF16), ("tile", F32)])
def test_the_rows_of_large_experts_are_cut_for_dw(wgrad, w_dtype, rng):
    case, recipe = random_case(rng, 5000, 20, 4, 256, 384, w_dtype=w_dtype), Recipe(wgrad=wgrad)
    case.experts[:, :2], case.experts[:3500, 2] = 7, 19
    check(run(case, recipe), expected_passes(case, recipe))


@pytest.mark.gpu
@pytest.mark.parametrize("in_kernels", [True, False])
def test_products_that_were_not_kept_are_mended(in_kernels, rng):
    case, recipe = random_case(rng, 200, 3, 2), Recipe(backend="cuda")

    @jax.jit
    def whole_and_mended(x, stored, experts, is_valid):
        inputs = Inputs(x, *(GemmWeight(w, E4M3) for w in stored))
        own = (
            Sm90Experts(recipe, experts, 3)
            if in_kernels
            else PlainExperts(recipe, BF16, experts, 3, Cuts())
        )
        whole = own.products(inputs)
        old = jnp.where(is_valid[:, None, None, None], -whole, 7)
        return whole, own.mended(inputs, old, is_valid)

    is_valid = rng.random(200) < 0.5
    whole, mended = whole_and_mended(case.x, list(map(stored, case[1:3])), case.experts, is_valid)
    assert_same_bits(mended, np.where(is_valid[:, None, None, None], -whole, whole))


def test_partial_blocks_in_float32_with_several_token_axes(rng):
    case = random_case(rng, (2, 9), 3, 2, 200, 72, F32, F32)
    check(run(case, Recipe()), expected_passes(case))


RECIPES = [
    {"wgrad": "tile", "gradient_dtype": E5M2, "power_of_two": False},
    {"dgrad": "bf16", "forward_dtype": E5M2},
    {"wgrad": "bf16"},
]


@pytest.mark.parametrize("options", RECIPES, ids=lambda options: next(iter(options)))
def test_the_recipe_is_honoured(options, kernel_backend, rng):
    case, recipe = (
        gaussian(rng, random_case(rng, 140, 2, 2, w_dtype=F32)),
        Recipe(**options, backend=kernel_backend),
    )
    results = run(case, recipe)
    check(results, expected_passes(case, recipe))
    assert [y.dtype for y in results] == [BF16, BF16, F32, F32, F32, F32]
    with pytest.raises(AssertionError):
        check(results, expected_passes(case))


def test_terms_that_cancel_are_added_in_float32(kernel_backend, rng):
    x, *matrices, _, _, _ = random_case(rng, 20, 2, 1)
    layer = jax.jit(functools.partial(moe, x, *matrices, recipe=Recipe(backend=kernel_backend)))
    experts = np.tile(np.int32([0, 1, 0]), (20, 1))
    small, cancelled = (layer(experts, np.tile(np.float32([w, 1, -w]), (20, 1))) for w in (0, 512))
    assert_close(cancelled, f64(small), 2e-3)


def test_it_is_close_to_the_unquantized_mixture(rng):
    def exact(x, w_gate, w_up, w_down, experts, weights):
        gate, up = (jnp.einsum("td,tkdh->tkh", x, w[experts]) for w in (w_gate, w_up))
        return jnp.einsum("tkh,tkhd,tk->td", jax.nn.silu(gate) * up, w_down[experts], weights)

    case = gaussian(rng, random_case(rng, 128, 3, 2, dtype=F32, w_dtype=F32))
    expected = jax.jit(functools.partial(passes, exact))(*case)
    for actual, wanted in zip(run(case, Recipe()), expected, strict=True):
        assert_close(actual, wanted, 0.08)


@pytest.mark.parametrize(
    ("tokens", "k", "width", "hidden"),
    [(1, 8, 256, 128), (3, 2, 1408, 1152), (1, 19, 128, 384), (40, 3, 256, 128)],
)
def test_decoding_with_stored_weights(tokens, k, width, hidden, kernel_backend, rng):
    if kernel_backend == "xla":
        width, hidden = 128, 128
    case, recipe = random_case(rng, tokens, 12, k, width, hidden), Recipe(backend=kernel_backend)
    case.experts[0, 1], case.weights[0, 1] = (12 if k > 2 else -1), np.nan
    layer = jax.jit(lambda x, ws, *routing: moe(x, *(w.mT for w in ws), *routing, recipe=recipe))
    y = layer(case.x, list(map(stored, case[1:4])), case.experts, case.weights)
    assert_close(y, expected_passes(case)[0], BOUND)


def test_one_choice_of_weight_one_is_swiglu(rng):
    x, *matrices, _, _, _ = random_case(rng, 1, 2, 1, dtype=F16)
    y = jax.jit(moe)(x[0], *matrices, np.uint8([1]), np.ones(1, BF16))
    assert y.dtype == F16
    assert_close(y, f64(jax.jit(swiglu)(x[0], *(w[1] for w in matrices))), BOUND)


def test_an_index_too_wide_for_int32_is_invalid(rng):
    x, *matrices, _, _, _ = random_case(rng, 1, 2, 1)
    experts = np.int64([[2**32 + 1, -(2**32)]])
    assert not jax.jit(lambda: moe(x, *matrices, experts, np.ones((1, 2), F32)))().any()


@pytest.mark.parametrize("empty", range(5))
def test_an_empty_axis_gives_zeros(empty, rng):
    case = random_case(rng, *(0 if i == empty else 2 for i in range(5)))
    for result, like in zip(run(case, Recipe()), (case.x, *case[:4], case.weights), strict=True):
        assert result.shape == like.shape
        assert not np.asarray(result).any()


@pytest.mark.parametrize("wanted", [(0,), (3,), (2, 5)], ids=str)
def test_some_gradients_alone_with_other_forms_of_weights(wanted, kernel_backend, rng):
    case, recipe = random_case(rng, 30, 2, 2), Recipe(backend=kernel_backend)

    def loss(x, w_gate, w_up, w_down, experts, weights):
        gate = jax.tree.map(jnp.asarray, stored(case.w_gate)).mT
        y = moe(x, gate, prequantize(w_up), w_down, experts, weights, recipe=recipe)
        return jnp.vdot(y.astype(F32), case.dy.astype(F32))

    expected = expected_passes(case)
    check(jax.jit(jax.grad(loss, wanted))(*case[:6]), [expected[min(i + 1, 5)] for i in wanted])


def test_vmap_over_tokens_is_one_layer_and_over_weights_is_several(kernel_backend, rng):
    layer = functools.partial(moe, recipe=Recipe(backend=kernel_backend))
    case = random_case(rng, (2, 20), 2, 2)
    of_tokens = jax.vmap(layer, (0, None, None, None, 0, 0))
    check(jax.jit(functools.partial(passes, of_tokens))(*case), expected_passes(case))

    cases = [random_case(rng, 20, 2, 2) for _ in range(2)]
    stacked = jax.tree.map(lambda *pair: np.stack(pair), *cases)
    results = jax.jit(functools.partial(passes, jax.vmap(layer)))(*stacked)
    for i, own in enumerate(cases):
        check([np.asarray(y)[i] for y in results], expected_passes(own))


def test_new_routing_compiles_nothing(rng):
    layer, case = jax.jit(lambda *args: moe(*args)), random_case(rng, 1, 2, 1)
    for experts in ([[0]], [[7]]):
        layer(*case[:4], np.int32(experts), case.weights)
    assert layer._cache_size() == 1


def test_the_kernels_do_all_the_work_on_rows(rng):
    case = random_case(rng, 300, 4, 2, 256, 128)
    backward = ["gradient_gemm", "requantize", "requantize"]
    in_both = ["combine", "sort", "summed_gemm"] * 2
    expected = [f"moe_{name}" for name in ["swiglu_gemm", *backward, *in_both]]
    both = functools.partial(passes, moe)
    assert targets(both, *case) == sorted(expected + ["quantize"] * 5 + ["moe_wgrad_gemm"] * 3)
    gathers = [line for line in lowered_for_cuda(both, *case).splitlines() if ".gather" in line]
    assert all(line.endswith("xf32>") for line in gathers)  # Those are of scales.

    def decode(x, ws, *routing):
        return moe(x[:1], *(w.mT for w in ws), *(a[:1] for a in routing))

    assert targets(decode, case.x, list(map(stored, case[1:4])), *case[4:6]) == ["moe_few_tokens"]


def test_the_backward_pass_keeps_x_in_fp8_and_the_two_products(rng):
    tokens, k, width, hidden = 300, 4, 256, 128
    case = random_case(rng, tokens, 5, k, width, hidden)
    kept = jax.eval_shape(lambda *args: jax.vjp(moe, *args)[1], *case[:6])
    of_tokens = [x for x in jax.tree.leaves(kept) if x.shape[:1] != (5,) and x.size > tokens * k]
    assert {(x.shape, x.dtype) for x in of_tokens} == {
        ((tokens, width), E4M3),
        ((tokens, k, 2, hidden), BF16),
    }


@pytest.mark.parametrize(("policy", "expected"), [(None, [False, True]), (saveable, [True])])
def test_only_the_pass_that_checkpoint_repeats_keeps_products(policy, expected, rng):
    both = functools.partial(passes, jax.checkpoint(moe, policy=policy))
    jaxpr = jax.make_jaxpr(both)(*random_case(rng, 8, 2, 2)).jaxpr
    pruned, _ = jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * 6)
    ops = [eqn.params.get("op") for eqn in equations(pruned)]
    assert [bool(op.kept_fields) for op in ops if hasattr(op, "kept_fields")] == expected


def model(case):
    def loss(params, x):
        return moe(x, params["gate"], params["up"], params["down"], *case[4:6]).astype(F32).sum()

    return loss, dict(zip(("gate", "up", "down"), case[1:4], strict=True))


def test_explain_names_each_product(rng):
    case = random_case(rng, 8, 2, 2, w_dtype=F32)
    loss, params = model(case)
    rows = rows_of(jax.grad(autocast(loss), (0, 1)), params, case.x)
    assert [row[0] for row in rows] == [*params, "down", "gate", "up", *params]
    assert {row[2] for row in rows} == {"FP8"}


def test_monitor_sees_every_operand(rng):
    case = random_case(rng, 8, 2, 2)
    case.experts[0, 0] = -1
    loss, params = model(case)
    _, health = jax.jit(monitor(jax.grad(loss, (0, 1))))(params, case.x)
    scalars = {key: float(value) for key, value in health.scalars().items()}
    products = {"forward": "x w", "dgrad": "dy w", "wgrad": "x dy"}
    assert {key for key in scalars if key.endswith("/amax")} == {
        f"{path}/{product}/{operand}/amax"
        for path in params
        for product, operands in products.items()
        for operand in operands.split()
    }
    assert not any(value for key, value in scalars.items() if key.endswith("nonfinite"))
    assert scalars["up/forward/w/amax"] == abs(f64(case.w_up)).max()
    assert 0.01 < scalars["down/forward/x/error"] < 0.04
    assert 0.01 < scalars["gate/wgrad/dy/error"] < 0.04


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w_down": np.ones((2, 128, 64), F32)}, ValueError, r"w_down\[E, H, D\], got shapes"),
        ({"w_gate": np.ones((128, 128), F32)}, ValueError, r"needs x\[..., D\]"),
        ({"w_up": Quantized(0, 0, (1, 128))}, ValueError, "moe: w_up.block"),
        ({"experts": np.ones((4, 2), F32)}, TypeError, "moe: experts must be integers"),
        ({"experts": np.ones((4, 3), np.int32)}, ValueError, r"\(4, 3\) and \(4, 2\)"),
        ({"weights": np.ones((4, 2), np.int32)}, TypeError, "moe: weights must be bfloat16"),
        ({"axis_name": "experts"}, ValueError, "enclosing shard_map"),
        ({"recipe": Recipe(backend="cublaslt")}, ValueError, "does not implement it"),
    ],
)
def test_bad_arguments_are_named(changes, error, message, rng):
    arguments = random_case(rng, 4, 2, 2)._asdict()
    del arguments["dy"]
    with pytest.raises(error, match=message):
        moe(**arguments | changes)


def test_other_derivatives_raise(rng):
    case = random_case(rng, 4, 2, 2, dtype=F32)
    loss = functools.partial(model(case)[0], model(case)[1])
    with pytest.raises(TypeError, match="moe has reverse-mode derivatives only"):
        jax.jit(jax.jacfwd(loss)).lower(case.x)
    with pytest.raises(TypeError, match="moe has first derivatives only"):
        jax.eval_shape(jax.grad(lambda x: jax.grad(loss)(x).sum()), case.x)
