"""The two passes of `moe`, each as one op, because the rows in between depend on the sharding.

Each device sorts the tokens that it sees among the experts that it holds. Under expert parallelism,
it sees the tokens of all those devices, and the results are summed back to their owners.
"""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.tree_util import PyTreeDef

from jaxbf16._core.dtypes import Shaped
from jaxbf16._layers.moe import monitored, sm90
from jaxbf16._layers.moe.operands import Backward, Forward, Inputs, Kept, Wanted
from jaxbf16._layers.moe.plain import PlainExperts
from jaxbf16._layers.recipe import Recipe
from jaxbf16._layers.weights import GemmWeight
from jaxbf16._ops.op import Composite, Factor, Gemm, Op, Result, over_batch
from jaxbf16._runtime import compat
from jaxbf16._sharding import sums
from jaxbf16._sharding.cuts import Cuts
from jaxbf16._sharding.plan import Labels, Plan, Signature, numbered
from jaxbf16._sharding.specs import Spec, mapped_count

Experts = PlainExperts | sm90.Sm90Experts


@dataclasses.dataclass(frozen=True)
class Pass(Gemm, Composite):
    """Takes the leaves of a `Forward` or a `Backward`. Its output has the dtype of x."""

    native_backends = ("cuda",)
    down_contracts_h: ClassVar[bool]

    recipe: Recipe
    structure: PyTreeDef
    token_ndim: int

    @abc.abstractmethod
    def labels(self) -> tuple[Any, list[Labels]]:
        """The labels of the operands' axes, as a prefix of their pytree, and of each result's."""

    @abc.abstractmethod
    def compute(self, experts: Experts, operands: Any, is_parallel: bool) -> list[jax.Array]:
        """The results of one layer, under expert parallelism if it `is_parallel`."""

    @property
    def positions(self) -> Any:
        """The operands' pytree, with each leaf's position in its place."""
        return self.structure.unflatten(range(self.structure.num_leaves))

    @property
    def all_in_fp8(self) -> bool:
        return True

    def signature(self) -> Signature:
        prefix, results = self.labels()
        nested = jax.tree.map(
            lambda own, part: [own] * len(jax.tree.leaves(part)),
            prefix,
            self.positions,
            is_leaf=_is_list,
        )
        labels = list(itertools.chain(*jax.tree.leaves(nested, _is_list)))
        may_cut = "" if self.recipe.wgrad == "tile" else "h"  # Those blocks of h would span shards.
        return Signature(
            labels, results, "h", indices=1, sums_itself=True, stationary="e", may_cut=may_cut
        )

    def on_platform(self, platform: str) -> Self:
        return Op.on_platform(self, platform)

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        return self._locally(operands, False, Cuts())

    def run(self, *operands: jax.Array) -> list[jax.Array]:
        return self._locally(operands, self.backend != "xla", Cuts())

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        signature, cuts = self.signature(), plan.cuts_along("h")
        in_kernels = self.backend != "xla" and not cuts
        windows = plan.windows(signature, operands)
        parts = self._locally(windows, in_kernels, cuts, self.is_parallel(plan))
        return list(map(self.summed, plan.sums, map(plan.cropped, signature.results, parts)))

    def is_parallel(self, plan: Plan) -> bool:
        """Whether the experts are sharded."""
        return bool(plan.operands[self.positions.numbers][-1])

    def plain(self, operands: Any, cuts: Cuts) -> PlainExperts:
        recipe = dataclasses.replace(self.recipe, backend=self.backend)
        return PlainExperts(
            recipe, self.output.dtype, operands.experts, len(operands.numbers), cuts
        )

    def layer_by_layer(
        self,
        one: Callable[[Any], list[jax.Array]],
        leaves: Sequence[jax.Array],
        results: Sequence[Result],
        is_parallel: bool,
    ) -> list[jax.Array]:
        """Runs `one` on each entry of the batch axes in turn.

        Its operands have one token axis, and their experts count from this shard's first.
        """

        def flattened(x: jax.Array, labels: Labels) -> jax.Array:
            return x.reshape(-1, *x.shape[self.token_ndim :]) if labels[0] == "token0" else x

        def of_leaves(*own: jax.Array) -> list[jax.Array]:
            operands = self.structure.unflatten(map(flattened, own, self.signature().operands))
            if is_parallel:
                operands = operands._replace(experts=operands.experts - operands.numbers[0])
            return one(operands)

        return over_batch(of_leaves, leaves, leaves[-1].ndim - 1, results)

    def shapes(self, leaves: Sequence[Shaped]) -> tuple[tuple[int, ...], tuple[int, ...], int, int]:
        """Gives `batch`, `(*batch, *tokens)`, D and H."""
        operands = self.structure.unflatten(leaves)
        batch = jnp.broadcast_shapes(*(x.shape[: operands.numbers.ndim - 1] for x in leaves))
        sizes = dict(
            zip(self._of_down[1:], jax.tree.leaves(operands.w_down)[0].shape[-2:], strict=True)
        )
        return batch, (*batch, *operands.experts.shape[len(batch) : -1]), sizes[None], sizes["h"]

    def _locally(
        self, leaves: Sequence[jax.Array], in_kernels: bool, cuts: Cuts, is_parallel: bool = False
    ) -> list[jax.Array]:
        def one(operands: Any) -> list[jax.Array]:
            if (
                in_kernels
                and self.all_in_fp8
                and sm90.serves(self.recipe, self.output.dtype, operands)
            ):
                kernels = sm90.Sm90Experts(self.recipe, operands.experts, len(operands.numbers))
                return self.compute(kernels, operands, is_parallel)
            return self.compute(self.plain(operands, cuts), operands, is_parallel)

        return self.layer_by_layer(one, leaves, self.results(*leaves), is_parallel)

    @property
    def _tokens(self) -> list[str | None]:
        return [*numbered("token", range(self.token_ndim)), None]

    @property
    def _of_down(self) -> Labels:
        return _of_weight(self.positions.w_down, self.down_contracts_h)

    @property
    def _of_inputs(self) -> Any:
        inputs = self.positions.inputs
        labels: Any = inputs and (self._tokens, *(_of_weight(w, False) for w in inputs[1:]))
        return labels and Inputs(*labels)

    @property
    def _of_kept(self) -> list[Labels]:
        return [[*self._tokens, None, "h"], self._tokens[:-1]]


@dataclasses.dataclass(frozen=True)
class ForwardPass(Pass):
    """Gives y, and then the first `kept_fields` fields of `Kept`.

    Under expert parallelism, no shard of an array could hold a device's own products, so the
    backward pass makes them. If this pass `is_differentiated`, it makes them with the same call.
    XLA then merges the two, unless a loop or a checkpoint lies between them.
    """

    name = "moe_forward"
    down_contracts_h = True

    kept_fields: int
    is_differentiated: bool

    def labels(self) -> tuple[Any, list[Labels]]:
        prefix: Any = self._tokens, self._tokens, self._of_inputs, self._of_down, ["e"]
        return Forward(*prefix), [self._tokens, *self._of_kept[: self.kept_fields]]

    def signature(self) -> Signature:
        return super().signature()._replace(batch_invariant=self.recipe.batch_invariant)

    def summed(self, plan: Plan, part: jax.Array) -> jax.Array:
        if self.recipe.batch_invariant and plan.reduced:
            return sums.reduce_in_order(part, plan.reduced, plan.scattered)
        return super().summed(plan, part)

    def results(self, *operands: Shaped) -> list[Result]:
        (_, tokens, width, hidden), dtype = self.shapes(operands), self.output.dtype
        kept = [Result((*tokens, operands[0].shape[-1], 2, hidden), dtype), Result(tokens, bool)]
        return [Result((*tokens, width), dtype), *kept[: self.kept_fields]]

    def compute(self, experts: Experts, operands: Forward, is_parallel: bool) -> list[jax.Array]:
        results = experts.forward(operands, keeps_products=self.is_differentiated)
        if self.kept_fields > 1:
            return [*results[:2], jnp.ones(len(operands.experts), bool)]
        return results[: 1 + self.kept_fields]

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        keeps = min(self.kept_fields, not self.is_parallel(plan))
        y, *products = Pass.run_on_shards(
            dataclasses.replace(self, kept_fields=keeps), plan, *operands
        )
        filled = [
            jnp.full(_scattered_shape(result.shape, how), bool(products), result.dtype)
            for result, how in zip(self.results(*operands), plan.sums, strict=True)
        ]
        return [y, *products, *filled[1 + len(products) :]]

    def factors(self, *operands: jax.Array) -> list[Factor]:
        return monitored.forward_factors(self, operands)


def _drop_unused_products(
    used: Sequence[bool], eqn: JaxprEqn
) -> tuple[list[bool], JaxprEqn | None]:
    """Under `jax.checkpoint`, only the forward pass that is repeated has to keep its products."""
    needed = [any(used)] * len(eqn.invars)
    if not any(used):
        return needed, None
    if len(used) == 1 or any(used[1:]):
        return needed, eqn
    op = dataclasses.replace(eqn.params["op"], kept_fields=0, is_differentiated=False)
    return needed, eqn.replace(params={**eqn.params, "op": op}, outvars=eqn.outvars[:1])


compat.register_dce_rule(ForwardPass.primitive, _drop_unused_products)


@dataclasses.dataclass(frozen=True)
class BackwardPass(Pass):
    """Gives the gradients that are `wanted`.

    Attributes:
        weight_specs: The explicit mesh axes of the three weights, which their gradients take.
    """

    name = "moe_backward"
    down_contracts_h = False

    wanted: Wanted
    weight_specs: tuple[Spec, ...]

    @property
    def all_in_fp8(self) -> bool:
        return self.recipe.dgrad == "fp8" and not (self.recipe.wgrad == "bf16" and self.wanted.dws)

    @property
    def products(self) -> list[tuple[str, int]]:
        """The GEMMs that `expand` runs, in order: which product each is, and of which weight."""
        again = [("forward", 0), ("forward", 1)] * (self.positions.kept is None)
        of_dx = [("dgrad", 0), ("dgrad", 1)] * (self.wanted.x is not None)
        return [*again, ("dgrad", 2), *of_dx, *(("wgrad", i) for i in self.wanted.dws)]

    def labels(self) -> tuple[Any, list[Labels]]:
        at, tokens, up, down = self.positions, self._tokens, ["e", None, "h"], ["e", "h", None]
        of_kept: Any = self._of_kept
        prefix: Any = (
            *[tokens] * 5,
            *(_of_weight(w, True) for w in (at.w_gate, at.w_up)),
            *(self._of_down, self._of_inputs, at.kept and Kept(*of_kept), ["e"]),
        )
        return Backward(*prefix), self._those_wanted(tokens, tokens, up, up, down)

    def signature(self) -> Signature:
        # What was kept is large, but must not make this pass choose otherwise than the first.
        return super().signature()._replace(indices=1 + len(jax.tree.leaves(self.positions.kept)))

    def results(self, *operands: Shaped) -> list[Result]:
        (batch, tokens, d, h), e = self.shapes(operands), operands[-1].shape[-1]
        up, down = (*batch, e, d, h), (*batch, e, h, d)
        shapes = self._those_wanted((*tokens, operands[0].shape[-1]), (*tokens, d), up, up, down)
        return list(map(Result, shapes, self._those_wanted(*self.wanted)))

    def result_specs(self, derived: Sequence[Spec]) -> list[Spec]:
        given = self._those_wanted((), (), *self.weight_specs)
        pairs = zip(derived, given, strict=True)
        return [(*spec[: len(spec) - len(own)], *own) for spec, own in pairs]

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        """`explain` reads this, and so it leaves out the products that are almost never remade."""
        own = self.structure.unflatten(operands)
        if not own.kept or own.kept.is_valid is None:
            return super().expand(*operands)
        leaves, structure = jax.tree.flatten(own._replace(kept=Kept(own.kept.products)))
        return dataclasses.replace(self, structure=structure).expand(*leaves)

    def compute(self, experts: Experts, operands: Backward, is_parallel: bool) -> list[jax.Array]:
        kept, inputs = operands.kept, operands.inputs
        if inputs and (is_parallel or not kept):
            products = experts.products(inputs)
        elif inputs and kept and kept.is_valid is not None:
            # Only if XLA has sharded the experts in the first pass alone is there any work here.
            products = experts.mended(inputs, kept.products, kept.is_valid)
        else:
            assert kept
            products = kept.products
        return experts.backward(operands, products, self.wanted)

    def factors(self, *operands: jax.Array) -> list[Factor]:
        return monitored.backward_factors(self, operands)

    def _those_wanted(self, *of_each: Any) -> list[Any]:
        return [own for own, dtype in zip(of_each, self.wanted, strict=True) if dtype is not None]


def _scattered_shape(shape: tuple[int, ...], how: Plan) -> list[int]:
    return [size // mapped_count(axes) for size, axes in zip(shape, how.scattered, strict=True)]


def _of_weight(w: object, contracts_h: bool) -> Labels:
    """A product contracts its weight's last axis, unless that is `swapped`."""
    swapped = isinstance(w, GemmWeight) and w.swapped
    return ["e", None, "h"] if contracts_h != swapped else ["e", "h", None]


def _is_list(node: object) -> bool:
    """A list of labels must count as one leaf."""
    return isinstance(node, list)
