"""Pins what the library takes from JAX's private modules, through what users see of it."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import P
from jax.sharding import AxisType, NamedSharding
from meshes import make_mesh
from reference import BF16, assert_close

from jaxbf16 import Recipe, matmul, psum
from jaxbf16._runtime import compat

# Its programs differ only in what their ops' parameters are.
CACHED_SCRIPT = """
import json, sys
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", sys.argv[2] == "True")
import jaxbf16

hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
x = jax.device_put(np.full((512, 128), 3, np.float32), jax.NamedSharding(mesh, jax.P("a")))
values = []
for exact in (False, True):
    scales = jax.jit(lambda x: jaxbf16.quantize(x, power_of_two=not exact).scales)(x)
    values.append(float(np.asarray(scales)[-1, 0]))
print(json.dumps([sum(hits), values]))
"""


@pytest.mark.parametrize("drop_backend_config", [False, True])
def test_the_compilation_cache_hits_and_tells_ops_apart(drop_backend_config, tmp_path):
    command = [sys.executable, "-c", CACHED_SCRIPT, tmp_path, str(drop_backend_config)]
    for expected_hits in (0, 2):
        hits, scales = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        assert (hits, scales) == (expected_hits, pytest.approx([2**-7, 3 / 448]))


def layer(rng):
    x, w = (rng.standard_normal((512, 512)).astype(BF16) for _ in range(2))
    return x, w, reference.linear(x, w, x, Recipe())[0]


@pytest.mark.usefixtures("on_cpu")
def test_two_meshes_in_one_program_compiled_long_after_lowering(rng):
    x, w, expected = layer(rng)
    other = jax.make_mesh((4, 2), ("c", "d"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    shardings = NamedSharding(make_mesh(), P("b")), NamedSharding(other, P(None, "d"))
    lowered = jax.jit(matmul, in_shardings=shardings).lower(x, w)
    jax.jit(lambda x, w: matmul(x, w), in_shardings=shardings).lower(x, w)
    assert_close(lowered.compile()(x, w), expected)


CUSTOM_CALLS = [
    jax.export.DisabledSafetyCheck.custom_call(f"jaxbf16_{op}")
    for op in ("quantize", "fp8_gemm", "fp8_gemm_cuda", "fp8_gemm_quantizing")
]


def test_export_on_one_device(rng):
    x, w, expected = layer(rng)
    export = jax.export.export(
        jax.jit(matmul), platforms=["cpu", "cuda"], disabled_checks=CUSTOM_CALLS
    )
    exported = export(x, w)
    assert "@jaxbf16_fp8_gemm" in exported.mlir_module()
    assert_close(jax.export.deserialize(exported.serialize()).call(x, w), expected)


@pytest.mark.usefixtures("on_cpu")
def test_export_under_shard_map_on_an_abstract_mesh(rng):
    x, w, expected = layer(rng)
    mesh, specs = make_mesh(), (P(None, "b"), P("b"))
    body = jax.shard_map(
        lambda x, w: psum(matmul(x, w), "b"), mesh=mesh.abstract_mesh, in_specs=specs, out_specs=P()
    )
    types = [
        jax.ShapeDtypeStruct(x.shape, jnp.bfloat16, sharding=NamedSharding(mesh.abstract_mesh, s))
        for s in specs
    ]
    exported = jax.export.deserialize(
        jax.export.export(jax.jit(body), platforms=["cpu"])(*types).serialize()
    )
    arrays = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip((x, w), specs, strict=True)]
    assert_close(np.asarray(jax.jit(exported.call)(*arrays)), expected)


def test_a_transpose_is_known_through_casts_and_derivatives():
    found = []

    def loss(w):
        found.extend(map(compat.is_transpose, (w.mT, w.T.astype(jnp.bfloat16), w, 2 * w.T)))
        return w.sum()

    for transformed in (loss, jax.grad(loss)):
        jax.make_jaxpr(transformed)(jnp.ones((2, 3)))
    assert found == [True, True, False, False] * 2
