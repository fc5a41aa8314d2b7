"""Links, line lengths and generated pages."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT, tokens
from tools import docs

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def links(page):
    spans = (child for token in tokens(page) for child in token.children or ())
    return [span.attrs["href"] for span in spans if span.type == "link_open"]


def anchors(page):
    found = tokens(page)
    titles = (found[n + 1].content for n, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    for link in (link for link in links(page) if "://" not in link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_the_source_files_that_it_names_exist(page):
    named = re.findall(r"`(\w+/[\w/]*\.(?:py|sh|c))`", page.read_text())
    bases = (ROOT, ROOT / "src/torchdoctor")
    assert [name for name in named if not any((base / name).exists() for base in bases)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert set(PAGES[1:]) - listed == set()


@each_page
def test_prose_is_wrapped_at_100_columns(page):
    kinds = ("paragraph_open", "heading_open")
    spans = (range(*token.map) for token in tokens(page) if token.type in kinds)
    lines = page.read_text().split("\n")
    assert [number + 1 for span in spans for number in span if len(lines[number]) > 100] == []


def test_generated_pages_are_current():
    for path, text in docs.generated().items():
        assert path.read_text() == text, f"{path.name} is stale: run `make docs`"
