"""The documented examples produce the documented output, and relative links resolve."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page):
    """Return the (language, code) pair of each fenced block in `page`."""
    return re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize("page", ["docs/by-hand.md", "docs/quickstart.md"])
def test_shell_examples_print_documented_output(tmp_path, page):
    for name in "data", "jobs", "drivers":
        (tmp_path / name).symlink_to(ROOT / name)
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    checked_line_count = 0
    for language, code in read_code_blocks(page):
        if language == "sh":
            stdout = subprocess.check_output(["sh", "-ec", code], cwd=tmp_path, env=env, text=True)
            continue
        for expected_line in code.splitlines():
            assert expected_line in stdout
            checked_line_count += 1
    assert checked_line_count >= 4


def test_python_example_finds_three_clusters(monkeypatch):
    monkeypatch.chdir(ROOT)
    namespace = {}
    exec(read_code_blocks("docs/python.md")[0][1], namespace)
    assert namespace["centers"].shape == (3, 13)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
