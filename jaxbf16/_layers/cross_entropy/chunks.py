"""The op of `linear_cross_entropy`. Each device takes its own tokens in chunks."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import PyTreeDef

from jaxbf16._core.dtypes import F32, DType, Shaped
from jaxbf16._core.quantized import BLOCK, ROW, TILE, Quantized
from jaxbf16._layers.cross_entropy.heads import (
    Bf16Head,
    Fp8Head,
    Head,
    LogitGradient,
    Logits,
    Needed,
    Operands,
    dy_quantizer,
)
from jaxbf16._layers.cross_entropy.weight_gradient import WeightGradient
from jaxbf16._layers.recipe import Recipe, quantizer, wgrad_quantizers
from jaxbf16._layers.weights import Prequantized, labels_of_leaves
from jaxbf16._ops.gemm.softmax import slope_of_cap
from jaxbf16._ops.gemm.wgrad import MeasureTokens
from jaxbf16._ops.measure import measure, stored_factor
from jaxbf16._ops.op import Composite, Factor, Gemm, Result, Tangent, over_batch
from jaxbf16._ops.quantize_softmax import logit_gradient
from jaxbf16._ops.totals import COUNT, Totals
from jaxbf16._sharding.plan import Plan, Signature, numbered
from jaxbf16._sharding.specs import MeshAxes

# A chunk that is added to dw reads and writes all of it, and in FP8 only a long one hides that.
# Chunks that are held for one GEMM have no such cost, and are short.
SHORT_CHUNK, LONG_CHUNK = 2048, 4096


class Shards(NamedTuple):
    """The mesh axes that divide the tokens, and the vocabulary."""

    tokens: MeshAxes = ()
    classes: MeshAxes = ()


class Chunk(NamedTuple):
    """Some tokens. Labels count from this device's first class, and are -1 for another device's."""

    x: jax.Array
    labels: jax.Array
    coefficients: jax.Array


Step = Callable[[Chunk], tuple[jax.Array, Operands]]  # It gives the chunk's losses first.
Dx = Callable[[Any], list[jax.Array]]  # It takes `Operands.for_dx`, and gives dx or nothing.


@dataclasses.dataclass(frozen=True)
class ChunkedCrossEntropy(Gemm, Composite):
    """Takes `x[*batch, *tokens, K]`, labels, coefficients, `arange(V)`, and the leaves of w.

    It gives each token's loss, and the gradients of their sum, weighted by the coefficients.

    Attributes:
        recipe: Without one, w is an array in bf16.
        weight: The structure of w, which is `[*batch, K, V]`, or if `transposed`, `[*batch, V, K]`.
        repeats_forward: Whether another call has already computed the same logits.
    """

    name = "chunked_cross_entropy"

    recipe: Recipe | None
    weight: PyTreeDef
    transposed: bool
    token_ndim: int
    softcap: float | None
    z_loss: float
    needed: Needed = dataclasses.field(default_factory=Needed)
    repeats_forward: bool = False

    def signature(self) -> Signature:
        tokens, matrix = numbered("token", range(self.token_ndim)), self._in_order(None, "v")
        w = self.weight.unflatten([0] * self.weight.num_leaves)
        operands = [[*tokens, None], tokens, tokens, "v", *labels_of_leaves(w, matrix)]
        gradients = self._those_needed([*tokens, None], matrix)
        # An array is quantized on each device, so its shards need not hold whole blocks.
        blocked = "v" if self.weight.num_leaves > 1 else ""
        return Signature(operands, [tokens, *gradients], blocked, sums_itself=True)

    def results(self, *operands: Shaped) -> list[Result]:
        x, classes, batch = operands[0], operands[3].shape[-1], self._batch_shape(operands)
        tokens = (*batch, *x.shape[len(batch) : -1])
        dx = Result((*tokens, x.shape[-1]), self.needed.dx or F32)
        dw = Result((*batch, *self._in_order(x.shape[-1], classes)), self.needed.dw or F32)
        return [Result(tokens, F32), *self._those_needed(dx, dw)]

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        return self._over_batch(Shards(), operands)

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        shards = Shards(sum(plan.operands[1][-self.token_ndim :], ()), plan.operands[3][-1])
        losses, *gradients = self._over_batch(shards, operands)
        pairs = zip(gradients, self._those_needed(shards.classes, shards.tokens), strict=True)
        return [losses] + [
            self.output.total(Plan([], [], axes), part).astype(part.dtype) if axes else part
            for part, axes in pairs
        ]

    def jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[Any]
    ) -> tuple[Sequence[jax.Array], Sequence[Tangent]]:
        raise TypeError(
            "linear_cross_entropy has first derivatives only. For a second one, compute the logits "
            "with x @ w, and their loss in plain JAX."
        )

    def factors(self, *operands: jax.Array) -> list[Factor]:
        if (recipe := self.recipe) is None:
            return []
        x, to_dy = operands[0], dy_quantizer(recipe, self.needed)
        of_x = Factor("x", 0, lambda: measure(quantizer(recipe, recipe.forward_dtype, ROW), x)[0])
        of_w = self._factor_of_w(recipe, operands[4:])
        of_dy = functools.cache(lambda: MeasureLogitGradient(**vars(self))(*operands))

        def x_for_dw() -> Totals:
            op = MeasureTokens(self.backend, wgrad_quantizers(recipe)[0], self.token_ndim)
            return Totals(*op(x))

        factors = [] if self.repeats_forward else [of_x, of_w]
        if to_dy.row_major:
            factors += [Factor("dy", 0, lambda: Totals(*of_dy()[:COUNT])), of_w]
        if to_dy.column_major:
            factors += [
                Factor("x", 0, x_for_dw),
                Factor("dy", 0, lambda: Totals(*of_dy()[-COUNT:])),
            ]
        return factors

    def weight_position(self) -> int | None:
        return 4

    def _factor_of_w(self, recipe: Recipe, leaves: Sequence[jax.Array]) -> Factor:
        w = self.weight.unflatten(leaves)
        if isinstance(w, Prequantized):
            return stored_factor("w", 6, self.backend, lambda: w._as_is)
        if isinstance(w, Quantized):
            return stored_factor("w", 5, self.backend, lambda: w)
        return Factor("w", 4, lambda: measure(quantizer(recipe, recipe.forward_dtype, TILE), w)[0])

    def _in_order(self, of_k: Any, of_v: Any) -> tuple[Any, Any]:
        return (of_v, of_k) if self.transposed else (of_k, of_v)

    def _those_needed(self, of_dx: Any, of_dw: Any) -> list[Any]:
        pairs = zip((of_dx, of_dw), self.needed, strict=True)
        return [own for own, dtype in pairs if dtype is not None]

    def _batch_shape(self, operands: Sequence[Shaped]) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(x.shape[: operands[3].ndim - 1] for x in operands))

    def _over_batch(self, shards: Shards, operands: Sequence[jax.Array]) -> list[jax.Array]:
        results, one = self.results(*operands), functools.partial(self._one_head, shards)
        if 0 in results[0].shape:
            return [jnp.zeros(*result) for result in results]
        return over_batch(one, operands, operands[3].ndim - 1, results)

    def _one_head(self, shards: Shards, *operands: jax.Array) -> list[jax.Array]:
        head = self._head(operands[4:])
        chunks = self._in_chunks(head, *operands[:4])

        def step(chunk: Chunk) -> tuple[jax.Array, Any]:
            logits = head.logits(chunk.x, chunk.labels)
            losses, gradient = self._softmax(shards, logits, chunk)
            return losses, head.operands(chunk.x, logits, gradient) if self.needed.any else None

        def dx(dy: Any) -> list[jax.Array]:
            return [] if self.needed.dx is None else [head.dx(dy, self.needed.dx)]

        def without_dw(chunk: Chunk) -> list[jax.Array]:
            losses, own = step(chunk)
            return [losses, *dx(own and own.for_dx)]

        if self.needed.dw is None:
            of_tokens, dw = _flattened(lax.map(without_dw, chunks)), []
        else:
            of_tokens, padded = _with_dw(step, dx, chunks, head.dw, self.needed.dw)
            rows, columns = self.weight.unflatten(operands[4:]).shape
            dw = [padded[:rows, :columns]]
        return [y[: operands[1].size] for y in of_tokens] + dw

    def _head(self, leaves: Sequence[jax.Array]) -> Head:
        w = self.weight.unflatten(leaves)
        if self.recipe is None:
            return Bf16Head(w, self.transposed, self.softcap)
        return Fp8Head(w, self.transposed, self.softcap, self.needed, self.recipe)

    def _in_chunks(
        self,
        head: Head,
        x: jax.Array,
        labels: jax.Array,
        coefficients: jax.Array,
        classes: jax.Array,
    ) -> Chunk:
        """All the chunks, stacked. The tokens that pad the last one have a coefficient of zero."""
        tokens, width = labels.size, x.shape[-1]
        own = labels.ravel() - classes[0]
        own = jnp.where((labels.ravel() >= 0) & (own >= 0) & (own < len(classes)), own, -1)

        count, length = _count_and_length(tokens, width, SHORT_CHUNK)
        is_held = self.needed.dw is not None and head.dw.can_hold(count, length, width)
        if self.recipe and not is_held:
            count, length = _count_and_length(tokens, width, LONG_CHUNK)

        def in_chunks(array: jax.Array) -> jax.Array:
            edges = [(0, count * length - tokens), *[(0, 0)] * (array.ndim - 1)]
            return jnp.pad(array, edges).reshape(count, length, *array.shape[1:])

        return Chunk(*map(in_chunks, (x.reshape(tokens, width), own, coefficients.ravel())))

    def _softmax(
        self, shards: Shards, logits: Logits, chunk: Chunk
    ) -> tuple[jax.Array, LogitGradient]:
        _, labels, coefficients = chunk

        def across_classes(collective: Callable[..., Any], x: Any) -> Any:
            return collective(x, shards.classes) if shards.classes else x

        maximum = across_classes(lax.pmax, logits.maxima.max(1))
        total = (logits.sums * jnp.exp(logits.maxima - maximum[:, None])).sum(1)
        total, at_labels = across_classes(lax.psum, (total, logits.at_labels))
        # The maximum and the label's logit go together first, for they may be large and equal.
        losses, log_normalizer = jnp.log(total) + (maximum - at_labels), jnp.log(total) + maximum
        of_z_loss = 2 * self.z_loss * log_normalizer if self.z_loss else 0
        at_label = jnp.expm1(-losses) + of_z_loss * jnp.exp(-losses)
        at_label *= coefficients * slope_of_cap(at_labels, self.softcap)
        gradient = LogitGradient(coefficients * (1 + of_z_loss) / total, maximum, labels, at_label)
        return (losses + self.z_loss * log_normalizer**2 if self.z_loss else losses), gradient


def _count_and_length(tokens: int, width: int, most: int) -> tuple[int, int]:
    """How many chunks there are, and how many tokens each has.

    A chunk has at most twice as many tokens as features, so its logits take about the memory of dw.
    """
    count = math.ceil(tokens / min(max(2 * width // BLOCK, 1) * BLOCK, most))
    return count, tokens if count == 1 else math.ceil(tokens / count / BLOCK) * BLOCK


def _flattened(stacks: Sequence[jax.Array]) -> list[jax.Array]:
    return [lax.collapse(stack, 0, 2) for stack in stacks]


def _joined(parts: Sequence[Sequence[jax.Array]]) -> list[jax.Array]:
    return list(map(jnp.concatenate, zip(*parts, strict=True)))


def _with_dw(
    step: Step, dx: Dx, chunks: Chunk, wgrad: WeightGradient, dtype: DType
) -> tuple[list[jax.Array], jax.Array]:
    """The losses and any dx of all the tokens, and dw."""
    if len(chunks.x) == 1 or wgrad.can_hold(*chunks.x.shape):
        of_tokens, dw = _holding_all(step, dx, chunks, wgrad, dtype)
    else:
        # The first chunk makes dw, which spares a pass that would fill it with zeros.
        first, dw = _holding_all(step, dx, jax.tree.map(lambda x: x[:1], chunks), wgrad, F32)
        first, dw, chunks = lax.optimization_barrier((first, dw, chunks))

        def add(before: jax.Array, chunk: Chunk) -> tuple[jax.Array, list[jax.Array]]:
            losses, (for_dx, for_dw) = step(chunk)
            return wgrad.product(wgrad.hold(None, for_dw, 0, 1), F32, before), [losses, *dx(for_dx)]

        dw, others = lax.scan(add, dw, jax.tree.map(lambda x: x[1:], chunks))
        of_tokens = _joined([first, _flattened(others)])
    # XLA could put off the last GEMM, and so hold its operands for much longer.
    return lax.optimization_barrier((of_tokens, dw.astype(dtype)))


def _holding_all(
    step: Step, dx: Dx, chunks: Chunk, wgrad: WeightGradient, dtype: DType
) -> tuple[list[jax.Array], jax.Array]:
    """`_with_dw` for chunks whose operands are all held, so that dw is one GEMM."""
    count, results = len(chunks.x), []
    held: Any = None
    for i in range(count):
        losses, (for_dx, for_dw) = step(jax.tree.map(operator.itemgetter(i), chunks))
        # If the same gradient serves dx, that is one GEMM over all the chunks too.
        dx_waits = for_dx is for_dw[1]
        own, held = [losses, *([] if dx_waits else dx(for_dx))], wgrad.hold(held, for_dw, i, count)
        # XLA could start the next chunk while it holds this one's logits.
        own, held, chunks = lax.optimization_barrier((own, held, chunks))
        results.append(own)
    late = dx(_flattened(held)[1]) if dx_waits else []
    return _joined(results) + late, wgrad.product(held, dtype)


@dataclasses.dataclass(frozen=True)
class MeasureLogitGradient(ChunkedCrossEntropy):
    """Gives `Totals` for each layout in which that op quantizes the logits' gradient.

    The gradient has no shape outside a chunk, so the totals are shared out among the tokens.
    """

    name = "measure_logit_gradient"

    def signature(self) -> Signature:
        signature = super().signature()
        return signature._replace(results=[signature.results[0]] * self._count)

    def results(self, *operands: Shaped) -> list[Result]:
        return super().results(*operands)[:1] * self._count

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        return self._over_batch(Shards(classes=plan.operands[3][-1]), operands)

    @property
    def _count(self) -> int:
        assert self.recipe
        return COUNT * len(dy_quantizer(self.recipe, self.needed).blocks)

    def _one_head(self, shards: Shards, *operands: jax.Array) -> list[jax.Array]:
        head = self._head(operands[4:])
        assert isinstance(head, Fp8Head)

        def step(chunk: Chunk) -> list[Totals]:
            logits = head.logits(chunk.x, chunk.labels)
            dy = logit_gradient(*head.dy_operands(logits, self._softmax(shards, logits, chunk)[1]))
            return [own.merged() for own in measure(head.to_dy, dy)]

        totals = [own.merged() for own in lax.map(step, self._in_chunks(head, *operands[:4]))]
        if shards.classes:
            totals = [own.merged_across(shards.classes) for own in totals]
        return [x for own in totals for x in own.shared_among(operands[1].shape)]
