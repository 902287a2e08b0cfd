"""JAX's primitives by class, and what can be read from an equation."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from jaxbf16._layers.layer import Layer
from jaxbf16._ops.op import Gemm, Op, layer_among
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Atom, Eqn

PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}
KERNELS = {"pallas_call", "ffi_call"}

SUMS = {"reduce_sum", "reduce_window_sum", "cumsum"}
SUMS_ACROSS = {"psum", "psum_invariant", "reduce_scatter"}
CHOICES = {"top_k", "approx_top_k", "argmax", "argmin", "sort"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
EXPONENTIALS = {"exp", "exp2", "expm1", "cumlogsumexp"}
# These accumulate, saturate or magnify a rounding.
WIDENING = {
    *SUMS,
    *EXPONENTIALS,
    *("reduce_prod", "cumprod", "log", "log1p", "logistic", "tanh", "erf", "erfc"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt"),
    "reduce_max",  # So that a softmax subtracts it in float32.
}
ARITHMETIC = {"add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp"}
# Each element of the result is one of an operand's.
JOINS = {"select_n", "concatenate", "stack", "pad", "dynamic_update_slice"}
# These only move their first operand's elements.
SLICES = {"slice", "dynamic_slice", "split", "unstack"}
MOVES = {
    *SLICES,
    *("reshape", "squeeze", "transpose", "rev", "broadcast_in_dim", "tile", "copy"),
    *("stop_gradient", "sharding_constraint", "reshard", "name", "jaxbf16_gathered"),
}
# These change only the dtype, the place or the shape in which numbers are held.
VIEWS = {*MOVES, "convert_element_type", "pvary", "device_put", "all_gather"}
WHOLE_VIEWS = VIEWS - SLICES
# Each element of a result is one of an operand's, so these can move any array of that type.
MOVING_ELEMENTS = {
    *MOVES,
    *JOINS,
    *("gather", "all_gather", "all_gather_invariant", "all_to_all", "ppermute"),
}
# These cost little beside the memory that they move, so a backward pass can repeat them.
CHEAP = {
    *WIDENING,
    *ARITHMETIC,
    *JOINS,
    *(MOVES - {"name"}),
    *("convert_element_type", "iota", "sin", "cos", "is_finite", "and", "or", "not"),
    *COMPARISONS,
}


def is_ours(eqn: Eqn) -> bool:
    """Whether it is one of our layers or GEMMs."""
    return isinstance(eqn.params.get("layer"), Layer) or isinstance(eqn.params.get("op"), Gemm)


def contracts(eqn: Eqn) -> bool:
    """Whether it is one of JAX's products. An `einsum` that sums nothing is a multiplication."""
    name = eqn.primitive.name
    return (
        bool(eqn.params["dimension_numbers"][0][0]) if name == "dot_general" else name in PRODUCTS
    )


def squares(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    if name == "mul":
        return eqn.invars[0] is eqn.invars[1]
    return name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)


def loop_of(eqn: Eqn) -> tuple[compat.Traced, int, int]:
    """The body of a `scan` or a `while`, and where the carry starts and stops among its inputs."""
    if eqn.primitive.name == "scan":
        return eqn.params["jaxpr"], *compat.scan_carry_range(eqn)
    start = eqn.params["body_nconsts"]
    return eqn.params["body_jaxpr"], start, start + len(eqn.outvars)


def programs_in(eqn: Eqn) -> list[compat.Traced]:
    body = compat.body_of(eqn)
    return list(jaxprs_in_params(eqn.params)) if body is None else [body]


def equations_in(eqn: Eqn) -> Iterator[Eqn]:
    """The equations of the programs inside `eqn`, at any depth."""
    for program in programs_in(eqn):
        for inner in compat.opened(program).eqns:
            yield inner
            yield from equations_in(inner)


def holds_product(eqn: Eqn) -> bool:
    return any(inner.primitive.name in PRODUCTS or is_ours(inner) for inner in equations_in(eqn))


def holds_ours(program: compat.Traced) -> bool:
    """Whether one of our layers or ops is in it, at any depth."""
    return any(
        is_ours(eqn)
        or isinstance(eqn.params.get("op"), Op)
        or any(map(holds_ours, programs_in(eqn)))
        for eqn in compat.opened(program).eqns
    )


def is_float(atom: Atom) -> bool:
    """Whether it is an array of floats. A token has no dtype at all."""
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.floating)


def variables(atoms: Sequence[Atom]) -> list[Atom]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def last_uses(eqns: Sequence[Eqn], results: Sequence[Atom]) -> dict[Atom, int]:
    """The number of the last equation that reads each variable. Results are read after all."""
    uses = {v: i for i, eqn in enumerate(eqns) for v in variables(eqn.invars)}
    return uses | dict.fromkeys(variables(results), len(eqns))


def scopes_of(eqn: Eqn) -> tuple[str, ...]:
    """The named scopes that it was traced in, within its own program."""
    return tuple(entry.name for entry in eqn.source_info.name_stack.stack)


def is_anchoring(eqn: Eqn) -> bool:
    """Whether it is the barrier with which a `Linearization` ties dw to its weight."""
    is_barrier = eqn.primitive.name == "optimization_barrier"
    return is_barrier and layer_among(scopes_of(eqn))[1]


def anchors(eqns: Sequence[Eqn]) -> dict[Atom, Atom]:
    """The scalar that each dw is tied to, which was made from its weight."""
    return {
        eqn.invars[0]: eqn.invars[1]
        for eqn in eqns
        if is_anchoring(eqn) and not isinstance(eqn.invars[0], Literal)
    }
