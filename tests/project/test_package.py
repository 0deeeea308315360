"""The package's shape: its layers, its docstrings, and the tables that must cover its exports."""

import ast
import doctest
import graphlib
import importlib.util
import inspect
import re
import typing

import pytest
import torch
from distribution_table import FILLS
from helpers import ROOT
from table import EVERYTHING

import torchrand as tr

# Each imports only from itself and from those before it, as docs/development/architecture.md says.
LAYERS = [
    "_version",
    "_types",
    "_settings",
    "_torch",
    "_kernels",
    "_arguments",
    "_record",
    "_operators",
    "_sources",
    "_elementwise",
    "_functions",
    "_attention",
    "_updates",
    "_brownian",
    "_compiled",
    "optim",
    "nn",
    "init",
    "_convert",
    "_per_sample",
    "data",
    "integrations",
    "_pickled_names",
    "__init__",
    "_known_answers",
    "__main__",
]


def imports():
    """For each module of the package, those of the package that it imports, anywhere in it."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in (ROOT / "torchrand").rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        names = []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
                wanted = [f"{base}.{alias.name}" for alias in node.names]
                wanted = [f"{n}.__init__" if f"{n}.__init__" in paths else n for n in wanted]
                names += [n if n in paths or n.endswith("._entry") else base for n in wanted]
        found = [n if n != "torchrand" else "torchrand.__init__" for n in names]
        graph[module] = {name for name in found if name.startswith("torchrand.")}
    return graph


def test_imports_run_one_way():
    graph = imports()
    assert sum(map(len, graph.values())) > 100
    for module, imported in graph.items():
        own = LAYERS.index(module.split(".")[1])
        assert [name for name in imported if LAYERS.index(name.split(".")[1]) > own] == [], module
    graphlib.TopologicalSorter(graph).prepare()  # which raises if there is a cycle


def public():
    for module in (tr, tr.nn, tr.init, tr.data, tr.optim):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                yield pytest.param(value, id=f"{module.__name__}.{name}")


METHODS = [f for name, f in vars(tr.Generator).items() if name[0] != "_" and callable(f)]


@pytest.mark.parametrize("function", [*public()])
def test_a_docstring_gives_the_arguments_and_the_result(function):
    text = inspect.getdoc(function)
    arguments = text.partition("Args:\n")[2].partition("\n\n")[0]
    described = re.findall(r"^    \**(\w+):", arguments, re.M)
    assert sorted(described) == sorted(inspect.signature(function).parameters)
    assert inspect.isclass(function) or "\nReturns:\n" in text
    assert not re.search(r"^ *{\w+}$", text, re.M)


def test_only_a_function_that_passes_its_arguments_on_takes_any_type():
    functions = [f for name in tr.__all__ if inspect.isfunction(f := getattr(tr, name))]
    untyped = {f.__name__ for f in functions if typing.Any in typing.get_type_hints(f).values()}
    assert untyped == {"checkpoint"}


@pytest.mark.parametrize("function", [*public(), *METHODS])
def test_a_docstring_has_an_example_that_is_right(function):
    names, report = {"torch": torch, "tr": tr}, []
    examples = doctest.DocTestParser().get_doctest(function.__doc__, names, "example", None, 0)
    failed, attempted = doctest.DocTestRunner(None, False, doctest.ELLIPSIS).run(
        examples, out=report.append
    )
    assert attempted > 0 and failed == 0, "".join(report)


def test_the_table_has_every_distribution():
    with_twins = {name for name in tr.__all__ if f"{name}_" in tr.__all__}
    assert with_twins == {fill.name for fill in FILLS} | {
        "bits"
    }  # the raw stream is tested as such


def test_the_tables_have_every_function_that_draws():
    draws = {
        name
        for name in tr.__all__
        if callable(value := getattr(tr, name)) and "window" in inspect.signature(value).parameters
    }
    listed = {name.partition("-")[0] for name in EVERYTHING}
    twins = {f"{name}_" for name in listed}  # which the tests reach through Fill.over
    # These differ from a listed function only in their defaults or their mask's shape.
    variants = {"randn", "rand_like", "randint_like", "dropout2d", "dropout3d"}
    assert draws - listed - twins == variants | {"feature_alpha_dropout"}
