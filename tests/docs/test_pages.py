"""What `mkdocs build --strict` cannot see: missing names, and links from outside docs/."""

import re
from urllib.parse import urlsplit

import pytest
from manual import PAGES, PROJECT
from markdown_it import MarkdownIt

import jaxbf16

parse = MarkdownIt("commonmark").enable("table").parse


def documented_names(markdown):
    return re.findall(r"^::: (jaxbf16\.\w+)$", markdown, re.MULTILINE)


def links(markdown):
    for token in parse(markdown):
        for child in token.children or []:
            if target := child.attrGet("href") or child.attrGet("src"):
                yield urlsplit(target)


def anchors(markdown):
    tokens = parse(markdown)
    headings = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return [*slugs, *documented_names(markdown)]


def test_the_reference_has_every_public_name_once():
    reference = "\n".join(text for page, text in PAGES.items() if "/reference/" in page)
    public = [f"jaxbf16.{name}" for name in jaxbf16.__all__ if name != "__version__"]
    assert sorted(documented_names(reference)) == sorted(public)


@pytest.mark.parametrize("page", [page for page in PAGES if not page.startswith("docs/")])
def test_links_lead_somewhere(page):
    for link in links(PAGES[page]):
        if not link.scheme:
            target = link.path or page
            assert (PROJECT / target).exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(PAGES[target]), link.geturl()
