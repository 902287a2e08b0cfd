"""A loss's lookup of each token's own logit, with a gradient that XLA can fuse.

The gradient of a gather is a scatter, for which XLA first stores the rest of the logits' gradient
in float32. A comparison with each class's number gives the same gradient within one pass.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._autocast import needs
from jaxbf16._core.dtypes import FLOATS
from jaxbf16._runtime.compat import Eqn
from jaxbf16._sharding.specs import mesh_of_types
from jaxbf16._tracing.rebinding import bind


def picks_one_class(gather: Eqn) -> bool:
    """Whether it is `take_along_axis(logits, labels[..., None], -1)` over a vocabulary."""
    logits, indices = (atom.aval for atom in gather.invars)
    if logits.dtype not in FLOATS or not logits.shape or not needs.is_vocabulary(logits.shape[-1]):
        return False
    numbers = gather.params["dimension_numbers"]
    of_tokens = [axis for axis, size in enumerate(logits.shape[:-1]) if size != 1]
    return (
        not mesh_of_types(logits, indices).explicit_axes
        and tuple(numbers.start_index_map) == (logits.ndim - 1,)
        and set(gather.params["slice_sizes"]) == {1}
        and [axis for axis in numbers.operand_batching_dims if axis in of_tokens] == of_tokens
        and list(numbers.start_indices_batching_dims) == sorted(numbers.start_indices_batching_dims)
        and indices.size * logits.shape[-1] == logits.size
    )


def pick(gather: Eqn, logits: jax.Array, indices: jax.Array) -> jax.Array:
    """The result of such a gather."""
    shape = logits.shape  # The rule outlives this trace, so it must hold no array.

    @jax.custom_jvp
    def picked(logits: jax.Array, indices: jax.Array) -> jax.Array:
        return bind(gather, [logits, indices])[0]

    @picked.defjvp
    def moved(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        result, labels = picked(*primals), primals[1].reshape(*shape[:-1], 1)
        labels = labels if labels.dtype.itemsize >= 4 else labels.astype(jnp.int32)
        # In the other modes, an index that is out of range gets no gradient.
        if gather.params["mode"] == lax.GatherScatterMode.CLIP:
            labels = labels.clip(0, shape[-1] - 1)
        is_label = lax.broadcasted_iota(labels.dtype, shape, len(shape) - 1) == labels
        return result, jnp.where(is_label, tangents[0], 0).sum(-1).reshape(result.shape)

    return picked(logits, indices)
