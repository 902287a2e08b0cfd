"""What our ops gather or pad because they cannot run on a program's shards, for `explain`."""

import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Traced
from jaxbf16._sharding.lowering import ShardingWarning
from jaxbf16._sharding.specs import NO_MESH, is_partitioned
from jaxbf16._tracing import primitives

QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_gpu_autotune_level": 0}


def is_sharded(traced: Traced) -> bool:
    """Whether XLA may spread one of its arrays over several devices."""
    for eqn in compat.opened(traced).eqns:
        types = [getattr(atom.aval, "sharding", None) for atom in eqn.invars]
        given = [*types, eqn.params.get("sharding"), *eqn.params.get("in_shardings", ())]
        if any(is_partitioned(getattr(sharding, "mesh", NO_MESH)) for sharding in given):
            return True
        if any(map(is_sharded, primitives.programs_in(eqn))):
            return True
    return False


def gathers(fn: Callable[[Any], Any], arrays: Any) -> list[str]:
    """A line for each gather. It compiles `fn`, for only that shows how automatic axes shard."""

    def uncached(arrays: Any) -> Any:
        # The persistent cache, whose programs are not partitioned again, takes no callback.
        jax.debug.callback(lambda: None)
        return fn(arrays)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            jax.jit(uncached).lower(arrays).compile(QUICKLY)
        except (ValueError, RuntimeError) as error:  # Its mesh may have no devices.
            cause = str(error).partition("\n")[0]
            return [f"What it gathers is not known, for it does not compile here: {cause}"]
    found = (str(own.message) for own in caught if own.category is ShardingWarning)
    return [f"On this mesh, {text.removeprefix('jaxbf16: ')}" for text in found]
