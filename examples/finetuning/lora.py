"""Low-rank adapters on each projection, whose own weight stays frozen."""

import itertools

import jax
import jax.numpy as jnp
from inference.weights import Layer, Params, Tensor

import jaxbf16


def new_adapters(frozen: Params, rank: int, seed: int) -> list[Layer]:
    """One entry for each of `frozen.layers`. B is zero, so the model starts as it was."""
    keys = (jax.random.fold_in(jax.random.key(seed), i) for i in itertools.count())

    def of_layer(layer: Layer) -> Layer:
        adapters = {}
        for name in sorted(name for name in layer if name.endswith("_proj.weight")):
            module, (*stack, outputs, inputs) = name.removesuffix(".weight"), layer[name].shape
            down = jax.random.normal(next(keys), (*stack, rank, inputs)) * inputs**-0.5
            adapters[f"{module}.lora_A"] = down.astype(jnp.bfloat16)
            adapters[f"{module}.lora_B"] = jnp.zeros((*stack, outputs, rank), jnp.bfloat16)
        return adapters

    return list(map(of_layer, frozen.layers))


def with_adapters(frozen: Params, adapters: list[Layer]) -> Params:
    return frozen._replace(layers=[a | b for a, b in zip(frozen.layers, adapters, strict=True)])


def merged(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds each adapter to its weight, in bf16. Quantizing that again would lose most of it."""

    def wide(name: str) -> jax.Array:
        x = tensors[name]
        return jaxbf16.dequantize(x) if isinstance(x, jaxbf16.Quantized) else x.astype(jnp.float32)

    def merge(name: str) -> Tensor:
        module, total = name.removesuffix(".weight"), wide(name)
        if f"{module}.lora_A" in tensors:
            total += wide(f"{module}.lora_B") @ wide(f"{module}.lora_A")
        return jax.device_put(total.astype(jnp.bfloat16), jax.devices("cpu")[0])

    return {name: merge(name) for name in tensors if ".lora_" not in name}
