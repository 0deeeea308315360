"""The docs' code runs, their links lead somewhere, and the reference has every public name."""

import re

import pytest
from helpers import ROOT

import torchrand as tr

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/**/*.md")),
]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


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
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text):
        other = (page.parent / target if target else page).read_text().lower()
        headings = [re.sub(r"[^\w -]", "", x) for x in re.findall(r"^#+ (.*)", other, re.M)]
        assert anchor in [x.replace(" ", "-") for x in headings], (target, anchor)
    for path in re.findall(
        r"`((?:build_support|csrc|tests|tools|torchrand|examples|benchmarks)/[\w./]*)`", text
    ):
        assert (ROOT / path).exists(), path


def test_the_reference_has_every_public_name_once():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = re.findall(r"^\.\. auto\w+:: (torchrand\.(?!integrations)[\w.]+)", pages, re.M)
    modules = tr, tr.nn, tr.init, tr.data, tr.optim
    public = [f"{m.__name__}.{n}" for m in modules for n in m.__all__ if callable(getattr(m, n))]
    assert sorted(listed) == sorted(public)
