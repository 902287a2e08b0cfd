"""Products that rounding would spoil, each beside the harmless programs that look like it."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from explained import fp8_paths, precisions, rows_of
from jax import lax
from programs import with_custom_vjp
from reference import BF16, F32, assert_close, f64

from jaxbf16 import Recipe, autocast

pytestmark = pytest.mark.usefixtures("on_cpu")  # A GPU's float32 products are TF32.

in_fp8 = functools.partial(autocast, fp8=Recipe())


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, F32)


W, X = shaped(128, 128), shaped(4, 128)


def wide_products(fn, *args):
    return [row[0] for row in rows_of(autocast(fn), *args) if row[2] == "float32"]


def kth(s, k=8):
    return jnp.sort(s)[..., -k, None]


def in_groups(s):
    return s.reshape(*s.shape[:-1], 8, -1)


CHOICES = {
    "ranks": lambda s: (s[:, :, None] < s[:, None]).sum(-1) < 8,
    "ranks by differences": lambda s: (s[:, None] - s[:, :, None] > 0).sum(-1) < 8,
    "ranks of each token": jax.vmap(lambda s: jnp.where(s > s[:, None], 1, 0).sum(-1) < 8),
    "difference": lambda s: s - kth(s) >= 0,
    "no difference": lambda s: s - s.max(-1, keepdims=True) == 0,
    "margin": lambda s: s.max(-1, keepdims=True) - s < 0.02,
    "relative margin": lambda s: (s.max(-1, keepdims=True) - s) / abs(s) < 0.02,
    "relu": lambda s: jax.nn.relu(s - kth(s, 9)),
    "relu of a midpoint": lambda s: jax.nn.relu(4 * (s - (kth(s) + kth(s, 9)) / 2)),
    "quantile": lambda s: s > jnp.quantile(s, 0.9, axis=-1, keepdims=True),
    "one token": lambda s: s[0] - jnp.sort(s[0])[-8] >= 0,
    "counted": lambda s: (s == s.max(-1, keepdims=True)).sum(0),
    "groups": lambda s: lax.top_k(in_groups(s).sum(-1), 2)[1],
    "means of groups": lambda s: jnp.exp(in_groups(s)).mean(-1).argmax(-1),
    "best of groups": lambda s: jnp.sort(in_groups(s))[..., -2:].sum(-1).argmax(-1),
}


@pytest.mark.parametrize("choose", CHOICES.values(), ids=CHOICES)
def test_a_router_is_known_however_it_chooses(choose):
    fn = in_fp8(lambda p, x: choose(jax.nn.sigmoid(x @ p["a"] @ p["b"])))
    assert precisions(fn, {"a": W, "b": W}, X) == {"a": "FP8", "b": "float32"}


@pytest.mark.filterwarnings("ignore:.*reaches no product")
def test_such_routers_choose_the_same_experts(rng):
    def route(w, x):
        return [CHOICES[name](x @ w[i]) for i, name in enumerate(["ranks", "difference", "groups"])]

    w, x = rng.standard_normal((3, 128, 128), F32), rng.standard_normal((64, 128), F32)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(in_fp8(route))(w, x), jax.jit(route)(w, x))


def test_a_router_whose_weight_has_an_axis_of_groups_is_known():
    def route(p, x):
        return jnp.einsum("td,dge->tge", x, p["router"]).sum(-1).argmax(-1)

    assert wide_products(route, {"router": shaped(128, 8, 16)}, X) == ["router"]


def losses(logits):
    labels = jnp.zeros((*logits.shape[:-1], 1), int)
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels, -1)[..., 0]


TOTALS = {
    "likelihoods": lambda w, x: losses(x.reshape(2, 2, 128) @ w.T).sum(-1),
    "flat likelihoods": lambda w, x: losses(x @ w.T).reshape(2, 2).sum(-1),
    "errors": lambda w, x: abs(x @ w[:128] - x).mean(-1),
    "attention paid": lambda w, x: jax.nn.softmax(x @ x.T).sum(0),
    "pooled group norm": lambda w, x: (
        jax.nn.standardize(in_groups(x @ w[:128])).reshape(x.shape).mean(0)
    ),
    "norms of heads": lambda w, x: (in_groups(x @ w[:128]) ** 2).sum(-1),
}


@pytest.mark.parametrize("total", TOTALS.values(), ids=TOTALS)
def test_a_choice_by_a_sum_over_a_whole_axis_makes_no_router(total):
    assert not wide_products(lambda w, x: total(w, x).argmin(-1), shaped(2048, 128), X)


def amax(h):
    return abs(h).max(-1, keepdims=True)


NO_CHOICES = {
    "centred": lambda h: jax.nn.relu(h - h.mean(-1, keepdims=True)),
    "normalized": lambda h: jax.nn.relu(jax.nn.standardize(h)),
    "pooled": lambda h: jax.nn.relu(h + h.max(0, keepdims=True)),
    "edges": lambda h: jax.nn.leaky_relu(h[:, None] - h[None]).sum(1),
    "floored softmax": lambda h: jnp.exp(jnp.maximum(h - h.max(-1, keepdims=True), -50)),
    "clipped": lambda h: jnp.clip(h, -0.9 * amax(h), 0.9 * amax(h)),
    "largest tokens": lambda h: h[lax.top_k((h**2).sum(-1), 2)[1]],
    "many terms": lambda h: h[jnp.tile(h, 4).sum(-1).argmax()],
}


@pytest.mark.parametrize("after", NO_CHOICES.values(), ids=NO_CHOICES)
def test_a_layer_is_no_router_for_a_difference_or_a_sum(after):
    def loss(p, x):
        return (after(x @ p["a"]) @ p["b"]).sum()

    for fn in (loss, jax.value_and_grad(loss, 1)):
        assert not wide_products(fn, {"a": W, "b": W}, X)


def scanned(step, h, us):
    return lax.scan(lambda h, u: (step(h, u), None), h, us)[0]


def in_while(step, h, us):
    def body(carry):
        return carry[0] + 1, step(carry[1], jnp.asarray(us)[carry[0]])

    return lax.while_loop(lambda carry: carry[0] < len(us), body, (0, h))[1]


def nested(step, h, us):
    def masked(h, u):
        return lax.cond(u[0] < 99, jax.checkpoint(jax.jit(step)), lambda h, u: h, h, u)

    return scanned(functools.partial(scanned, masked), h, us.reshape(2, -1, *us.shape[1:]))


@pytest.mark.parametrize("loop", [scanned, in_while, nested])
def test_a_linear_recurrence_keeps_its_float32_state(loop, rng):
    def fn(a, us):
        return loop(lambda h, u: a @ h + u, jnp.zeros(8), us)

    m, us = rng.standard_normal((8, 8)), 1 + rng.standard_normal((1024, 8), F32) / 8
    a = (0.999 * np.eye(8) + (m - m.T) / 1000).astype(F32)
    expected = functools.reduce(lambda h, u: f64(a) @ h + u, f64(us), np.zeros(8))
    assert_close(autocast(fn)(a, us), expected, 1e-4)


def oscillator(p, state, u):
    x, v = state
    return x + v / 8, v - x @ p["a"] / 8 + u @ p["b"]


apply = jax.jit(lambda x, w: x @ w)
RECURRENCES = {
    "one call for both": (lambda p, h, u: apply(h, p["a"]) + apply(u, p["b"]), X, ["a"]),
    "gated by its input": (lambda p, h, u: jax.nn.sigmoid(u @ p["b"]) * (h @ p["a"]), X, ["a"]),
    "two carries": (oscillator, (X, X), ["a"]),
    "read out": (lambda p, c, u: (c[0] @ p["a"], c[1] + c[0] @ p["b"]), (X, X), ["a"]),
    "tanh": (lambda p, h, u: jnp.tanh(h @ p["a"] + u), X, []),
    "relu": (lambda p, h, u: h + jax.nn.leaky_relu(h @ p["a"]) @ p["b"], X, []),
    "bilinear": (lambda p, h, u: h + (h @ p["a"]) * (h @ p["b"]), X, []),
    "normalized": (lambda p, h, u: h + jax.nn.standardize(h) @ p["a"], X, []),
    "attention": (lambda p, h, u: h + jax.nn.softmax(h @ h.T) @ (h @ p["a"]), X, []),
    "rounded": (lambda p, h, u: h.astype(BF16) @ p["a"] + u, X, []),
    "ring": (lambda p, c, u: (jnp.roll(c[0], 1, 0), c[1] + c[0] @ p["a"]), (X, X), []),
}


@pytest.mark.parametrize(("step", "state", "wide"), RECURRENCES.values(), ids=RECURRENCES)
def test_only_the_products_on_a_linear_cycle_are_wide(step, state, wide):
    def loss(p, state, us):
        return sum(h.sum() for h in jax.tree.leaves(scanned(functools.partial(step, p), state, us)))

    args = {"a": W, "b": W}, state, shaped(3, 4, 128)
    assert wide_products(loss, *args) == wide
    # Every backward pass is linear, whatever the forward one is.
    assert wide or not wide_products(jax.grad(jax.jit(loss), (0, 1)), *args)


def test_a_custom_gradient_hides_no_recurrence_and_makes_none():
    def linear(a, h):
        return scanned(lambda h, _: with_custom_vjp(jnp.matmul)(h, a), h, h).sum()

    @jax.custom_vjp
    def by_hand(a, h):
        return scanned(lambda h, _: jnp.tanh(h @ a), h, h).sum()

    def backward(kept, _):
        a, h = kept
        return a, scanned(lambda dh, y: (dh * (1 - y**2)) @ a.T, h, h)

    by_hand.defvjp(lambda a, h: (by_hand(a, h), (a, h)), backward)
    for fn, precision in ((linear, "float32"), (by_hand, "bfloat16")):
        assert {row[2] for row in rows_of(jax.grad(autocast(fn), 1), W, X)} == {precision}


def test_a_state_that_the_inputs_multiply_is_a_recurrence():
    def delta_rule(_, state, keys):
        return scanned(lambda s, k: s + jnp.outer(k, 1 - k @ s), state, keys)

    [row] = rows_of(autocast(delta_rule), (), W, X)
    assert row[2::2] == ["float32", "it is a linear recurrence"]


@pytest.mark.parametrize("loop", [scanned, in_while])
def test_a_stack_of_linear_layers_is_no_recurrence(loop):
    fn = in_fp8(lambda ws, x: loop(lambda x, w: x + x @ w, x, ws["stack"]))
    assert fp8_paths(fn, {"stack": shaped(3, 128, 128)}, X) == ["stack"]


def test_an_online_softmax_is_no_recurrence():
    def attend(q, keys):
        def step(carry, k):
            best, total, y = carry
            logits = q @ k.T
            new = jnp.maximum(best, logits.max(-1, keepdims=True))
            decay, p = jnp.exp(best - new), jnp.exp(logits - new)
            return new, decay * total + p.sum(-1, keepdims=True), decay * y + p @ k

        _, total, y = scanned(step, (q[:, :1], q[:, :1], q), keys)
        return (y / total).sum()

    for fn in (attend, jax.grad(attend, (0, 1))):
        assert not wide_products(fn, X, shaped(3, 16, 128))


def squares(x):
    return (x**2).sum(-1)


def pairwise(fn):
    return jax.vmap(jax.vmap(fn, (None, 0)), (0, None))


DISTANCES = {
    "to itself": lambda x, _: (lambda n: n + n.T - 2 * x @ x.T)((x * x).sum(-1, keepdims=True)),
    "to others": lambda x, c: squares(x)[:, None] - 2 * (x @ c.T) + squares(c),
    "in calls": lambda x, c: (
        (jnp.linalg.norm(x, axis=1)[:, None] ** 2 + jnp.linalg.norm(c, axis=1) ** 2)
        + apply(x, -2 * c.T)
    ),
    "of each pair": pairwise(lambda x, c: x @ x + c @ c - 2 * x @ c),
}


@pytest.mark.parametrize("distances", DISTANCES.values(), ids=DISTANCES)
def test_squared_distances_do_not_cancel_to_noise(distances, rng):
    x = 30 + rng.standard_normal((16, 3), F32)
    assert_close(jax.jit(autocast(distances))(x, x), squares(f64(x)[:, None] - f64(x)), 1e-3)


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def lengths(x):
    return jnp.sqrt(squares(x))


SEARCHES = {
    "normalized": lambda c, z: (unit(z) @ unit(c).T).argmax(-1),
    "divided": lambda c, z: lax.top_k(z @ c.T / lengths(z)[:, None] / lengths(c), 1)[1][:, 0],
    "one at a time": lambda c, z: lax.map(lambda z: (10 * unit(c) @ unit(z)).argmax(), z),
}


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_the_nearest_of_many_codes_by_cosine_is_found(search, rng):
    codes = 4 + rng.standard_normal((2048, 8), F32) / 2
    assert jax.jit(autocast(search))(codes, codes[:100]).tolist() == list(range(100))


NO_SEARCHES = {
    "head": lambda w, x: (unit(x) @ w.T).argmax(-1),
    "normalized head": lambda w, x: ((unit(x) * x[0]) @ unit(w).T).argmax(-1),
    "gain for each class": lambda w, x: (unit(x) @ unit(w).T * w[:, 0]).argmax(-1),
    "contrastive": lambda w, x: jax.nn.log_softmax(10 * unit(x) @ unit(w).T),
    "penalties": lambda w, x: x @ w.T + (w**2).sum() + (x**2).sum(),
    "random features": lambda w, x: jnp.exp(x @ w.T - squares(x)[:, None] / 2),
}


@pytest.mark.parametrize("fn", NO_SEARCHES.values(), ids=NO_SEARCHES)
def test_norms_alone_keep_no_product_wide(fn):
    assert not wide_products(fn, shaped(2048, 128), X)


REPEATS = {
    "repeat": lambda w: jnp.repeat(w, 2, 1),
    "tile": lambda w: jnp.tile(w, 2),
    "heads": lambda w: jnp.repeat(w.reshape(128, 2, 64) / 2, 2, 1).astype(BF16).reshape(128, -1),
}


@pytest.mark.parametrize("repeat", REPEATS.values(), ids=REPEATS)
def test_a_repeated_weight_is_a_weight(repeat, rng):
    w, x, dy = (rng.standard_normal(s).astype(BF16) for s in [(128, 128), (8, 128), (8, 256)])
    y, pullback = jax.vjp(jax.jit(in_fp8(lambda w: x @ repeat(w))), w.astype(F32))
    whole, gather = jax.vjp(repeat, w.astype(F32))
    expected, _, dw = reference.linear(x, whole, dy, Recipe())
    assert_close(y, expected, reference.BOUND[BF16])
    assert_close(*pullback(dy.astype(y.dtype)), *gather(dw.astype(whole.dtype)), 1e-2)


def test_repeated_experts_are_a_weight():
    fn = in_fp8(lambda p, x: lax.ragged_dot(x, jnp.repeat(p["experts"], 2, 2), jnp.array([1, 3])))
    assert fp8_paths(fn, {"experts": shaped(2, 128, 128)}, X) == ["experts"]


def test_a_masked_weight_that_is_repeated_warns():
    fn = in_fp8(lambda p, x: x @ p["a"] @ jnp.tile(jnp.tril(p["b"]), 2))
    with pytest.warns(UserWarning, match="b stays out of FP8"):
        jax.eval_shape(fn, {"a": W, "b": W}, X)


def batched(table):
    return jnp.broadcast_to(table, (2, 128, 128))


COPIES = {
    "position": lambda t, x: (x + batched(t)).reshape(-1, 128) @ x[0],
    "tiled position": lambda t, x: (x.reshape(-1, 128) + jnp.tile(t, (2, 1))) @ x[0],
    "queries": lambda t, x: batched(t) @ x.mT,
    "tiled queries": lambda t, x: x @ jnp.tile(t[None], (2, 1, 1)).mT,
    "some of the queries": lambda t, x: jnp.broadcast_to(t, (4, 128, 128))[:2] @ x.mT,
    "queries of each head": lambda t, x: jnp.tile(jnp.stack([t, -t]), (2, 1, 1)) @ x.repeat(2, 0),
    "queries and a constant": lambda t, x: batched(t) @ jnp.ones((128, 128)),
    "rows": lambda t, x: t[jnp.arange(256) % 128] @ x[0],
    "bias": lambda t, x: x[0] @ jnp.tile(t[0], (256, 1)).T,
}


@pytest.mark.parametrize("use", COPIES.values(), ids=COPIES)
def test_copies_for_a_batch_are_no_weight(use):
    def fn(p, x):
        return use(p["table"], x), p["a"] @ batched(p["table"]).reshape(-1, 128).T

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert fp8_paths(in_fp8(fn), {"a": W, "table": W}, shaped(2, 128, 128)) == ["a"]
