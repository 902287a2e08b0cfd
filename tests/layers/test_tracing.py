"""Each layer's gradient under each transformation: it leaks no tracer, and lowers for a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from programs import custom_calls, lowered_for_cuda
from reference import BF16, F32

from jaxbf16 import Recipe, autocast, bf16_gemm, matmul, prequantize, ragged_dot, swiglu


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, dy: (2 * dy,))


def model(w, x):
    """Has each kind of rule and loop that autocast rebuilds."""

    def layer(x, _):
        return doubled(jax.nn.relu(x @ w)), None

    x = lax.scan(jax.checkpoint(layer), x.astype(F32), length=2)[0]
    return lax.cond(x[0, 0] > 0, lambda: jnp.exp(x @ w), lambda: x)


LAYERS = {
    "matmul": matmul,
    "prequantized": lambda x, w: matmul(x, prequantize(w)),
    "swiglu": lambda x, w: swiglu(x, w, prequantize(w), w.T),
    "ragged_dot": lambda x, w: ragged_dot(x, jnp.stack([w, -w]), jnp.int32([100, 156])),
    "autocast": lambda x, w: autocast(model, fp8=Recipe())(w, x),
    "bf16_gemm": lambda x, w: bf16_gemm(x, w.astype(BF16)),
}


def in_shard_map(layer):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("a",))
    return jax.shard_map(layer, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"))


TRANSFORMATIONS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda layer: lambda x, w: jax.vmap(layer, (0, None))(x[None], w),
    "scan": lambda layer: lambda x, w: lax.map(lambda w: layer(x, w), jnp.stack([w, w])),
    "cond": lambda layer: lambda x, w: lax.cond(x[0, 0] > 0, layer, layer, x, w),
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_no_tracer_leaks(layer, transform):
    def loss(x, w):
        return jax.jit(transform(layer))(x, w).astype(F32).sum()

    types = jax.ShapeDtypeStruct((256, 128), BF16), jax.ShapeDtypeStruct((128, 128), F32)
    with jax.checking_leaks():
        text = lowered_for_cuda(jax.value_and_grad(loss, (0, 1)), *types)
    assert any("gemm" in call for call in custom_calls(text, ""))
