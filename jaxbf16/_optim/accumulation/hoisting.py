"""Quantizes a function's weights before it runs, so that many runs share that work.

`quantize_weights` evaluates what does not depend on the batch, as far as each layer's weight. `run`
evaluates the whole function, and hands each of those layers a `Prequantized`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jaxbf16._core.symbolic import scan_length
from jaxbf16._layers.layer import Layer
from jaxbf16._layers.weights import Prequantized, prequantize
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Eqn, Traced
from jaxbf16._sharding.linear_maps import LinearMap
from jaxbf16._sharding.specs import MeshAxes, is_partitioned, mesh_of, varying_axes
from jaxbf16._tracing import rebinding
from jaxbf16._tracing.evaluation import CALLS, Read, call_like, evaluate, manual_axes


class Site(NamedTuple):
    """Where a layer takes a weight.

    Attributes:
        path: The number of an equation in each of the programs that enclose the layer.
        position: The weight's, among the layer's operands.
        stacked: For each enclosing scan, whether each of its steps has a weight of its own.
        varying: The manual mesh axes along which the weight varies.
    """

    path: tuple[int, ...]
    position: int
    stacked: tuple[bool, ...]
    varying: MeshAxes


Weights = dict[Site, Prequantized]  # They lack the array that receives dw.


def quantize_weights(traced: Traced, args: Sequence[Any]) -> Weights:
    """The FP8 weights of a program's layers. `args` has None for what differs between runs."""
    return _run_early(traced, args)[1]


def _run_early(traced: Traced, args: Sequence[Any]) -> tuple[list[Any], Weights]:
    """The program's results, with None for those that it cannot know yet, and its weights."""
    found: Weights = {}

    def rule(number: int, eqn: Eqn, read: Read) -> list[Any] | None:
        operands = list(map(read, eqn.invars))
        if compat.kind_of(eqn) in CALLS:
            results, own = _run_early(compat.body_of(eqn), operands)
        elif all(x is not None for x in operands) and _may_run_early(eqn):
            return None
        else:
            results, own = [None] * len(eqn.outvars), _weights_in(eqn, operands)
        found.update({site._replace(path=(number, *site.path)): w for site, w in own.items()})
        return results

    return evaluate(traced, args, rule), found


def run(traced: Traced, args: Sequence[Any], weights: Weights) -> list[Any]:
    """Evaluates the program, whose layers get the `weights` that `quantize_weights` made."""
    by_equation: dict[int, Weights] = {}
    for site, w in weights.items():
        by_equation.setdefault(site.path[0], {})[site._replace(path=site.path[1:])] = w

    def rule(number: int, eqn: Eqn, read: Read) -> list[Any] | None:
        own = by_equation.get(number)
        return _run_with(eqn, list(map(read, eqn.invars)), own) if own else None

    return evaluate(traced, args, rule)


def _may_run_early(eqn: Eqn) -> bool:
    """A gather stays where it is, or each device would hold all the weights at once."""
    op = eqn.params.get("op")
    gathers = "all_gather" in eqn.primitive.name or (isinstance(op, LinearMap) and op.communicates)
    return not (gathers or compat.has_side_effect(eqn))


def _weights_in(eqn: Eqn, operands: list[Any]) -> Weights:
    kind = compat.kind_of(eqn)
    if isinstance(layer := eqn.params.get("layer"), Layer):
        return _of_layer(layer, eqn.params["structure"], operands)
    if kind == "scan":
        return _of_scan(eqn, operands)
    return _of_shard_map(eqn, operands) if kind == "shard_map" else {}


def _of_layer(layer: Layer, structure: PyTreeDef, leaves: Sequence[Any]) -> Weights:
    operands, is_known = structure.unflatten(leaves), [leaf is not None for leaf in leaves]
    found = {}
    for position in layer.weight_positions if layer.in_fp8 else ():
        if not all(jax.tree.leaves(structure.unflatten(is_known)[position])):
            continue
        w = operands[position]
        if isinstance(w, jax.Array) and not (layer.blocks_shards and is_partitioned(mesh_of(w))):
            w = prequantize(w, recipe=layer.recipe)
        if isinstance(w, Prequantized):
            varying = tuple(a for a in mesh_of(w).axis_names if a in varying_axes(w._source))
            found[Site((), position, (), varying)] = _with_source(w, None)
    return found


def _with_source(w: Prequantized, source: Any) -> Prequantized:
    return dataclasses.replace(w, _source=source)


def _of_scan(eqn: Eqn, operands: list[Any]) -> Weights:
    body, (start, stop) = eqn.params["jaxpr"], compat.scan_carry_range(eqn)
    fixed = [*operands[:start], *[None] * (stop - start)]
    shared = quantize_weights(body, fixed + [None] * (len(operands) - stop))

    def step(_: None, slices: list[Any]) -> tuple[None, Weights]:
        own = quantize_weights(body, fixed + slices)
        return None, {site: w for site, w in own.items() if site not in shared}

    _, stacks = lax.scan(step, None, operands[stop:], scan_length(eqn.params["length"]))
    return {
        site._replace(stacked=(is_stacked, *site.stacked)): w
        for is_stacked, weights in ((False, shared), (True, stacks))
        for site, w in weights.items()
    }


def _of_shard_map(eqn: Eqn, operands: list[Any]) -> Weights:
    """The weights inside a `shard_map`, with a leading axis that has an entry for each device."""

    def body(*shards: Any) -> Weights:
        return jax.tree.map(lambda x: x[None], quantize_weights(eqn.params["jaxpr"], shards))

    def with_specs(specs: Any) -> Weights:
        return rebinding.shard_map_like(eqn, body, specs)(*operands)

    sites = jax.eval_shape(lambda: with_specs(PartitionSpec(manual_axes(eqn))))
    return with_specs(_specs_of(eqn, sites))


def _specs_of(eqn: Eqn, weights: Weights) -> dict[Site, PartitionSpec]:
    return {site: PartitionSpec(manual_axes(eqn, site.varying) or None) for site in weights}


def _run_with(eqn: Eqn, operands: list[Any], weights: Weights) -> list[Any]:
    kind = compat.kind_of(eqn)
    if kind in CALLS:
        called = compat.body_of(eqn)
        results, _ = call_like(eqn, lambda args: (run(called, args, weights), ()), operands)
        return results
    if kind == "scan":
        return _run_scan(eqn, operands, weights)
    if kind == "shard_map":

        def body(*shards: Any) -> list[Any]:
            return run(eqn.params["jaxpr"], shards[:-1], jax.tree.map(lambda x: x[0], shards[-1]))

        specs = list(eqn.params["out_specs"]), _specs_of(eqn, weights)
        return rebinding.shard_map_like(eqn, body, *specs)(*operands, weights)
    given = list(eqn.params["structure"].unflatten(operands))
    for site, w in weights.items():
        given[site.position] = _with_source(w, jax.tree.leaves(given[site.position])[0])
    leaves, structure = jax.tree.flatten(tuple(given))
    return rebinding.bind(eqn, leaves, structure=structure)


def _run_scan(eqn: Eqn, operands: list[Any], weights: Weights) -> list[Any]:
    start, stop = compat.scan_carry_range(eqn)
    shared, stacks = (
        {s._replace(stacked=s.stacked[1:]): w for s, w in weights.items() if s.stacked[0] == side}
        for side in (False, True)
    )

    def step(carry: list[Any], slices: tuple[list[Any], Weights]) -> tuple[list[Any], list[Any]]:
        xs, own = slices
        results = run(eqn.params["jaxpr"], [*operands[:start], *carry, *xs], shared | own)
        return results[: len(carry)], results[len(carry) :]

    carry, ys = rebinding.scan_like(eqn, step, operands[start:stop], (operands[stop:], stacks))
    return carry + ys
