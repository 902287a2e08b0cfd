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
    """Says how `matmul` and the other layers quantize. It is frozen and hashable.

    The default is DeepSeek-V3's blocking with power-of-two scales: activations and gradients have
    a scale for every 128 elements of the contracted axis, and weights have one for every 128x128.

    Attributes:
        forward_dtype: The format of activations and weights: float8_e4m3fn or float8_e5m2.
        gradient_dtype: The format of the result's gradient, dy: one of the same two.
        power_of_two: Whether scales are powers of two. See `quantize`.
        dgrad: The product for the activation's gradient: `"fp8"` or `"bf16"`.
        wgrad: The product for the weight's gradient. `"vector"` gives each feature of x and dy a
            scale for every 128 tokens. `"tile"` puts x in 128x128 blocks, which is faster, but lets
            one large feature set the scale of 127 others. It is not the default, because its
            effect on large models has not been shown. `"bf16"` does not quantize.
        backend: The `Backend` of the GEMMs. Quantizing uses our kernel unless this is `"xla"`.
        batch_invariant: Whether a token's forward result must have the same bits whatever other
            tokens share the call, with or without `grad`, and in every form of the weight that
            has this recipe's `power_of_two`. Gradients are as without the option.

    Without `batch_invariant`, the number of tokens decides the order of the sums, and so a token's
    last bits. The next FP8 product can turn a last bit into a whole FP8 step. In reinforcement
    learning, the model that samples then differs from the one that trains.

    Batch invariance holds for every layer but `linear_cross_entropy`, and for the FP8 products of
    `autocast`, where a recipe in `rules` needs the option too. XLA promises no such thing for the
    rest of a model: attention, norms, and a head or a router that is not in FP8. It has a cost:

    - On a Hopper GPU, no GEMM splits K or goes to cuBLASLt.
    - In plain JAX, each sum is made of exact parts. That multiplies the work and the temporaries
      by about 4 in e4m3, and by 16 or more in e5m2. The bits are not the GPU's.
    - On a mesh, a contracted axis is gathered, with a warning if devices then repeat work, so
      shard each weight's output axis. A dense layer then has one device's bits. Sharded experts
      are added in a fixed order, so they keep their bits on that mesh, but not one device's.

    Raises:
        TypeError: If a format is not one of the two, or if a flag is not a bool.
        ValueError: For an unknown choice, or for `batch_invariant` with `backend="cublaslt"`.

    Examples:
        >>> recipe = jaxbf16.Recipe(gradient_dtype=jnp.float8_e5m2, wgrad="bf16")
        >>> jaxbf16.matmul(jnp.ones(128), jnp.ones((128, 2)), recipe=recipe)
        Array([128., 128.], dtype=float32)
    """

    forward_dtype: DTypeLike = jnp.float8_e4m3fn
    gradient_dtype: DTypeLike = jnp.float8_e4m3fn
    power_of_two: bool = True
    dgrad: Literal["fp8", "bf16"] = "fp8"
    wgrad: Literal["vector", "tile", "bf16"] = "vector"
    backend: Backend = "auto"
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        # Dtypes and bools have several spellings, and equal recipes must hash alike.
        for name in ("forward_dtype", "gradient_dtype"):
            object.__setattr__(
                self, name, check_dtype(f"Recipe: {name}", getattr(self, name), FP8S)
            )
        for name in ("power_of_two", "batch_invariant"):
            object.__setattr__(self, name, check_bool(f"Recipe: {name}", getattr(self, name)))
        for name, allowed in (("dgrad", ("fp8", "bf16")), ("wgrad", ("vector", "tile", "bf16"))):
            if (value := getattr(self, name)) not in allowed:
                raise ValueError(f"Recipe: {name} must be one of {allowed}, got {value!r}")
        check_backend("Recipe", self.backend, Fp8Gemm.native_backends)
        if self.batch_invariant and self.backend == "cublaslt":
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
