"""Counts the CPU time that it takes to compile the gradient of unrolled Llama layers.

Nothing runs. The CUDA programs are for a described H100, so they need JAX's CUDA plugin but no GPU.
"""

import argparse
import contextlib
import functools
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import transformer
from jax import Array, P
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from tabulate import tabulate

import jaxbf16
from jaxbf16._runtime import extension

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}
"""
HEAD_DIM = 128
WIDENING, NARROWING, TOKENS = P("shards", "tensor"), P("tensor", "shards"), P("shards")

Weights = dict[str, Array]
Loss = Callable[[list[Weights], Array], Array]


def norm(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def make_loss(matmul: Callable[..., Array], swiglu: Callable[..., Array]) -> Loss:
    def loss(layers: list[Weights], x: Array) -> Array:
        for w in layers:
            if "query" in w:
                normed = norm(x)
                heads = (
                    matmul(normed, w[name]).reshape(*x.shape[:2], -1, HEAD_DIM)
                    for name in ("query", "key", "value")
                )
                mixed = jax.nn.dot_product_attention(*heads, is_causal=True)
                x += matmul(mixed.reshape(x.shape), w["out"])
            x += swiglu(norm(x), w["gate"], w["up"], w["down"])
            x = jax.lax.with_sharding_constraint(x, TOKENS)
        return x.astype(jnp.float32).sum()

    return loss


LOSSES: dict[str, Callable[[], Loss]] = {
    "bf16": lambda: make_loss(jnp.matmul, transformer.swiglu),
    "layers": lambda: make_loss(jaxbf16.matmul, jaxbf16.swiglu),
    "autocast": lambda: jaxbf16.autocast(LOSSES["bf16"](), fp8=jaxbf16.Recipe()),
}


def arguments(mesh: Mesh, count: int, width: int, attention: bool) -> tuple[Any, Any]:
    def array(spec: P, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))

    layer = dict.fromkeys(("gate", "up"), array(WIDENING, width, 4 * width))
    layer["down"] = array(NARROWING, 4 * width, width)
    if attention:
        layer |= dict.fromkeys(("query", "key", "value"), array(WIDENING, width, width))
        layer["out"] = array(NARROWING, width, width)
    return [layer] * count, array(TOKENS, mesh.shape["shards"], min(width, 2048), width)


def make_mesh(devices: str) -> Mesh:
    if devices == "described":
        os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # Or the plugin needs a driver.
        jax.config.update("jax_platforms", "cpu")
        with contextlib.suppress(extension.Unavailable):  # The compiler then says what is missing.
            extension.register()
        found = topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x4")
        return Mesh(np.reshape(found.devices, (2, 2)), ("shards", "tensor"))
    own = jax.devices(devices)
    return Mesh(np.reshape(own, (-1, 2 - len(own) % 2)), ("shards", "tensor"))


@contextlib.contextmanager
def cpu_clock() -> Iterator[Callable[[float], float]]:
    """Gives a function from a time of day, as XLA records it, to the CPU seconds spent by then."""
    samples, done = [(time.time(), time.process_time())], threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            samples.append((time.time(), time.process_time()))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield lambda when: float(np.interp(when, *np.transpose(samples))) - samples[0][1]
    finally:
        done.set()
        thread.join()


def end_of_partitioning(folder: Path) -> float:
    """When the pipeline that holds the partitioner ended, or 0 if the program had none.

    XLA's CPU back end records no passes, which gives NaN.
    """
    passes = "".join(path.read_text() for path in folder.glob("*metadata.textproto"))
    pattern = r'pipeline_name: "spmd-partitioner".*?end_timestamp_usec: (\d+)'
    return (
        max(map(int, re.findall(pattern, passes, re.DOTALL)), default=0 if passes else np.nan) / 1e6
    )


class Times(NamedTuple):
    """CPU seconds, but for `elapsed`. Partitioning is all that XLA does until that has ended."""

    tracing: float
    lowering: float
    partitioning: float
    whole: float
    elapsed: float

    @property
    def until_partitioned(self) -> float:
        return self.tracing + self.lowering + self.partitioning


def measure(loss: Loss, mesh: Mesh, layers: Any, x: Any) -> Times:
    jax.clear_caches()
    step = jax.jit(jax.grad(loss), out_shardings=jax.tree.map(lambda w: w.sharding, layers))
    began, start = time.perf_counter(), time.process_time()
    with jax.set_mesh(mesh), tempfile.TemporaryDirectory() as folder:
        traced = step.trace(layers, x)
        tracing = time.process_time() - start
        lowered = traced.lower()
        lowering = time.process_time() - start - tracing
        options = {"xla_dump_to": folder, "xla_dump_module_metadata": True}
        with cpu_clock() as spent_by:
            lowered.compile(options | {"xla_dump_hlo_as_proto": True})  # It is quicker than text.
        whole, elapsed = time.process_time() - start, time.perf_counter() - began
        return Times(tracing, lowering, spent_by(end_of_partitioning(Path(folder))), whole, elapsed)


def rows(count: int, kinds: Sequence[str], time_of: Callable[[Loss], Times]) -> Iterator[list[Any]]:
    plain = time_of(LOSSES["bf16"]())
    for kind in ("bf16", *kinds):
        own = plain if kind == "bf16" else time_of(LOSSES[kind]())
        ratio = own.until_partitioned / plain.until_partitioned
        yield [count, kind, *own[:3], ratio, own.whole, own.whole / plain.whole, own.elapsed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[20, 40, 80])
    parser.add_argument("--kinds", nargs="+", default=[*LOSSES][1:], choices=[*LOSSES][1:])
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--attention", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--devices",
        default="described",
        choices=["described", "cuda", "cpu"],
        help="four described H100s, this machine's GPUs, or four simulated CPUs",
    )
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_compilation_cache", False)
    mesh = make_mesh(options.devices)

    def time_of(count: int, loss: Loss) -> Times:
        return measure(loss, mesh, *arguments(mesh, count, options.width, options.attention))

    headers = ["layers", "", "tracing", "lowering", "partitioning", "sum / bf16"]
    headers += ["whole", "whole / bf16", "elapsed"]
    print(f"CPU seconds on a mesh of {dict(mesh.shape)}")
    for count in (1, *options.layers):  # The first also loads the compiler, and tunes its kernels.
        table = rows(count, options.kinds, functools.partial(time_of, count))
        print(tabulate(table, headers, "github", floatfmt=".2f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
