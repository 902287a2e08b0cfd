"""Several products that share an input, which is quantized once, kept once, and gets one dx."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxbf16._core.dtypes import F32, FP8S
from jaxbf16._core.quantized import ROW, Quantized
from jaxbf16._layers.layer import Layer
from jaxbf16._layers.matmul import Matmul, Operand, Residuals, TokenBlocks
from jaxbf16._layers.recipe import quantizer
from jaxbf16._layers.weights import GemmWeight, Weight
from jaxbf16._ops.gemm.summed import MOST_TERMS, SummedGemm
from jaxbf16._ops.op import Output, weights_scope
from jaxbf16._sharding.specs import is_partitioned, mesh_of


class SharedResiduals(NamedTuple):
    """What `Residuals` has, for each of the weights."""

    x: TokenBlocks | jax.Array | None
    weights: list[GemmWeight | jax.Array | None]


@dataclasses.dataclass(frozen=True)
class Matmuls(Layer):
    """Takes x, and a weight for each of `parts`. Those have the layer's own recipe.

    Attributes:
        later_weights: How many an enclosing layer has after these.
    """

    name = "matmuls"

    parts: tuple[Matmul, ...]
    later_weights: int = 0

    @classmethod
    def of(cls, parts: Sequence[Matmul], later_weights: int = 0) -> Self:
        return cls(parts[0].recipe, parts[0].output, tuple(parts), later_weights)

    @property
    def weight_positions(self) -> tuple[int, ...]:
        return tuple(range(1, 1 + len(self.parts)))

    def with_outputs(self, change: Callable[[Output], Output]) -> Self:
        return self.of([part.with_outputs(change) for part in self.parts], self.later_weights)

    def scope(self, *parts: int) -> Any:
        return weights_scope(*(i - len(self.parts) - self.later_weights for i in parts))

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
        cotangents: Sequence[jax.Array],
        types: Sequence[ShapedArray],
    ) -> list[jax.Array | None]:
        in_blocks, token_ndim = isinstance(residuals.x, TokenBlocks), self.token_ndim(types)
        dys = [self.parts[0].prepare_dy(dy, in_blocks, token_ndim) for dy in cotangents]
        return self.pull_back(residuals, dys, types)

    def pull_back(
        self, residuals: SharedResiduals, dys: Sequence[Operand], types: Sequence[ShapedArray]
    ) -> list[jax.Array | None]:
        (x, weights), (x_type, *w_types) = residuals, types

        def dw(i: int) -> jax.Array | None:
            if x is None or w_types[i].dtype in FP8S:  # A stored weight gets no gradient.
                return None
            with self.scope(i):
                return self.parts[i].dw(x, dys[i], x_type, w_types[i])

        dws = list(map(dw, range(len(self.parts))))
        if weights[0] is None:
            return [None, *dws]
        terms = [self._dx(group, dys, weights, types) for group in self._groups(dys, weights)]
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

    def _groups(self, dys: Sequence[Operand], weights: Sequence[Any]) -> list[list[int]]:
        """The parts whose dx one GEMM can add up."""
        if self.recipe.dgrad == "bf16":
            return [[i] for i in range(len(dys))]
        # Results of different widths may be sharded in different ways.
        on_mesh = is_partitioned(mesh_of(dys, weights))
        alike: dict[int, list[int]] = {}
        for i, dy in enumerate(dys):
            alike.setdefault(dy.for_weight.shape[-1] if on_mesh else 0, []).append(i)
        return [g[i : i + MOST_TERMS] for g in alike.values() for i in range(0, len(g), MOST_TERMS)]

    def _dx(
        self,
        group: Sequence[int],
        dys: Sequence[Operand],
        weights: Sequence[Any],
        types: Sequence[ShapedArray],
    ) -> jax.Array:
        recipe, output, first = self.recipe, self.output.of_gradient(types[0]), group[0]
        with self.scope(*group):
            if len(group) == 1:
                return self.parts[first].dx(dys[first], weights[first], types[0], types[1 + first])
            to_rows = quantizer(recipe, recipe.gradient_dtype, ROW)
            pairs = [
                (dy if isinstance(dy, Quantized) else to_rows.apply(dy)[0], w)
                for dy, w in ((dys[i].for_weight, weights[i]) for i in group)
            ]
            gemms = tuple(self.parts[0].weight_gemm(*pair, Output(F32)) for pair in pairs)
            return SummedGemm(recipe.backend, output, gemms)(*jax.tree.leaves(pairs))[0]
