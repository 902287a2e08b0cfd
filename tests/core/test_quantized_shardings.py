import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from meshes import AB, AUTO, EXPLICIT, make_mesh, may_pad

from jaxbf16 import Quantized, matmul, quantize

pytestmark = pytest.mark.usefixtures("on_cpu")

TILE = (128, 128)


def abstract(shape, block=TILE):
    return jax.eval_shape(lambda: quantize(jnp.zeros(shape), block))


@pytest.mark.parametrize(
    ("shape", "block", "spec", "of_scales"),
    [
        ((1536, 576), TILE, P(AB), P(None)),
        ((1536, 576), TILE, P("b", "a"), P("b", None)),
        ((1536, 576), (1, 128), P(AB), P(AB)),
        ((2, 8, 512), (128, 1), P("a", "b"), P("a", None)),
        ((128, 128), TILE, P(), P()),
    ],
)
def test_scales_follow_along_the_axes_that_they_divide(shape, block, spec, of_scales):
    mesh = make_mesh()
    found = abstract(shape, block).shardings(NamedSharding(mesh, spec))
    assert (found.values, found.block) == (NamedSharding(mesh, spec), block)
    assert found.scales == NamedSharding(mesh, of_scales)


def test_one_device_and_a_kind_of_memory_hold_both_leaves():
    one = jax.device_put(0, jax.devices("cpu")[3]).sharding
    assert jax.tree.leaves(abstract((8, 8)).shardings(one)) == [one, one]
    on_host = NamedSharding(make_mesh(), P("b"), memory_kind="pinned_host")
    assert abstract((8, 8)).shardings(on_host).scales.memory_kind == "pinned_host"


@may_pad
@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
@pytest.mark.parametrize("spec", [P(AB), P("b", "a")])
def test_a_weight_is_placed_and_multiplied(types, spec, rng):
    # FP8 holds these exactly, and each block has a scale of its own.
    powers = np.kron(2.0 ** rng.integers(-4, 5, (12, 5)), np.ones(TILE))[:, :576]
    w, x = rng.integers(-2, 3, (1536, 576)) * powers, rng.integers(-2, 3, (8, 576))
    q, sharding = quantize(w.astype(np.float32), TILE), NamedSharding(make_mesh(types), spec)
    shardings = q.shardings(sharding)
    placed = jax.device_put(q, shardings)
    assert placed.values.sharding == sharding

    def step(q):
        return matmul(x.astype(np.float32), q.mT), q

    y, same = jax.jit(step, in_shardings=(shardings,), out_shardings=(None, shardings))(placed)
    np.testing.assert_array_equal(y, x @ w.T)
    assert same.scales.sharding.is_equivalent_to(shardings.scales, 2)


def test_errors():
    q, sharding = abstract((130, 128)), NamedSharding(make_mesh(), P("b"))
    for other in (P("b"), None):
        with pytest.raises(TypeError, match=r"Quantized.shardings: sharding must be a Sharding"):
            q.shardings(other)
    for unfit in (sharding, sharding.update(spec=P(None, None, "a"))):
        with pytest.raises(ValueError, match=r"does not fit the values, of shape \(130, 128\)"):
            q.shardings(unfit)
    with pytest.raises(TypeError, match="must be arrays or ShapeDtypeStructs, got NamedSharding"):
        Quantized(sharding, sharding, TILE).shardings(sharding)
