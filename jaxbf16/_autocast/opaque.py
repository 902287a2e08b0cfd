"""Operations whose products `autocast` does not rewrite: our layers, kernels, and the unknown."""

from collections.abc import Sequence

from jaxbf16._autocast import fp8, notes
from jaxbf16._autocast.decisions import note_on, why_left_alone
from jaxbf16._autocast.findings import Finding, Kind
from jaxbf16._autocast.rules import Options
from jaxbf16._autocast.values import Leaf, Value, as_declared
from jaxbf16._core.dtypes import F32
from jaxbf16._core.quantized import BLOCK
from jaxbf16._runtime.compat import Eqn
from jaxbf16._tracing import primitives, rebinding


def our_layer(
    eqn: Eqn, values: Sequence[Value], options: Options, found: set[Finding]
) -> list[Value]:
    """Runs one of our layers with its own recipe, and hands it a quantized parameter in FP8."""
    layer, structure = eqn.params["layer"], eqn.params["structure"]
    operands = list(structure.unflatten(as_declared(values, eqn.invars)))
    known = structure.unflatten(values)
    weights = {i: known[i] for i in layer.weight_positions if isinstance(known[i], Value)}
    leaves = [weight.leaf for weight in weights.values() if weight.leaf]
    for i, weight in weights.items():
        operands[i] = fp8.stored_form(weight) or operands[i]

    recipe, remark = (layer.recipe, "") if layer.in_fp8 else (None, f"{layer.name} has no recipe")
    found.add(Finding(Kind.FP8) if recipe else Finding(Kind.NOT_FP8, remark))
    for leaf in leaves:
        for rule in filter(None, options.rules_for(leaf)):
            found.add(Finding(Kind.RULE, rule.pattern.pattern))
            if rule.recipe != recipe:
                text = (
                    f"the rule {rule.pattern.pattern!r} does not change {leaf.path}, which the "
                    f"model gives to jaxbf16.{layer.name}. Change that call, or write it as x @ w."
                )
                found.add(Finding(Kind.WARNING, text))
    own = (weights[i].leaf if i in weights else None for i in layer.weight_positions)
    with notes.in_scopes(note_on(leaf, options)._replace(remark=remark) for leaf in own):
        return list(map(Value, layer(*operands)))


def is_out_of_reach(eqn: Eqn) -> bool:
    """Whether a primitive that the interpreter has no rule for may hold a product."""
    return eqn.primitive.name in primitives.KERNELS or bool(_products_in(eqn))


def out_of_reach(
    eqn: Eqn, values: Sequence[Value], options: Options, found: set[Finding]
) -> list[Value]:
    """Runs `eqn` as it is written, and warns if a product in it could have been narrower."""
    name, products = eqn.primitive.name, _products_in(eqn)
    leaves = [
        value.unrepeated
        for value, atom in zip(values, eqn.invars, strict=True)
        if value.unrepeated and value.is_float and _is_large_matrix(atom.aval.shape)
    ]
    note = note_on(Leaf.joined(leaves) if leaves else None, options)
    # Nothing shows what a foreign function does with a weight.
    may_multiply = bool(products) or name == "ffi_call"
    rules = [rule for leaf in leaves for rule in options.rules_for(leaf) if rule]
    wants_fp8 = options.fp8 and not all(leaf.skipped for leaf in leaves)
    is_wide = any(atom.aval.dtype == F32 for product in products for atom in product.invars[:2])
    if is_wide or (may_multiply and (wants_fp8 or rules)):
        found.update(Finding(Kind.RULE, rule.pattern.pattern) for rule in rules)
        subject = f"a product with {note.path}" if note.path else "a product"
        text = (
            f"{subject} is inside {name}, where it cannot be reached, so it runs as it is written. "
            "Write it with jnp.matmul or lax.ragged_dot, or cast its operands yourself."
        )
        found.add(Finding(Kind.WARNING, text))
    arrays = as_declared(values, eqn.invars)
    if not (products or (may_multiply and leaves)):
        return list(map(Value, rebinding.bind(eqn, arrays)))
    remark = f"it is inside {name}, out of reach"
    found.add(Finding(Kind.NOT_FP8, remark))
    with note._replace(remark=remark).scope():
        return list(map(Value, rebinding.bind(eqn, arrays)))


def _is_large_matrix(shape: Sequence[int]) -> bool:
    return sum(isinstance(size, int) and size >= BLOCK for size in shape) > 1


def _products_in(eqn: Eqn) -> list[Eqn]:
    return [
        inner
        for inner in primitives.equations_in(eqn)
        if inner.primitive.name in primitives.PRODUCTS and not why_left_alone(inner)
    ]
