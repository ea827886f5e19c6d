import re
from pathlib import Path

import pytest

from reference.pages import pages

ROOT = Path(__file__).parents[2]
DOCS = sorted(
    page for folder in (".", "docs", "benchmarks") for page in (ROOT / folder).glob("*.md")
)


def test_the_reference_is_what_the_code_says():
    for path, text in pages().items():
        assert path.read_text().split() == text.split(), "run `make reference`"


def prose(path):
    return re.sub(r"(?ms)^```.*?^```", "", path.read_text())


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", DOCS, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
