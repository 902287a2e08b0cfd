"""The custom call of a stacked FP8 product, in the form that both of its handlers take."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxbf16._ops.epilogue import Epilogue
from jaxbf16._ops.quantized import COLUMN_MAJOR, ROW, ROW_MAJOR, Quantized, blocking_code

K_MULTIPLE = 16  # Rows of FP8 values must be aligned to so many bytes.


def pad_to(x: jax.Array, *multiples: int) -> jax.Array:
    edges = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, edges) if any(after for _, after in edges) else x


def padded(q: Quantized, rows: int, columns: int) -> Quantized:
    """Pads with zeros to multiples that divide 128, which adds no tile."""
    scales = pad_to(q.scales, 1, rows if q.block == ROW else 1, 1)
    return Quantized(pad_to(q.values, 1, rows, columns), scales, q.block)


def layouts_of(*operands: Quantized) -> list[tuple[int, ...]]:
    """Of the values and scales of each."""
    of_scales = (COLUMN_MAJOR if q.block == ROW else ROW_MAJOR for q in operands)
    return [layout for scales in of_scales for layout in (ROW_MAJOR, scales)]


def call(
    target: str,
    a: Quantized,
    b: Quantized,
    epilogue: Epilogue,
    sm_count: int | None,
    scratch: Sequence[jax.ShapeDtypeStruct] = (),
) -> jax.Array:
    a, b = padded(a, 1, K_MULTIPLE), padded(b, 1, K_MULTIPLE)
    operands = [a.values, a.scales, b.values, b.scales]
    layouts = layouts_of(a, b)
    if epilogue.bias is not None:
        operands.append(epilogue.bias)
        layouts.append((0,))
    aliases = {}
    if epilogue.accumulate is not None:
        aliases[len(operands)] = 0
        operands.append(epilogue.accumulate)
        layouts.append(ROW_MAJOR)

    results = [jax.ShapeDtypeStruct((*a.shape[:2], b.shape[1]), epilogue.dtype), *scratch]
    return jax.ffi.ffi_call(target, results, input_layouts=layouts, input_output_aliases=aliases)(
        *operands,
        a_blocking=blocking_code(a.block),
        b_blocking=blocking_code(b.block),
        has_bias=epilogue.bias is not None,
        accumulates=epilogue.accumulate is not None,
        gelu=epilogue.gelu,
        sm_count=np.int64(sm_count or 0),
    )[0]
