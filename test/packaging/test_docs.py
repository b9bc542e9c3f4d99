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
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_reference_has_every_call():
    reference = "".join((ROOT / "docs" / page).read_text() for page in ["api.md", "sharding.md"])
    words = set(re.findall(r"\w+", reference))
    names = [*dist_c10d.__all__, *vars(dist_c10d.functional)]
    calls = {
        name
        for name in names
        if re.fullmatch(r"[a-z]\w+", name)
        and callable(getattr(dist_c10d, name, None) or getattr(dist_c10d.functional, name))
    }
    assert calls - words == {"functional_call"}  # which functional.py imports
