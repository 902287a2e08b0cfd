"""The eight simulated devices, as a mesh with axes "a" of 2 and "b" of 4."""

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from traffic import compile_and_list

AUTO, EXPLICIT = (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2
MIXED = (AxisType.Explicit, AxisType.Auto)
AB = ("a", "b")

may_pad = pytest.mark.filterwarnings("ignore:.*Each is padded to")


def make_mesh(types=AUTO):
    return jax.make_mesh((2, 4), AB, types, devices=jax.devices("cpu"))


def run_sharded(fn, args, in_specs, out_specs, types=AUTO, run=True):
    """Gives the results if it is to `run`, and the program's collectives."""
    mesh = make_mesh(types)

    def shardings(specs):
        return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)

    with jax.set_mesh(mesh):
        args = jax.device_put(tuple(args), shardings(tuple(in_specs)))
        lowered = jax.jit(fn, out_shardings=shardings(out_specs)).lower(*args)
        compiled, collectives = compile_and_list(lowered)
        return jax.device_get(compiled(*args)) if run else None, collectives


def summary(collectives):
    """Sorted (kind, bytes for each element). Scales, the only float32 gathered, are left out."""
    return sorted(
        (c.kind, c.itemsize) for c in collectives if (c.kind, c.dtype) != ("all-gather", "f32")
    )


def bytes_sent(collectives):
    return sum(collective.bytes_sent for collective in collectives)


FP8_GATHER, GATHER, SCATTER = ("all-gather", 1), ("all-gather", 2), ("all-to-all", 2)
SUM = [GATHER, SCATTER]
