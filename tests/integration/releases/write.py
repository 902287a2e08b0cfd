"""Records what the installed jaxbf16 promises and stores: `python write.py FOLDER`.

Run it once for each release, with that release installed, into a folder named after its commit.
"""

import functools
import inspect
import json
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxbf16

TILE = (128, 128)
RECIPE = {"gradient_dtype": "float8_e5m2", "power_of_two": False, "dgrad": "bf16", "wgrad": "tile"}


def parameters_of(fn):
    """The name, kind and default of each parameter."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else describe(p.default)]
        for p in inspect.signature(fn).parameters.values()
    ]


def describe(default):
    """A recipe may gain fields, and its own signature pins the defaults of those that it has."""
    return "Recipe()" if default == jaxbf16.Recipe() else repr(default)


def interface():
    public = {name: getattr(jaxbf16, name) for name in jaxbf16.__all__}
    return {
        name: {
            "parameters": parameters_of(x) if inspect.isfunction(x) or inspect.isclass(x) else None,
            "attributes": [a for a in dir(x) if inspect.isclass(x) and not a.startswith("_")],
        }
        for name, x in public.items()
    }


def weight():
    """Has partial blocks, and a different scale in each block."""
    rows, columns = np.ogrid[:130, :136]
    return ((rows * 7 + columns * 13) % 31 - 15).astype(np.float32) * np.exp2(
        rows // 128 * 2 + columns // 128, dtype=np.float32
    )


def optimizer():
    return jaxbf16.with_master_weights(
        optax.chain(jaxbf16.clip_by_global_norm(1.0), optax.adamw(1e-3))
    )


def step(params, state):
    gradients = jax.tree.map(lambda p: p - 3, params)
    updates, state = optimizer().update(gradients, state, params)
    return optax.apply_updates(params, updates), state


def by_path(tree):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def write(folder):
    folder.mkdir()
    (folder / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")

    quantized = jaxbf16.quantize(weight(), TILE)
    tensors = {"layer.weight": quantized, "norm.weight": jnp.arange(5, dtype=jnp.bfloat16)}
    jaxbf16.save_checkpoint(folder / "checkpoint", tensors, config={"model_type": "llama"})

    params = {"w": jnp.linspace(-1, 1, 6, dtype=jnp.bfloat16), "scale": jnp.ones(2)}
    params, state = step(*step(params, optimizer().init(params)))
    # Orbax and Flax store a state's leaves by their paths, and pickle stores its classes too.
    np.savez(folder / "state.npz", **by_path(state))
    np.savez(folder / "next_state.npz", **by_path(step(params, state)[1]))

    recipe = jaxbf16.Recipe(**RECIPE)
    objects = {
        "params": params,
        "state": state,
        "recipe": recipe,
        "quantized": quantized,
        "prequantized": jaxbf16.prequantize(weight()[:, :8], recipe=recipe),
        "capabilities": jaxbf16.capabilities(jax.devices("cpu")[0]),
        "hook": functools.partial(jaxbf16.matmul, recipe=recipe),
        "functions": {name: x for name, x in vars(jaxbf16).items() if inspect.isfunction(x)},
    }
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
