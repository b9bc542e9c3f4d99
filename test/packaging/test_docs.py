import inspect
import re

import pytest
from doc_examples import ROOT, run_examples

import dist_c10d

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.deadline(400)
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_print_what_the_page_shows(page, tmp_path):
    assert run_examples(page, tmp_path) > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def public_functions(module):
    return {
        name
        for name, value in vars(module).items()
        if inspect.isfunction(value) and not name.startswith("_")
    }


def in_code_spans(text):
    """The names with which `code` begins, as in `all_reduce(tensor, op)` or `dist.shard`."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return {re.match(r"(?:dist\.)?(\w*)", span)[1] for span in re.findall(r"`([^`]+)`", prose)}


def test_the_reference_has_every_call():
    # The classes have methods of the same names.
    api = (ROOT / "docs/api.md").read_text().partition("## Classes")[0]
    functional = re.search(r"^## Functional calls$.*?^## ", api, re.DOTALL | re.MULTILINE)[0]
    rest = api.replace(functional, "") + (ROOT / "docs/sharding.md").read_text()
    assert public_functions(dist_c10d) - in_code_spans(rest) == set()

    rows = set(re.findall(r"^\| `(\w+)\(", functional, re.MULTILINE))
    assert rows == set(dist_c10d.functional.__all__)
