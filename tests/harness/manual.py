"""The manual's pages, and the examples in them."""

import re

from markdown_it import MarkdownIt

from tests.harness import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    blocks = MarkdownIt("gfm-like", {"linkify": False}).parse(page.read_text("utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def examples(page, language):
    return [each.content for each in tokens(page) if each.type == "fence" and each.info == language]


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    headings = (found[n + 1].content for n, each in enumerate(found) if each.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [
        target for each in tokens(page) if (target := each.attrGet("href") or each.attrGet("src"))
    ]
