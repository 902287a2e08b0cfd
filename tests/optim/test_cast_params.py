import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import needs_nnx, nnx
from reference import BF16, F16, F32

from jaxbf16 import cast_params, prequantize, quantize

ONE = np.ones(2, F32)


def kept_wide(tree):
    leaves = jax.tree.leaves_with_path(tree)
    paths = [path for path, leaf in leaves if getattr(leaf, "dtype", None) == F32]
    return {jax.tree_util.keystr(path, simple=True, separator=".") for path in paths}


@pytest.mark.parametrize(
    "name",
    [
        "norm",
        "ln",
        "ln_f",
        "ln1",
        "lnf",
        "gn",
        "rms_1",
        "bn2",
        "LayerNorm_0",
        "input_layernorm",
        "batch_stats",
        "norms",
    ],
)
def test_norm_layers_are_known_by_name(name):
    assert kept_wide(cast_params({name: {"bias": ONE}, "dense": {"bias": ONE}})) == {f"{name}.bias"}


def test_other_names_are_cast():
    params = {
        "kiln": ONE,
        "normal": ONE,
        "scale": {"w": ONE},
        "upscale": ONE,
        "a": [{"scale": ONE}],
    }
    assert kept_wide(cast_params(params)) == {"a.0.scale"}


def test_norm_layers_are_known_by_class():
    key = jax.random.key(0)
    equinox = cast_params([eqx.nn.Linear(2, 2, key=key), eqx.nn.LayerNorm(2), jax.nn.relu])
    assert kept_wide(equinox) == {"1.weight", "1.bias"}


@needs_nnx
def test_flax_norm_layers_are_known_by_class():
    rngs = nnx.Rngs(0)
    flax = cast_params(nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)))
    assert kept_wide(flax) == {f"layers.1.{n}.value" for n in ("scale", "bias", "mean", "var")}
    assert flax.layers[0].kernel.dtype == BF16


@pytest.mark.parametrize(
    "selector", [r"^a\.0\.w$", lambda path, leaf: path.endswith("w") and leaf.ndim == 1]
)
def test_keep_float32_replaces_the_default(selector):
    cast = cast_params({"a": [{"w": ONE}], "w": ONE[None], "ln": ONE}, F16, keep_float32=selector)
    assert (kept_wide(cast), cast["ln"].dtype) == ({"a.0.w"}, F16)


def test_everything_else_passes_through():
    w = jnp.ones((2, 2))
    others = [jnp.arange(2), jax.random.key(0), 0.5, "text", None, {}, quantize(w), prequantize(w)]
    for before, after in zip(others, cast_params(others), strict=True):
        assert after is before or after == before == {}
    assert cast_params(()) == ()
    assert cast_params(w).dtype == BF16


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dtype": jnp.int8}, TypeError, "dtype must be bfloat16 or float16 or float32, got int8"),
        ({"keep_float32": ["ln"]}, TypeError, "keep_float32 must be a regular expression or a"),
        ({"keep_float32": "(ln"}, ValueError, "keep_float32 is not a regular expression"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=f"cast_params: {message}"):
        cast_params({"w": ONE}, **arguments)
