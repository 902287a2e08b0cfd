import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from explained import fp8_share, precisions, rows_of
from jax import lax
from reference import BF16, F16, F32, TILE, assert_close, f64

from jaxbf16 import Recipe, autocast, matmul, monitor, quantize

W, X = jax.ShapeDtypeStruct((128, 128), F32), jax.ShapeDtypeStruct((8, 128), F32)


def chain(params, x):
    return functools.reduce(jnp.matmul, params.values(), x)


def test_the_first_rule_that_is_found_decides_and_the_rest_follow_the_defaults():
    params = dict.fromkeys(["down", "head", "lm_head", "router", "up", "up_half"], W)
    rules = {"half": F16, re.compile("^up"): BF16, "router": jnp.float32, "^head": Recipe()}
    assert precisions(autocast(chain, fp8=Recipe(), rules=rules), params, X) == {
        "down": "FP8",
        "head": "FP8",
        "lm_head": "bfloat16",
        "router": "float32",
        "up": "bfloat16",
        "up_half": "float16",
    }


def test_a_recipe_needs_no_fp8_and_holds_in_both_passes(rng):
    recipe = Recipe(wgrad="bf16", power_of_two=False)
    x, w, dy = (rng.standard_normal((16, 16)).astype(BF16).astype(F32) for _ in range(3))
    y, pullback = jax.vjp(autocast(chain, rules={"w": recipe}), {"w": w}, x)
    dw, dx = pullback(dy)
    for actual, expected in zip((y, dx, dw["w"]), reference.linear(x, w, dy, recipe), strict=True):
        assert_close(actual, expected, 3e-3)


def test_float32_means_operands_and_result_in_both_passes(rng):
    x, w, dy = rng.standard_normal((3, 128, 128), F32)
    y, pullback = jax.vjp(autocast(chain, rules={"w": F32}), {"w": w}, x)
    dw, dx = pullback(dy)
    x, w, dy = map(f64, (x, w, dy))
    for actual, expected in zip((y, dx, dw["w"]), (x @ w, dy @ w.T, x.T @ dy), strict=True):
        assert_close(actual, expected, 1e-6)


def stack(params, x, reverse=False):
    def layer(x, own):
        y = jnp.tanh(x @ own["up"]) @ own["down"]
        return x + y, y

    return lax.scan(layer, x, params, reverse=reverse)


def test_single_layers_of_a_scan_are_listed():
    params = dict.fromkeys(["up", "down"], jax.ShapeDtypeStruct((32, 128, 128), F32))
    fn = autocast(stack, fp8=Recipe(), rules={r"\[(0|31)\]$": BF16, "down$": F32})
    assert precisions(fn, params, X) == {
        **dict.fromkeys(["up[0]", "down[0]", "up[31]", "down[31]"], "bfloat16"),
        "up[1:31]": "FP8",
        "down[1:31]": "float32",
    }
    assert fp8_share(fn, params, X) == pytest.approx(30 / 64, abs=1e-3)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_gives_what_its_layers_give_one_by_one(reverse, stored, rng):
    params = {name: rng.standard_normal((4, 128, 128), F32) / 12 for name in ("up", "down")}
    params = jax.tree.map(lambda w: quantize(w, TILE), params) if stored else params
    x = rng.standard_normal((8, 128), F32)

    def scanned(params, x):
        fn = functools.partial(stack, reverse=reverse)
        return autocast(fn, fp8=Recipe(), rules={r"up\[1\]": F32})(params, x)

    def one_by_one(params, x):
        ys = [None] * 4
        for i in range(4)[:: -1 if reverse else 1]:
            fn = autocast(stack, fp8=Recipe(), rules={"up": F32} if i == 1 else None)
            x, ys[i] = fn(jax.tree.map(lambda w, i=i: w[i : i + 1], params), x)
        return x, jnp.concatenate(ys)

    def passes(fn):
        y, pullback = jax.vjp(fn, params, x)
        dw, dx = pullback(y)
        return y, dx, None if stored else dw

    results = jax.jit(lambda: [passes(scanned), passes(one_by_one)])()
    # FP8 in place of float32 in that one product would be 4% off.
    jax.tree.map(functools.partial(assert_close, bound=5e-3), *results)


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (slice(1, None), {"w[1]": "FP8", "w[2]": "bfloat16", "w[3:6]": "FP8"}),
        (slice(None, None, 2), {"w[0]": "FP8", "w[2]": "bfloat16", "w[4]": "FP8"}),
        (slice(None, None, -1), {"w[0:2]": "FP8", "w[2]": "bfloat16", "w[3:6]": "FP8"}),
    ],
)
def test_layers_keep_their_numbers_in_a_part_of_a_stack_as_monitor_has_them(part, expected):
    def fn(params, x):
        return lax.scan(lambda x, w: (x @ w, None), x, params["w"][part])[0]

    args = {"w": jax.ShapeDtypeStruct((6, 128, 128), F32)}, X
    cast = autocast(fn, fp8=Recipe(), rules={r"\[2\]$": BF16})
    assert precisions(cast, *args) == expected
    watched = {name.split("/")[0] for name in jax.eval_shape(monitor(cast), *args)[1].names}
    assert watched == {f"w[{i}]" for i in range(6)[part] if i != 2}


def test_scans_within_scans():
    def nested(w, x):
        return lax.scan(lambda x, w: lax.scan(lambda x, w: (x @ w, None), x, w), x, w["w"])[0]

    fn = autocast(nested, fp8=Recipe(), rules={r"w\[1\]\[2\]": BF16})
    assert precisions(fn, {"w": jax.ShapeDtypeStruct((2, 3, 128, 128), F32)}, X) == {
        "w[0][0:3]": "FP8",
        "w[1][0:2]": "FP8",
        "w[1][2]": "bfloat16",
    }


def test_the_programs_own_request_for_precision_stands():
    fn = autocast(lambda w, x: jnp.dot(x, w, precision="highest"), rules={"": Recipe()})
    assert rows_of(fn, W, X)[0][2::2] == ["float32", "it asks for the highest precision"]


@pytest.mark.parametrize(
    ("fn", "rules", "message"),
    [
        (chain, {"rooter": F32}, "the rule 'rooter' decides no product"),
        (chain, {"": BF16, "a": F32}, "the rule 'a' decides no product"),
        (lambda p, x: matmul(x, p["a"]), {"a": F32}, "the rule 'a' does not change a, which"),
        (lambda p, x: x @ jnp.hstack([*p.values()]), {"b": F32}, "a and others are joined"),
    ],
)
def test_a_rule_that_cannot_do_what_it_says_warns(fn, rules, message):
    with pytest.warns(UserWarning, match=message):
        jax.eval_shape(autocast(fn, rules=rules), {"a": W, "b": W}, X)


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ([("a", F32)], TypeError, "rules must be a dict"),
        ({"(": F32}, ValueError, "a key of rules is not a regular expression"),
        ({3: F32}, TypeError, "a key of rules must be a regular expression, got 3"),
        ({"a": np.int8}, TypeError, "the rule for 'a', unless it is a Recipe, must be .* got int8"),
        ({"a": None}, TypeError, "the rule for 'a', unless it is a Recipe, must be .* got None"),
    ],
)
def test_bad_rules(rules, error, message):
    with pytest.raises(error, match=f"autocast: {message}"):
        autocast(chain, rules=rules)
