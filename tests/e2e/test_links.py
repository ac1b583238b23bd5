"""The manual's relative links lead to files and headings that exist, and its index leads to every page."""

import re

import pytest

from support import REPOSITORY

INDEX = REPOSITORY / "docs/README.md"
PAGES = [REPOSITORY / "README.md", REPOSITORY / "examples/README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_resolve(page):
    broken = [f"{path}#{at}" for path, at in links(page) if not path.exists() or (at and at not in anchors(path))]
    assert broken == []


def test_the_index_has_every_page():
    listed = {path for path, _ in links(INDEX)}
    assert [page for page in PAGES if page not in listed | {INDEX, REPOSITORY / "README.md"}] == []
