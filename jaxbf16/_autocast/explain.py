"""`explain`: how each matmul of a function will run."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params
from tabulate import tabulate

from jaxbf16._autocast.notes import Note
from jaxbf16._autocast.products import PRODUCTS
from jaxbf16._core.leaves import is_array
from jaxbf16._layers.layer import Layer, evaluate
from jaxbf16._ops.op import Composite, Gemm
from jaxbf16._runtime import compat
from jaxbf16._runtime.backends import lowering_platform
from jaxbf16._runtime.capabilities import default_device
from jaxbf16._runtime.compat import Eqn, Traced
from jaxbf16._sharding.specs import NO_MESH

HEADERS = ["parameter", "shapes", "precision", "back end", "remark"]


def explain(fn: Callable[..., Any], *args: Any) -> str:
    """A table with a row for each matmul of `fn(*args)`. It traces `fn`, and runs nothing.

    A row has the weight's path in `params`, the operands' shapes, the precision, the back end on
    the default device, and why it is not FP8 if it is not. A loop's body is listed once.

    Args:
        fn: A function from `autocast`, or one that calls such functions.
        args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array.

    Returns:
        The table, as text.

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

    products = _products_in(jax.make_jaxpr(on_arrays)(arrays), None)
    return tabulate([product.row() for product in products], HEADERS, disable_numparse=True)


class _Product(NamedTuple):
    note: Note | None
    shapes: str
    precision: str
    backend: str

    def row(self) -> list[str]:
        path, remark = self.note or ("", "")
        if self.precision != "FP8" and not remark:
            remark = "the recipe says so" if self.note else "it is outside autocast"
        return [path, self.shapes, self.precision, self.backend, remark]


def _products_in(traced: Traced, outer: Note | None) -> Iterator[_Product]:
    for eqn in compat.opened(traced).eqns:
        note, op = Note.on(eqn) or outer, eqn.params.get("op")
        if isinstance(eqn.params.get("layer"), Layer) or isinstance(op, Composite):
            parts = list(_products_in(_parts_of(eqn), note))
            # A lone product is shown with the shapes that the user gave it.
            yield from [parts[0]._replace(shapes=_shapes(eqn))] if len(parts) == 1 else parts
        elif isinstance(op, Gemm):
            types, platform = _plain_types(eqn), lowering_platform(default_device())
            with jax.sharding.use_abstract_mesh(NO_MESH):
                backend = op.on_platform(platform).choose_backend(*types)
            yield _Product(note, _shapes(eqn), op.precision(*types), backend)
        elif eqn.primitive.name in PRODUCTS:
            yield _Product(note, _shapes(eqn), str(eqn.invars[0].aval.dtype), "xla")
        else:
            for inner in jaxprs_in_params(eqn.params):
                yield from _products_in(inner, note)


def _parts_of(eqn: Eqn) -> Traced:
    """The ops that a layer or a composite op is made of, on one device."""
    if layer := eqn.params.get("layer"):
        layer = dataclasses.replace(layer, output=dataclasses.replace(layer.output, spec=None))
        parts = functools.partial(evaluate, **eqn.params | {"layer": layer})
    else:
        parts = eqn.params["op"].expand
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return jax.make_jaxpr(parts)(*_plain_types(eqn))


def _plain_types(eqn: Eqn) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]


def _shapes(eqn: Eqn) -> str:
    types = [v.aval for v in eqn.invars]
    if layer := eqn.params.get("layer"):  # Its activation stands before its first weight.
        operands, position = eqn.params["structure"].unflatten(types), layer.weight_positions[0]
        first, second = operands[position - 1], operands[position]
    else:  # Scales may stand between the two operands.
        first, second = types[0], next((t for t in types[1:] if t.dtype.itemsize == 1), types[1])
    return f"{list(first.shape)} x {list(second.shape)}"
