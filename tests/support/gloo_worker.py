"""One of the CPU processes of test_processes.py: it checks bf16 collectives over gloo."""

import re

import jax
import numpy as np
from cluster_worker import join_cluster, shard
from jax import P, lax
from reference import BF16, assert_same_bits, f64

from jaxbf16 import all_gather, pmean, psum, psum_scatter


def main():
    count, rank = join_cluster()
    mesh = jax.make_mesh((count,), ("i",))
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((count, 4 * 2501)) * np.exp2(rng.uniform(-8, 8, 4 * 2501))).astype(
        BF16
    )

    def run(fn):
        body = jax.shard_map(lambda x: fn(x[0])[None], mesh=mesh, in_specs=P("i"), out_specs=P("i"))
        compiled = jax.jit(body).lower(shard(x, mesh, P("i"))).compile()
        result = np.asarray(compiled(shard(x, mesh, P("i"))).addressable_data(0))[0]
        types = re.findall(
            r"= \(?(\w+)\[.* (?:all-\w+|all-to-all|reduce-scatter)\(", compiled.as_text()
        )
        return result, set(types)

    total = f64(x).sum(axis=0)
    for fn, exact in [
        (lambda x: psum(x[1:], "i"), total[1:]),
        (lambda x: pmean(x, "i"), total / count),
        (lambda x: psum_scatter(x, "i", tiled=True), np.split(total, count)[rank]),
    ]:
        result, on_the_wire = run(fn)
        assert np.mean(result != exact.astype(BF16)) < 1e-3  # Float32 sums can land on a tie.
        assert on_the_wire == {"u16"}

    gathered, on_the_wire = run(lambda x: all_gather(x, "i"))
    assert on_the_wire == {"u16"}
    assert_same_bits(gathered, x)
    assert_same_bits(run(lambda x: lax.all_gather(x, "i"))[0], x)
    broadcast, _ = run(lambda x: psum(lax.select(lax.axis_index("i") == 1, x, 0 * x), "i"))
    assert_same_bits(broadcast, x[1])
    assert_same_bits(run(lambda x: lax.pmax(x, "i"))[0], x.max(axis=0))
    assert_same_bits(run(lambda x: lax.pmin(x, "i"))[0], x.min(axis=0))
    print("checked")


if __name__ == "__main__":
    main()
