"""`Health`: the statistics that `monitor` gives, and how they are read."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

from jaxbf16._monitor.origins import Origin, Place, Step
from jaxbf16._monitor.tagged import Record
from jaxbf16._ops.totals import COUNT, Totals

STATISTICS = ("amax", "error", "underflow", "nonfinite")
LARGEST_COUNT = np.nextafter(np.float32(2**31), np.float32(0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Health:
    """Statistics for each operand of each FP8 product, from `monitor`.

    This is a pytree. A statistic is an array with an entry for each of `names` on its last axis,
    and `vmap`, `pmap` and `scan` add leading axes. `str` gives a table, which has the rows with inf
    or NaN first, and orders the rest by the sum of `error` and `underflow`. An operand that came
    into the function already in FP8 has only its `amax` and `nonfinite`.

    A name is the weight, the product and the operand, as in `blocks.up[3]/wgrad/dy`.

    | Product | Operands |
    |---|---|
    | `forward` | `x`, `w` |
    | `dgrad`, for the activation's gradient | `dy`, `w` |
    | `wgrad`, for the weight's gradient | `x`, `dy` |
    | `gemm`, a call of `fp8_gemm` | `a`, `b` |

    The weight has its path in `autocast`'s parameters, or else in the argument that it came from.
    One with no path is `weight#1`, and so on in the order of use. A layer of a stack adds its
    index, whether it is scanned or indexed with a constant.

    Attributes:
        amax: The largest finite magnitude, in float32.
        error: What quantizing changed, relative to the operand, in norm and in float32. It leaves
            out the blocks that hold an inf or NaN.
        underflow: The share of nonzero elements that became zero, in float32.
        nonfinite: How many elements were inf or NaN before quantizing, in int32.
        names: The operands, in the order in which the program uses them.
    """

    amax: jax.Array
    error: jax.Array
    underflow: jax.Array
    nonfinite: jax.Array
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    def scalars(self) -> dict[str, Any]:
        """A flat dict for TensorBoard and the like, with keys such as "up/forward/x/amax".

        Its values are Python numbers, or under `jit`, scalar arrays. Over the axes that `vmap`,
        `pmap` or `scan` have added, counts are summed, and the others give their largest.
        """
        columns = self._columns()
        return {
            f"{name}/{statistic}": column[i]
            for i, name in enumerate(self.names)
            for statistic, column in zip(STATISTICS, columns, strict=True)
        }

    def __str__(self) -> str:
        if not self.names:
            return "No product is in FP8."
        if isinstance(self.amax, jax.core.Tracer):
            return repr(self)
        # One outlier that flushes its block has a small error in norm, so underflow counts as much.
        rows = sorted(
            zip(self.names, *self._columns(), strict=True),
            key=lambda row: (-row[4], -sum(row[2:4])),
        )
        formats = ("", ".3g", ".2%", ".2%", "")
        return tabulate(rows, ("operand", *STATISTICS), floatfmt=formats)

    def _columns(self) -> list[Any]:
        arrays: list[Any] = [getattr(self, statistic) for statistic in STATISTICS]
        is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
        *measures, counts = arrays if is_traced else jax.device_get(arrays)
        added = tuple(range(counts.ndim - 1))
        columns = [*(x.max(added, initial=0) for x in measures), counts.sum(added)]
        return columns if is_traced else [column.tolist() for column in columns]


@jax.jit(inline=True)
def health_of(records: Sequence[Record]) -> Health:
    """Merges the records that have one name, such as those of several microbatches."""
    weights = _weight_names([record.label.weight for record in records])
    names = [
        f"{weights[weight.place, weight.path]}{layer}/{product}/{operand}"
        for record in records
        for weight, product, operand in [record.label]
        for layer in _layer_suffixes(weight, record.totals.amax.shape)
    ]
    rows = {name: row for row, name in enumerate(dict.fromkeys(names))}
    totals = Totals(
        *(
            jnp.concatenate([jnp.zeros(0, jnp.float32), *(r.totals[i].ravel() for r in records)])
            for i in range(COUNT)
        )
    ).merged_by(np.array([rows[name] for name in names], np.int32), len(rows))
    return Health(
        totals.amax,
        jnp.sqrt(_share(totals.error, totals.norm)),
        _share(totals.underflow, totals.nonzero),
        jnp.minimum(totals.nonfinite.round(), LARGEST_COUNT).astype(jnp.int32),
        tuple(rows),
    )


def _weight_names(weights: Sequence[Origin]) -> dict[tuple[Place, str], str]:
    """A name for each weight. One with no path, or with another's, is numbered in order of use."""
    names: dict[tuple[Place, str], str] = {}
    uses: dict[str, int] = {}
    for place, path in dict.fromkeys((weight.place, weight.path) for weight in weights):
        count = uses[path] = uses.get(path, 0) + 1
        names[place, path] = path if path and count == 1 else f"{path or 'weight'}#{count}"
    return names


def _layer_suffixes(weight: Origin, shape: tuple[int, ...]) -> list[str]:
    lengths = iter(shape)
    indices = [
        [index] if isinstance(index, int) else index.numbering.of(range(next(lengths)))
        for index in weight.layers
        if isinstance(index, int | Step)
    ]
    return ["".join(f"[{i}]" for i in layer) for layer in itertools.product(*indices)]


def _share(part: jax.Array, whole: jax.Array) -> jax.Array:
    return jnp.where(whole > 0, part / jnp.where(whole > 0, whole, 1), 0)
