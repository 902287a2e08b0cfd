"""What each pass of `moe` reads. A choice is one of a token's k experts."""

from typing import NamedTuple

import jax

from jaxbf16._core.dtypes import DType
from jaxbf16._core.quantized import Quantized
from jaxbf16._layers.weights import GemmWeight


class Inputs(NamedTuple):
    """The operands of the first two products."""

    x: Quantized | jax.Array  # Only a few tokens come unquantized.
    w_gate: GemmWeight
    w_up: GemmWeight


class Forward(NamedTuple):
    """`experts` and `weights` are `[*tokens, k]`, and `numbers` is `arange(E)`."""

    experts: jax.Array
    weights: jax.Array
    inputs: Inputs
    w_down: GemmWeight
    numbers: jax.Array


class Kept(NamedTuple):
    """What the forward pass makes for the backward one.

    Attributes:
        products: Gate and up, `[*tokens, k, 2, H]`. Those of an invalid choice may hold anything.
        is_valid: On automatic mesh axes, whether each token's products are there. They are not if
            XLA has sharded the experts, which tracing cannot foresee.
    """

    products: jax.Array
    is_valid: jax.Array | None = None


class Backward(NamedTuple):
    """A field is None if no wanted gradient needs it. The operands of a bf16 product are arrays.

    Attributes:
        dy: In 1x128 blocks. Like x for dw, it is gathered in FP8, and then quantized again.
        inputs: On a mesh, the operands from which it recomputes the products that were not kept.
    """

    experts: jax.Array
    weights: jax.Array
    dy: Quantized | None
    wide_dy: jax.Array | None
    x: Quantized | jax.Array | None
    w_gate: GemmWeight | jax.Array | None
    w_up: GemmWeight | jax.Array | None
    w_down: GemmWeight | jax.Array
    inputs: Inputs | None
    kept: Kept | None
    numbers: jax.Array


class Wanted(NamedTuple):
    """The dtype of each gradient that the backward pass gives, in this order, or else None."""

    weights: DType | None
    x: DType | None
    w_gate: DType | None
    w_up: DType | None
    w_down: DType | None

    @property
    def dws(self) -> dict[int, DType]:
        """The dtype of each wanted dw, by its weight's position among the three."""
        return {i: dtype for i, dtype in enumerate(self[2:]) if dtype is not None}
