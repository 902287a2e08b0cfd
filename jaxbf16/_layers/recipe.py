"""`Recipe`: how the three products of a linear layer are quantized."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxbf16._core.checks import check_bool, check_dtype
from jaxbf16._core.dtypes import FP8S
from jaxbf16._core.quantized import COLUMN, ROW, TILE, Block, Quantized
from jaxbf16._ops.gemm.fp8 import Fp8Gemm
from jaxbf16._ops.quantize import Quantize
from jaxbf16._runtime.backends import Backend, check_backend

# The blocks of x over (tokens, features), for each `Recipe.wgrad` in FP8.
X_BLOCKS: dict[str, Block] = {"vector": COLUMN, "tile": TILE}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How `matmul` and the other layers quantize. The default is DeepSeek-V3's blocking.

    Attributes:
        forward_dtype: The FP8 format of activations and weights.
        gradient_dtype: The FP8 format of the result's gradient.
        power_of_two: Whether scales are powers of two. See `quantize`.
        dgrad: The product for the activation's gradient: "fp8" or "bf16".
        wgrad: The product for the weight's gradient. "vector" blocks both operands by 128 tokens;
            "tile" puts the activation in 128x128 blocks, which is faster; or "bf16".
        backend: That of the GEMMs. Quantizing uses our kernel unless this is "xla".
        batch_invariant: Whether a token's forward result has the same bits whatever other tokens
            share the call, with or without `grad`, and in every form of the weight.
    """

    forward_dtype: DTypeLike = jnp.float8_e4m3fn
    gradient_dtype: DTypeLike = jnp.float8_e4m3fn
    power_of_two: bool = True
    dgrad: Literal["fp8", "bf16"] = "fp8"
    wgrad: Literal["vector", "tile", "bf16"] = "vector"
    backend: Backend = "auto"
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        # Dtypes have several spellings, and equal recipes must hash alike.
        for name in ("forward_dtype", "gradient_dtype"):
            object.__setattr__(
                self, name, check_dtype(f"Recipe: {name}", getattr(self, name), FP8S)
            )
        check_bool("Recipe: power_of_two", self.power_of_two)
        for name, allowed in (("dgrad", ("fp8", "bf16")), ("wgrad", ("vector", "tile", "bf16"))):
            if (value := getattr(self, name)) not in allowed:
                raise ValueError(f"Recipe: {name} must be one of {allowed}, got {value!r}")
        check_backend("Recipe", self.backend, Fp8Gemm.native_backends)
        invariant = check_bool("Recipe: batch_invariant", self.batch_invariant)
        object.__setattr__(self, "batch_invariant", invariant)
        if invariant and self.backend == "cublaslt":
            raise ValueError(
                "Recipe: batch_invariant needs the 'auto', 'cuda' or 'xla' back end, got "
                "'cublaslt', which may order its sums by the number of tokens"
            )


def quantizer(
    recipe: Recipe,
    dtype: DTypeLike,
    row_major: Block | None = None,
    column_major: Block | None = None,
) -> Quantize:
    """The op that quantizes to `dtype` by the recipe, in one or two layouts."""
    backend: Backend = recipe.backend if recipe.backend in ("auto", "xla") else "cuda"
    return Quantize(backend, jnp.dtype(dtype), recipe.power_of_two, row_major, column_major)


def in_fp8(x: Quantized | jax.Array, recipe: Recipe) -> Quantized:
    """An activation as a forward product reads it."""
    if isinstance(x, Quantized):
        return x
    return quantizer(recipe, recipe.forward_dtype, ROW).apply(x)[0]


def wgrad_quantizers(recipe: Recipe) -> tuple[Quantize, Quantize]:
    """The ops that put x and dy in blocks along the tokens, for an FP8 `recipe.wgrad`."""
    return (
        quantizer(recipe, recipe.forward_dtype, column_major=X_BLOCKS[recipe.wgrad]),
        quantizer(recipe, recipe.gradient_dtype, column_major=COLUMN),
    )


def check_recipe(op: str, recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"{op}: recipe must be a Recipe, got {recipe!r}")


DEFAULT_RECIPE = Recipe()
