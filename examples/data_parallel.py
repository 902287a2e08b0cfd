"""Trains in bf16 on several CPU processes, which share gradients over gloo.

    python examples/data_parallel.py --processes 4

Each process draws its own batches from a random teacher network, and fits the same student.
"""

import argparse
import hashlib
import multiprocessing
import socket
import sys
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, P

import jaxbf16

Params = dict[str, Array]

INPUTS, HIDDEN, BATCH = 32, 128, 64


def init(seed: int) -> Params:
    up, down = jax.random.split(jax.random.key(seed))
    return {
        "up": jax.random.normal(up, (INPUTS, HIDDEN)) * INPUTS**-0.5,
        "norm": jnp.ones(HIDDEN),
        "down": jax.random.normal(down, (HIDDEN, 1)) * HIDDEN**-0.5,
    }


def predict(params: Params, x: Array) -> Array:
    hidden = jax.nn.standardize(jax.nn.gelu(x @ params["up"])) * params["norm"]
    return hidden @ params["down"]


@jaxbf16.autocast
def loss_of(params: Params, x: Array, target: Array) -> Array:
    return jnp.mean((predict(params, x) - target) ** 2)


def train(coordinator: str, processes: int, rank: int, steps: int) -> str:
    """Runs one replica, and returns a digest of its parameters after every step."""
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        coordinator,
        processes,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,  # The default listens on every interface.
    )
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    optimizer = jaxbf16.with_master_weights(
        optax.chain(jaxbf16.clip_by_global_norm(1.0), optax.adam(3e-3))
    )

    # Without `check_vma`, gradients stay local until `pmean`, which sends bf16 and adds float32.
    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P()), out_specs=P(), check_vma=False)
    def update(params: Params, state: optax.OptState, step: Array) -> object:
        key = jax.random.fold_in(jax.random.key(step), jax.lax.axis_index("data"))
        x = jax.random.normal(key, (BATCH, INPUTS))
        loss, gradients = jax.value_and_grad(loss_of)(params, x, predict(init(seed=1), x))
        loss, gradients = jaxbf16.pmean((loss, gradients), "data")
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = jaxbf16.cast_params(init(seed=0))
    params, state = jax.device_get((params, optimizer.init(params)))
    digest = hashlib.sha256()
    for step in range(steps):
        params, state, loss = update(params, state, np.int32(step))
        for leaf in jax.tree.leaves(params):
            digest.update(np.asarray(leaf).tobytes())
        if rank == 0 and (step % 50 == 0 or step == steps - 1):
            print(f"step {step:4}  loss {float(loss):.4f}", flush=True)
    jax.distributed.shutdown()
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--processes", type=int, default=2, help="(default: %(default)s)")
    parser.add_argument("--steps", type=int, default=300, help="(default: %(default)s)")
    arguments = parser.parse_args()
    count = arguments.processes
    if count < 1 or arguments.steps < 1:
        parser.error("--processes and --steps must be positive")

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        replicas = [
            pool.submit(train, coordinator, count, i, arguments.steps) for i in range(count)
        ]
        finished, waiting = wait(replicas, return_when=FIRST_EXCEPTION)
        for child in multiprocessing.active_children() if waiting else ():
            child.kill()  # They would wait for the one that failed.
        digests = {replica.result() for replica in finished}
    if len(digests) > 1:
        sys.exit("error: the replicas diverged")
    print(f"The {count} replicas had the same parameters, bit for bit, after every step.")


if __name__ == "__main__":
    main()
