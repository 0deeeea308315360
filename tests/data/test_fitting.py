"""Lightning's and Accelerate's steps follow the loader, or an error names the cause."""

import json

import accelerate
import lightning
import pytest
import stored_runs
import torch
from fitting import Module, fit
from frozen_cases import FIXTURES
from helpers import assert_same, torchrun
from loaders import RUN, loader, rows
from whole_runs import QUIET

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("lightning")]


def assert_run(found, steps=8, expected=RUN):
    assert found[0] == steps
    assert_same(found[1], expected[:, :6])


@pytest.mark.parametrize("batch_size", [8, 4, 1])
def test_the_estimate_of_the_steps(batch_size):
    assert_run(fit(module := Module(batch_size)))
    assert module.estimate == 8


@pytest.mark.parametrize("sizes", [(2, 8), (8, 1), (4, 2)], ids=str)
def test_another_batch_size_after_a_reload(sizes):
    assert_run(fit(Module(*sizes), reload_dataloaders_every_n_epochs=1))


@pytest.mark.parametrize("has_callback", [False, True])
def test_epochs_that_are_cut_short(has_callback):
    found = fit(Module(8), has_callback, limit_train_batches=3)
    assert_run(found, 6, torch.cat([RUN[:24], RUN[32:56]]))


def test_a_quick_trial():
    assert_run(fit(Module(2), fast_dev_run=True), 1, RUN[:2])


@pytest.mark.parametrize("has_callback", [False, True])
def test_overfit_batches_is_named(has_callback):
    with pytest.raises(ValueError, match="overfit_batches"):
        fit(Module(8), has_callback, overfit_batches=2)


def test_without_the_callback(tmp_path):
    with pytest.raises(RuntimeError, match=r"a step has 4 batches.*InvariantCallback"):
        fit(Module(2), False)
    assert fit(Module(2, global_batch_size=None), False, accumulate_grad_batches=5)[0] == 6


@pytest.mark.parametrize(
    ("batches", "size", "estimates"), [(4, 2, False), (4, 2, True), (3, 2, False), (4, 4, False)]
)
def test_a_resume_without_the_callback_is_right_or_an_error(batches, size, estimates, tmp_path):
    path, module = tmp_path / "saved.ckpt", Module(size)
    assert_run(fit(Module(2, stop=(batches, path)), False, accumulate_grad_batches=4))
    module.estimates, options = estimates, {"accumulate_grad_batches": 8 // size}
    if (batches, size, estimates) == (4, 2, False):
        assert_run(fit(module, False, path, **options), 8, RUN[8:])
    else:
        with pytest.raises(RuntimeError, match="resuming inside a step, or at another batch"):
            fit(module, False, path, **options)


def test_a_state_that_lightning_leaves_unloaded_is_not_lost(tmp_path):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "saved")
    options = {"max_epochs": 1, "accelerator": "cpu", **QUIET, "enable_checkpointing": True}
    lightning.Trainer(callbacks=[saving], **options).fit(Module(8, drop_last=True))
    with pytest.raises(RuntimeError, match="of another run"):
        fit(Module(8), False, tmp_path / "saved.ckpt")
    for has_callback, options in (True, {}), (False, {"drop_last": True}):
        found = fit(Module(8, **options), has_callback, tmp_path / "saved.ckpt")
        assert_run(found, 6, rows(loader(drop_last=True))[24:])


def test_a_schedule_of_accumulation_is_refused():
    class Scheduled(Module):
        def configure_callbacks(self):
            return lightning.pytorch.callbacks.GradientAccumulationScheduler({0: 2, 1: 1})

    with pytest.raises((ValueError, RuntimeError), match="accumulate_grad_batches"):
        fit(Scheduled(4))


def test_a_strategy_that_accumulates_by_itself():
    """As DeepSpeed's does, which needs a GPU."""

    class Accumulating(lightning.pytorch.strategies.SingleDeviceStrategy):
        handles_gradient_accumulation = True

    with pytest.raises(ValueError, match="accumulate_grad_batches must be the loader's 4"):
        fit(Module(2), strategy=Accumulating())
    assert_same(fit(Module(2), strategy=Accumulating(), accumulate_grad_batches=4)[1], RUN[:, :6])


@pytest.mark.parametrize("batch_size", [8, 2])
@pytest.mark.parametrize(
    ("run", "name"),
    [(stored_runs.in_trainer, "checkpoint-4"), (stored_runs.in_lightning, "lightning.ckpt")],
)
def test_the_checkpoints_of_0_3_0_resume_their_own_run(run, name, batch_size, tmp_path):
    stored = FIXTURES / "runs-0.3.0"
    expected = json.loads((stored / "weights.json").read_text())[run.__name__]
    assert run(tmp_path, batch_size, stored / name) == pytest.approx(expected, rel=1e-12)
    if run is stored_runs.in_trainer:  # and so do the checkpoints of the resumed run
        assert run(tmp_path, 4, tmp_path / "checkpoint-8") == pytest.approx(expected, rel=1e-12)


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_accelerate_prepares_saves_and_places(accelerator, tmp_path):
    each = accelerator.prepare(loader())
    assert_same(rows(each, epochs=1), RUN[:32])
    accelerator.save_state(tmp_path)
    assert_same(rows(each, epochs=1), RUN[32:])
    accelerator.load_state(tmp_path)
    assert_same(rows(each, epochs=1), RUN[32:])

    accelerate.PartialState().device = accelerator.state.device = torch.device("meta")
    batch, samples = next(iter(accelerator.prepare(loader())))
    assert batch.is_meta and samples.key.is_cpu
    assert next(iter(accelerator.prepare(loader(), device_placement=[False])))[0].is_cpu
    accelerator.dataloader_config.split_batches = True
    with pytest.raises(ValueError, match="split_batches"):
        accelerator.prepare(loader())


def test_accelerates_accumulation_follows_the_loader(accelerator, tmp_path):
    def syncs(batch_size, accumulation):
        accelerator.free_memory()
        accelerator.gradient_accumulation_steps = accumulation
        each, found = accelerator.prepare(loader(batch_size)), []
        if batch_size == 2:
            accelerator.load_state(tmp_path)
        for _, samples in each:
            with accelerator.accumulate():
                found.append(accelerator.sync_gradients == samples.ends_step)
            if batch_size == 4 and len(found) == 2:
                accelerator.save_state(tmp_path)
        return found

    assert syncs(4, 2) == [True] * 8 and syncs(2, 4) == [True] * 12
    with pytest.raises(ValueError, match="gradient_accumulation_steps must be the loader's"):
        syncs(1, 1)


def test_on_two_ranks():
    result = torchrun(2, "tests/support/fitting.py")
    assert result.returncode == 0, result.stderr
