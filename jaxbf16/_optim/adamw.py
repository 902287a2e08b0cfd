"""`adamw`: Optax's AdamW in float32, between bf16 parameters and moments that round at random."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxbf16._core.checks import is_int
from jaxbf16._core.dtypes import BF16, F32, is_narrow
from jaxbf16._core.leaves import path_of
from jaxbf16._optim.stochastic_rounding import noise, places, rounded, step_key


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any | Callable[[optax.Params], Any] = None,
    seed: ArrayLike = 0,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw` for bf16 parameters, with 4 bytes of state for each element.

    Each step is computed in float32. A bf16 parameter and its two moments are then rounded
    stochastically, so that changes too small for bf16 still count on average. That adds noise to a
    parameter, which grows with the root of the distance that it travels. A float32 parameter gets
    Optax's own result.

    An update has its parameter's dtype, and leads to the chosen value with `optax.apply_updates`,
    `eqx.apply_updates` or `nnx.Optimizer`. So pass `params` to `update`, and put this last in a
    chain: scaling its updates would lose the small ones again. For several learning rates, use
    `optax.partition`.

    The noise depends only on `seed`, the step, and an element's place among the parameters. So
    replicas stay identical, sharding under `jit` changes no bit, and a resumed run repeats.

    Args:
        learning_rate: A number, or a schedule.
        b1: The decay rate of the gradient's mean, at least 0 and less than 1.
        b2: The decay rate of the gradient's mean square, in the same range.
        eps: Added to the root of the mean square.
        weight_decay: A number or a schedule. It is multiplied by the learning rate.
        mask: Which parameters decay: a prefix of them that holds booleans, or a function of them
            that gives one. By default, all do.
        seed: An integer from 0 to `2**32 - 1`.

    Returns:
        An Optax transformation, whose state has the structure of `optax.adamw`'s. Orbax saves it as
        it is.

    Raises:
        TypeError: If a parameter is in float16 or FP8, or if `b1` or `b2` is in 16 bits, where
            0.999 rounds to 1 or near it. So give `optax.inject_hyperparams` the argument
            `hyperparam_dtype=jnp.float32`.

    Examples:
        >>> import optax
        >>> params, optimizer = jnp.ones(100_000, jnp.bfloat16), jaxbf16.adamw(1e-4)
        >>> updates, _ = optimizer.update(params, optimizer.init(params), params)
        >>> round(float(optax.apply_updates(params, updates).mean(dtype=float)), 4)
        0.9999
    """
    _check_decay("b1", b1)
    _check_decay("b2", b2)
    seed = _checked_seed(seed)

    def optax_adamw(params: optax.Params) -> optax.GradientTransformationExtraArgs:
        # A function must see the parameters' own dtypes. A module of booleans is callable too.
        is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))
        chosen = mask(params) if is_function else mask
        return optax.adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=chosen)

    def init(params: optax.Params) -> optax.OptState:
        _check_params(params)
        return optax_adamw(params).init(params)

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        if params is None:
            raise ValueError("adamw: update needs params, for weight decay and for rounding")
        _check_params(params)
        before, *others = state
        wide = before._replace(mu=_widened(before.mu), nu=_widened(before.nu))
        gradients = _widened(updates, like=params)
        with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to an integer's power.
            steps, (after, *others) = optax_adamw(params).update(
                gradients, (wide, *others), _widened(params), **extra
            )

        structure: Any
        leaves, structure = jax.tree.flatten(steps, is_leaf=_is_none)
        store = functools.partial(_stored, step_key(seed, before.count))
        trees = map(structure.flatten_up_to, (params, after.mu, after.nu))
        stored = list(map(store, places(leaves), leaves, *trees))
        updates, mu, nu = (structure.unflatten(own[i] for own in stored) for i in range(3))
        return updates, (after._replace(mu=mu, nu=nu), *others)

    return optax.GradientTransformationExtraArgs(init, update)


def _stored(key: jax.Array, place: int, step: Any, param: Any, mu: Any, nu: Any) -> list[Any]:
    """The update and the moments of a parameter, in its dtype. `place` elements precede it."""
    if step is None or not _is_bf16(param):
        return [step, mu, nu]
    for_param, for_mu, for_nu = noise(key, place, param.shape)
    old = param.astype(F32)
    new = rounded(old + step.astype(F32), for_param)
    # The difference is exact in bf16, unless the step is over half of the parameter.
    update = jnp.where(new == old, 0, new - old)  # A mask's infinities must not cancel.
    moments = rounded(mu.astype(F32), for_mu), rounded(nu.astype(F32), for_nu)
    return [x.astype(BF16) for x in (update, *moments)]


def _is_bf16(leaf: Any) -> bool:
    return getattr(leaf, "dtype", object) == BF16


def _widened(tree: Any, like: Any = None) -> Any:
    """In float32 wherever `like`, or else the tree itself, is in bf16."""

    def widen(leaf: Any, other: Any) -> Any:
        return leaf.astype(F32) if leaf is not None and _is_bf16(other) else leaf

    return jax.tree.map(widen, tree, tree if like is None else like, is_leaf=_is_none)


def _is_none(node: Any) -> bool:
    return node is None


def _check_params(params: optax.Params) -> None:
    for keys, leaf in jax.tree.leaves_with_path(params):
        if is_narrow(getattr(leaf, "dtype", F32)) and not _is_bf16(leaf):
            raise TypeError(
                f"adamw: parameters must be bfloat16 or wider, but {path_of(keys) or 'one'} is "
                f"{leaf.dtype}. For float16, use with_master_weights(optax.adamw(...)). Keep "
                "quantized weights out of the parameters that are trained."
            )


def _check_decay(name: str, decay: Any) -> None:
    if is_narrow(dtype := getattr(decay, "dtype", F32)):
        raise TypeError(
            f"adamw: {name} must not be {dtype}, which rounds 0.999 to 1 or near it. Give "
            "optax.inject_hyperparams the argument hyperparam_dtype=jnp.float32."
        )
    if not isinstance(decay, jax.core.Tracer) and not np.all((decay >= 0) & (decay < 1)):
        raise ValueError(f"adamw: {name} must be at least 0 and less than 1, got {decay}")


def _checked_seed(seed: Any) -> ArrayLike:
    if isinstance(seed, jax.Array) and seed.ndim == 0 and jnp.issubdtype(seed.dtype, jnp.integer):
        return seed
    if not is_int(seed) or not 0 <= seed < 2**32:
        raise ValueError(f"adamw: seed must be an integer from 0 to 2**32 - 1, got {seed!r}")
    return np.uint32(seed)
