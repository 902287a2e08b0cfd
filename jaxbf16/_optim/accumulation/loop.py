"""`accumulate_gradients`: the mean loss and gradients of a batch that is taken in parts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbf16._core.checks import check_bool, check_positive_int
from jaxbf16._core.dtypes import F32, is_narrow
from jaxbf16._core.leaves import path_of
from jaxbf16._optim.accumulation import hoisting
from jaxbf16._optim.accumulation.adding import Adder
from jaxbf16._optim.accumulation.slots import Slot, finished
from jaxbf16._sharding.specs import (
    has_automatic_axes,
    is_reduced,
    mesh_of,
    reshape,
    shard_count,
    spec_of,
    with_spec,
)
from jaxbf16._tracing.functions import trace_on_arrays

NAME = "accumulate_gradients"


def accumulate_gradients(
    fn: Callable[[Any, Any], Any], microbatches: int, *, has_aux: bool = False
) -> Callable[[Any, Any], tuple[Any, Any]]:
    """`jax.value_and_grad(fn)`, averaged over equal parts of the batch, which run one at a time.

    Gradients are added in float32, whatever the parameters' dtype. Each part counts equally, even
    if a mask leaves it fewer tokens. Put `autocast` inside this, and `monitor` outside.

    It takes work out of the loop over the parts, also inside `scan`, `checkpoint`, `jit` and
    `shard_map`:

    - A weight is quantized once, unless it is made from the batch, gathered by `all_gather`, or
      used inside `cond`, `while_loop` or a custom derivative. On a mesh, the head's weight is
      quantized for each part too.
    - The GEMM for a weight's gradient adds to the total in place, with no rounding. Adding takes
      one more pass for the head, experts, `wgrad="bf16"`, a weight that is scaled before its
      product or shared by all steps of a `scan`, and where devices sum it for each part.
    - An embedding's gradient is added only to the rows that were read.

    On a mesh, each device gets a share of every part, and a total is sharded like its parameter.
    To divide the batch on automatic axes, each device briefly holds all of it. How often devices
    sum a gradient depends on the parameters:

    - Replicated, inside or around `shard_map`: once.
    - Replicated on automatic axes: once on a GPU, where XLA moves a plain all-reduce out of the
      loop. Scanned stacks, experts and the head are summed for each part.
    - Replicated on explicit axes: once for dense FP8 weights, and otherwise as on automatic axes.
    - Fully sharded: for each part, in the dtype that `jax.grad` would send. To sum once, each
      device would have to hold the whole model's gradients.

    Args:
        fn: A pure function that takes the parameters and a batch, and gives a scalar.
        microbatches: How many parts. The first holds the first rows of each of the batch's arrays.
        has_aux: Whether `fn` gives a pair, of that scalar and a pytree of arrays.

    Returns:
        A function of the parameters and the whole batch, a pytree of arrays with one leading axis.
        It gives the mean of the losses, and the mean of the gradients in float32. With `has_aux`,
        the loss comes in a pair, whose further arrays have a leading axis for the parts.

    Raises:
        ValueError: When called, if the batch's arrays differ in length or cannot be cut into equal
            parts on every device, or if a parameter is typed as reduced.

    Examples:
        >>> w, x = jnp.bfloat16(1), jnp.arange(4, dtype=jnp.bfloat16)
        >>> jaxbf16.accumulate_gradients(lambda w, x: (w * x).mean(), 2)(w, x)
        (Array(1.5, dtype=bfloat16), Array(1.5, dtype=float32))
    """
    if not callable(fn):
        raise TypeError(f"{NAME}: fn must be callable, got {type(fn).__name__}")
    count = check_positive_int(f"{NAME}: microbatches", microbatches)
    check_bool(f"{NAME}: has_aux", has_aux)

    @jax.jit(inline=True)
    def accumulated(params: Any, batch: Any) -> tuple[Any, Any]:
        _check_not_reduced(params)
        parts = _in_parts(batch, count)
        first = jax.tree.map(lambda x: x[0], parts)
        forward = _with_weights_quantized(fn, params, first, count)

        def differentiated(part: Any) -> tuple[Any, Any]:
            value, gradients = jax.value_and_grad(forward, has_aux=has_aux)(params, part)
            return gradients, value

        traced, (_, value_type) = jax.make_jaxpr(differentiated, return_shape=True)(first)
        leaves, structure = jax.tree.flatten(params)
        adder = Adder(traced, {i: Slot(i) for i in range(len(leaves))})

        def add(totals: list[jax.Array], part: Any) -> tuple[list[jax.Array], Any]:
            results, totals = adder.run(jax.tree.leaves(part), totals)
            return totals, jax.tree.unflatten(
                jax.tree.structure(value_type), results[len(leaves) :]
            )

        totals, values = lax.scan(add, [slot.zeros() for slot in adder.slots], parts)
        means = finished(adder.slots, [total / count for total in totals])
        gradients = [_placed_like(leaf, means.get(i)) for i, leaf in enumerate(leaves)]
        loss = (values[0] if has_aux else values).mean(0)
        return (loss, values[1]) if has_aux else loss, jax.tree.unflatten(structure, gradients)

    return accumulated


def _check_not_reduced(params: Any) -> None:
    for keys, leaf in jax.tree.leaves_with_path(params):
        if is_reduced(jax.typeof(leaf)):
            raise ValueError(
                f"{NAME}: params must not be typed as reduced, but {path_of(keys) or 'one'} is "
                f"{jax.typeof(leaf)}. Pass them replicated: this puts off their sums by itself."
            )


def _in_parts(batch: Any, count: int) -> Any:
    lengths = {path_of(keys): x.shape[:1] for keys, x in jax.tree.leaves_with_path(batch)}
    if len(set(lengths.values())) != 1 or () in lengths.values():
        raise ValueError(
            f"{NAME}: the batch must be arrays with one leading axis, got shapes "
            f"{jax.tree.map(jnp.shape, batch)}. Let fn close over what all the parts share."
        )
    for x in jax.tree.leaves(batch):
        shards = shard_count(mesh_of(x), spec_of(jax.typeof(x))[0])
        if x.shape[0] == 0 or x.shape[0] % (count * shards) != 0:
            across = f", each in {shards} shards" * (shards > 1)
            raise ValueError(
                f"{NAME}: a batch of {x.shape[0]} cannot be cut into {count} equal parts{across}"
            )
    return jax.tree.map(functools.partial(_stacked_parts, count), batch)


def _stacked_parts(count: int, x: jax.Array) -> jax.Array:
    """Reshapes x to `[count, length, ...]`, so that each device has a share of every part."""
    (rows, *others), length = spec_of(jax.typeof(x)), x.shape[0] // count
    spec = (), rows, *others
    if not has_automatic_axes(mesh_of(x)):
        return reshape(x, (count, length, *x.shape[1:]), spec)
    # From a reshape, XLA would infer that each device has some whole parts. From a gather, nothing.
    interleaved = reshape(x, (length, count, *x.shape[1:]), (rows, (), *others)).swapaxes(0, 1)
    placed = jax.typeof(interleaved).sharding if mesh_of(x).explicit_axes else None
    parts = x.at[np.arange(len(x)).reshape(count, length)].get(out_sharding=placed)
    return _sharded_like(interleaved, parts)


def _with_weights_quantized(
    fn: Callable[[Any, Any], Any], params: Any, part: Any, count: int
) -> Callable[[Any, Any], Any]:
    """`fn` with its weights quantized now. The result may be called only with these `params`."""
    call = trace_on_arrays(NAME, fn, (params, part), {})
    fixed = [*jax.tree.leaves(params), *(None for _ in jax.tree.leaves(part))]
    weights = hoisting.quantize_weights(call.traced, fixed) if count > 1 else {}
    return lambda *args: call.result(hoisting.run(call.traced, jax.tree.leaves(args), weights))


def _placed_like(param: jax.Array, total: jax.Array | None) -> jax.Array:
    """The mean gradient, sharded like its parameter. XLA may have no other reason to shard it."""
    dtype = F32 if is_narrow(param.dtype) else param.dtype
    if total is None:
        return jnp.zeros_like(param, dtype)
    return _sharded_like(param.astype(dtype), total.astype(dtype))


def _sharded_like(other: jax.Array, x: jax.Array) -> jax.Array:
    """x, which XLA shards like `other`, for it propagates automatic shardings through `where`."""
    if not has_automatic_axes(mesh_of(other)):
        return x
    always = lax.optimization_barrier(jnp.array(True))  # A constant would be folded before that.
    return jnp.where(always, x, with_spec(other, spec_of(jax.typeof(x))))
