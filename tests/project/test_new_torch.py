"""On a torch whose private names have changed, a feature fails in words, and the import works."""

import functools
import gc
import multiprocessing
import pkgutil
import re
import sys
import types
from pathlib import Path

import pytest
import torch

SOURCES = "".join(p.read_text() for p in Path(__file__).parents[2].glob("torchrand/_torch/*.py"))
PATHS = sorted(set(re.findall(r'"(torch[\w.]*:[\w.]+)"', SOURCES)))
CLEAR = "cannot work with torch"


def features(tr):
    """A call of each feature that eager code has."""
    x, F = torch.ones(9, 9, requires_grad=True), torch.nn.functional

    def converted():
        tr.enable(drop_in=False)
        F.dropout(torch.ones(2000)), F.gumbel_softmax(x), torch.rand(3, generator=torch.Generator())
        tr.disable()

    def inside(context):
        with context:
            F.dropout(x)

    return [
        lambda: tr.normal_(x * 1).sum().backward(),
        lambda: tr.gamma(x).sum().backward(),
        lambda: tr.shuffle(x, generator=tr.Generator(0)).sum().backward(),
        lambda: tr.gumbel_softmax(x.repeat(500, 1)).sum().backward(),
        lambda: tr.scaled_dot_product_attention(x, x, x, dropout_p=0.5).sum().backward(),
        lambda: torch.func.vmap(torch.func.grad(lambda x: tr.dropout(x).sum()), 0, 0, "same")(x),
        lambda: tr.checkpoint(tr.nn.Dropout(generator=tr.Generator(0)), x).sum().backward(),
        lambda: inside(tr.override()),
        lambda: inside(tr.per_sample(tr.key(0), range(9))),
        lambda: inside(tr.stock()),
        lambda: inside(tr.record()),
        converted,
    ]


def import_without(path):
    """Runs in a process that has not imported torchrand. It exits with 1 for any unclear error."""
    module, _, attributes = path.partition(":")
    restore = None
    if module in sys.modules:
        *owners, name = attributes.split(".")
        owner = functools.reduce(getattr, owners, sys.modules[module])
        if name in getattr(owner, "__dict__", ()) and type(owner) is types.ModuleType:
            restore = functools.partial(setattr, owner, name, getattr(owner, name))
            delattr(owner, name)
    resolve = pkgutil.resolve_name  # which also hides those that cannot be deleted
    pkgutil.resolve_name = lambda name: resolve("torch:gone" if name == path else name)
    import torchrand as tr

    try:
        assert tr.dropout(torch.ones(9), key=tr.key(0)).shape == (9,)
    except RuntimeError as error:
        assert CLEAR in str(error) and path.replace(":", ".") in str(error)
        sys.exit(2)
    if restore:  # which torch itself needs. torchrand still cannot find it.
        restore()
    for feature in features(tr):
        try:
            feature()
        except RuntimeError as error:
            assert CLEAR in str(error) and path.replace(":", ".") in str(error), error


@pytest.mark.slow
def test_a_missing_name_stops_no_import_and_fails_each_feature_in_words():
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
    x = torch.ones(9, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(lambda x: tr.dropout(x) * x, x, use_reentrant=False)
    with tr.record(), pytest.raises(RuntimeError, match=f"{CLEAR}.*cannot be recognised"):
        y.sum().backward()


@pytest.mark.parametrize("proof", ["_prove_functions", "prove_following"])
def test_a_checkpoint_that_is_no_longer_followed_is_noticed(proof, monkeypatch):
    import torchrand as tr
    from torchrand._torch import checkpoints

    tr.Generator(0)
    (prove := getattr(checkpoints, proof).__wrapped__)()
    hooks = torch.autograd.graph.saved_tensors_hooks
    monkeypatch.setattr(hooks, "__enter__", hooks.__enter__.__wrapped__)
    monkeypatch.setattr(torch.autograd.function.BackwardCFunction, "__init__", lambda _: None)
    with pytest.raises(RuntimeError, match=f"{CLEAR}.*cannot be reached"):
        prove()


def test_a_scheduler_that_skips_our_ordering_is_noticed(monkeypatch):
    from torch._inductor import config
    from torch._inductor.scheduler import Scheduler

    import torchrand as tr

    torch.compile(lambda x: tr.dropout(x), backend="eager")(torch.ones(3))  # which patches it
    stock = Scheduler.compute_ancestors.__wrapped__
    monkeypatch.setattr(Scheduler, "compute_ancestors", stock)
    with config.patch(force_disable_caches=True), pytest.raises(Exception, match=CLEAR):
        torch.compile(lambda x: tr.dropout(tr.dropout(x)), fullgraph=True)(torch.ones(3))


@pytest.mark.parametrize(
    ("question", "proof"),
    [("must_recompute", "_prove_recompute_tag"), ("_must_be_in_backward", "_prove_backward_tag")],
)
def test_a_tag_that_the_partitioner_no_longer_reads_is_noticed(question, proof, monkeypatch):
    from torch._functorch import partitioners

    from torchrand._torch import compiler

    prove = getattr(compiler, proof).__wrapped__
    prove()
    monkeypatch.setattr(partitioners, question, lambda node: False)
    with pytest.raises(RuntimeError, match=f"{CLEAR}.*partitioner does not read"):
        prove()


def test_importing_changes_nothing_in_torch_and_info_lists_each_change():
    from helpers import python

    program = """if True:
        import sys, torch, torch.utils.checkpoint as checkpoint
        def state():
            functions = [*vars(torch.nn.init).values(), *vars(torch.nn.functional).values()]
            functions += [torch.distributions.Dirichlet.rsample]
            functions += [torch.nn.MultiheadAttention.forward]
            return (
                [getattr(each, "__code__", None) for each in functions],
                dict(vars(checkpoint)),
                checkpoint.CheckpointFunction.apply,
                list(sys.meta_path),
                torch._C._dispatch_dump("aten::uniform_"),
                "torch._dynamo" in sys.modules,
            )
        before = state()
        import torchrand as tr
        tr.dropout(torch.ones(3, requires_grad=True)).sum().backward()
        assert state() == before and tr.info()["patches"] == []
        with tr.record():
            assert state() != before and tr.info()["patches"] == ["listening_kernels"]
        assert state() == before
        tr.enable()
        assert state()[0] == before[0] and "aten_kernels" in tr.info()["patches"]
        tr.enable(drop_in=False)
        assert state()[0] != before[0]
        tr.disable()
        print(*tr.info()["patches"])
    """
    result = python("-c", program)
    lasting = """checkpoint_recomputation saved_rng_states dirichlet_gradient wrapped_initialisers
        python_samplers"""
    assert result.stdout.split() == lasting.split(), result.stderr


def test_each_patch_in_the_table_is_applied_somewhere():
    import torchrand as tr
    from torchrand._torch.patches import Patch

    code = "".join(path.read_text() for path in Path(tr.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"Patch\.([A-Z_]+)\b", code)) == {patch.name for patch in Patch}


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

    def mask():
        torch.manual_seed(0)
        return torch.nn.functional.dropout(torch.ones(99))

    stock, tag = mask(), torch.compiler.config.cache_key_tag
    tr.enable(), tr.disable()  # so that only the last step, which registers, needs this name
    monkeypatch.delattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy")
    with pytest.raises(RuntimeError, match=f"torchrand.enable {CLEAR}"):
        tr.enable()
    assert not tr.is_enabled() and torch.compiler.config.cache_key_tag == tag
    assert torch.equal(mask(), stock)


if __name__ == "__main__":
    import torch._dynamo  # once, and not in each process

    gc.freeze()  # or each process would copy torch's pages as it collected garbage
    sys.dont_write_bytecode, codes = False, {}
    for each in PATHS:
        child = multiprocessing.get_context("fork").Process(target=import_without, args=(each,))
        child.start(), child.join()
        codes[each] = child.exitcode
    print(list(codes.values()).count(2))
    sys.exit(", ".join(path for path, code in codes.items() if code not in (0, 2)) or 0)
