import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import needs_nnx, nnx
from reference import BF16, F16, F32

from jaxbf16 import cast_params, prequantize, quantize

ONE, MATRIX = np.ones(2, F32), np.ones((128, 128), F32)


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
    layer = {"weight": ONE, "bias": ONE}
    assert kept_wide(cast_params({name: layer, "dense": layer})) == {
        f"{name}.{key}" for key in layer
    }


def test_other_names_are_cast():
    params = {
        "kiln": MATRIX,
        "normal": MATRIX,
        "scale": {"w": ONE},
        "upscale": MATRIX,
        "a": [{"scale": MATRIX}],
    }
    assert kept_wide(cast_params(params)) == {"a.0.scale"}


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        ("mlp.gate.e_score_correction_bias", (256,)),
        ("layers.mlp.e_score_correction_bias", (128, 256)),
        ("mixer.A_log", (5120, 16)),
        ("mixer.dt_bias", (128, 128)),
        ("mixer.D", (5120,)),
        ("ffn.gate.bias", (256,)),
        ("moe.router.kernel", (1024, 128)),
        ("rope.freqs_cis", (4096, 64)),
        ("attention.slopes", (1, 32, 1, 1)),
        ("thresholds", (61, 256)),
        ("ssm.A", (64, 64)),
        ("ssm.Lambda_im", (64, 256)),
        ("lru.theta_log", (64, 256)),
    ],
)
def test_vectors_and_tables_whose_precision_matters_are_spared(path, shape):
    *modules, name = path.split(".")
    params = {name: np.full(shape, 7.01, F32), "weight": MATRIX}
    for module in reversed(modules):
        params = {module: params}
    assert path in kept_wide(cast_params(params | {"up": MATRIX}))
    assert "up" not in kept_wide(cast_params(params | {"up": MATRIX}))


def test_a_gate_is_a_router_unless_an_up_is_beside_it():
    layer = {"weight": MATRIX}
    params = {"mlp": {"gate": layer}, "ffn": {"gate": layer, "up": layer}}
    assert kept_wide(cast_params(params)) == {"mlp.gate.weight"}


def test_small_square_matrices_and_filters_are_weights_under_any_name():
    assert not kept_wide(cast_params({"U": MATRIX[:8, :8], "taps": np.ones((8, 1, 1, 3), F32)}))


def test_a_layers_bias_is_cast_with_its_weight():
    small = np.ones((2, 2), F32)
    layers = [(small, ONE), {"q": small, "q_bias": ONE, "b_q": ONE}, {"w1": small, "b1": ONE}]
    assert not kept_wide(cast_params(layers))
    assert kept_wide(cast_params([small, ONE, ONE])) == {"1", "2"}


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
