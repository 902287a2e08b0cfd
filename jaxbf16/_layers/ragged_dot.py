"""`ragged_dot`: a layer of experts, whose rows are divided on the device."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike, DTypeLike

from jaxbf16._core.checks import check_array, check_dtype, check_indices
from jaxbf16._core.dtypes import BF16, FLOATS
from jaxbf16._core.quantized import COLUMN, ROW, Block, Quantized
from jaxbf16._core.symbolic import check_not_symbolic
from jaxbf16._layers.layer import Layer
from jaxbf16._layers.recipe import (
    DEFAULT_RECIPE,
    X_BLOCKS,
    Recipe,
    check_recipe,
    quantizer,
    wgrad_quantizers,
)
from jaxbf16._layers.weights import GemmWeight, Weight, WeightLike, check_weight, for_gemms
from jaxbf16._ops.grouped.gemm import GroupedBf16Gemm, GroupedGemm
from jaxbf16._ops.grouped.quantize import GroupedQuantize
from jaxbf16._ops.grouped.wgrad import GroupedBf16Wgrad, GroupedQuantizingWgrad, GroupedWgradGemm
from jaxbf16._ops.op import Output
from jaxbf16._runtime.backends import check_backend
from jaxbf16._sharding.specs import (
    OutSharding,
    check_out_sharding,
    is_partitioned,
    mesh_of,
    on_mesh_of,
    shard_count,
    spec_of,
)


def ragged_dot(
    x: ArrayLike,
    w: WeightLike,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    recipe: Recipe = DEFAULT_RECIPE,
) -> jax.Array:
    """Computes `lax.ragged_dot` in blockwise FP8: each group of rows of x times its own matrix.

    The first `group_sizes[0]` rows are multiplied by `w[0]`, the next `group_sizes[1]` by `w[1]`,
    and so on. The precision is that of `matmul`. It has first derivatives in reverse mode only.

    | Sizes | Give |
    |---|---|
    | Zero, or negative | An empty group, whose dw is zeros |
    | A sum under M | Zeros in the remaining rows of the result and of dx |
    | A sum over M | A group that ends at row M, and empty groups after it |

    What x and dy hold in the remaining rows, NaN included, reaches no result and no gradient.

    Each of the three products is one grouped GEMM, for all the examples of a `vmap` that share w.
    A `vmap` over w runs them one after another, and a `"bf16"` product runs in XLA, a piece of a
    group at a time. Blocks of tokens start anew at each group and at each example, so the FP8 copy
    of x that dw needs pads each group to a multiple of 128 rows.

    Args:
        x: `[M, K]`, in bfloat16, float16 or float32, with the rows of group 0 first.
        w: `[G, K, N]`, in any of the forms that `matmul` takes. Store a `Quantized` as
            `[G, N, K]`, and pass `w.mT`.
        group_sizes: `[G]` integers. They may be traced, and they stay on the device.
        precision: Ignored.
        preferred_element_type: The result's dtype. The default is that of `x`.
        out_sharding: The result's sharding over explicit mesh axes.
        recipe: How to quantize.

    Returns:
        `[M, N]`.

    Raises:
        TypeError: If an operand has another dtype, or for forward mode or a second derivative.
        ValueError: If the shapes do not fit or are symbolic, or if the recipe's back end is
            `"cublaslt"`.

    Examples:
        >>> w = jnp.array([[[1.0]], [[2.0]]])
        >>> jaxbf16.ragged_dot(jnp.ones((4, 1)), w, jnp.array([1, 2])).ravel()
        Array([1., 2., 2., 0.], dtype=float32)
    """
    x, w = check_array("ragged_dot: x", x, FLOATS), check_weight("ragged_dot: w", w)
    sizes = check_indices("ragged_dot: group_sizes", group_sizes)
    if x.ndim != 2 or len(w.shape) != 3 or w.shape[1] != x.shape[1] or sizes.shape != w.shape[:1]:
        raise ValueError(
            f"ragged_dot: needs x[M, K], w[G, K, N] and group_sizes[G], got shapes {x.shape}, "
            f"{w.shape} and {sizes.shape}. Pass w.mT for weights stored [G, N, K]."
        )
    check_recipe("ragged_dot", recipe)
    check_backend("ragged_dot", recipe.backend, GroupedGemm.native_backends)
    dtype = x.dtype if preferred_element_type is None else preferred_element_type
    dtype = check_dtype("ragged_dot: preferred_element_type", dtype, FLOATS)

    x, spec = on_mesh_of(x, out_sharding), None
    if out_sharding is not None:
        mesh = mesh_of(x, w)
        spec = check_out_sharding("ragged_dot", out_sharding, (len(x), w.shape[2]), mesh)
    return RaggedDot(recipe, Output(dtype, spec))(x, w, sizes)[0]


class GroupedResiduals(NamedTuple):
    """The operands of the backward products. x and w are None if their product is not needed."""

    x: Quantized | jax.Array | None
    w: GemmWeight | jax.Array | None
    sizes: jax.Array


@dataclasses.dataclass(frozen=True)
class RaggedDot(Layer):
    """Takes `x[*batch, *examples, M, K]`, `w[*batch, G, K, N]`, `sizes[*batch, *examples, G]`."""

    name = "ragged_dot"
    weight_positions = (1,)
    weight_ndim = 3

    def forward(
        self, perturbed: Sequence[bool], x: jax.Array, w: Weight, sizes: jax.Array
    ) -> tuple[list[jax.Array], GroupedResiduals]:
        check_not_symbolic(self.name, x, *jax.tree.leaves(w))
        recipe, (for_dx, for_dw, _) = self.recipe, perturbed
        example_ndim = x.ndim - len(w.shape) + 1
        mesh = mesh_of(x, w)

        kept_x: Quantized | jax.Array | None = None
        if for_dw and recipe.wgrad != "bf16" and not self._tokens_may_be_sharded(x, w, mesh):
            block = X_BLOCKS[recipe.wgrad]
            rows, kept_x = self._quantize(x, sizes, recipe.forward_dtype, example_ndim, block)
        else:
            [rows] = quantizer(recipe, recipe.forward_dtype, ROW).apply(x)
            if for_dw:
                kept_x = x.astype(BF16) if recipe.wgrad == "bf16" else x

        forward, backward = for_gemms(
            w, recipe, transposed=False, may_be_gathered=is_partitioned(mesh), for_dx=for_dx
        )
        y = self._gemm(rows, forward, sizes, self.output, recipe.batch_invariant)
        return [y], GroupedResiduals(kept_x, backward, sizes)

    def backward(
        self,
        residuals: GroupedResiduals,
        cotangents: Sequence[jax.Array],
        types: Sequence[ShapedArray],
    ) -> tuple[jax.Array | None, ...]:
        recipe, (x, w, sizes), [dy], (x_type, w_type, _) = self.recipe, residuals, cotangents, types
        of_dx, of_dw = self.output.of_gradient(x_type), self.output.of_gradient(w_type)
        ndim, m = x_type.ndim - w_type.ndim + 1, dy.shape[-2]

        rows = dx = dw = None
        if isinstance(x, Quantized):
            rows, columns = self._quantize(dy, sizes, recipe.gradient_dtype, ndim, COLUMN)
            gemm = GroupedWgradGemm(recipe.backend, of_dw, x.block, example_ndim=ndim)
            [dw] = gemm.over(sizes, m, *jax.tree.leaves((x, columns)))
        elif x is not None and recipe.wgrad == "bf16":
            [dw] = GroupedBf16Wgrad("xla", of_dw, example_ndim=ndim).over(sizes, m, x, dy)
        elif x is not None:
            quantizers = wgrad_quantizers(recipe)
            op = GroupedQuantizingWgrad(recipe.backend, of_dw, quantizers, example_ndim=ndim)
            [dw] = op.over(sizes, m, x, dy)

        if isinstance(w, GemmWeight):
            rows = rows or quantizer(recipe, recipe.gradient_dtype, ROW).apply(dy)[0]
            dx = self._gemm(rows, w, sizes, of_dx)
        elif w is not None:
            wide = GroupedBf16Gemm("xla", of_dx, example_ndim=ndim)
            [dx] = wide.over(sizes, m, dy.astype(BF16), w)
        return dx, dw, None

    def _tokens_may_be_sharded(self, x: jax.Array, w: Weight, mesh: AbstractMesh) -> bool:
        """If they may be, each device blocks its own tokens, in the backward pass."""
        tokens = slice(len(w.shape) - 3, -1)
        explicit = [*spec_of(jax.typeof(x))[tokens], *(self.output.spec or ())[tokens]]
        return any(explicit) or shard_count(mesh, mesh.auto_axes) > 1

    def _quantize(
        self, x: jax.Array, sizes: jax.Array, dtype: DTypeLike, example_ndim: int, block: Block
    ) -> list[Quantized]:
        """x in 1x128 blocks, and in `block`s along each group's tokens."""
        op = GroupedQuantize.like(quantizer(self.recipe, dtype, ROW, block), example_ndim)
        return op.apply(sizes, x.shape[-2], x)

    def _gemm(
        self,
        x: Quantized,
        w: GemmWeight,
        sizes: jax.Array,
        output: Output,
        batch_invariant: bool = False,
    ) -> jax.Array:
        ndim = len(x.shape) - len(w.q.shape) + 1
        op = GroupedGemm(
            self.recipe.backend, output, w.dtype, w.swapped, batch_invariant, example_ndim=ndim
        )
        return op.over(sizes, x.shape[-2], *jax.tree.leaves((x, w)))[0]
