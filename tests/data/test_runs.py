"""One run, to rounding, for any batching and ranks, and across resumes. See whole_runs.py."""

import functools

import pytest
import torch
from helpers import torchrun

import torchrand as tr

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("runs")]
LOOPS = ["plain", "trainer", "lightning"]
STOPS = [(3, True), (4, False), (3, False), 0, ("in", 1, True), ("in", 3, False), ("in", 5, True)]
assert_alike = functools.partial(torch.testing.assert_close, rtol=0, atol=1e-10)


@pytest.fixture(scope="module")
def runs():
    pytest.importorskip("lightning"), pytest.importorskip("transformers")
    import whole_runs

    return whole_runs


@pytest.fixture(scope="module")
def of_two_ranks(runs, tmp_path_factory):
    """They resume what one rank began, and then leave checkpoints of their own."""
    folder = tmp_path_factory.mktemp("runs")
    for loop in LOOPS:
        runs.weights(loop, folder, 8, "killed")
    names = [f"{loop}-2-{what}" for loop in LOOPS for what in ("resumed", "fresh", "killed")]
    result = torchrun(2, "tests/support/whole_runs.py", folder, *names)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.parametrize("loop", LOOPS)
def test_one_run(loop, runs, of_two_ranks):
    expected = runs.weights(loop, of_two_ranks, 8, "fresh")
    untrained = torch.nn.utils.parameters_to_vector(runs.parts()[0].parameters())
    assert (expected - untrained).abs().max() > 0.01
    assert_alike(runs.weights(loop, of_two_ranks, 2, "fresh"), expected)
    assert_alike(runs.weights(loop, of_two_ranks, 1, "resumed"), expected)
    for what in "fresh", "resumed":
        for rank in range(2):
            assert_alike(torch.load(of_two_ranks / f"{loop}-2-{what}-{rank}.pt"), expected)


@pytest.mark.parametrize("stop", STOPS, ids=str)
@pytest.mark.parametrize(("before", "after"), [(2, 8), (4, 1)])
def test_lightning_resumes_from_an_epochs_end_and_inside_a_step(
    stop, before, after, runs, tmp_path
):
    runs.weights("lightning", tmp_path, before, "killed", stop=stop)
    resumed = runs.weights("lightning", tmp_path, after, "resumed")
    assert_alike(resumed, runs.weights("plain", tmp_path, 8, "fresh"))


def test_lightnings_options(runs, tmp_path):
    reloaded = runs.weights("lightning", tmp_path, 2, "fresh", reload_dataloaders_every_n_epochs=1)
    assert_alike(reloaded, runs.weights("plain", tmp_path, 8, "fresh"))
    runs.weights("lightning", tmp_path, 2, "killed", stop=None, max_steps=4)
    assert_alike(runs.weights("lightning", tmp_path, 4, "resumed"), reloaded)
    runs.weights("lightning", tmp_path, 2, "killed", limit_train_batches=8)
    assert_alike(
        runs.weights("lightning", tmp_path, 4, "resumed", limit_train_batches=4),
        runs.weights("lightning", tmp_path, 8, "fresh", limit_train_batches=2),
    )
    with pytest.raises(ValueError, match="whole steps"):
        runs.weights("lightning", tmp_path, 2, "fresh", limit_train_batches=6)
    with pytest.raises(ValueError, match="accumulate_grad_batches"):
        runs.weights("lightning", tmp_path, 2, "fresh", accumulate_grad_batches=2)


def test_trainer_refuses_a_checkpoint_of_another_seed(runs, of_two_ranks):
    with pytest.raises(ValueError, match="the state's seed"):
        runs.weights("trainer", of_two_ranks, 8, "reseeded")


@pytest.mark.parametrize("loop", LOOPS[1:])
@pytest.mark.parametrize("is_adamw", [False, True])
def test_torchrands_optimisers_resume_in_a_trainer(loop, is_adamw, runs, tmp_path, monkeypatch):
    def optimiser_of(model):
        params = model.bfloat16().parameters()
        if is_adamw:
            return tr.optim.AdamW(params)
        return tr.optim.stochastic(torch.optim.SGD(params, 1e-3, momentum=0.9))

    monkeypatch.setattr(runs, "optimiser_of", optimiser_of)
    runs.weights(loop, tmp_path, 4, "killed")
    resumed, fresh = (runs.weights(loop, tmp_path, 4, what) for what in ("resumed", "fresh"))
    assert torch.equal(resumed, fresh) and fresh.dtype is torch.bfloat16
