"""The example, and the Python of the manual. The blocks of a page are one program."""

import re
import subprocess
import sys

import pytest
from conftest import DEADLINE, ROOT, run


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))


PAGES = [page for page in sorted(ROOT.glob("docs/**/*.md")) if blocks(page, "python")]


def test_the_pages_are_found():
    assert {"kv-cache.md", "python.md"} <= {page.name for page in PAGES}


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_a_page_prints_what_it_says(page):
    program = blocks(page, "python")
    promised = re.findall(r"^\s*print\(.*\)  # (.*)$", program, re.M)
    output = run(program, prelude="").splitlines()
    assert [line for line in output if line in promised] == promised


def test_the_example():
    example = ROOT / "python/examples/kv_cache.py"
    assert len(example.read_text().splitlines()) < 40
    output = subprocess.check_output([sys.executable, example], text=True, timeout=DEADLINE)
    assert output == "request 1 has arrived: [1.0, 2.0, 3.0]\n"
