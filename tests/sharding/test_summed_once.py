"""Products that share an input sum their dx across devices once, however each is sharded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from explained import rows_of
from jax import P
from meshes import AB, AUTO, EXPLICIT, make_mesh, may_pad, run_sharded
from programs import value_and_pullback
from reference import BF16, BOUND, assert_close, f64, varied

from jaxbf16 import Recipe, autocast, monitor

pytestmark = [pytest.mark.usefixtures("on_cpu"), may_pad]

TOKENS, WIDTH = 256, 128

# The features of each weight, and their mesh axes.
CASES = {
    "alike": {"q": ((1024,), ["b"]), "k": ((512,), ["b"]), "v": ((512,), ["b"])},
    "one is copied": {"q": ((1024,), [AB]), "k": ((128,), [None])},
    "other axes": {"q": ((256,), ["a"]), "k": ((512,), ["b"])},
    "one is cut": {"q": ((512,), ["b"]), "k": ((192,), ["b"])},
    "heads": {"q": ((4, 256), ["b", None]), "kv": ((2, 4, 256), ["a", "b", None])},
}


def projections(params, x):
    return {name: jnp.tensordot(x, w, 1) for name, w in params.items()}


def prepared(name, rng):
    """The weights, x and the results' gradients, and then the specs of the first."""
    params, dys = (
        {key: varied(rng, (rows, *own[0]), BF16, octaves=4) for key, own in CASES[name].items()}
        for rows in (WIDTH, TOKENS)
    )
    specs = {key: P(None, *axes) for key, (_, axes) in CASES[name].items()}
    return (params, varied(rng, (TOKENS, WIDTH), BF16, octaves=4), dys), specs


@pytest.mark.parametrize(
    ("name", "types"), [*((name, AUTO) for name in CASES), ("one is copied", EXPLICIT)]
)
def test_dx_is_the_sum_of_the_terms_and_is_sent_once(name, types, rng):
    (params, x, dys), specs = prepared(name, rng)
    both = value_and_pullback(autocast(projections, fp8=Recipe()))
    (_, _, dx), collectives = run_sharded(
        both, (params, x, dys), (specs, P(), specs), (specs, specs, P()), types
    )
    flat = ((w.reshape(WIDTH, -1), dys[key].reshape(TOKENS, -1)) for key, w in params.items())
    expected = sum(reference.linear(x, w, dy, Recipe())[1] for w, dy in flat)
    # Each term is rounded to bf16, then each device's sum of them, and then the whole.
    assert_close(dx, expected, 3 * BOUND[BF16])
    large = [(c.kind, c.size) for c in collectives if c.size > x.size / 8]
    assert sorted(large) == [("all-gather", x.size), ("all-to-all", x.size)]


def test_monitor_and_explain_name_each_terms_weight(rng):
    (params, x, dys), specs = prepared("alike", rng)
    both = value_and_pullback(autocast(projections, fp8=Recipe()))
    (_, health), _ = run_sharded(monitor(both), (params, x, dys), (specs, P(), specs), P())
    _, whole = jax.jit(monitor(both))(params, x, dys)
    assert health.scalars().keys() == whole.scalars().keys()
    for key, value in whole.scalars().items():
        assert_close(np.asarray(health.scalars()[key]), f64(value), 1e-3)
    with jax.set_mesh(make_mesh()):
        on_mesh = rows_of(both, params, x, dys)
    assert sorted(row[0] for row in on_mesh) == list("kkkqqqvvv")
    widths = {"q": "1024", "k": "512", "v": "512"}
    assert all(widths[name] in shapes for name, shapes, *_ in on_mesh)
