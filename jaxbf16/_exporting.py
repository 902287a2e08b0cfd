"""Lets `jax.export` serialize our pytrees. Stored programs hold these names and this JSON."""

import functools
import json
from typing import Any

import jax

from jaxbf16._core.quantized import Quantized
from jaxbf16._core.symbolic import is_symbolic
from jaxbf16._layers.weights import Prequantized
from jaxbf16._monitor.health import Health
from jaxbf16._optim.master_weights import MasterWeightsState


@functools.cache  # JAX refuses a second registration, as from reloading the package.
def register_pytrees() -> None:
    for node in (Quantized, Prequantized, Health):
        jax.export.register_pytree_node_serialization(
            node,
            serialized_name=f"jaxbf16.{node.__name__}",
            serialize_auxdata=_to_json,
            deserialize_auxdata=_from_json,
        )
    jax.export.register_namedtuple_serialization(
        MasterWeightsState, serialized_name="jaxbf16.MasterWeightsState"
    )


def _to_json(static_fields: Any) -> bytes:
    if is_symbolic(*jax.tree.leaves(static_fields)):
        raise ValueError(
            "a Prequantized can be serialized with symbolic leading axes only, got matrices of "
            f"shape {static_fields[0]}. Pass the array, and prequantize it inside the function."
        )
    return json.dumps(static_fields, default=int).encode()


def _from_json(stored: bytes) -> Any:
    """Each static field is a tuple."""
    return tuple(map(tuple, json.loads(stored)))
