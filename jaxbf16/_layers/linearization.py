"""A layer's derivative at one point, as a primitive that is linear in the operands' tangents.

Transposing it runs the layer's backward pass, and evaluating it runs forward mode. A `custom_vjp`
could do only the first.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.tree_util import PyTreeDef

from jaxbf16._layers.traced_once import traced_once
from jaxbf16._ops.op import Tangent, layer_scope, no_second_derivative


class Differentiable(Protocol):
    """What a `Linearization` needs of a layer. `Layer` describes each member."""

    @property
    def name(self) -> str: ...

    @property
    def skips_zeros(self) -> bool: ...

    def backward(
        self, residuals: Any, cotangents: Sequence[jax.Array], types: Sequence[ShapedArray]
    ) -> Sequence[jax.Array | None]: ...

    def jvp(
        self, residuals: Any, tangents: Sequence[jax.Array | None], types: Sequence[ShapedArray]
    ) -> list[jax.Array]: ...


@dataclasses.dataclass(frozen=True)
class Linearization:
    """Takes the leaves of what the forward pass kept, and then the perturbed operands' tangents.

    Attributes:
        kept: The structure of the residuals and the anchors. An anchor is a scalar that was made
            from a weight. Tied to dw, it shows `monitor` whose gradient that is.
        types: The types of the layer's operands.
    """

    layer: Differentiable
    kept: PyTreeDef
    perturbed: tuple[bool, ...]
    types: tuple[ShapedArray, ...]
    result_types: tuple[ShapedArray, ...]

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return _primitive.bind(*operands, of=self)

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """Separates the leaves that were kept from the tangents."""
        return operands[: self.kept.num_leaves], operands[self.kept.num_leaves :]


def _evaluate(*operands: jax.Array, of: Linearization) -> list[jax.Array]:
    kept, moving = of.split(operands)
    residuals, _ = of.kept.unflatten(kept)
    remaining = iter(moving)
    tangents = [next(remaining) if moves else None for moves in of.perturbed]
    return of.layer.jvp(residuals, tangents, of.types)


@traced_once
def _backward(of: Linearization, arrays: tuple[Any, Any]) -> Sequence[jax.Array | None]:
    residuals, cotangents = arrays
    return of.layer.backward(residuals, cotangents, of.types)


def _transpose(
    cotangents: Sequence[Tangent], *operands: Any, of: Linearization
) -> list[jax.Array | None]:
    kept, moving = of.split(operands)
    residuals, anchors = of.kept.unflatten(kept)
    with layer_scope(of.layer.name, backward=True):
        # An eager pullback hands on a NumPy cotangent as it is.
        dys: list[Any] = [
            None
            if of.layer.skips_zeros and isinstance(dy, ad.Zero)
            else jnp.asarray(ad.instantiate_zeros(dy))
            for dy in cotangents
        ]
        gradients = list(_backward(of, (residuals, dys)))
        for i, anchor in anchors.items():
            gradients[i], _ = lax.optimization_barrier((gradients[i], anchor))
    pairs = zip(moving, itertools.compress(gradients, of.perturbed), strict=True)
    return [None] * len(kept) + [g if ad.is_undefined_primal(x) else None for x, g in pairs]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Tangent], *, of: Linearization
) -> tuple[list[jax.Array], list[jax.Array]]:
    (kept, _), (of_kept, moving) = of.split(primals), of.split(tangents)
    if not all(isinstance(tangent, ad.Zero) for tangent in of_kept):
        raise no_second_derivative(of.layer.name)
    return of(*primals), of(*kept, *map(ad.instantiate_zeros, moving))


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, of: Linearization
) -> tuple[list[jax.Array], list[int]]:
    results = jax.vmap(functools.partial(_evaluate, of=of), tuple(axes))(*operands)
    return results, [0] * len(results)


_primitive = Primitive("jaxbf16_linearization")
_primitive.multiple_results = True
_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(lambda *operands, of: of.result_types)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate))
