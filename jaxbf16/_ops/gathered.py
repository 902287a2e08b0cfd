"""An identity that gathers some axes, and so warns if they turn out to be sharded."""

import dataclasses
from collections.abc import Sequence

import jax

from jaxbf16._core.dtypes import Shaped
from jaxbf16._ops.op import Op, Result
from jaxbf16._sharding.plan import Signature
from jaxbf16._sharding.specs import spec_of, with_spec


@dataclasses.dataclass(frozen=True)
class Gathered(Op):
    """`axes` says of each of the array's last axes whether it is gathered."""

    name = "gathered"

    axes: tuple[bool, ...]

    def signature(self) -> Signature:
        labels = [None if whole else f"axis{i}" for i, whole in enumerate(self.axes)]
        return Signature([labels], [labels])

    def results(self, x: Shaped) -> list[Result]:
        return [Result(x.shape, x.dtype)]

    def xla(self, x: jax.Array) -> list[jax.Array]:
        return [x]

    def jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        [y] = self(*primals)
        return [y], [with_spec(tangents[0], spec_of(jax.typeof(y)))]
