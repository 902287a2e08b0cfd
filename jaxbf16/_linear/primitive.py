"""The linear layer as a primitive, so that `vmap` sees it before `grad` takes it apart.

A bare `custom_vjp` under `vmap` would build a dw for each example, and then add them up.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jaxbf16._linear.experts import Experts, Routed
from jaxbf16._linear.factors import Weight
from jaxbf16._linear.gated import Gated, GatedWeights
from jaxbf16._linear.products import Linear
from jaxbf16._linear.ragged_products import RaggedProduct
from jaxbf16._linear.weight_product import WeightProduct
from jaxbf16._ops.bf16_gemm import Bf16Gemm
from jaxbf16._ops.checks import FP8S
from jaxbf16._ops.fp8_gemm import Fp8Gemm
from jaxbf16._ops.sharding.collective import vary_together
from jaxbf16._ops.sharding.types import spec_of

Layer = Linear | Experts | Gated

# Its operands are x and the leaves of the weights. The first leaf of each receives its dw.
linear_p = Primitive("jaxbf16_matmul")


def apply(layer: Layer, x: jax.Array, w: Weight | Routed | GatedWeights) -> jax.Array:
    leaves, form = jax.tree.flatten(w)
    differentiable = _differentiable(layer, form)
    leaves = [
        leaf if i in differentiable and leaf.dtype not in FP8S else lax.stop_gradient(leaf)
        for i, leaf in enumerate(leaves, start=1)
    ]
    return linear_p.bind(*vary_together(x, *leaves), layer=layer, form=form)


def _differentiable(layer: Layer, form: Any) -> list[int]:
    """Where x and the first leaf of each weight stand among the operands."""
    weights = form.children() if isinstance(layer, Gated) else [form]
    return [0, *itertools.accumulate((w.num_leaves for w in weights[:-1]), initial=1)]


def saveable(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that keeps the results of our matmuls, so that each runs once.

    To keep those of `lax.dot_general` too, join it with `dots_saveable` through
    `jax.checkpoint_policies.save_from_both_policies`.
    """
    products = (WeightProduct, RaggedProduct, Fp8Gemm, Bf16Gemm)
    return primitive is linear_p or any(primitive is op.primitive for op in products)


def _evaluate(x: jax.Array, *w: jax.Array, layer: Layer, form: Any) -> jax.Array:
    return layer.forward(x, form.unflatten(w))[0]


def _abstract_eval(*operands: Any, **params: Any) -> Any:
    return jax.make_jaxpr(functools.partial(_evaluate, **params))(*operands).out_avals[0]


def _evaluate_pruned(*operands: jax.Array, **params: Any) -> jax.Array:
    """Nothing prunes what a lowering rule traces, such as the weight's second orientation."""
    traced = jax.make_jaxpr(functools.partial(_evaluate, **params))(*operands)
    pruned, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True], instantiate=True)
    return jax.core.eval_jaxpr(pruned, traced.consts, *operands)[0]


def _batch(
    axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, layer: Layer, form: Any
) -> tuple[jax.Array, int | None]:
    if all(axis is None for axis in axes):
        return linear_p.bind(*operands, layer=layer, form=form), None

    def in_front(array: jax.Array, axis: int | None) -> jax.Array:
        return batching.bdim_at_front(array, axis, axis_data.size, axis_data.explicit_mesh_axis)

    (x, *w), (x_axis, *w_axes) = operands, axes
    # The gradient of a broadcast is a sum, which must not be narrow.
    x = in_front(x.astype(jnp.float32) if x_axis is None else x, x_axis).astype(x.dtype)
    ragged = isinstance(layer, Experts)  # Then the last leaf is the sizes, which go with x.
    if any(axis is not None for axis in w_axes[: len(w) - ragged]):
        w, position = list(map(in_front, w, w_axes)), 0
    else:
        position = w[0].ndim - 2 - ragged  # The first token axis.
        x = jnp.moveaxis(x, 0, position)
        if ragged:
            w[-1] = jnp.moveaxis(in_front(w[-1], w_axes[-1]), 0, position)
    if (spec := layer.output.spec) is not None:
        spec = (*spec[:position], spec_of(jax.typeof(x))[position], *spec[position:])
        layer = dataclasses.replace(layer, output=dataclasses.replace(layer.output, spec=spec))
    # With `spmd_axis_name`, what is mapped has come to vary over a further mesh axis.
    return linear_p.bind(*vary_together(x, *w), layer=layer, form=form), position


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, layer: Layer, form: Any
) -> tuple[jax.Array, jax.Array]:
    places = _differentiable(layer, form)
    moving = [i for i in places if not isinstance(tangents[i], ad.Zero)]
    # JAX keeps the backward rule after the trace has ended, so that must hold no tracer.
    types = list(map(jax.typeof, primals))

    def forward(x: jax.Array, *w: jax.Array) -> tuple[jax.Array, Any]:
        return layer.forward(x, form.unflatten(w), *(i in moving for i in places))

    def backward(saved: Any, dy: jax.Array) -> tuple[jax.Array | None, ...]:
        gradients = layer.backward(saved, dy, *(types[i] for i in places))
        by_place = dict(zip(places, gradients, strict=True))
        return tuple(by_place.get(i) for i in range(len(types)))

    differentiable = jax.custom_vjp(lambda *operands: _evaluate(*operands, layer=layer, form=form))
    differentiable.defvjp(forward, backward)

    def of_moving(moved: dict[int, jax.Array]) -> jax.Array:
        return differentiable(*(moved.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, [{i: primals[i] for i in moving}], [{i: tangents[i] for i in moving}])


linear_p.def_impl(functools.partial(xla.apply_primitive, linear_p))
linear_p.def_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[linear_p] = _batch
ad.primitive_jvps[linear_p] = _jvp
mlir.register_lowering(linear_p, mlir.lower_fun(_evaluate_pruned, multiple_results=False))
