"""Reads traced, lowered and compiled programs."""

import math
import re

import jax
from jax.extend.core import subjaxprs


def equations(jaxpr):
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def lowered_for_cuda(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def custom_calls(text, op):
    """Those whose target starts with `op`."""
    return [line for line in text.splitlines() if f"custom_call @jaxbf16_{op}" in line]


def compiled_opcodes(fn, *args, least_size=0):
    """Every opcode in the optimized program, in fusions too, whose result has so many elements."""
    text = jax.jit(fn).lower(*args).compile().as_text()

    def size(result):
        shapes = re.findall(r"\[([\d,]+)\]", result)
        return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=1)

    found = re.findall(r"= (\(.*?\)|\S+) ([\w-]+)\(", text)
    return [opcode for result, opcode in found if size(result) >= least_size]


def with_custom_vjp(fn):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda *args: jax.vjp(fn, *args), lambda pullback, dy: pullback(dy))
    return custom


def value_and_pullback(fn):
    def both(x, w, dy):
        y, pullback = jax.vjp(fn, x, w)
        return y, *pullback(dy)

    return both
