"""XLA asks for each call's local program. Equal calls with equal shardings share one answer."""

import warnings

import jax
import numpy as np
import pytest
import reference
from jax import P
from jax.sharding import NamedSharding
from meshes import AB, make_mesh
from reference import F32

from jaxbf16 import quantize, split
from jaxbf16._ops.quantize import Quantize

pytestmark = pytest.mark.usefixtures("on_cpu")


def scales_of(arrays, specs):
    """Each call is a new program."""
    shardings = [NamedSharding(make_mesh(), spec) for spec in specs]
    run = jax.jit(lambda arrays: [quantize(x).scales for x in arrays])
    return run(jax.device_put(arrays, shardings))


def test_each_layout_is_built_once(monkeypatch, rng):
    shards, usual = [], Quantize.run_on_shards

    def run_on_shards(op, plan, x):
        shards.append(x.shape)
        return usual(op, plan, x)

    monkeypatch.setattr(Quantize, "run_on_shards", run_on_shards)
    arrays = [reference.varied(rng, (8, 512), F32) for _ in range(4)]
    found = scales_of(arrays, [P("a"), P(None, "b")] * 2)
    assert sorted(shards) == [(4, 512), (8, 128)]
    for x, scales in zip(arrays, found, strict=True):
        np.testing.assert_array_equal(scales, quantize(x).scales)


def test_each_program_warns_once():
    x = jax.device_put(np.ones((8, 512), F32), NamedSharding(make_mesh(), P(None, AB)))
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            jax.jit(lambda x, y: (split(x, 0, 2), split(y, 1, 2)))(x, x)
        [warning] = caught
        assert "of size 512, is sharded 8 ways" in str(warning.message)
