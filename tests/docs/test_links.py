"""Every relative link in the docs leads to a file, and to a heading if it names one."""

from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.markdown import PROJECT, anchors, links

DOCS = sorted((PROJECT / "docs").rglob("*.md"))
PAGES = [*(PROJECT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")), *DOCS]


def broken_links(page):
    broken = []
    for link in links(page.read_text(encoding="utf-8")):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (
            url.fragment and unquote(url.fragment) not in anchors(target.read_text("utf-8"))
        ):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_work(page):
    assert broken_links(page) == []


def test_the_readme_lists_every_page():
    listed = {PROJECT / link for link in links((PROJECT / "README.md").read_text("utf-8"))}
    assert {page for page in DOCS if page.parent.name != "data"} - listed == set()


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "b.md").write_text("# B\n## `POST /v1/x`\n## B\n```sh\n# Comment\n```\n")
    page = tmp_path / "a.md"
    page.write_text(
        "# A\n[1](b.md#post-v1x) [2](#a) [`3`](b.md#b-1) [4](https://example.com/x) `[5](code)`\n"
        "[6](c.md) ![7](c.png) [8](b.md#comment) [9](#b)\n"
    )
    assert broken_links(page) == ["c.md", "c.png", "b.md#comment", "#b"]
