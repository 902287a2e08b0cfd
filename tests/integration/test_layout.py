"""Imports between the package's folders point down only."""

import re
from pathlib import Path

import pytest

import jaxbf16

# From the bottom up, as in docs/internals/architecture.md.
LEVELS = [
    "_runtime",
    "_core",
    "_sharding",
    "_ops",
    "_layers",
    "_distributed",
    "_tracing",
    "_autocast",
    "_monitor",
    "_optim",
    "_checkpoint",
]


@pytest.mark.parametrize("folder", LEVELS)
def test_a_folder_imports_only_those_below_it(folder):
    sources = [path.read_text() for path in Path(jaxbf16.__file__).with_name(folder).rglob("*.py")]
    imported = set(re.findall(r"^from jaxbf16\.(\w+)", "\n".join(sources), re.MULTILINE))
    assert sources
    assert imported <= set(LEVELS[: LEVELS.index(folder) + 1])
