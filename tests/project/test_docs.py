"""The docs' code runs, their links lead somewhere, and the reference has every public name."""

import ast
import inspect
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
    for path in re.findall(
        r"`((?:build_support|csrc|tests|tools|torchrand|examples|benchmarks)/[\w./]*)`", text
    ):
        assert (ROOT / path).exists(), path


REFERENCE = (ROOT / "docs/reference.md").read_text()


def named_in(heading):
    """The names that start a piece of code in this section of the reference."""
    section = REFERENCE.partition(f"### {heading}\n")[2].partition("\n#")[0]
    return set(re.findall(r"`(?:tr\.nn\.)?(\w+)[`(]", section))


def test_the_reference_has_every_public_name_and_no_other():
    named = set(re.findall(r"\btr\.(\w+)[`(.]", REFERENCE))
    twins = {f"{name}_" for name in named}  # which one paragraph describes together
    assert set(tr.__all__) - named - twins == set() and named <= set(tr.__all__)
    assert set(tr.nn.__all__) <= named_in("Modules")
    assert set(tr.init.__all__) <= named_in("Initialisers")


def test_the_references_signatures_are_the_functions():
    signatures = re.findall(r"`(?:with )?tr\.(\w+)\(([^`]*?=[^`]*?)\)(?: as \w+)?`", REFERENCE)
    assert len(signatures) > 40
    for name, arguments in signatures:
        parameters = inspect.signature(getattr(tr, name)).parameters
        for argument, default in re.findall(r"(\w+)=(-?\d[\d.e-]*|True|False|None)", arguments):
            if (name, argument) == ("bernoulli", "input"):  # whose None allows for its other name
                assert parameters[argument].default is None
            elif argument in parameters:
                assert parameters[argument].default == ast.literal_eval(default), (name, argument)
            else:
                assert any(each.kind is each.VAR_KEYWORD for each in parameters.values()), name
