"""Axes that each device flattens for itself, because flattening them before would gather them.

A weight `[2, K, H]` that is sharded along H cannot be reshaped to `[K, 2 * H]` in place. So its
first axis travels as a batch axis, of size 1 in the arrays that lack it, and is folded into H once
the op has its shards. H holds whole blocks, so the blocks are those of the flattened weight.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxbf16._sharding.plan import Labels

# For each of the axes just before the labelled ones, the label that it is folded into, if any.
Folds = tuple[str | None, ...]


def fold(x: jax.Array, labels: Labels, folds: Folds) -> jax.Array:
    """Leaves an axis of size 1 in the place of each that it folds."""
    groups = _groups(x.ndim, labels, folds)
    shape = [math.prod(x.shape[i] for i in group) for group in groups]
    return x.transpose(*itertools.chain(*groups)).reshape(shape)


def unfold(x: jax.Array, shape: Sequence[int], labels: Labels, folds: Folds) -> jax.Array:
    order = list(itertools.chain(*_groups(x.ndim, labels, folds)))
    return x.reshape([shape[i] for i in order]).transpose(np.argsort(order).tolist())


def _groups(ndim: int, labels: Labels, folds: Folds) -> list[list[int]]:
    """The axes that make up each axis of the folded array."""
    groups, first_labelled = [[i] for i in range(ndim)], ndim - len(labels)
    for axis, label in enumerate(folds, first_labelled - len(folds)):
        if label and label in labels:
            groups[first_labelled + labels.index(label)].insert(-1, groups[axis].pop())
    return groups
