"""The protocol of a differentiable layer, and the primitive that is made of each.

A layer is a primitive so that `vmap` sees it before `grad` takes it apart. A bare `custom_vjp`
under `vmap` would build a dw for each example, and then add them up.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.tree_util import PyTreeDef

from jaxbf16._core.dtypes import F32, FP8S, NARROW
from jaxbf16._core.symbolic import check_not_symbolic_on
from jaxbf16._layers.linearization import Linearization
from jaxbf16._layers.recipe import Recipe
from jaxbf16._layers.traced_once import traced_once
from jaxbf16._layers.weights import Weight, first_order_only, marked
from jaxbf16._ops.op import Gemm, Output, Tangent, layer_scope
from jaxbf16._runtime.backends import kernels_serve
from jaxbf16._runtime.compat import AxisData, IrValue, LoweringContext, is_for_export
from jaxbf16._runtime.config import monitoring
from jaxbf16._sharding.linear_maps import vary_together
from jaxbf16._sharding.lowering import lower_whole, spans_devices
from jaxbf16._sharding.specs import mesh_of, spec_of


@dataclasses.dataclass(frozen=True)
class Layer(abc.ABC):
    """Ops with a first derivative. Each subclass that has a `name` is one primitive.

    All operands and results start with the same batch axes. In all but the weights, those are
    followed by token axes, to which a `vmap` that maps no weight adds one.

    JAX keeps a derivative's rule after its trace has ended, so a layer must hold no array.

    Attributes:
        weight_ndim: How many axes a weight has after its batch axes.
        skips_zeros: Whether `backward` takes None for a cotangent that is known to be zero.
        blocks_shards: Whether each device blocks its own shard of a weight that is an array.
        output: The dtype and the sharding of the first result.
    """

    name: ClassVar[str]
    weight_ndim: ClassVar[int] = 2
    skips_zeros: ClassVar[bool] = False
    blocks_shards: ClassVar[bool] = False
    primitive: ClassVar[Primitive]

    recipe: Recipe
    output: Output

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            cls.primitive = _define(f"jaxbf16_{cls.name}")

    def __call__(self, *operands: Weight) -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(tuple(map(marked, operands)))
        check_not_symbolic_on(mesh_of(leaves), self.name, *leaves)
        first_leaves = _first_leaves(structure)
        leaves = [
            leaf if i in first_leaves and _has_gradient(leaf) else lax.stop_gradient(leaf)
            for i, leaf in enumerate(leaves)
        ]
        return self.primitive.bind(*vary_together(*leaves), layer=self, structure=structure)

    @property
    @abc.abstractmethod
    def weight_positions(self) -> tuple[int, ...]:
        """Which operands are weights, in any form. The activation stands just before the first."""

    @property
    def in_fp8(self) -> bool:
        """Whether it multiplies in FP8. A layer that does not ignores its recipe."""
        return True

    def with_outputs(self, change: Callable[[Output], Output]) -> Self:
        return dataclasses.replace(self, output=change(self.output))

    def split(self, selected: Sequence[bool]) -> "list[Piece]":
        """Smaller layers, if only some of its results depend on the `selected` weights.

        `vmap` and `grad` use them, so that the other results are neither mapped nor differentiated.
        """
        return []

    # Each subclass names its own operands, and only `Any` lets the type checker accept that.

    def one_call(self, *types: Any) -> Callable[..., list[jax.Array]] | None:
        """The custom call for its whole forward pass, if one serves operands of those types.

        It replaces `forward` on one GPU, where nothing is differentiated.
        """
        return None

    @abc.abstractmethod
    def forward(self, perturbed: Sequence[bool], *operands: Any) -> tuple[list[jax.Array], Any]:
        """Gives the results, and a pytree of residuals for `backward`.

        Args:
            perturbed: For each operand, whether its gradient will be needed.
            operands: Those that the layer was called on.
        """

    @abc.abstractmethod
    def backward(
        self, residuals: Any, cotangents: Sequence[jax.Array], types: Sequence[ShapedArray]
    ) -> Sequence[jax.Array | None]:
        """Gives each operand's gradient, or None for one that was not perturbed.

        Args:
            residuals: What `forward` kept.
            cotangents: One for each result.
            types: The shape, dtype and sharding that each operand's gradient must have.
        """

    def jvp(
        self, residuals: Any, tangents: Sequence[jax.Array | None], types: Sequence[ShapedArray]
    ) -> list[jax.Array]:
        """Gives the results' tangents. An operand that was not perturbed has None for its own."""
        raise TypeError(
            f"{self.name} has reverse-mode derivatives only: use grad, vjp or jacrev in place of "
            "jvp or jacfwd. Under autocast, a rule can keep its weight in 16 bits."
        )


class Piece(NamedTuple):
    """A layer that gives some of another's results, from some of its operands."""

    layer: Layer
    operands: Sequence[int]
    results: Sequence[int]


def saveable(primitive: Primitive, *avals: ShapedArray, **params: Any) -> bool:
    """A `jax.checkpoint` policy that keeps the results of our products, so that each runs once.

    JAX's own policies for dots see our products only inside `autocast`. To keep the results of
    `lax.dot_general` too, join this with `dots_saveable` through
    `jax.checkpoint_policies.save_from_both_policies`.

    Args:
        primitive: That of an operation in the checkpointed function. JAX supplies all arguments.
        *avals: The types of its operands.
        **params: Its static parameters.

    Returns:
        Whether the operation is one of our layers or GEMMs.

    Examples:
        ```python
        def block(x, w):
            return jnp.tanh(jaxbf16.matmul(x, w)).sum()

        x, w = jnp.ones((4, 128)), jnp.ones((128, 128))
        dx = jax.grad(jax.checkpoint(block, policy=jaxbf16.saveable))(x, w)
        ```

        `save_from_both_policies` cannot offload. This policy moves the results to the host, and it
        can call another policy in place of `False`:

        ```python
        from jax.ad_checkpoint import Offloadable

        def offload(*args, **params):
            ours = jaxbf16.saveable(*args, **params)
            return Offloadable("device", "pinned_host") if ours else False

        dx = jax.jit(jax.grad(jax.checkpoint(block, policy=offload)))(x, w)
        ```
    """
    return isinstance(params.get("layer"), Layer) or isinstance(params.get("op"), Gemm)


def evaluate(*leaves: jax.Array, layer: Layer, structure: PyTreeDef) -> list[jax.Array]:
    """The forward pass of a layer's primitive, where no gradient is needed."""
    operands = structure.unflatten(leaves)
    return _forward((layer, (False,) * len(operands)), operands)[0]


@traced_once
def _forward(
    static: tuple[Layer, tuple[bool, ...]], operands: Sequence[Weight]
) -> tuple[list[jax.Array], Any]:
    layer, perturbed = static
    return layer.forward(perturbed, *operands)


def _first_leaves(structure: PyTreeDef) -> list[int]:
    """Where each operand starts among the leaves. That leaf receives the operand's gradient."""
    return [0, *itertools.accumulate(operand.num_leaves for operand in structure.children()[:-1])]


def _has_gradient(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype not in FP8S


def _piece_by_piece(
    rule: Callable[..., tuple[Sequence[Any], Sequence[Any]]],
    pieces: Sequence[Piece],
    structure: PyTreeDef,
    *of_leaves: Sequence[Any],
) -> tuple[list[Any], list[Any]]:
    """Runs a primitive's rule, which takes lists for the leaves and gives two for the results."""
    positions = structure.unflatten(range(structure.num_leaves))
    found: dict[int, tuple[Any, Any]] = {}
    for piece in pieces:
        leaves, own = jax.tree.flatten(tuple(positions[i] for i in piece.operands))
        arguments = ([items[i] for i in leaves] for items in of_leaves)
        pairs = zip(*rule(*arguments, layer=piece.layer, structure=own), strict=True)
        found |= dict(zip(piece.results, pairs, strict=True))
    return [found[i][0] for i in sorted(found)], [found[i][1] for i in sorted(found)]


def _abstract_eval(*leaves: ShapedArray, **params: Any) -> Sequence[jax.core.AbstractValue]:
    return jax.make_jaxpr(functools.partial(evaluate, **params))(*leaves).out_avals


def _lower(
    ctx: LoweringContext, *leaves: IrValue, layer: Layer, structure: PyTreeDef
) -> Sequence[IrValue]:
    backend, platforms = layer.recipe.backend, ctx.platforms or ctx.module_context.platforms
    # Callers of `jax.export` list the custom calls that they allow, and old lists lack this one.
    on_one_gpu = [*platforms] == ["cuda"] and not (spans_devices(ctx) or is_for_export(ctx))
    call = layer.one_call(*structure.unflatten(ctx.avals_in)) if on_one_gpu else None
    if call and backend in ("auto", "cuda") and kernels_serve(layer.name, backend, "cuda"):
        whole = functools.partial(_pruned, lambda *own: call(*structure.unflatten(own)))
        return lower_whole(ctx, whole, leaves)
    of_ops = functools.partial(evaluate, layer=layer, structure=structure)
    return mlir.lower_fun(functools.partial(_pruned, of_ops))(ctx, *leaves)


def _pruned(fn: Callable[..., list[jax.Array]], *leaves: jax.Array) -> list[jax.Array]:
    """Runs `fn` without its dead code, such as a weight's unused second orientation.

    JAX prunes a program before it lowers it, but not what a lowering rule then traces.
    """
    traced = jax.make_jaxpr(fn)(*leaves)
    pruned, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), True)
    return jax.core.eval_jaxpr(pruned, traced.consts, *leaves)


def _batch(
    axis_data: AxisData,
    leaves: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    layer: Layer,
    structure: PyTreeDef,
) -> tuple[list[jax.Array], list[int | None]]:
    if all(axis is None for axis in axes):
        results = layer.primitive.bind(*leaves, layer=layer, structure=structure)
        return results, [None] * len(results)

    mapped = structure.unflatten([axis is not None for axis in axes])
    if pieces := layer.split([any(jax.tree.leaves(operand)) for operand in mapped]):
        return _piece_by_piece(
            functools.partial(_batch, axis_data), pieces, structure, leaves, axes
        )

    in_weight = [
        position in layer.weight_positions
        for position, operand in enumerate(structure.children())
        for _ in range(operand.num_leaves)
    ]
    # The new axis is a batch axis if a weight has it. Otherwise it is the first token axis.
    maps_weight = any(axis is not None for axis in itertools.compress(axes, in_weight))
    position = 0 if maps_weight else leaves[in_weight.index(True)].ndim - layer.weight_ndim

    def with_axis(leaf: jax.Array, axis: int | None, is_weight: bool) -> jax.Array:
        if is_weight and not maps_weight:
            return leaf
        # The gradient of a broadcast is a sum, which must not be narrow.
        wide = leaf.astype(F32) if axis is None and leaf.dtype in NARROW else leaf
        in_front = batching.bdim_at_front(wide, axis, axis_data.size, axis_data.explicit_mesh_axis)
        return jnp.moveaxis(in_front.astype(leaf.dtype), 0, position)

    def with_sharded_axis(output: Output) -> Output:
        if (spec := output.spec) is None:
            return output
        spec = (*spec[:position], spec_of(jax.typeof(leaves[0]))[position], *spec[position:])
        return dataclasses.replace(output, spec=spec)

    leaves = list(map(with_axis, leaves, axes, in_weight))
    layer = layer.with_outputs(with_sharded_axis)
    # With `spmd_axis_name`, what is mapped has come to vary over a further mesh axis.
    results = layer.primitive.bind(*vary_together(*leaves), layer=layer, structure=structure)
    return results, [position] * len(results)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Tangent], *, layer: Layer, structure: PyTreeDef
) -> tuple[list[jax.Array], Sequence[Tangent]]:
    first_leaves = _first_leaves(structure)
    perturbed = [
        _has_gradient(primals[i]) and not isinstance(tangents[i], ad.Zero) for i in first_leaves
    ]
    # Every result depends on the activation, so a layer can be split only while that is constant.
    if not perturbed[layer.weight_positions[0] - 1] and (pieces := layer.split(perturbed)):
        return _piece_by_piece(_jvp, pieces, structure, primals, tangents)
    if not any(perturbed):
        results = layer.primitive.bind(*primals, layer=layer, structure=structure)
        return results, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]

    operands = [first_order_only(layer.name, x) for x in structure.unflatten(primals)]
    with layer_scope(layer.name):
        results, residuals = _forward((layer, tuple(perturbed)), operands)
    result_types = tuple(jax.typeof(y).to_tangent_aval() for y in results)

    # `Linearization` says what the anchors are for.
    watched = [i for i in layer.weight_positions if perturbed[i] and monitoring.value]
    anchors = {i: lax.stop_gradient(primals[first_leaves[i]]).sum() for i in watched}
    kept, form = jax.tree.flatten((residuals, anchors))
    types = tuple(jax.typeof(primals[i]) for i in first_leaves)
    moving: list[Any] = [tangents[i] for i in itertools.compress(first_leaves, perturbed)]
    derivative = Linearization(layer, form, tuple(perturbed), types, result_types)
    return results, derivative(*kept, *moving)


def _define(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    batching.fancy_primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    mlir.register_lowering(primitive, _lower)
    return primitive
