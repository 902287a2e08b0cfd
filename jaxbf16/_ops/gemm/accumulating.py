"""A GEMM for a weight's gradient, which adds its result to a float32 total in place."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jaxbf16._core.dtypes import F32, Shaped
from jaxbf16._ops.gemm.into_stack import add_to_entry
from jaxbf16._ops.op import Composite, Factor, Gemm, Output, Result
from jaxbf16._sharding.plan import Labels, Plan, Signature
from jaxbf16._sharding.specs import Spec, mesh_of, reshape, shard_count, spec_of


@dataclasses.dataclass(frozen=True)
class AccumulatingGemm(Gemm, Composite):
    """Takes the operands of `gemm`, which `can_add`, then `stack[..., S, M, N]` and an index."""

    name = "accumulating_gemm"

    gemm: Gemm

    @classmethod
    def of(cls, gemm: Gemm) -> Self:
        spec = gemm.output.spec and (*gemm.output.spec[:-2], (), *gemm.output.spec[-2:])
        return cls(gemm.backend, Output(F32, spec, gemm.output.bf16_sums), gemm)

    def onto(
        self,
        total: jax.Array,
        at: Sequence[jax.Array],
        *operands: jax.Array,
        anchor: jax.Array | None,
    ) -> jax.Array:
        """Adds the product to `total[*at]`, which has an axis for each entry of `unsummed_spec`.

        If the product has batch axes of its own, `at` is empty. An `anchor` is tied to the result,
        as a `Linearization` ties it to dw.
        """
        signature = self.gemm.signature()
        if unsummed_spec(self.gemm, list(map(jax.typeof, operands))):
            axes = (_token_axes(labels, signature) for labels in signature.operands)
            operands = tuple(map(_shards_in_front, operands, axes))
        sizes, index = total.shape[: len(at)], jnp.uint32(0)
        for size, i in zip(sizes, at, strict=True):
            index = index * jnp.asarray(size, jnp.uint32) + i
        spec = spec_of(jax.typeof(total))[len(at) :]
        flat = reshape(total, (math.prod(sizes), *total.shape[len(at) :]), ((), *spec))
        stack = jnp.moveaxis(flat, 0, -3)
        [stack] = self(*operands, stack, lax.broadcast_to_rank(index, stack.ndim - 3))
        if anchor is not None:
            stack, _ = lax.optimization_barrier((stack, anchor))
        return reshape(jnp.moveaxis(stack, -3, 0), total.shape, spec_of(jax.typeof(total)))

    def signature(self) -> Signature:
        own = self.gemm.signature()
        stack = (None, *own.results[0])
        operands = [*own.operands, stack, ()]
        return own._replace(operands=operands, results=[stack], addends=2, indices=1)

    def results(self, *operands: Shaped) -> list[Result]:
        [(shape, _)], stack = self.gemm.results(*operands[:-2]), operands[-2]
        batch = jnp.broadcast_shapes(shape[:-2], stack.shape[:-3])
        return [Result((*batch, *stack.shape[-3:]), F32)]

    def factors(self, *operands: jax.Array) -> list[Factor]:
        return self.gemm.factors(*operands[:-2])

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        return [self.gemm.add_to(*operands[-2:], *operands[:-2])]

    def on_platform(self, platform: str) -> Self:
        return dataclasses.replace(self, gemm=self.gemm.on_platform(platform))

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        if not (plan.reduced or plan.cuts):
            return self.run(*operands)
        # XLA can move a plain all-reduce out of a loop that only adds it up. A sum that is
        # scattered, or goes into a stack, must run each time, and so keeps its narrow dtype.
        output, can_wait = self.gemm.output, operands[-2].shape[-3] == 1 and not any(plan.scattered)
        dtype = F32 if can_wait else output.dtype_on_mesh or output.dtype
        gemm = dataclasses.replace(self.gemm, output=Output(dtype, bf16_sums=output.bf16_sums))
        of_gemm = plan._replace(scattered=(*plan.scattered[:-3], *plan.scattered[-2:]))
        return [add_to_entry(*operands[-2:], *gemm.run_on_shards(of_gemm, *operands[:-2]))]


def unsummed_spec(gemm: Gemm, operands: Sequence[ShapedArray]) -> Spec:
    """The explicit mesh axes of each sharded token axis, if their sum can wait.

    It can if they divide all the operands alike, and do not divide the result.
    """
    signature = gemm.signature()
    first, *others = (
        [spec_of(aval)[axis] for axis in _token_axes(labels, signature)]
        for labels, aval in zip(signature.operands, operands, strict=True)
    )
    scatters = set(sum(first, ())) & set(sum(gemm.output.spec or (), ()))
    return () if scatters or any(own != first for own in others) else tuple(filter(None, first))


def _token_axes(labels: Labels, signature: Signature) -> list[int]:
    pairs = enumerate(labels, -len(labels))
    return [axis for axis, label in pairs if label not in signature.results[0]]


def _shards_in_front(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Gives x a leading axis for the shards of each of those that is sharded. No data moves."""
    for axis in reversed(axes):
        spec, at = spec_of(jax.typeof(x)), x.ndim + axis
        if spec[at]:
            count = shard_count(mesh_of(x), spec[at])
            shape = *x.shape[:at], count, x.shape[at] // count, *x.shape[at + 1 :]
            x = jnp.moveaxis(reshape(x, shape, (*spec[: at + 1], (), *spec[at + 1 :])), at, 0)
    return x
