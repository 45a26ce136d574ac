import re
from pathlib import Path

import pytest

from tests.kernels.support import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_performance_tables_are_those_of_the_recorded_results():
    assert run_python("-m", "scripts.performance", "--check") == ""


def test_the_api_reference_is_that_of_the_docstrings():
    assert run_python("-m", "scripts.api_reference", "--check") == ""


def test_the_api_reference_names_no_internal_module():
    signatures = "".join(re.findall(r"```\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL))
    assert signatures and not re.findall(
        r"perfkernels\.\S+|perftrack\.\S+|torch\.\w+\.\S+| at 0x", signatures
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
