"""Weights with several free or contracted axes, sharded along any of them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from explained import rows_of
from jax import P
from jax.sharding import NamedSharding
from meshes import AB, AUTO, EXPLICIT, make_mesh, may_pad, run_sharded
from programs import value_and_pullback
from reference import BF16, BOUND, F32, assert_close, f64, varied
from traffic import flops_in, partitioned

from jaxbf16 import Recipe, autocast, einsum, monitor

pytestmark = [pytest.mark.usefixtures("on_cpu"), may_pad]

# The subscripts, the sizes beside the 2 x 128 tokens, and the axes on "a" and on "b".
CASES = {
    "gates": ("bsk,ckh->bsch", {"k": 128, "c": 2, "h": 512}, "ch"),
    "gates that are cut": ("bsk,kch->bsch", {"k": 128, "c": 2, "h": 384}, "bh"),
    "q, k and v": ("bsk,kcnh->bscnh", {"k": 256, "c": 3, "n": 8, "h": 64}, "kn"),
    "wide heads": ("bsnh,nhd->bsd", {"n": 4, "h": 256, "d": 128}, "hn"),
    "heads that are cut": ("bsnh,dnh->bsd", {"n": 2, "h": 256, "d": 128}, "nh"),
    "both and a batch": ("bsnh,bchnd->bscd", {"n": 2, "h": 256, "c": 4, "d": 256}, "dc"),
}


def flat_reference(subscripts, sizes, inputs, recipe):
    """y, dx and dw from the flattened matrices."""
    labels = of_x, of_w, of_y = subscripts.replace("->", ",").split(",")
    batch = [c for c in of_x if c in of_w and c in of_y]
    tokens, k = ([c for c in of_x if c not in other] for other in (of_w, of_y))
    n = [c for c in of_w if c not in of_x]
    groups = [(batch, tokens, k), (batch, k, n), (batch, tokens, n)]
    orders = [[own.index(c) for g in gs for c in g] for own, gs in zip(labels, groups, strict=True)]
    flat = [
        x.transpose(order).reshape([np.prod([sizes[c] for c in g], dtype=int) for g in gs])
        for x, order, gs in zip(inputs, orders, groups, strict=True)
    ]
    of_each = (reference.linear(*own, recipe) for own in zip(*flat, strict=True))
    y, dx, dw = map(np.stack, zip(*of_each, strict=True))
    dx, dw, y = (
        found.reshape(like.transpose(order).shape).transpose(np.argsort(order))
        for found, like, order in zip((dx, dw, y), inputs, orders, strict=True)
    )
    return y, dx, dw


def prepared(name, rng):
    subscripts, sizes, sharded = CASES[name]
    sizes, on = sizes | {"b": 2, "s": 128}, dict(zip(sharded, AB, strict=True))
    labels = subscripts.replace("->", ",").split(",")
    inputs = [varied(rng, [sizes[c] for c in own], F32) for own in labels]
    return subscripts, sizes, inputs, [P(*map(on.get, own)) for own in labels]


@pytest.mark.parametrize(
    ("name", "types", "recipe"),
    [
        *((name, AUTO, Recipe()) for name in CASES),
        ("gates", EXPLICIT, Recipe(wgrad="tile")),
        ("q, k and v", EXPLICIT, Recipe()),
        ("both and a batch", EXPLICIT, Recipe(dgrad="bf16", wgrad="bf16")),
    ],
)
def test_each_device_does_its_share_with_the_blocks_of_the_flat_weight(name, types, recipe, rng):
    subscripts, sizes, inputs, specs = prepared(name, rng)
    out_sharding = specs[2] if types == EXPLICIT else None
    layer = functools.partial(einsum, subscripts, recipe=recipe, out_sharding=out_sharding)
    with jax.set_mesh(make_mesh(types)):
        placed = jax.device_put(inputs, specs)
        both = jax.jit(value_and_pullback(layer), out_shardings=(specs[2], *specs[:2]))
        compiled, text = partitioned(both.lower(*placed))
        results = compiled(*placed)
    jax.tree.map(assert_close, results, flat_reference(subscripts, sizes, inputs, recipe))
    share = 6 * np.prod(list(sizes.values())) / 8
    # A shard of 96 is padded to a window of 192.
    assert flops_in(text) == share * (5 / 3 if name == "gates that are cut" else 1)


def test_shardings_given_to_jit_alone(rng):
    subscripts, sizes, inputs, specs = prepared("gates", rng)
    shardings = [NamedSharding(make_mesh(), spec) for spec in specs[:2]]
    program = jax.jit(functools.partial(einsum, subscripts), in_shardings=shardings)
    assert (
        flops_in(partitioned(program.lower(*inputs[:2]))[1]) == 2 * np.prod([*sizes.values()]) / 8
    )


def test_jvp_and_vmap_of_the_gradient(rng):
    subscripts, _, _, specs = prepared("gates", rng)
    x, w = (rng.integers(-1, 2, shape).astype(F32) for shape in [(2, 4, 128), (2, 128, 512)])

    def derivatives(product, x, w):
        layer = functools.partial(product, subscripts)
        of_each = jax.vmap(jax.grad(lambda w, x: layer(x[None], w).sum()), (None, 0))
        return jax.jvp(layer, (x, w), (x, w))[1], of_each(w, x)

    results, _ = run_sharded(functools.partial(derivatives, einsum), (x, w), specs[:2], P())
    jax.tree.map(assert_close, results, derivatives(jnp.einsum, x, w))


def test_autocast_joins_products_of_different_ranks_and_names_them(rng):
    shapes = {"q": (4, 128, 128), "kv": (2, 4, 128, 128), "more": (2, 4, 128, 128)}
    params = {name: varied(rng, shape, F32, octaves=4) for name, shape in shapes.items()}
    x, dy = (varied(rng, shape, F32, octaves=4) for shape in [(256, 128), (256, 4, 128)])

    def attention(params, x):
        kv, more = (jnp.einsum("td,cndh->tcnh", x, params[name]) for name in ("kv", "more"))
        return jnp.einsum("td,ndh->tnh", x, params["q"]) + kv[:, 0] + more[:, 1]

    both = monitor(value_and_pullback(autocast(attention, fp8=Recipe())))
    specs = {"q": P("b"), "kv": P(None, "b"), "more": P(None, "b")}, P(), P(None, "b")
    (results, health), _ = run_sharded(both, (params, x, dy), specs, P())
    with jax.set_mesh(jax.make_mesh((1,), ("a",), AUTO[:1], devices=jax.devices("cpu")[:1])):
        expected, whole = jax.jit(both)(params, x, dy)
        rows = rows_of(autocast(attention, fp8=Recipe()), params, x)
    # Each of the two is rounded to bf16.
    jax.tree.map(lambda a, b: assert_close(a, b, 2 * BOUND[BF16]), results, expected)
    assert health.names == whole.names
    assert "kv/wgrad/dy" in health.names
    for key, value in whole.scalars().items():
        assert_close(np.asarray(health.scalars()[key]), f64(value), 1e-3)
    with jax.set_mesh(make_mesh()):
        on_mesh = rows_of(autocast(attention, fp8=Recipe()), params, x)
    assert [(row[0], row[2]) for row in on_mesh] == [(row[0], "FP8") for row in rows]
