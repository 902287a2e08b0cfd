"""The project's Markdown pages, and their Python blocks."""

import re
import textwrap
from pathlib import Path

PROJECT = Path(__file__).parents[2]

PAGES = {
    path.relative_to(PROJECT).as_posix(): path.read_text(encoding="utf-8")
    for pattern in ("README.md", "CONTRIBUTING.md", "docs/**/*.md")
    for path in sorted(PROJECT.glob(pattern))
}

# A Markdown parser would miss a fence that is indented under a docstring's "Examples:".
PYTHON_FENCE = re.compile(r"^ *(`{3,}|~{3,}) *py[^\n]*\n(.*?)^ *\1", re.M | re.S | re.I)


def python_blocks(markdown):
    """The code of each, after the number of lines that precede it."""
    return [
        (markdown.count("\n", 0, fence.start(2)), textwrap.dedent(fence[2]))
        for fence in PYTHON_FENCE.finditer(markdown)
    ]
