"""What a run of `autocast` met, and the warnings that follow from it."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jaxbf16._autocast.rules import Options


class Kind(enum.Enum):
    FP8 = enum.auto()  # A product ran in FP8.
    NOT_FP8 = enum.auto()  # One did not, for the reason in the text.
    RULE = enum.auto()  # A weight matched the pattern in the text.
    WARNING = enum.auto()


class Finding(NamedTuple):
    kind: Kind
    text: str = ""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Findings:
    """All that a run met. It is a static result of `jit`, so a hit in its cache gives it again."""

    found: frozenset[Finding]

    def texts(self, kind: Kind) -> list[str]:
        return sorted(finding.text for finding in self.found if finding.kind is kind)

    def warnings(self, options: Options) -> Iterator[str]:
        yield from self.texts(Kind.WARNING)
        for rule in options.rules:
            if rule.pattern.pattern not in self.texts(Kind.RULE):
                yield (
                    f"the rule {rule.pattern.pattern!r} decides no product: it is found in no "
                    "weight's path, or an earlier rule is. jaxbf16.explain lists the paths."
                )
        if options.fp8 and not self.texts(Kind.FP8):
            reasons = "; ".join(self.texts(Kind.NOT_FP8)) or "fn has no product"
            yield (
                f"the fp8 recipe reaches no product ({reasons}). Pass the weights in fn's first "
                "argument, and see jaxbf16.explain for each product. With rules= or skip=, you "
                "choose the weights yourself."
            )
