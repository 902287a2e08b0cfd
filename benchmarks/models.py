"""The suites that run unmodified models under `autocast`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import llama
from case import LONG_TURN, TILE, Case, Sizes, forward_and_backward, jitted, label, normal
from jax import Array

import jaxbf16

LAYERS, CONTEXT = 8, 1024

in_fp8 = functools.partial(jaxbf16.autocast, fp8=jaxbf16.Recipe())


def bf16_training(sizes: Sizes) -> Iterator[Case]:
    [params], x, dy, flops = llama.inputs(sizes)
    sets = [(params, x.astype(jnp.float32), dy.astype(jnp.float32))]
    ways = {"bf16 by hand": llama.by_hand_in_bf16, "autocast": jaxbf16.autocast(llama.block)}
    contenders = [
        jitted(name, functools.partial(forward_and_backward, fn), sets, flops)
        for name, fn in ways.items()
    ]
    yield Case(f"Llama block, {label(x.shape)}", "TFLOP/s", contenders, LONG_TURN / 2)


def fp8_training(sizes: Sizes) -> Iterator[Case]:
    # NNX can lag behind the newest JAX, and the other suites must not depend on it.
    from llama_nnx import Block

    [params], x, dy, flops = llama.inputs(sizes)
    ways: dict[str, tuple[Any, Any]] = {
        "matmul by hand": (functools.partial(llama.block, linear=jaxbf16.matmul), params),
        "NNX under autocast": (in_fp8(Block.__call__), Block(params)),
        "bf16 by hand": (llama.by_hand_in_bf16, params),
    }
    contenders = [
        jitted(name, functools.partial(forward_and_backward, fn), [(own, x, dy)], flops)
        for name, (fn, own) in ways.items()
    ]
    yield Case(f"Llama block, {label(x.shape)}", "TFLOP/s", contenders, LONG_TURN)


def decode(layers: list[llama.Params], x: Array, caches: list[tuple[Array, Array]]) -> Any:
    """One token through blocks whose weights are `[out, in]`. Gives its keys and values too."""
    added = []
    for w, (keys, values) in zip(layers, caches, strict=True):
        normed = llama.rms_norm(x, w["attention_norm"])
        query, key, value = (llama.in_heads(normed @ w[name].T) for name in llama.QKV)
        keys, values = (jnp.concatenate(pair, axis=1) for pair in [(keys, key), (values, value)])
        x += jax.nn.dot_product_attention(query, keys, values).reshape(x.shape) @ w["out"].T
        normed = llama.rms_norm(x, w["swiglu_norm"])
        x += (jax.nn.silu(normed @ w["gate"].T) * (normed @ w["up"].T)) @ w["down"].T
        added.append((key, value))
    return x, added


def decoding(sizes: Sizes) -> Iterator[Case]:
    context, hidden, width = sizes(CONTEXT, 14336, 4096)
    width = max(width, llama.HEAD_DIM)
    wide = [
        {
            name: w.T.astype(jnp.bfloat16)
            for name, w in llama.random_params(width, hidden, i).items()
        }
        for i in range(LAYERS)
    ]
    stored = jax.tree.map(lambda w: jaxbf16.quantize(w, TILE) if w.ndim > 1 else w, wide)
    cached = (1, context, len(wide[0]["key"]))
    caches = [
        tuple(llama.in_heads(normal(2 * i + j, cached)) for j in (0, 1)) for i in range(LAYERS)
    ]
    x, work = normal(0, (1, 1, width)), 2 * sum(w.size for w in jax.tree.leaves(wide))
    contenders = [
        jitted("bf16", decode, [(wide, x, caches)], work),
        jitted("FP8 under autocast", in_fp8(decode), [(stored, x, caches)], work),
    ]
    yield Case(f"{LAYERS} Llama blocks, one token", "TFLOP/s", contenders)
