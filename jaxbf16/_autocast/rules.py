"""What `autocast` was asked for, and which of its `rules` decides a weight."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax.typing import DTypeLike

from jaxbf16._autocast.values import Leaf, Value
from jaxbf16._core.checks import check_dtype
from jaxbf16._core.dtypes import FLOATS, DType
from jaxbf16._core.leaves import as_pattern
from jaxbf16._layers.recipe import Recipe

Rules = Mapping[str, Recipe | DTypeLike] | Mapping[re.Pattern[str], Recipe | DTypeLike]


class Rule(NamedTuple):
    """One entry of `rules`. With a recipe, `dtype` is that of activations and results."""

    pattern: re.Pattern[str]
    dtype: DType
    recipe: Recipe | None

    @property
    def reads_layers(self) -> bool:
        return "\\[" in self.pattern.pattern

    def matches(self, path: str, layers: Sequence[int]) -> bool:
        # A rule such as `down$` must not stop matching because its layers are scanned.
        if not self.reads_layers and self.pattern.search(path):
            return True
        return bool(self.pattern.search(path + "".join(f"[{i}]" for i in layers)))


class Options(NamedTuple):
    """The arguments of `autocast`.

    Attributes:
        default_skips: Whether `skip` was left out, so that a weight's use and size decide too.
    """

    dtype: DType
    fp8: Recipe | None
    rules: tuple[Rule, ...]
    default_skips: bool

    @property
    def has_recipe(self) -> bool:
        return self.fp8 is not None or any(rule.recipe for rule in self.rules)

    def rules_for(self, leaf: Leaf) -> list[Rule | None]:
        """The rule of each parameter that `leaf` joins, if it has one."""
        return [self._first(path, [run.start for run in leaf.layers]) for path in leaf.paths]

    def runs(self, stacks: Sequence[Value], length: int) -> list[range]:
        """Divides a scan over `stacks` into runs of layers that the rules treat alike."""
        if not isinstance(length, int):  # An export's length can be symbolic.
            return [range(1)]
        if not self.rules:
            return [range(length)]

        def decisions(at: int) -> list[Rule | None]:
            return [
                self._first(
                    path, [*(run.start for run in leaf.in_scan(range(at, at + 1)).layers), *inner]
                )
                for stack in stacks
                if (leaf := stack.leaf) and stack.array.ndim > 2
                for path in leaf.paths
                for inner in self._inner_layers(stack.array.shape[1:-2])
            ]

        runs = [list(run) for _, run in itertools.groupby(range(length), decisions)]
        return [range(run[0], run[-1] + 1) for run in runs] or [range(0)]

    def _inner_layers(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """The indices that scans within this one could add to a path."""
        if not any(rule.pattern.pattern.count("\\[") > 1 for rule in self.rules):
            return [()]
        depths = range(len(shape) + 1)
        return [index for n in depths for index in itertools.product(*map(range, shape[:n]))]

    def _first(self, path: str, layers: Sequence[int]) -> Rule | None:
        return next((rule for rule in self.rules if rule.matches(path, layers)), None)


def check_rules(rules: Rules | None, dtype: DType) -> tuple[Rule, ...]:
    if rules is None:
        return ()
    if not isinstance(rules, Mapping):
        raise TypeError(
            "autocast: rules must be a dict from regular expressions to a Recipe or a dtype, got "
            f"{rules!r}"
        )

    def check(pattern: object, choice: Recipe | DTypeLike) -> Rule:
        compiled = as_pattern("autocast: a key of rules", pattern)
        if isinstance(choice, Recipe):
            return Rule(compiled, dtype, choice)
        what = f"autocast: the rule for {compiled.pattern!r}, unless it is a Recipe,"
        return Rule(compiled, check_dtype(what, choice, FLOATS), None)

    return tuple(itertools.starmap(check, rules.items()))
