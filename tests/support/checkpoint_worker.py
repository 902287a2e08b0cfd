"""One of the processes of test_save_checkpoint.py: it saves and loads a weight that they share."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest
from cluster_worker import join_cluster, shard
from jax import P
from reference import TILE, assert_same_bits, assert_same_quantized, random_quantized

from jaxbf16 import load_checkpoint, save_checkpoint


def main():
    count, rank = join_cluster()
    folder, mesh = Path(os.environ["CHECKPOINT_FOLDER"]), jax.make_mesh((count,), ("i",))
    q = random_quantized(np.random.default_rng(0), (128 * count, 200), TILE)
    shared = {"up.weight": jax.tree.map(lambda x: shard(x, mesh, P("i")), q)}
    save_checkpoint(folder, shared, config={})
    assert_same_quantized(load_checkpoint(folder)["up.weight"], q)
    loaded = load_checkpoint(folder, shardings={"up.weight": shared["up.weight"].values.sharding})
    assert_same_bits(
        loaded["up.weight"].values.addressable_data(0), np.split(q.values, count)[rank]
    )
    with pytest.raises(OSError, match=r"config\.json"):  # in every process, and without a hang
        save_checkpoint(folder / "config.json", shared)
    print("checked")


if __name__ == "__main__":
    main()
