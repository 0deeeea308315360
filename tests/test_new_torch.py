"""On a torch whose private names have changed, a feature fails in words, and the import works."""

import functools
import multiprocessing
import pkgutil
import re
import sys
import types
from pathlib import Path

import pytest
import torch

SOURCES = "".join(p.read_text() for p in Path(__file__).parents[1].glob("torchrand/_torch/*.py"))
PATHS = sorted(set(re.findall(r'"(torch[\w.]*:[\w.]+)"', SOURCES)))
CLEAR = "cannot work with torch"


def import_without(path):
    """Runs in a process that has imported only torch. It exits with 1 if the import fails."""
    module, _, attributes = path.partition(":")
    if module in sys.modules:
        *owners, name = attributes.split(".")
        owner = functools.reduce(getattr, owners, sys.modules[module])
        if name in getattr(owner, "__dict__", ()) and type(owner) is types.ModuleType:
            delattr(owner, name)
    resolve = pkgutil.resolve_name  # which also hides those that cannot be deleted
    pkgutil.resolve_name = lambda name: resolve("torch:gone" if name == path else name)
    import torchrand as tr

    try:
        assert tr.dropout(torch.ones(9), key=tr.key(0)).shape == (9,)
    except RuntimeError as error:
        assert CLEAR in str(error) and path.replace(":", ".") in str(error)
        sys.exit(2)


def test_no_missing_name_stops_the_import():
    from helpers import python

    result = python(__file__)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(PATHS) > 30 and int(result.stdout) <= 6  # the few that every draw needs


def test_a_missing_name_disables_its_feature():
    from torchrand._torch import lookup

    stand_in = lookup.find("flying", "torch._C:_wings")
    decorated = lookup.needs("flying", "torch:ones", "torch._C:_wings")(lambda: None)
    for function in (stand_in, decorated):
        with pytest.raises(RuntimeError, match=rf"flying {CLEAR} .* torch\._C\._wings is missing"):
            function()


def test_a_renamed_recomputation_is_noticed(monkeypatch):
    import torchrand as tr
    from torchrand._torch import checkpoints

    def renamed(code):
        inner = tuple(renamed(c) if isinstance(c, types.CodeType) else c for c in code.co_consts)
        return code.replace(co_consts=inner, co_name=code.co_name.replace("recompute_fn", "again"))

    for function in list(vars(torch.utils.checkpoint).values()):
        for cell in getattr(function, "__closure__", None) or ():  # behind an override's wrapper
            if "reentrant_generator" in getattr(cell.cell_contents, "__name__", ""):
                function = cell.cell_contents
        if isinstance(function, types.FunctionType):
            monkeypatch.setattr(function, "__code__", renamed(function.__code__))
    checkpoints._prove_recomputing.cache_clear()
    g, x = tr.Generator(0), torch.ones(9, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(
        lambda x: tr.dropout(x, generator=g) * x, x, use_reentrant=False
    )
    with pytest.raises(RuntimeError, match=f"{CLEAR}.*recomputation cannot be recognised"):
        y.sum().backward()


def test_a_scheduler_that_skips_our_ordering_is_noticed(monkeypatch):
    from torch._inductor import config
    from torch._inductor.scheduler import Scheduler

    import torchrand as tr

    torch.compile(lambda x: tr.dropout(x), backend="eager")(torch.ones(3))  # which patches it
    monkeypatch.setattr(Scheduler, "compute_last_usage", lambda self: None)
    with config.patch(force_disable_caches=True), pytest.raises(Exception, match=CLEAR):
        torch.compile(lambda x: tr.dropout(tr.dropout(x)), fullgraph=True)(torch.ones(3))


def test_an_unknown_kind_of_shard_is_refused():
    from torch.distributed.tensor import Shard

    from torchrand._torch import private

    assert private.sharding_split(Shard(0)) == 1
    with pytest.raises(RuntimeError, match=f"{CLEAR}.*split_factor"):
        private.sharding_split(types.SimpleNamespace(is_replicate=lambda: False, pieces=2))


def test_a_function_that_no_longer_asks_is_noticed():
    from torchrand._torch.redirects import redirect

    with pytest.raises(RuntimeError, match=f"{CLEAR}.*does not use _Dirichlet"):
        redirect("serving", torch.nn.functional.relu, "_Dirichlet", lambda stock: stock)


def test_a_failed_enable_leaves_torch_as_it_was(monkeypatch):
    import torchrand as tr

    stock, tag = torch.rand(3, generator=torch.manual_seed(0)), torch.compiler.config.cache_key_tag
    monkeypatch.delattr(torch._C, "_dispatch_has_computed_kernel_for_dispatch_key")
    with pytest.raises(RuntimeError, match=f"torchrand.enable {CLEAR}"):
        tr.enable()
    assert not tr.is_enabled() and torch.compiler.config.cache_key_tag == tag
    assert torch.equal(torch.rand(3, generator=torch.manual_seed(0)), stock)


if __name__ == "__main__":
    codes = {}
    for each in PATHS:
        child = multiprocessing.get_context("fork").Process(target=import_without, args=(each,))
        child.start(), child.join()
        codes[each] = child.exitcode
    print(list(codes.values()).count(2))
    sys.exit(", ".join(path for path, code in codes.items() if code not in (0, 2)) or 0)
