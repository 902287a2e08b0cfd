import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from meshes import AB, AUTO, EXPLICIT, MIXED, bytes_sent, make_mesh, may_pad
from reference import BF16, F32, assert_close, f64
from traffic import collectives_in, flops_in, partitioned

import jaxbf16
from jaxbf16 import accumulate_gradients, matmul

pytestmark = pytest.mark.usefixtures("on_cpu")

PARTS = 2


def loss(params, x):
    """Two layers in a scan. No gradient depends on how a sum across devices was rounded."""

    def layer(total, w):
        y = matmul(x, w.mT)
        return total + (
            y.astype(F32) * lax.broadcast_to_rank(jnp.cos(np.arange(y.shape[-1], dtype=F32)), 3)
        ).mean(), None

    return lax.scan(layer, 0 * x.astype(F32).sum(), params)[0]


def operands(rng, dtype=F32, n=512):
    shapes = (2, n, 256), (8 * PARTS, 128, 256)
    return [rng.standard_normal(s).astype(d) for s, d in zip(shapes, (dtype, BF16), strict=True)]


def in_loops(text):
    """The computations of a program that its loops can reach."""
    bodies = dict(re.findall(r"^(%\S+) .*\{\n((?:.+\n)+?)\}", text, re.MULTILINE))
    reached = list(dict.fromkeys(re.findall(r"body=(%[\w.-]+)", text)))
    for name in reached:
        reached += {*re.findall(r"%[\w.-]+", bodies[name])} & {*bodies} - {*reached}
    assert reached
    return "".join(bodies[name] for name in reached)


def run(fn, arrays, specs, types):
    """The gradients, the partitioned program, and the large collectives inside its loops."""
    with jax.set_mesh(make_mesh(types)):
        placed = jax.device_put(tuple(arrays), specs)
        compiled, text = partitioned(jax.jit(fn).lower(*placed))
        gradients = compiled(*placed)[1]
    return gradients, text, [c for c in collectives_in(in_loops(text)) if c.size >= 128 * 256]


def assert_like_one_device(gradients, arrays, bound=None):
    assert gradients.dtype == F32
    assert_close(gradients, f64(accumulate_gradients(loss, PARTS)(*arrays)[1]), bound)


@pytest.mark.parametrize("types", [EXPLICIT, MIXED], ids=["explicit", "mixed"])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_replicas_on_explicit_axes_sum_once(rng, types, dtype):
    arrays = operands(rng, dtype)
    gradients, _, large = run(
        accumulate_gradients(loss, PARTS), arrays, (P(None, "b"), P("a")), types
    )
    assert_like_one_device(gradients, arrays)
    assert large == []
    assert gradients.sharding.spec[1] == "b"


def test_replicas_on_automatic_axes_share_each_part_and_leave_a_plain_sum(rng):
    (w, x), fn = operands(rng, BF16), accumulate_gradients(loss, PARTS)
    arrays = w[:1], x
    gradients, text, large = run(fn, arrays, (P(), P(AB)), AUTO)
    assert_like_one_device(gradients, arrays)
    assert [(c.kind, c.dtype) for c in large] == [("all-reduce", "f32")]
    assert flops_in(text) == 2 * 2 * 128 * 256 * 512, "a device multiplies one sequence at a time"


@may_pad
@pytest.mark.parametrize("types", [AUTO, EXPLICIT], ids=["automatic", "explicit"])
@pytest.mark.parametrize("n", [1024, 512], ids=["whole blocks", "cut blocks"])
def test_a_fully_sharded_total_stays_sharded(rng, types, n):
    arrays = operands(rng, BF16, n)
    gradients, text, large = run(
        accumulate_gradients(loss, PARTS), arrays, (P(None, AB), P(AB)), types
    )
    assert_like_one_device(gradients, arrays, 4e-3)  # The parts travel in bf16.
    assert gradients.addressable_shards[0].data.shape == (2, n // 8, 256)
    assert f"f32[2,{n},256]" not in text
    one_part = arrays[0], arrays[1][:8]
    *_, plain = run(
        jax.jit(jax.value_and_grad(loss), out_shardings=(P(), P(None, AB))),
        one_part,
        (P(None, AB), P(AB)),
        types,
    )
    assert bytes_sent(large) <= bytes_sent(plain)


def mean_across(params, x):
    return jaxbf16.pmean(loss(params, x), AB)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_around_shard_map_devices_sum_once(rng, check_vma, dtype):
    specs, arrays = (P(), P(AB)), operands(rng, dtype)
    mapped = jax.shard_map(mean_across, in_specs=specs, out_specs=P(), check_vma=check_vma)
    gradients, _, large = run(accumulate_gradients(mapped, PARTS), arrays, specs, EXPLICIT)
    assert_like_one_device(gradients, arrays)
    assert large == []


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_inside_shard_map_devices_sum_once(rng, dtype):
    specs, arrays = (P(), P(AB)), operands(rng, dtype)
    fn = jax.shard_map(accumulate_gradients(mean_across, PARTS), in_specs=specs, out_specs=P())
    gradients, _, large = run(fn, arrays, specs, EXPLICIT)
    assert_like_one_device(gradients, arrays)
    assert large == []


def test_inside_shard_map_a_gathered_weight_is_not_held(rng):
    def fn(shards, x):
        return mean_across(jaxbf16.all_gather(shards, AB, axis=1, tiled=True), x)

    specs, arrays = (P(None, AB), P(AB)), operands(rng)
    mapped = jax.shard_map(
        accumulate_gradients(fn, PARTS), in_specs=specs, out_specs=(P(), specs[0])
    )
    gradients, _, large = run(mapped, arrays, specs, EXPLICIT)
    assert_like_one_device(gradients, arrays)
    assert {c.kind for c in large} == {"all-gather", "reduce-scatter"}


def test_pmap(rng):
    w, x = operands(rng)
    each = jax.pmap(
        accumulate_gradients(loss, PARTS), in_axes=(None, 0), devices=jax.devices("cpu")[:2]
    )
    assert_like_one_device(np.mean(each(w, x.reshape(2, -1, 128, 256))[1], 0), (w, x))


def test_a_head_whose_shards_cut_blocks_is_not_gathered(rng):
    def fn(w, batch):
        return jaxbf16.linear_cross_entropy(batch[0], w, batch[1], recipe=jaxbf16.Recipe())

    w, x = (rng.standard_normal(shape).astype(F32) for shape in [(256, 800), (32, 256)])
    arrays, specs = (w, (x, np.arange(32, dtype=np.int32))), (P(None, "b"), P())
    _, text, _ = run(accumulate_gradients(fn, PARTS), arrays, specs, AUTO)
    assert "all-gather" not in {c.kind for c in collectives_in(text)}


def test_parts_that_the_shards_do_not_divide_are_refused(rng):
    with pytest.raises(ValueError, match="16 cannot be cut into 4 equal parts, each in 8 shards"):
        run(accumulate_gradients(loss, 4), operands(rng), (P(), P(AB)), EXPLICIT)


@pytest.mark.parametrize("spec", [P(), P("b"), P(None, "a")], ids=str)
def test_an_embedding_on_explicit_axes(spec):
    fn = accumulate_gradients(lambda w, ids: w.at[ids].get(out_sharding=P("a")).sum(), PARTS)
    ids = np.int32([0, 0, 5, 7, 0, 5, 1, 1])
    gradients, *_ = run(fn, (np.ones((8, 4), BF16), ids), (spec, P("a")), EXPLICIT)
    np.testing.assert_array_equal(gradients, np.bincount(ids)[:, None].repeat(4, 1) / PARTS)


def test_parameters_that_are_typed_as_reduced_are_refused(rng):
    with pytest.raises(
        ValueError, match="accumulate_gradients: params must not be typed as reduced"
    ):
        run(accumulate_gradients(loss, 2), operands(rng), (P(reduced={"a"}), P("a")), EXPLICIT)
