"""Static checks of the docs. e2e/test_docs.py runs their examples."""

import re

import pytest

from support.doc_examples import PAGE_PATHS, TESTED_PAGES, read_code_blocks

RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")


def read_anchors(path):
    """Return the anchors that GitHub generates for the headings of the Markdown file `path`."""
    headings = re.findall("^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def has_examples(page):
    return any(block.language != "text" for block in read_code_blocks(page))


def test_pages_with_examples_are_all_tested():
    untested_pages = {page for page in PAGE_PATHS if has_examples(page)} - set(TESTED_PAGES)
    # The README's commands are those of the Makefile and of e2e/tracelens/test_init.py.
    assert untested_pages == {"README"}


@pytest.mark.parametrize("page", sorted(PAGE_PATHS))
def test_relative_links_resolve_to_file_and_heading(page):
    page_path = PAGE_PATHS[page]
    for target, anchor in RELATIVE_LINK_PATTERN.findall(page_path.read_text("utf-8")):
        target_path = page_path.parent / target if target else page_path
        assert target_path.exists(), f"{page_path.name}: {target}"
        if anchor:
            assert anchor in read_anchors(target_path), f"{page_path.name}: {target}#{anchor}"
