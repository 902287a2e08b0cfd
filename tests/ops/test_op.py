"""The scaffold, through a GEMM with two results."""

import dataclasses

import jax
import numpy as np
import pytest
from jax import P
from meshes import AUTO, EXPLICIT, make_mesh, run_sharded
from reference import F32, assert_close, f64

from jaxbf16._ops.op import Gemm, Output, Result
from jaxbf16._sharding.plan import Signature


@dataclasses.dataclass(frozen=True)
class WithRowSums(Gemm):
    name = "with_row_sums"

    def signature(self):
        return Signature(["mk", "kn"], ["mn", "m"])

    def results(self, a, b):
        return [Result((*a.shape[:-1], b.shape[-1]), F32), Result(a.shape[:-1], F32)]

    def xla(self, a, b):
        return [jax.numpy.matmul(a, b, precision="highest"), a.sum(-1)]


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
@pytest.mark.parametrize("specs", [(P("a"), P()), (P("a", "b"), P("b"))])
def test_every_result_is_summed_over_a_sharded_contraction(specs, types, rng):
    a, b = rng.standard_normal((2, 64, 64), F32)
    op = WithRowSums("xla", Output(F32))
    results, _ = run_sharded(op, [a, b], specs, [P("a"), P("a")], types)
    jax.tree.map(assert_close, results, [f64(a) @ f64(b), f64(a).sum(-1)])


@pytest.mark.usefixtures("on_cpu")
def test_later_results_follow_the_sharding_asked_of_the_first():
    op, a = WithRowSums("xla", Output(F32, (("b",), ()))), np.ones((64, 64), F32)
    with jax.set_mesh(make_mesh(EXPLICIT)):
        types = jax.make_jaxpr(op)(jax.device_put(a, P("a")), a).out_avals
    assert [aval.sharding.spec for aval in types] == [P("b", None), P("b")]
