"""XLA's scheduler is told how long each GEMM takes, wherever there are collectives to hide."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import NamedSharding
from meshes import AB, make_mesh
from programs import custom_calls, lowered_for_cuda

import jaxbf16
from jaxbf16._ops.op import Op, Result
from jaxbf16._sharding import latency
from jaxbf16._sharding.plan import Signature

pytestmark = pytest.mark.usefixtures("on_cpu")


@dataclasses.dataclass(frozen=True)
class SlowSort(Op):
    """Like a custom call, a sort can have several results, and XLA cannot fuse it away."""

    name = "slow_sort"

    count: int

    def signature(self):
        return Signature([["row", None]] * self.count, [["row", None]] * self.count)

    def results(self, *operands):
        return [Result(x.shape, x.dtype) for x in operands]

    def xla(self, *operands):
        return [y + 1 for y in latency.lasting(777, lambda *own: lax.sort(own), *operands)]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("manual", [(), ("a",), AB], ids=str)
def test_the_time_reaches_the_kernel_and_nothing_else(manual, count):
    mesh, sort = make_mesh(), SlowSort("xla", count)
    if manual:
        spec = P(manual)
        sort = jax.shard_map(sort, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={*manual})
    x = jax.ShapeDtypeStruct((16, 4), jnp.int32, sharding=NamedSharding(mesh, P(AB)))
    program = jax.jit(sort).lower(*[x] * count).compile().as_text()
    entry = program.partition("\nENTRY")[2]
    timed = re.findall(r' ([\w-]+)\(%.*latency_metadata="777"', entry)
    assert timed == ([] if manual == AB and count > 1 else ["sort"])
    assert "inlineable" not in program


def test_each_gemm_lasts_as_its_flops_say(monkeypatch):
    tokens, width, hidden = 8192, 4096, 14336

    def step(x, gate, up, down):
        y, pullback = jax.vjp(jaxbf16.swiglu, x, gate, up, down)
        return y, *pullback(y), jaxbf16.bf16_gemm(x, down)

    shapes = (tokens, width), (width, hidden), (width, hidden), (hidden, width)
    operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    assert "latency_metadata" not in lowered_for_cuda(step, *operands), "one device needs none"

    monkeypatch.setattr(latency, "is_in_partitioner", lambda ctx: True)
    text, flops = lowered_for_cuda(lambda *own: step(*own), *operands), 2 * tokens * width * hidden
    for target, products, itemsize in [
        ("fp8_gemm", 1, 1),
        ("swiglu_gemm", 2, 1),
        ("swiglu_gradient_gemm", 1, 1),
        ("summed_gemm", 2, 1),
        ("bf16_gemm", 1, 2),
    ]:
        times = re.findall(r'latency_metadata = "(\d+)"', "".join(custom_calls(text, target)))
        expected = products * flops // latency.FLOPS_IN_A_NANOSECOND[itemsize]
        assert set(map(int, times)) == {expected}
