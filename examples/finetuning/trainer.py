"""The loss, and a step of AdamW on it."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from inference.architecture import Architecture
from inference.model import forward
from inference.weights import Params

import jaxbf16
from finetuning.lora import new_adapters, with_adapters
from finetuning.sequences import Tokens

WEIGHT_DECAY = 0.01
# XLA overestimates the memory of accumulated gradients, and on a full GPU would recompute arrays
# for no gain.
NO_REMATERIALIZATION = {"xla_disable_hlo_passes": "rematerialization"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides a run's result, beside the model and the text."""

    steps: int
    batch: int
    microbatches: int
    seq_len: int
    learning_rate: float
    lora: int
    precision: str
    recompute: bool
    scan: bool
    random_weights: bool
    seed: int


class Trainer:
    """Trains `groups`: the embedding, the layers and so on, or the layers' adapters.

    Each group has its own `moments`, and is updated by itself. So with `offload`, the moments can
    wait in the host's memory, and the device holds those of at most three groups at a time.
    """

    def __init__(
        self, model: Architecture, params: Params, settings: Settings, offload: bool
    ) -> None:
        self.model, self.settings = model, settings
        self.frozen = params if settings.lora else None
        self.groups: list[Any] = (
            new_adapters(params, settings.lora, settings.seed)
            if settings.lora
            else [params.embedding, (params.norm, params.head), *params.layers]
        )
        self._device = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        self._home = self._device.with_memory_kind("pinned_host") if offload else self._device
        self.groups = jax.device_put(self.groups, self._device)
        self.moments = [
            jax.block_until_ready(jax.device_put(self._optimizer(0).init(group), self._home))
            for group in self.groups
        ]

    def params(self) -> Params:
        return _assembled(self.groups, self.frozen)

    def step(self, tokens: Tokens) -> float:
        loss, gradients = self._differentiate(self.groups, self.frozen, tokens)
        if not math.isfinite(loss):
            raise ValueError("the loss or its gradient is not finite. Try a lower --learning-rate.")
        for i, group in enumerate(self.groups):
            # The next group's moments arrive while this one's leave.
            self.moments[i : i + 2] = jax.device_put(self.moments[i : i + 2], self._device)
            # The host's copy is freed before the next is made, or XLA doubles its pinned memory.
            jax.block_until_ready(self.moments[i])
            self.groups[i], moments = self._update(group, self.moments[i], gradients.pop(0), i)
            self.moments[i] = jax.device_put(moments, self._home)
            jax.block_until_ready(self.moments[max(i - 1, 0)])
        jax.block_until_ready(self.moments)
        return float(loss)

    def evaluate(self, tokens: Tokens) -> float:
        losses = [self._loss(self.groups, self.frozen, row[None]) for row in tokens]
        return sum(map(float, losses)) / len(losses)

    @functools.partial(jax.jit, static_argnums=0)
    def _loss(self, groups: list[Any], frozen: Params | None, tokens: jax.Array) -> jax.Array:
        recipe = jaxbf16.Recipe() if self.settings.precision == "fp8" else None

        def loss(params: Params, tokens: jax.Array) -> jax.Array:
            hidden = forward(self.model, params, tokens[:, :-1], recompute=self.settings.recompute)
            head = params.embedding if params.head is None else params.head
            return jaxbf16.linear_cross_entropy(hidden, head.mT, tokens[:, 1:], recipe=recipe)

        # Frozen weights are stored in FP8, and the model multiplies by those as they are.
        mixed = jaxbf16.autocast(loss, fp8=None if frozen else recipe)
        return mixed(_assembled(groups, frozen), tokens)

    @functools.partial(jax.jit, static_argnums=0, compiler_options=NO_REMATERIALIZATION)
    def _differentiate(self, groups: list[Any], frozen: Params | None, tokens: jax.Array) -> Any:
        loss, gradients = jaxbf16.accumulate_gradients(
            lambda groups, part: self._loss(groups, frozen, part), self.settings.microbatches
        )(groups, tokens)
        loss = jnp.where(jnp.isfinite(jaxbf16.global_norm(gradients)), loss, jnp.nan)
        return loss, jaxbf16.clip_by_global_norm(1.0).update(gradients, optax.EmptyState())[0]

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
    def _update(self, group: Any, moments: Any, gradients: Any, number: jax.Array) -> Any:
        updates, moments = self._optimizer(number).update(gradients, moments, group)
        return optax.apply_updates(group, updates), moments

    def _optimizer(self, seed: Any) -> optax.GradientTransformation:
        peak, steps = self.settings.learning_rate, self.settings.steps
        warmup = math.ceil(steps / 20)
        schedule = optax.warmup_cosine_decay_schedule(
            peak / (warmup + 1), peak, warmup, steps + 1, peak / 10
        )
        return jaxbf16.adamw(schedule, b2=0.95, weight_decay=WEIGHT_DECAY, seed=seed)


def _assembled(groups: list[Any], frozen: Params | None) -> Params:
    if frozen:
        return with_adapters(frozen, groups)
    embedding, (norm, head), *layers = groups
    return Params(embedding, layers, norm, head)
