import gc
import importlib.util
import os
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

from torchrand._arguments import warning
from torchrand._torch import compiler

pytest.register_assert_rewrite("helpers")
# What inductor writes around our operators compiles in half the time without its vector headers.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# With the default thresholds, the collector keeps walking over torch's millions of objects.
gc.set_threshold(50_000, 20, 100)

# A GPU machine may have only torch and pytest. The tests that compare with the CPU need no more.
_MISSING = [name for name in ("numpy", "scipy") if importlib.util.find_spec(name) is None]
collect_ignore = [
    str(path.relative_to(Path(__file__).parent))
    for path in Path(__file__).parent.glob("*/test_*.py")
    if any(re.search(rf"^(from|import) {name}", path.read_text(), re.M) for name in _MISSING)
]


def pytest_report_header():
    return [f"without {' and '.join(_MISSING)}, left out: {collect_ignore}"] if _MISSING else []


def pytest_addoption(parser):
    parser.addoption(
        "--compile-once", action="store_true", help="run one case of each test marked `compiles`"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--compile-once"):
        cases = {x.function if x.get_closest_marker("compiles") else x: x for x in items[::-1]}
        kept = set(cases.values())
        items[:] = [item for item in items if item in kept]
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip, where pytest would give one for each place."""
    skipped = terminalreporter.stats.get("skipped", [])
    for reason, count in Counter(report.longrepr[2] for report in skipped).most_common():
        terminalreporter.line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    warning.warned.clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Where a test draws. What it compares with is drawn on the CPU."""
    return request.param


@pytest.fixture
def as_for_a_gpu(monkeypatch):
    """Has the CPU taken for a GPU, so that what is compiled for one can be run."""
    monkeypatch.setattr(compiler, "GPU", "cpu")
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):  # which cannot see that change
        yield
