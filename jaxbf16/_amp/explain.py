"""`explain`: how each matmul of a function will run."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from tabulate import tabulate

from jaxbf16._amp.leaves import is_array
from jaxbf16._amp.notes import Note
from jaxbf16._amp.products import PRODUCTS
from jaxbf16._linear.gated import Gated
from jaxbf16._linear.primitive import linear_p
from jaxbf16._linear.ragged_products import RaggedBf16Product, RaggedGradient
from jaxbf16._ops.bf16_gemm import Bf16Gemm
from jaxbf16._ops.op import Product

HEADERS = ["parameter", "shapes", "precision", "back end", "remark"]
BACKENDS = {
    "fp8_gemm": "cublaslt",
    "bf16_gemm": "cublaslt",
    "fp8_gemm_cuda": "cuda",
    "fp8_gemm_quantizing": "cuda",
    "ragged_gemm": "cuda",
}


def explain(fn: Callable[..., Any], *args: Any) -> str:
    """A table with a row for each matmul of `fn(*args)`. It traces `fn`, and runs nothing.

    A row has the weight's path in `params`, the operands' shapes, the precision, the back end on
    the default device, and why it is not FP8 if it is not. A loop's body is listed once.

    Args:
        fn: A function from `autocast`, or one that calls such functions.
        args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array.

    >>> import jax.numpy as jnp, jaxbf16
    >>> fn = jaxbf16.autocast(lambda params, x: x @ params["head"], fp8=jaxbf16.Recipe())
    >>> print(explain(fn, {"head": jnp.ones((4, 8))}, jnp.ones((2, 4))).splitlines()[-1])
    head         [2, 4] x [4, 8]  bfloat16     xla         the weight is skipped
    """
    if not callable(fn):
        raise TypeError(f"explain: fn must be callable, got {type(fn).__name__}")
    structure: Any
    leaves, structure = jax.tree.flatten(args)
    arrays = {
        i: x for i, x in enumerate(leaves) if is_array(x) or isinstance(x, jax.ShapeDtypeStruct)
    }

    def on_arrays(traced: dict[int, Any]) -> list[Any]:
        result = fn(*structure.unflatten(traced.get(i, leaf) for i, leaf in enumerate(leaves)))
        return list(filter(is_array, jax.tree.leaves(result)))

    rows = list(_rows(jax.make_jaxpr(on_arrays)(arrays).jaxpr, None))
    return tabulate(rows, HEADERS, disable_numparse=True)


def _rows(jaxpr: Any, outer: Note | None) -> Iterator[list[str]]:
    for eqn in jaxpr.eqns:
        note = Note.on(eqn) or outer
        if isinstance(layer := eqn.params.get("layer"), Gated):
            x, *leaves = (v.aval for v in eqn.invars)
            traced = jax.make_jaxpr(layer.forward)(x, eqn.params["form"].unflatten(leaves))
            yield from _rows(traced.jaxpr, note)
        elif _is_product(eqn):
            yield _row(eqn, note)
        else:
            for inner in jaxprs_in_params(eqn.params):
                yield from _rows(inner, note)


def _is_product(eqn: Any) -> bool:
    is_ours = eqn.primitive is linear_p or isinstance(eqn.params.get("op"), Product)
    return is_ours or eqn.primitive.name in PRODUCTS


def _row(eqn: Any, note: Note | None) -> list[str]:
    first, *rest = (v.aval for v in eqn.invars)
    # Scales may stand between the two operands.
    second = next((aval for aval in rest if aval.dtype.itemsize == 1), rest[0])
    shapes, precision = f"{list(first.shape)} x {list(second.shape)}", _precision(eqn)
    path, remark = note or ("", "")
    if precision != "FP8" and not remark:
        remark = "the recipe says so" if note else "it is outside autocast"
    return [path, shapes, precision, _backend(eqn), remark]


def _precision(eqn: Any) -> str:
    op = eqn.params.get("op")
    if eqn.primitive.name in PRODUCTS or isinstance(op, Bf16Gemm | RaggedBf16Product):
        return str(eqn.invars[0].aval.dtype)
    return "bfloat16" if isinstance(op, RaggedGradient) and op.recipe.wgrad == "bf16" else "FP8"


def _backend(eqn: Any) -> str:
    if eqn.primitive.name in PRODUCTS:
        return "xla"
    key = "layer" if eqn.primitive is linear_p else "op"
    own = eqn.params[key]
    unplaced = dataclasses.replace(own, output=dataclasses.replace(own.output, spec=None))
    types = tuple(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars)
    # The choice is made while lowering, so lower this product alone, on one device.
    bind = functools.partial(eqn.primitive.bind, **eqn.params | {key: unplaced})
    with jax.set_mesh(None):
        calls = re.findall(r"@jaxbf16_(\w+)\(", jax.jit(bind).lower(*types).as_text())
    return next((BACKENDS[call] for call in calls if call in BACKENDS), "xla")
