"""Small layers of the sweep's models give the unsharded result on a mesh."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import sweep
from architectures import MESH_AXES, MODELS, Layout, deepseek, fused_llama, gemma, llama, qwen
from case import forward_and_backward
from jax.sharding import AxisType
from meshes import may_pad
from reference import F32, assert_close

from jaxbf16 import Recipe, einsum, moe

pytestmark = [pytest.mark.usefixtures("on_cpu"), may_pad]


def layout_of(model, sizes, axis_type=AxisType.Auto, sequence=False):
    devices = jax.devices("cpu")[: np.prod(sizes)]
    return Layout(
        model, jax.make_mesh(sizes, MESH_AXES, (axis_type,) * 4, devices=devices), sequence
    )


CASES = {
    "Llama": (llama(d=128, n=2, k=2, f=320), (1, 4, 1, 2), AxisType.Explicit, True),
    "fused": (fused_llama(d=128, n=2, f=384), (2, 2, 1, 2), AxisType.Auto, False),
    "Gemma": (gemma(d=128, n=2, k=2, h=256, f=512), (1, 4, 1, 2), AxisType.Auto, True),
    "Qwen": (qwen(d=128, n=2, k=2, e=4, x=192), (1, 2, 2, 2), AxisType.Auto, False),
    "DeepSeek": (
        deepseek(d=128, n=2, q=128, v=128, f=256, e=4, x=256),
        (1, 4, 1, 2),
        AxisType.Explicit,
        False,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_mesh_gives_one_devices_result(name, rng):
    model = CASES[name][0]
    params = {
        key: rng.standard_normal(model.shape(axes), F32) / 16 for key, axes in model.weights.items()
    }
    x, dy = rng.standard_normal((2, 4, 256, model.sizes["d"]), F32)
    experts, weights = rng.integers(4, size=(4, 256, 2)), rng.random((4, 256, 2), F32)

    def results_on(layout):
        # In bf16, a sum's last bit would flip many roundings to FP8 in the next product.
        layout = dataclasses.replace(layout, einsum=einsum)
        # An expert's blocks of tokens would start anew at each shard.
        mixture = functools.partial(moe, recipe=Recipe(wgrad="bf16"))
        layer, (of_weights, of_x) = sweep.layer(layout, mixture, None), layout.shardings()
        with jax.set_mesh(layout.mesh):
            inputs = jax.device_put((params, x, experts, weights, dy), (of_weights, *[of_x] * 4))

            def passes(params, x, experts, weights, dy):
                return forward_and_backward(
                    lambda p, x: layer(p, x, experts, weights), params, x, dy
                )

            return jax.device_get(jax.jit(passes)(*inputs))

    sharded, whole = (
        results_on(layout) for layout in (layout_of(*CASES[name]), layout_of(model, (1, 1, 1, 1)))
    )
    jax.tree.map(assert_close, sharded, whole)


def test_the_sweep_counts_a_fully_sharded_layer():
    layout = layout_of(gemma(d=256, n=2, k=2, h=256, f=512), (1, 8, 1, 1))
    wide, ours = (sweep.cost(layout, sweep.layer(layout, moe, r)) for r in (None, Recipe()))
    elements = sum(np.prod(layout.model.shape(axes)) for axes in layout.model.weights.values())
    assert wide == (6 * sweep.SEQUENCE * elements, 4 * elements * 7 / 8, 0)
    assert (ours.flops, ours.warnings) == (wide.flops, 0)
    assert ours.bytes < 0.76 * wide.bytes


@pytest.mark.parametrize(
    ("name", "sizes", "axis_type", "sequence", "most_flops"),
    [
        # Both gates outweigh x, though their scales do not. Two products read one gather of x.
        ("Gemma-2-9B", (1, 1, 1, 8), AxisType.Auto, True, 1),
        # Shards of 192 are padded to two blocks, but the tokens travel, and not the experts.
        ("Qwen3-30B-A3B", (2, 1, 1, 4), AxisType.Auto, True, 1.25),
        # The backward pass's gate and up are the forward's.
        ("Qwen3-30B-A3B", (1, 1, 8, 1), AxisType.Explicit, False, 1),
    ],
)
def test_real_layers_send_no_more_than_bf16(name, sizes, axis_type, sequence, most_flops):
    layout = layout_of(MODELS[name], sizes, axis_type, sequence)
    in_bf16 = sweep.in_shard_map(layout, sweep.mixture_in_bf16, lambda w: w)
    with sweep.one_matrix_for_each_row():
        wide = sweep.cost(layout, sweep.layer(layout, in_bf16, None))
        ours = sweep.cost(layout, sweep.layer(layout, moe, Recipe()))
    assert ours.flops <= most_flops * wide.flops
    assert ours.bytes <= 1.03 * wide.bytes
    assert ours.warnings == (most_flops > 1)
