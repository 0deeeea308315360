"""A validation loss is the same for any batch size and ranks, over every item."""

import json

import datasets
import evaluating
import lightning
import pytest
import torch
import transformers
import whole_runs
from fitting import Module
from helpers import torchrun
from whole_runs import TEXTS

import torchrand as tr
from torchrand.integrations.lightning import InvariantCallback
from torchrand.integrations.transformers import InvariantTrainer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("evaluation")]


@pytest.fixture(scope="module")
def of_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluation")
    result = torchrun(2, "tests/support/evaluating.py", folder)
    assert result.returncode == 0, result.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("loop", evaluating.LOOPS)
def test_one_loss(loop, of_two_ranks, tmp_path):
    expected = loop(tmp_path, 64)
    others = [found for rank in of_two_ranks for found in rank[loop.__name__]]
    for found in loop(tmp_path, 1), loop(tmp_path, 4), *others:
        assert found == pytest.approx(expected, rel=1e-5)


def test_trainers_loss_is_the_mean_over_every_label(tmp_path):
    model, collator = whole_runs.parts()
    ((batch, _),) = tr.data.EvalLoader(TEXTS, 64, seed=42, collate_fn=collator)
    expected = [model.eval()(**batch).loss.item(), 21, 21, (batch["labels"] != -100).sum().item()]
    assert evaluating.in_trainer(tmp_path, 4)[:4] == pytest.approx(expected, rel=1e-12)


def test_predictions_named_data_sets_and_a_subclasss_own_step(tmp_path):
    trainer = evaluating.masked_trainer(tmp_path, 4, eval_dataset={"a": TEXTS, "b": TEXTS[:5]})
    found, predicted = trainer.evaluate(), trainer.predict(TEXTS)
    assert (found["eval_b_items"], len(predicted.predictions)) == (5, 21)
    assert found["eval_a_loss"] == predicted.metrics["test_loss"]

    class Mine(InvariantTrainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            assert set(inputs) == {"input_ids", "attention_mask", "labels"}
            return torch.tensor(2.0), None, None

    trainer.__class__ = Mine
    assert trainer.evaluate()["eval_a_loss"] == 2 and "prediction_step" not in vars(trainer)


def test_a_loss_with_its_own_denominator(tmp_path):
    class Weighing(InvariantTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            rows = inputs["attention_mask"].sum(1).double()
            return rows.square().sum() / rows.sum(), (None, rows)

        def terms_of_loss(self, inputs, count):
            return inputs["attention_mask"].sum()

    lengths = torch.tensor([len(text["input_ids"]) for text in TEXTS])
    for batch_size in 1, 4:
        trainer = evaluating.masked_trainer(tmp_path, batch_size, compute_metrics=None)
        trainer.__class__ = Weighing
        assert trainer.evaluate()["eval_loss"] == pytest.approx(
            lengths.square().sum() / lengths.sum()
        )


def test_masking_after_padding_on_the_left_is_refused_and_no_items_are_not(tmp_path):
    trainer = evaluating.masked_trainer(tmp_path, 4)
    assert trainer.predict([]).predictions is None
    trainer.data_collator.tokenizer.padding_side = "left"
    with pytest.raises(ValueError, match="padded on the left"):
        trainer.evaluate()


def test_an_iterable_data_set_is_pointed_out(tmp_path):
    stream = datasets.Dataset.from_list(TEXTS).to_iterable_dataset()
    with pytest.warns(UserWarning, match="iterable data set's evaluation depends"):
        assert evaluating.masked_trainer(tmp_path, 4).evaluate(stream)["eval_items"] == 21


@pytest.mark.parametrize("kind", ["items", "column", "mixture"])
def test_trainer_groups_by_length(kind, tmp_path):
    def steps(batch_size, dataset):
        args = transformers.TrainingArguments(
            str(tmp_path),
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=4 // batch_size,
            train_sampling_strategy="group_by_length",
            use_cpu=True,
        )
        model, collator = whole_runs.parts()
        loader = InvariantTrainer(model, args, collator, dataset).get_train_dataloader()
        return torch.cat([batch["attention_mask"].sum(1) for batch in loader]).view(-1, 4)

    dataset = {
        "items": TEXTS,
        "column": datasets.Dataset.from_list([x | {"length": len(x["input_ids"])} for x in TEXTS]),
        "mixture": tr.data.Mixture([TEXTS[:7], TEXTS[7:]], [1, 2], length=21),
    }[kind]
    found = steps(4, dataset)
    assert torch.equal(found, steps(1, dataset)) and (found.amax(1) - found.amin(1)).max() <= 2
    with pytest.raises(ValueError, match="to group by length"):
        steps(4, [{"pixels": 1}] * 9)


def test_lightning_validates_alike_in_every_epoch_of_a_fit():
    class Validating(Module):
        def forward(self, item):
            return item

        def validation_step(self, item):
            with item[1]:
                found.append(torch.rand(len(item[0])))

    found, options = [], {"max_epochs": 2, "accelerator": "cpu", **whole_runs.QUIET}
    trainer = lightning.Trainer(callbacks=[InvariantCallback()], **options)
    loader = tr.data.EvalLoader(range(10), 4, seed=0)
    trainer.fit(module := Validating(4), val_dataloaders=loader)
    sanity, first, second = torch.cat(found).split([8, 10, 10])
    assert torch.equal(first, second) and torch.equal(sanity, first[:8])
    with pytest.raises(ValueError, match="predict"):
        trainer.predict(module, loader)
