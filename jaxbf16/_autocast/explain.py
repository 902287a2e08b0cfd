"""`explain`: how each matmul of a function will run."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from tabulate import tabulate

from jaxbf16._autocast.gathers import gathers, is_sharded
from jaxbf16._autocast.notes import Note
from jaxbf16._core.leaves import is_array
from jaxbf16._layers.layer import Layer, evaluate
from jaxbf16._ops.gemm.weight import WeightGemm
from jaxbf16._ops.grouped.gemm import GroupedGemm
from jaxbf16._ops.op import Composite, Gemm
from jaxbf16._runtime import compat
from jaxbf16._runtime.backends import lowering_platform
from jaxbf16._runtime.capabilities import default_device
from jaxbf16._runtime.compat import Eqn, Traced
from jaxbf16._sharding.specs import NO_MESH, shard_count
from jaxbf16._tracing import primitives

HEADERS = ["parameter", "shapes", "precision", "back end", "remark"]


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    r"""A table with a row for each matmul of `fn(*args, **kwargs)`. It does not run `fn`.

    A row has the weight's path, the operands' shapes, the precision, the back end, and why the
    product is not in FP8 if it is not. The back end is that of the whole product on the default
    device, so a shard's shape may get another one.

    The last line gives the share of the products' FLOPs that is in FP8. A loop's body is listed
    once. In that share a `scan` counts for each step, and a `while` or a branch once.

    On a mesh it also compiles `fn`, and adds a line for each sharded axis that an op must gather
    or pad.

    Args:
        fn: A function from `autocast`, or one that calls such functions or this library's layers.
            Pass `jax.grad(fn)` to list the backward products too.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array.
        **kwargs: Its keyword arguments.

    Returns:
        The table, as text.

    Examples:
        >>> fn = jaxbf16.autocast(lambda p, x: x @ p["up"] @ p["head"], fp8=jaxbf16.Recipe())
        >>> params = {"up": jnp.ones((128, 384)), "head": jnp.ones((384, 128))}
        >>> print(*jaxbf16.explain(fn, params, jnp.ones((2, 128))).splitlines()[-2:], sep="\n")
        head         [2, 384] x [384, 128]  bfloat16     xla         the weight is skipped
        FP8 does 50.0% of the FLOPs in these products.
    """
    if not callable(fn):
        raise TypeError(f"explain: fn must be callable, got {type(fn).__name__}")
    structure: Any
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {
        i: x for i, x in enumerate(leaves) if is_array(x) or isinstance(x, jax.ShapeDtypeStruct)
    }

    def on_arrays(traced: dict[int, Any]) -> list[Any]:
        args, kwargs = structure.unflatten(traced.get(i, leaf) for i, leaf in enumerate(leaves))
        return list(filter(is_array, jax.tree.leaves(fn(*args, **kwargs))))

    traced = jax.make_jaxpr(on_arrays)(arrays)
    products = list(_products_in(traced, ()))
    gathered = gathers(on_arrays, arrays) if is_sharded(traced) else []
    table = tabulate([product.row() for product in products], HEADERS, disable_numparse=True)
    in_fp8 = sum(product.flops for product in products if product.precision == "FP8")
    share = in_fp8 / max(sum(product.flops for product in products), 1)
    return "\n".join([table, *gathered, f"FP8 does {share:.1%} of the FLOPs in these products."])


class _Product(NamedTuple):
    note: Note | None
    shapes: str
    precision: str
    backend: str
    flops: int

    def row(self) -> list[str]:
        path, layers, remark = self.note or Note("")
        if self.precision != "FP8" and not remark:
            remark = "the recipe says so" if self.note else "it is outside autocast"
        return [path + layers, self.shapes, self.precision, self.backend, remark]


def _products_in(traced: Traced, outer: tuple[str, ...]) -> Iterator[_Product]:
    for eqn in compat.opened(traced).eqns:
        scopes, op = outer + primitives.scopes_of(eqn), eqn.params.get("op")
        notes, name = Note.among(scopes), eqn.primitive.name
        note = notes[0] if notes else None
        if isinstance(eqn.params.get("layer"), Layer) or isinstance(op, Composite):
            is_fused = len(notes) > 1  # It then has a product for each weight.
            parts = list(_products_in(_parts_of(eqn), () if is_fused else scopes))
            if is_fused:
                parts = [part._replace(note=own) for part, own in zip(parts, notes, strict=True)]
            # A lone product is shown with the shapes that the user gave it.
            yield from [parts[0]._replace(shapes=_shapes(eqn))] if len(parts) == 1 else parts
        elif isinstance(op, Gemm):
            types, platform = _plain_types(eqn), lowering_platform(default_device())
            with jax.sharding.use_abstract_mesh(NO_MESH):
                backend = op.on_platform(platform).choose_backend(*types)
            yield _Product(note, _shapes(eqn), op.precision(*types), backend, op.flops(*types))
        elif name in primitives.PRODUCTS:
            dtype = str(eqn.invars[0].aval.dtype)
            yield _Product(note, _shapes(eqn), dtype, "xla", _flops(eqn))
        elif name == "ffi_call" and note:  # It was given a weight, and its work cannot be counted.
            shapes = ", ".join(str(list(atom.aval.shape)) for atom in eqn.invars)
            yield _Product(note, shapes, "unknown", eqn.params["target_name"], 0)
        else:
            for inner in primitives.programs_in(eqn):
                for product in _products_in(inner, scopes):
                    runs_on = "pallas" if name == "pallas_call" else product.backend
                    yield product._replace(backend=runs_on, flops=product.flops * _repeats(eqn))


def _flops(eqn: Eqn) -> int:
    """The FLOPs of one of JAX's own products."""
    lhs, rhs, out = (atom.aval for atom in (*eqn.invars[:2], *eqn.outvars))
    if eqn.primitive.name == "conv_general_dilated":
        features = rhs.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return 2 * out.size * rhs.size // max(features, 1)
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    (_, contracted), (_, batch) = (
        ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
    )
    shared = (*contracted, *batch, *(ragged.rhs_group_dimensions if ragged else ()))
    return 2 * lhs.size * math.prod(n for axis, n in enumerate(rhs.shape) if axis not in shared)


def _repeats(eqn: Eqn) -> int:
    """How often the program inside `eqn` runs. A `while` counts once, and so does each branch."""
    name, params = eqn.primitive.name, eqn.params
    if name == "shard_map":
        return shard_count(params["mesh"], params["newly_manual_axes"])
    if name == "pallas_call":
        return math.prod(size for size in params["grid_mapping"].grid if isinstance(size, int))
    return params["length"] if name == "scan" else 1


def _parts_of(eqn: Eqn) -> Traced:
    """The ops that a layer or a composite op is made of, on one device."""
    if layer := eqn.params.get("layer"):
        layer = layer.with_outputs(functools.partial(dataclasses.replace, spec=None))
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
    shape, op = list(second.shape), eqn.params.get("op")
    if isinstance(op, WeightGemm | GroupedGemm) and not op.swapped:
        shape[-2:] = shape[-1], shape[-2]  # The op takes [out, in], but the user wrote x @ w.
    return f"{list(first.shape)} x {shape}"
