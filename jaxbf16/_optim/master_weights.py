"""`with_master_weights`: an optimizer that loses no small update to 16-bit parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxbf16._core.dtypes import BF16, F32, FLOATS, NARROW


class MasterWeightsState(NamedTuple):
    master: optax.Params  # The parameters, with float32 in place of 16 bits.
    inner: optax.OptState


def with_master_weights(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Runs `optimizer` in float32, on copies of the parameters that it keeps in its state.

    It must be the outermost transformation, outside `optax.apply_if_finite` too, and its `update`
    needs `params`. The updates are float32, and `optax.apply_updates` turns each parameter into
    exactly its rounded copy. `eqx.apply_updates` would turn the model into float32, so in Equinox
    write `eqx.combine(optax.apply_updates(arrays, updates), model)`, where `arrays` is
    `eqx.filter(model, eqx.is_inexact_array)`.

    Where you change a parameter yourself, as by loading or clipping it, its copy follows. So
    restore both the parameters and the state when you resume. Integers and PRNG keys pass through.

    Args:
        optimizer: Any Optax transformation.

    Returns:
        An Optax transformation. Its state has the copies as `master`, and the state of `optimizer`
        as `inner`.

    Examples:
        >>> import optax
        >>> params, gradients = jnp.ones(1, jnp.bfloat16), jnp.ones(1, jnp.bfloat16)
        >>> optimizer = jaxbf16.with_master_weights(optax.sgd(2**-10))
        >>> optimizer.update(gradients, optimizer.init(params), params)[1].master
        Array([0.99902344], dtype=float32)
    """
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            "with_master_weights: optimizer must be an optax.GradientTransformation, such as "
            f"optax.adamw(1e-3), got {optimizer!r}"
        )
    inner = optax.with_extra_args_support(optimizer)

    def init(params: optax.Params) -> MasterWeightsState:
        # Copies, so that the parameters and the state can both be donated.
        master = jax.tree.map(
            lambda p: jnp.array(p, F32) if _dtype(p) in FLOATS else _copy(p), params
        )
        return MasterWeightsState(master, inner.init(master))

    def update(
        updates: optax.Updates,
        state: MasterWeightsState,
        params: optax.Params | None = None,
        **extra: Any,
    ) -> tuple[optax.Updates, MasterWeightsState]:
        if params is None:
            raise ValueError(
                "with_master_weights: update needs params, to know how they are rounded"
            )
        wide = jax.tree.map(lambda g: g.astype(F32) if _dtype(g) in NARROW else g, updates)
        current = jax.tree.map(_following, state.master, params, is_leaf=_is_none)
        steps, inner_state = inner.update(wide, state.inner, current, **extra)

        structure: Any
        leaves, structure = jax.tree.flatten(steps, is_leaf=_is_none)
        others = (structure.flatten_up_to(tree) for tree in (current, params))
        pairs = list(map(_step, leaves, *others))
        updates, master = (structure.unflatten(pair[i] for pair in pairs) for i in (0, 1))
        return updates, MasterWeightsState(master, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _dtype(leaf: Any) -> Any:
    return getattr(leaf, "dtype", object)


def _is_none(node: Any) -> bool:
    return node is None


def _following(master: Any, param: Any) -> Any:
    """The master where it still rounds to the parameter, and the parameter where that was set."""
    if master is None or param is None:
        return master
    if _dtype(param) not in NARROW:
        return param
    given = param.astype(F32)
    return jnp.where(_rounded(master, param.dtype) == given, master, given)


def _copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf


def _step(step: Any, master: Any, param: Any) -> tuple[Any, Any]:
    """The update for one parameter, and its new master."""
    if step is None or _dtype(param) not in FLOATS:
        return step, master if _dtype(param) in NARROW else _copy(master)
    if param.dtype == F32:
        return step, param + step
    master, old = master + step, param.astype(F32)
    target = _rounded(master, param.dtype)
    update = jnp.where(target == old, 0, target - old)  # A mask's infinities must not cancel.
    # Where a step cancels all but 2^-16 of a parameter, no float32 update may reach the target.
    reached = _rounded(old + update, param.dtype)
    return update, jnp.where(reached == target, master, reached)


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    """x rounded to `dtype`, in float32.

    XLA may skip a cast down and up again, and `reduce_precision` would drop f16's subnormals.
    """
    if dtype == BF16:
        return lax.reduce_precision(x, 8, 7)
    return lax.optimization_barrier(x.astype(dtype)).astype(F32)
