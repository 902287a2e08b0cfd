"""What the ops that quantize share: their format, and the one or two layouts that they write."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxbf16._ops.checks import E5M2, DType
from jaxbf16._ops.op import Op
from jaxbf16._ops.quantized import COLUMN, COLUMN_MAJOR, ROW, ROW_MAJOR, Block, blocking_code


@dataclasses.dataclass(frozen=True)
class QuantizingOp(Op):
    """Gives values and scales for `row_major`, then for `column_major`, reading x once.

    Those two are block shapes, and are named for how the kernel lays their values out in memory.
    """

    dtype: DType
    power_of_two: bool
    row_major: Block | None = None
    column_major: Block | None = None

    @property
    def blocks(self) -> list[Block]:
        return [block for block in (self.row_major, self.column_major) if block]

    @property
    def layouts(self) -> list[tuple[int, ...]]:
        """Of the kernel's values and scales, which are those that the GEMMs read."""
        layouts: list[tuple[int, ...]] = []
        if self.row_major:
            layouts += [ROW_MAJOR, COLUMN_MAJOR if self.row_major == ROW else ROW_MAJOR]
        if self.column_major:
            layouts += [COLUMN_MAJOR, ROW_MAJOR if self.column_major == COLUMN else COLUMN_MAJOR]
        return layouts

    @property
    def attributes(self) -> dict[str, Any]:
        """Of the custom call."""
        return {
            "row_major": blocking_code(self.row_major),
            "column_major": blocking_code(self.column_major),
            "e5m2": self.dtype == E5M2,
            "power_of_two": self.power_of_two,
        }


def drop_unused_layout(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """Under `jax.checkpoint`, each pass needs one layout only."""
    op, needed = eqn.params["op"], [any(used)] * len(eqn.invars)
    if not any(used):
        return needed, None
    # For each array that is quantized, the values and scales of one layout precede the other's.
    layouts = [i // 2 % len(op.blocks) for i in range(len(used))]
    wanted = {layout for layout, is_used in zip(layouts, used, strict=True) if is_used}
    if len(wanted) == len(op.blocks):
        return needed, eqn
    op = dataclasses.replace(op, **{"column_major" if 0 in wanted else "row_major": None})
    kept = [v for v, layout in zip(eqn.outvars, layouts, strict=True) if layout in wanted]
    return needed, eqn.replace(params={**eqn.params, "op": op}, outvars=kept)
