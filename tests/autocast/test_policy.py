"""What a model keeps in float32. A CPU's `jit` hides roundings, so these run eagerly too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from programs import equations
from reference import BF16, F16, F32, assert_close, f64

from jaxbf16 import autocast

X, W = np.ones((2, 4), F32), np.full((4, 4), 0.25, F32)


@pytest.fixture(params=["eager", "jit"])
def run(request):
    return jax.jit if request.param == "jit" else lambda fn: fn


def error(actual, expected):
    return np.linalg.norm(f64(actual) - f64(expected)) / np.linalg.norm(f64(expected))


MADE = {
    "zeros": lambda y: jnp.zeros(y.shape, F32),
    "ones": lambda y: jnp.ones(y.shape, F32) - 1,
    "full": lambda y: jnp.full(y.shape, 0.0, F32),
    "zeros_like": jnp.zeros_like,
    "a scalar": lambda y: 0.0,
    "the first term": lambda y: y.astype(F32) * 0,
}


@pytest.mark.parametrize("make", MADE.values(), ids=MADE)
def test_a_float32_sum_does_not_stop_at_256(make, run):
    def total(w, x):
        y = x @ w
        return sum([y] * 300, make(y)) @ w

    assert (run(autocast(total))(W, X) == 300).all()


def test_a_sum_of_nothing_but_products_is_float32(run):
    def total(w, x):
        first, *rest = (x @ w for _ in range(300))
        return sum(rest, first) @ w

    assert (run(autocast(total))(W, X) == 300).all()


@pytest.mark.parametrize("declared", [F32, BF16])
@pytest.mark.parametrize("saturating", [jnp.tanh, lambda y: lax.erf(y / 1.5)], ids=["tanh", "erf"])
def test_what_saturates_keeps_its_gradient(saturating, declared, run):
    def loss(w, x):
        return jnp.log(1 - saturating(x @ w) ** 2 + 1e-6).sum()

    w = np.ones((4, 4), F32)
    dw = run(jax.grad(autocast(loss)))(w.astype(declared), X.astype(declared))
    assert_close(dw, jax.grad(loss)(w, X), 1e-2)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(
    "after",
    [
        lambda y: y + 1000,
        lambda y: y,
        lambda y: (y - 4096) ** 2,
        lambda y: jnp.exp(y - 4096) @ W,
        lambda y: jnp.floor(y) % 4 @ W,
        lambda y: y.astype(int),
        lambda y: y > 4096.5,
        lambda y: jnp.sin(y),
        lambda y: 2.0 ** (y - 4096) @ W,
        lambda y: jax.jit(jnp.negative)(lax.scan(lambda c, _: (c + 0, c), y, length=2)[1]),
    ],
    ids=[
        "offset",
        "returned",
        "cancels",
        "exp",
        "floor",
        "integer",
        "threshold",
        "angle",
        "exponent",
        "in a loop",
    ],
)
def test_a_result_is_float32_where_its_rounding_would_show(after, dtype, run):
    def fn(w, x):
        return after(jnp.matmul(x, w, preferred_element_type=F32))

    x, w = np.float32([[4096, 1]]), np.ones((2, 4), F32)  # 4097 has 13 bits.
    assert_close(run(autocast(fn, dtype))(w, x), fn(w, x), 3e-3)
    assert not (run(autocast(fn, dtype))(w, x) == fn(w, np.float32([[4096, 0]]))).any()


@pytest.mark.parametrize(
    "as_index",
    [
        lambda y: y.astype(int),
        lambda y: jnp.round(y - 1).astype(int) + 1,
        lambda y: (y[:, None] == jnp.arange(2000)).argmax(-1),
    ],
    ids=["cast", "offset", "one-hot"],
)
def test_a_product_that_gives_indices_is_not_rounded(as_index, run):
    def look_up(table, i):
        # A product with a vector would stay wide in any case, as a lookup.
        return as_index((jax.nn.one_hot(i, len(table)) @ table[:, None])[:, 0])

    found = run(autocast(look_up))(np.arange(2000, dtype=F32), np.int32([257, 1001]))
    assert found.tolist() == [257, 1001]


@pytest.mark.usefixtures("on_cpu")  # A GPU's float32 products are TF32.
def test_coordinates_are_not_rounded_on_their_way_to_an_angle(run):
    frequencies, positions = np.float32([[1, 0], [0, 0.1]]), np.float32([[1001, 2047]])
    features = run(autocast(lambda f, p: jnp.sin(p @ f)))(frequencies, positions)
    assert_close(features, np.sin([[1001, 204.7]]), 1e-3)


@pytest.mark.usefixtures("on_cpu")
def test_a_one_hot_picks_a_number_as_it_is(run):
    def noise_level(schedule, t):
        return jnp.sqrt(1 - jax.nn.one_hot(t, 2) @ schedule)

    found = run(autocast(noise_level))(np.float32([0.9999, 0.9996]), np.int32([0, 1]))
    assert_close(found, np.array([0.01, 0.02]), 1e-3)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("least", [jnp.argmin, lambda d, axis: jnp.argmax(-d, axis)])
def test_the_nearest_of_many_codes_is_found(least, rng, run):
    def nearest(codes, z):
        return least((codes**2).sum(-1) - 2 * z @ codes.T, -1)

    codes = 4 + rng.standard_normal((2048, 8), F32) / 4
    assert run(autocast(nearest))(codes, codes[:100]).tolist() == list(range(100))


def test_two_upcast_operands_ask_for_a_float32_result(run):
    def fn(w, x):
        return (x.astype(F32) @ w.astype(F32).T - 4096).astype(BF16) @ W.astype(BF16)

    assert (run(autocast(fn))(np.ones((4, 2), BF16), np.array([[4096, 1]], BF16)) == 1).all()


@pytest.mark.usefixtures("on_cpu")  # A GPU's float32 products are TF32.
def test_an_upcast_before_a_head_asks_for_float32_logits(rng, run):
    def head(w, x):
        return jax.nn.log_softmax(x.astype(F32) @ w)

    w, x = rng.standard_normal((8, 2048), F32), rng.standard_normal((2, 8)).astype(BF16)
    logits = f64(x) @ f64(w)
    kept = run(autocast(head))(w, x)
    assert_close(kept, logits - np.logaddexp.reduce(logits, 1)[:, None], 1e-5)


@pytest.mark.usefixtures("on_cpu")
def test_float32_results_in_layouts_that_a_cpu_has_no_bf16_kernel_for(run):
    def loss(w, x):
        return ((x @ w) ** 2).sum()

    w, x = np.ones((128, 256), F32), np.ones((2, 8, 128), F32)
    assert (run(autocast(jax.grad(loss)))(w, x) == 2 * 128 * 16).all()
    assert (run(autocast(lambda w, x: jnp.einsum("bcs,cd->bds", x, w)))(w[:8], x) == 8).all()


def test_a_while_loop_whose_examples_stop_apart(run):
    def fn(w, x, counts):
        return jax.vmap(lambda x, n: lax.fori_loop(0, n, lambda _, x: x + x @ w, x))(x, counts)

    assert run(autocast(fn))(W, X, np.int32([1, 3]))[:, 0].tolist() == [2, 8]


def test_the_blocks_of_a_residual_stream_give_16_bits():
    def model(w, x):
        return x + jax.nn.silu(x @ w) @ w

    eqns = equations(jax.make_jaxpr(autocast(model))(W, X).jaxpr)
    assert [e.outvars[0].aval.dtype for e in eqns if e.primitive.name == "dot_general"] == [
        BF16
    ] * 2


@pytest.mark.parametrize("declared", [F32, BF16])
def test_attention_with_logits_near_100(declared, rng, run):
    def by_library(q, k, v):
        return jax.nn.dot_product_attention(q, k, v)

    def by_formula(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k) / 8)
        return jnp.einsum("bnts,bsnh->btnh", weights, v)

    q, k, v = rng.standard_normal((3, 1, 32, 2, 64))
    arrays = [x.astype(BF16).astype(declared) for x in (q + 3.5, k + 3.5, v)]
    with jax.default_matmul_precision("highest"):
        exact = by_formula(*(x.astype(F32) for x in arrays))
    for attend in (by_library, by_formula):
        assert error(run(autocast(attend))(*arrays), exact) < 4e-3


@pytest.mark.parametrize("scores", [lambda z: z, jax.nn.softmax, jax.nn.sigmoid])
@pytest.mark.parametrize("declared", [F32, BF16])
def test_a_router_chooses_the_same_experts(declared, scores, rng, run):
    def route(w, x):
        return lax.top_k(scores(x.astype(declared) @ w.astype(declared)), 8)[1]

    w, x = (rng.standard_normal(s).astype(BF16) for s in [(128, 256), (200, 128)])
    w = w / 16
    expected = np.argsort(-f64(x) @ f64(w), kind="stable")[:, :8]
    np.testing.assert_array_equal(np.sort(run(autocast(route))(w, x)), np.sort(expected))


def test_a_float32_router_is_not_rounded(rng, run):
    def route(w, x):
        return jnp.argsort(x @ w)[:, -8:]

    w, x = rng.standard_normal((128, 256), F32), rng.standard_normal((200, 128), F32)
    np.testing.assert_array_equal(run(autocast(route))(w, x), run(route)(w, x))


SHARED = {
    "masked weight": lambda w, x: (w * np.tril(np.ones((4, 4), w.dtype)), x),
    "weight": lambda w, x: (w, x),
    "product": lambda w, x: (jnp.eye(4, dtype=w.dtype) @ w, x),
}


@pytest.mark.parametrize("declared", [F32, BF16])
@pytest.mark.parametrize("share", SHARED.values(), ids=SHARED)
def test_the_gradients_of_a_shared_value_add_in_float32(share, declared):
    def loss(w, x):
        w, x = share(w, x)
        return jnp.stack([x @ w for _ in range(300)]).astype(F32).sum()

    dw = jax.grad(autocast(loss))(W.astype(declared), X[:1].astype(declared))
    assert dw[3, 0] == 300


def test_products_that_share_an_operand_keep_one_copy_of_it():
    x = jnp.ones((1000, 4))
    kept = jax.tree.leaves(jax.vjp(autocast(lambda ws: [x @ w for w in ws]), [W] * 3)[1])
    assert len({id(leaf) for leaf in kept if leaf.shape == x.shape}) == 1


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_reference_is_written_in_a_loop(dtype, run):
    def fn(w, x):
        cache = jax.new_ref(jnp.zeros((3, 2, 4), dtype))

        def step(h, i):
            cache[i] = (h @ w).astype(dtype)
            return h + cache[i], None

        return lax.scan(step, x, jnp.arange(3))[0], cache[...]

    jax.tree.map(np.testing.assert_array_equal, run(autocast(fn))(W, X), fn(W, X))


def looped(w, x):
    return lax.scan(one_step, (w, x), length=3)[0][1]


def one_step(carry, _):
    return (carry[0], jnp.tanh(carry[1] @ carry[0])), None


@pytest.mark.parametrize("fn", [jax.jit(looped), looped], ids=["jit", "scan"])
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.grad], ids=["value", "grad"])
def test_outside_jit_a_loop_is_compiled_once(fn, transform):
    def call():
        return transform(autocast(lambda w, x: fn(w, x).sum()))(W, X)

    def count(event, seconds, **_):
        events.append(event)

    first, events = call(), []
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        again = call()
        compiled = [event for event in events if "backend_compile" in event]
        jax.jit(lambda x: x + 1)(X)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert (compiled, sum("backend_compile" in event for event in events)) == ([], 1)
    np.testing.assert_array_equal(again, first)
