"""The docs' code runs, their links lead somewhere, and the reference has every public name."""

import re

import pytest
from helpers import ROOT

import torchrand as tr

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_code_runs(page):
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S):
        exec(compile(block, page.name, "exec"), names)


@each_page
def test_links_and_paths_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for path in re.findall(r"`((?:csrc|tests|tools|torchrand|examples|benchmarks)/[\w./]*)`", text):
        assert (ROOT / path).exists(), path


def test_the_reference_is_complete():
    text = (ROOT / "docs/reference.md").read_text()
    names = [name.removesuffix("_") for name in [*tr.__all__, *tr.nn.__all__, *tr.init.__all__]]
    assert [name for name in names if name not in text] == []
