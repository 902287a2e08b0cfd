"""One timed training run."""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

import jaxbf16
from lm.batches import Batches
from lm.health import over_steps
from lm.model import (
    BF16_LAYERS,
    Layers,
    Model,
    Params,
    init_params,
    map_linear_weights,
    next_byte_loss,
    objective_and_loss,
)
from lm.sharding import place_batch, shard_weights

_LEARNING_RATE = 5e-3
_LEARNING_RATE_WIDTH = 128
_WEIGHT_DECAY = 0.1
_MOST_UNTIMED_STEPS = 10
_QUEUED_STEPS = 2


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    losses: list[float]
    held_out_loss: float
    tokens_per_second: float
    health: jaxbf16.Health | None = None
    # The held-out loss with bf16 products, which leaves out the forward pass's FP8 error.
    loss_in_bf16: float | None = None


def make_optimizer(model: Model, steps: int, in_bf16: bool = False) -> optax.GradientTransformation:
    """AdamW with clipping, warm-up and cosine decay, at a rate that holds for any width."""
    warmup = max(1, steps // 5)
    schedule = optax.warmup_cosine_decay_schedule(
        init_value=_LEARNING_RATE / warmup,
        peak_value=_LEARNING_RATE,
        warmup_steps=warmup,
        decay_steps=steps + 1,
        end_value=_LEARNING_RATE / 20,
    )
    # Adam moves every entry about equally far, and a matmul adds up `width` of those moves.
    width_factor = _LEARNING_RATE_WIDTH / model.width
    adamw = functools.partial(jaxbf16.adamw if in_bf16 else optax.adamw, b2=0.95)
    by_kind = {
        True: adamw(lambda step: width_factor * schedule(step), weight_decay=_WEIGHT_DECAY),
        False: adamw(schedule, weight_decay=0),
    }
    clip = jaxbf16.clip_by_global_norm if in_bf16 else optax.clip_by_global_norm
    return optax.chain(clip(1.0), optax.partition(by_kind, _is_matmul_weight))


def gradients_and_loss(
    params: Params, batch: Array, model: Model, layers: Layers, microbatches: int
) -> tuple[Params, Array]:
    objective = functools.partial(objective_and_loss, model=model, layers=layers)
    if microbatches == 1:
        return jax.grad(objective, has_aux=True)(params, batch)
    accumulated = jaxbf16.accumulate_gradients(objective, microbatches, has_aux=True)
    (_, losses), gradients = accumulated(map_linear_weights(layers.prepare, params), batch)
    return gradients, losses.mean()


def train(
    name: str,
    layers: Layers,
    model: Model,
    batches: Batches,
    *,
    steps: int,
    seed: int,
    in_bf16: bool = False,
    microbatches: int = 1,
    monitor: bool = False,
    evaluate_in_bf16: bool = False,
) -> Run:
    """Trains from scratch on the current mesh. The result holds no device memory.

    With `in_bf16`, the parameters are bf16, and the optimizer is `jaxbf16.adamw`.
    """
    optimizer = make_optimizer(model, steps, in_bf16)
    differentiate = functools.partial(
        gradients_and_loss, model=model, layers=layers, microbatches=microbatches
    )

    @functools.partial(jax.jit, donate_argnames=("params", "state"))
    def update(
        params: Params, state: optax.OptState, batch: Array
    ) -> tuple[Params, optax.OptState, Array, jaxbf16.Health | None]:
        if monitor:
            (gradients, loss), health = jaxbf16.monitor(differentiate)(params, batch)
        else:
            (gradients, loss), health = differentiate(params, batch), None
        updates, state = optimizer.update(gradients, state, params)
        return (
            shard_weights(optax.apply_updates(params, updates)),
            shard_weights(state),
            loss,
            health,
        )

    quiet = jax.process_index() > 0
    with tqdm(
        total=steps, desc=f"{name:>4}", unit="step", postfix="compiling", disable=quiet
    ) as bar:
        params = init_params(jax.random.key(seed), model)
        params = optax.tree.cast(params, jnp.bfloat16 if in_bf16 else None)
        state = jax.jit(lambda params: shard_weights(optimizer.init(params)))(params)
        compiled_update = update.lower(params, state, place_batch(batches.training[0])).compile()
        bar.unpause()

        tokens_per_step = batches.training[0, :, 1:].size
        untimed = min(_MOST_UNTIMED_STEPS, steps // 2)
        losses: list[Array] = []
        healths: list[jaxbf16.Health] = []
        for step, batch in enumerate(batches.cycle(steps)):
            if step == untimed:
                params["head"].block_until_ready()
                start = time.perf_counter()
            params, state, loss, health = compiled_update(params, state, place_batch(batch))
            losses.append(loss)
            healths.append(health)

            # Waiting for an earlier step paces the bar, and leaves the device work in hand.
            shown = step - _QUEUED_STEPS
            if shown >= untimed:
                status = f"loss {float(losses[shown]):.3f}"
                speed = (shown + 1 - untimed) * tokens_per_step / (time.perf_counter() - start)
                bar.set_postfix_str(f"{status}, {speed:,.0f} tokens/s", refresh=False)
            bar.update()

        params["head"].block_until_ready()
        speed = (steps - untimed) * tokens_per_step / (time.perf_counter() - start)
        bar.set_postfix_str(f"loss {float(losses[-1]):.3f}, {speed:,.0f} tokens/s")

    evaluate = functools.partial(held_out_loss, params, model, batches)
    return Run(
        name,
        losses=[float(loss) for loss in losses],
        held_out_loss=evaluate(layers),
        tokens_per_second=speed,
        health=over_steps(healths) if monitor else None,
        loss_in_bf16=evaluate(BF16_LAYERS) if evaluate_in_bf16 else None,
    )


def held_out_loss(params: Params, model: Model, batches: Batches, layers: Layers) -> float:
    loss_of = jax.jit(functools.partial(next_byte_loss, model=model, layers=layers))
    return float(np.mean([float(loss_of(params, place_batch(own))) for own in batches.held_out]))


def _is_matmul_weight(params: Params) -> Params:
    is_matrix = jax.tree.map(lambda leaf: leaf.ndim > 1, params)
    return {**is_matrix, "embedding": False}
