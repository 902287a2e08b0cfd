"""Brings a layer's experts, however a checkpoint stores them, into three stacks [E, out, in]."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbf16 import Quantized

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def stack_experts(
    tensors: dict[str, Any], module: str, count: int, hidden: int, width: int
) -> None:
    """Replaces the experts' tensors with `<module>.gate_proj.weight` and the like.

    Public checkpoints have a matrix for each expert. Transformers 5 can also save them as it holds
    them: stacked, with gate and up in one tensor.
    """

    def pop(name: str, *shape: int) -> Any:
        if (x := tensors.pop(name := f"{module}.{name}", None)) is None:
            raise ValueError(f"the checkpoint lacks the tensor {name!r}")
        if x.shape != shape:
            raise ValueError(f"{name!r} has shape {x.shape}, but config.json implies {shape}")
        return x

    if f"{module}.gate_up_proj" in tensors:
        both, down = (
            pop("gate_up_proj", count, 2 * hidden, width),
            pop("down_proj", count, width, hidden),
        )
        _check_alike(module, [both, down])
        if isinstance(both, Quantized) and hidden % 128:
            raise ValueError(
                f"'{module}.gate_up_proj' has FP8 blocks that span gate and up, for "
                f"moe_intermediate_size {hidden} is not a multiple of 128. That is not supported."
            )
        stacks = [*_halves(both), down]
    else:
        shapes = zip(PROJECTIONS, [(hidden, width), (hidden, width), (width, hidden)], strict=True)
        parts = [[pop(f"{i}.{name}.weight", *s) for i in range(count)] for name, s in shapes]
        _check_alike(module, [x for own in parts for x in own])
        stacks = list(map(_stack, parts))
    for name, stack in zip(PROJECTIONS, stacks, strict=True):
        tensors[f"{module}.{name}.weight"] = stack


def _check_alike(module: str, weights: list[Any]) -> None:
    dtypes = {(w.values if isinstance(w, Quantized) else w).dtype.name for w in weights}
    if len(dtypes) > 1:
        raise ValueError(f"{module!r} mixes {' and '.join(sorted(dtypes))}, which is not supported")


@jax.jit
def _stack(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts)


@jax.jit
def _halves(both: Any) -> list[Any]:
    return [jax.tree.map(lambda x, i=i: jnp.split(x, 2, axis=1)[i], both) for i in range(2)]
