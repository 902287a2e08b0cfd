"""One of the processes of test_processes.py. It prints the collectives of two steps, as JSON."""

import json

import jax
import jax.numpy as jnp
import overlap
import transformer
from cluster_worker import join_cluster
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxbf16

LAYERS, TOKENS, WIDTH, HIDDEN = 4, 4096, 4096, 14336  # The tokens are one device's.

# So bf16's products are cuBLAS's, and nothing is timed on a GPU that the processes share.
OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def transfers(mesh, linear, swiglu):
    """Those of a fully sharded step, which is compiled and never run."""

    def array(shape, spec):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))

    def loss(layers, x):
        for square, *others in layers:
            x = lax.with_sharding_constraint(x + swiglu(linear(x, square), *others), P("shards"))
        return jnp.square(x.astype(jnp.float32)).mean()

    shapes = (WIDTH, WIDTH), (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    layers = [[array(shape, P("shards")) for shape in shapes]] * LAYERS
    x = array((mesh.size, TOKENS, WIDTH), P("shards"))
    with jax.set_mesh(mesh):
        lowered = jax.jit(jax.grad(loss), out_shardings=P("shards")).lower(layers, x)
    return overlap.transfers(lowered.compile(OPTIONS).as_text())


def report(devices):
    mesh = jax.sharding.Mesh(devices, ("shards",), axis_types=(AxisType.Auto,))
    return {
        "bf16": transfers(mesh, jnp.matmul, transformer.swiglu),
        "ours": transfers(mesh, jaxbf16.matmul, jaxbf16.swiglu),
    }


if __name__ == "__main__":
    join_cluster()
    print("report", json.dumps(report(jax.devices())))
