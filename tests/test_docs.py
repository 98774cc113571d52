import re
import runpy
import subprocess
import sys

import pytest
from examples import CODE_BLOCK_PATTERN
from support import TESTS, make_child_environment

ROOT = TESTS.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text())],
    ids=lambda page: page.stem,
)
@pytest.mark.slow
def test_documentation_examples_run(page):
    command = [sys.executable, TESTS / "examples.py", page]
    result = subprocess.run(command, env=make_child_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_settings_page_matches_generated_output():
    namespace = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert namespace["PAGE"].read_text() == namespace["render_page"](), "run `make docs`"


def test_every_relative_link_and_anchor_resolves():
    links = [
        (page, file, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert links
    for page, file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists(), (page.name, file)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            assert anchor in anchors, (page.name, file, anchor)
