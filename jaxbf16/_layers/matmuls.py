"""`matmuls`: products that share an input, which is quantized once, kept once, and gets one dx."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxbf16._core.checks import check_array
from jaxbf16._core.dtypes import F32, FLOATS, FP8S, Shaped
from jaxbf16._core.quantized import Quantized
from jaxbf16._layers import few_tokens
from jaxbf16._layers.layer import Layer, Piece
from jaxbf16._layers.matmul import Matmul, Operand, Residuals, TokenBlocks, check_matrix
from jaxbf16._layers.recipe import DEFAULT_RECIPE, Recipe, check_recipe
from jaxbf16._layers.weights import GemmWeight, Weight, WeightLike
from jaxbf16._ops.gemm.folded import folded
from jaxbf16._ops.gemm.summed import MOST_TERMS, SummedGemm
from jaxbf16._ops.gemm.summed_once import SummedOnce
from jaxbf16._ops.op import Gemm, Output, weights_scope
from jaxbf16._sharding.specs import is_partitioned, mesh_of, varying_axes


def matmuls(
    x: ArrayLike, *weights: WeightLike, recipe: Recipe = DEFAULT_RECIPE
) -> tuple[jax.Array, ...]:
    """Computes `matmul(x, w)` for each of the weights, such as those of queries, keys and values.

    It quantizes x once, keeps it once for the backward pass, and gives it one gradient. Precision
    and derivatives are those of `matmul`. Where one GEMM gives that gradient, the weights' terms
    are added in float32 and rounded once.

    For decoding, one kernel launch reads up to four weights. That needs at most 32 tokens in
    bfloat16, weights in float8_e4m3fn with K a multiple of 16, and no derivative. On a mesh, it
    also needs a `shard_map` over all axes. Otherwise the products run one at a time. With so few
    tokens, a product takes as long as reading its weight, so store the weights as `Quantized`.

    `autocast` finds this layer, and `swiglu`, by itself in an unmodified model.

    Args:
        x: The activation, `[..., K]`, in bfloat16, float16 or float32.
        *weights: One or more, each `[K, N]` with its own N, in any form that `matmul` takes.
        recipe: How to quantize.

    Returns:
        A tuple with an array `[..., N]` for each weight, in x's dtype.

    Raises:
        TypeError: If there is no weight, or if an operand has another dtype.
        ValueError: If a weight's shape does not fit x.

    Examples:
        >>> jaxbf16.matmuls(jnp.ones(256), jnp.ones((256, 2)), -jnp.ones((256, 1)))
        (Array([256., 256.], dtype=float32), Array([-256.], dtype=float32))
    """
    x = check_array("matmuls: x", x, FLOATS, min_ndim=1)
    if not weights:
        raise TypeError("matmuls: needs at least one weight after x, got none")
    checked = [check_matrix(f"matmuls: weight {i}", w, x) for i, w in enumerate(weights)]
    check_recipe("matmuls", recipe)

    # In a `shard_map`, each result of a layer varies over the mesh axes of all its operands.
    alike: dict[frozenset[Hashable], dict[int, Weight]] = {}
    for i, w in enumerate(checked):
        axes = frozenset[Hashable]().union(*map(varying_axes, jax.tree.leaves((x, w))))
        alike.setdefault(axes, {})[i] = w
    results: dict[int, jax.Array] = {}
    for group in alike.values():
        layer = Matmuls.of([Matmul(recipe, Output(x.dtype))] * len(group))
        found = layer(x[None] if x.ndim == 1 else x, *group.values())
        results.update(zip(group, found, strict=True))
    return tuple(results[i][0] if x.ndim == 1 else results[i] for i in sorted(results))


class SharedResiduals(NamedTuple):
    """What `Residuals` has, for each of the weights."""

    x: TokenBlocks | jax.Array | None
    weights: list[GemmWeight | jax.Array | None]


@dataclasses.dataclass(frozen=True)
class Matmuls(Layer):
    """Takes x, and a weight for each of `parts`. Those have the layer's own recipe.

    Attributes:
        places: The positions of its weights, for `weights_scope`. If it is a part of another layer,
            they count among that layer's weights.
    """

    name = "matmuls"
    skips_zeros = True  # A product that is not used must not reach dx, for its weight may be NaN.

    parts: tuple[Matmul, ...]
    places: tuple[int, ...]

    @classmethod
    def of(cls, parts: Sequence[Matmul], places: Sequence[int] = ()) -> Self:
        places = places or range(-len(parts), 0)
        return cls(parts[0].recipe, parts[0].output, tuple(parts), tuple(places))

    @property
    def weight_positions(self) -> tuple[int, ...]:
        return tuple(range(1, 1 + len(self.parts)))

    def with_outputs(self, change: Callable[[Output], Output]) -> Self:
        return self.of([part.with_outputs(change) for part in self.parts], self.places)

    def split(self, selected: Sequence[bool]) -> list[Piece]:
        of_weights = selected[1:]
        groups = [[i for i, own in enumerate(of_weights) if own == side] for side in (True, False)]
        if not all(groups):
            return []
        return [Piece(self._only(g), [0, *(1 + i for i in g)], g) for g in groups]

    def _only(self, group: Sequence[int]) -> Self:
        return self.of([self.parts[i] for i in group], [self.places[i] for i in group])

    def scope(self, *parts: int) -> AbstractContextManager[None]:
        return weights_scope(*(self.places[i] for i in parts))

    def one_call(self, x: Shaped, *weights: Weight) -> Callable[..., list[jax.Array]] | None:
        if not few_tokens.serves(x, self.parts, weights):
            return None
        return functools.partial(few_tokens.side_by_side, self.parts)

    def forward(
        self, perturbed: Sequence[bool], x: jax.Array, *weights: Weight
    ) -> tuple[list[jax.Array], SharedResiduals]:
        shared = self.parts[0].prepare_x(x, weights[0], any(perturbed[1:]))
        return self.multiply(shared, weights, perturbed[0])

    def multiply(
        self, x: Operand, weights: Sequence[Weight], for_dx: bool
    ) -> tuple[list[jax.Array], SharedResiduals]:
        results, kept = [], []
        for i, (part, w) in enumerate(zip(self.parts, weights, strict=True)):
            with self.scope(i):
                y, residuals = part.multiply(x, w, for_dx)
            results.append(y)
            kept.append(residuals.w)
        return results, SharedResiduals(x.for_dw, kept)

    def backward(
        self,
        residuals: SharedResiduals,
        cotangents: Sequence[jax.Array | None],
        types: Sequence[ShapedArray],
    ) -> list[jax.Array | None]:
        in_blocks, token_ndim = isinstance(residuals.x, TokenBlocks), self.token_ndim(types)
        prepare = self.parts[0].prepare_dy
        dys = {
            i: prepare(dy, in_blocks, token_ndim)
            for i, dy in enumerate(cotangents)
            if dy is not None
        }
        return self.pull_back(residuals, dys, types)

    def pull_back(
        self, residuals: SharedResiduals, dys: dict[int, Operand], types: Sequence[ShapedArray]
    ) -> list[jax.Array | None]:
        """dx and each dw. `dys` has an entry for each part whose result has a gradient."""
        (x, weights), (x_type, *w_types) = residuals, types

        def dw(i: int) -> jax.Array | None:
            # A stored weight gets no gradient.
            if x is None or i not in dys or w_types[i].dtype in FP8S:
                return None
            with self.scope(i):
                return self.parts[i].dw(x, dys[i], x_type, w_types[i])

        dws = list(map(dw, range(len(self.parts))))
        if weights[0] is None or not dys:
            return [None, *dws]
        groups = self._groups(dys, weights)
        if len(groups) > 1 and self.recipe.dgrad == "fp8" and is_partitioned(mesh_of(dys, weights)):
            return [self._dx_summed_once(groups, dys, weights, types), *dws]
        terms = [self._dx(group, dys, weights, types) for group in groups]
        if len(terms) == 1:
            return [*terms, *dws]
        total = functools.reduce(jnp.add, (term.astype(F32) for term in terms))
        return [total.astype(x_type.dtype), *dws]

    def jvp(
        self,
        residuals: SharedResiduals,
        tangents: Sequence[jax.Array | None],
        types: Sequence[ShapedArray],
    ) -> list[jax.Array]:
        (dx, *dws), (x_type, *w_types) = tangents, types
        return [
            part.jvp(Residuals(residuals.x, w), [dx, dw], [x_type, w_type])[0]
            for part, w, dw, w_type in zip(self.parts, residuals.weights, dws, w_types, strict=True)
        ]

    @staticmethod
    def token_ndim(types: Sequence[ShapedArray]) -> int:
        return types[0].ndim - types[1].ndim + 1

    def _groups(self, dys: dict[int, Operand], weights: Sequence[Any]) -> list[list[int]]:
        """The parts whose dx one GEMM can add up."""
        if self.recipe.dgrad == "bf16":
            return [[i] for i in dys]
        # Results of different widths may be sharded in different ways.
        on_mesh = is_partitioned(mesh_of(dys, weights))
        alike: dict[tuple[int, ...], list[int]] = {}
        for i, dy in dys.items():
            shape = dy.for_weight.shape
            alike.setdefault(shape if on_mesh else shape[:-1], []).append(i)
        return [g[i : i + MOST_TERMS] for g in alike.values() for i in range(0, len(g), MOST_TERMS)]

    def _dx(
        self,
        group: Sequence[int],
        dys: dict[int, Operand],
        weights: Sequence[Any],
        types: Sequence[ShapedArray],
    ) -> jax.Array:
        with self.scope(*group):
            if len(group) == 1:
                [i] = group
                return self.parts[i].dx(dys[i], weights[i], types[0], types[1 + i])
            op, operands = self._dx_gemm(group, dys, weights, types)
            return op(*operands)[0]

    def _dx_summed_once(
        self,
        groups: Sequence[Sequence[int]],
        dys: dict[int, Operand],
        weights: Sequence[Any],
        types: Sequence[ShapedArray],
    ) -> jax.Array:
        with self.scope(*itertools.chain(*groups)):
            terms, operands = zip(
                *(self._dx_gemm(g, dys, weights, types) for g in groups), strict=True
            )
            op = SummedOnce(self.recipe.backend, terms[0].output, terms, self.parts[0].folds_of_dx)
            return op(*itertools.chain(*operands))[0]

    def _dx_gemm(
        self,
        group: Sequence[int],
        dys: dict[int, Operand],
        weights: Sequence[Any],
        types: Sequence[ShapedArray],
    ) -> tuple[Gemm, list[jax.Array]]:
        """The op for one group's dx, and its operands."""
        recipe, output, part = self.recipe, self.output.of_gradient(types[0]), self.parts[group[0]]
        to_rows = part.quantizer(recipe.gradient_dtype, self.token_ndim(types))
        pairs = [
            (dy if isinstance(dy, Quantized) else to_rows.apply(dy)[0], w)
            for dy, w in ((dys[i].for_weight, weights[i]) for i in group)
        ]
        gemms = tuple(part.weight_gemm(*pair, Output(F32)) for pair in pairs)
        op = (
            SummedGemm(recipe.backend, output, gemms)
            if len(gemms) > 1
            else dataclasses.replace(gemms[0], output=output)
        )
        return folded(op, part.folds_of_dx), jax.tree.leaves(pairs)
