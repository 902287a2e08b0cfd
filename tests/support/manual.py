"""The project's Markdown pages, parsed as GitHub parses them."""

from pathlib import Path

from markdown_it import MarkdownIt

PROJECT = Path(__file__).parents[2]

PAGES = {
    path.relative_to(PROJECT).as_posix(): path.read_text(encoding="utf-8")
    for pattern in ("README.md", "CONTRIBUTING.md", "docs/**/*.md")
    for path in sorted(PROJECT.glob(pattern))
}

parse = MarkdownIt("commonmark").enable("table").parse


def python_blocks(markdown):
    """The code of each, after the number of lines that precede it."""
    return [
        (token.map[0] + 1, token.content)
        for token in parse(markdown)
        if token.type == "fence" and token.info.strip().lower().startswith("py")
    ]
