"""The logits of examples/generate.py's model, through its cache."""

import jax
import numpy as np
from inference.decoding import decode, prefill
from inference.layers import to_logits
from reference import f64

_prefill, _decode = jax.jit(prefill, static_argnums=(0, 4)), jax.jit(decode, static_argnums=0)


def logits_of_steps(model, params, tokens, lengths, steps):
    """For each row of `tokens`: those of its first `lengths` at once, then of `steps` more."""
    lengths, rows = np.int32(lengths), range(len(tokens))
    with jax.default_matmul_precision("highest"):
        prompts = tokens[:, : lengths.max()]
        hidden, cache = _prefill(model, params, prompts, lengths, tokens.shape[1])
        at_once, later = f64(to_logits(model, params, hidden)), []
        for step in range(steps):
            hidden, cache = _decode(model, params, tokens[rows, lengths + step], cache)
            later.append(f64(to_logits(model, params, hidden)))
    return [np.vstack([at_once[i, : lengths[i]], *(x[i] for x in later)]) for i in rows]
