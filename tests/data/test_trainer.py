"""InvariantTrainer finds the layouts of trl's batches, and refuses what it cannot serve."""

import datasets
import paired_runs
import peft
import pytest
import torch
import transformers
import trl
from helpers import torchrun
from paired_runs import example

import torchrand as tr
from torchrand.integrations._layouts import options_for
from torchrand.integrations.transformers import InvariantTrainer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("trainer")]
parts = example.parts
TEXTS = [{"input_ids": text, "labels": text} for text in example.TEXTS]


def assert_one_run(first, *others):
    assert first.norm() > 0.01 and max(example.gap(each, first) for each in others) < 1e-4


def plain(folder, batch_size, collator, kind=InvariantTrainer, model=None):
    settings = example.settings(folder, batch_size)
    del settings["max_length"]
    args = transformers.TrainingArguments(**settings)
    return kind(model or example.parts(task_type="CAUSAL_LM")["model"], args, collator, TEXTS)


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_packed_batches(strategy, tmp_path):
    def run(batch_size, **options):
        settings = example.settings(tmp_path, batch_size) | {"max_length": 14} | options
        args = trl.SFTConfig(packing=True, packing_strategy=strategy, **settings)
        texts = datasets.Dataset.from_dict({"input_ids": example.TEXTS})
        trainer = example.Trainer(args=args, train_dataset=texts, **example.parts())
        assert len(trainer.train_dataset) < len(texts)
        return example.adapter_after(trainer)

    flat = {"padding_free": True}
    assert_one_run(run(4), run(1), run(2, **flat), run(4, pad_to_multiple_of=16, **flat))


def test_flattened_batches_with_no_checkpoints_and_with_workers(tmp_path):
    flatten = transformers.DataCollatorWithFlattening()
    runs = [plain(tmp_path, size, flatten) for size in (1, 4, 2)]
    runs[2].args.dataloader_num_workers = 1
    assert_one_run(*map(example.adapter_after, runs))
    assert (runs[1].samples.step, len(runs[1].samples.ids)) == (example.STEPS - 1, 4)


@pytest.mark.parametrize("positions", [False, True])
def test_a_collator_that_adds_tokens_is_not_guessed_at(positions, tmp_path):
    def collate(items):
        longer = [{"input_ids": [*item["input_ids"], 1]} for item in items]
        return transformers.DataCollatorWithFlattening(return_position_ids=positions)(longer)

    with pytest.raises(ValueError, match=r"(?s)lengths if.*per_sample_options"):
        plain(tmp_path, 2, collate).train()


@pytest.mark.parametrize("name", ["DPO", "Reward"])
def test_pairs(name, tmp_path):
    runs = [paired_runs.trainer(name, tmp_path, size) for size in (4, 2, 1)]
    assert_one_run(*map(example.adapter_after, runs))
    wrong = paired_runs.trainer(name, tmp_path, 4)
    wrong.per_sample_options["layout"] = "adjacent"
    assert runs[0].per_sample_options == {}
    again = example.adapter_after(paired_runs.trainer(name, tmp_path, 1))
    assert example.gap(example.adapter_after(wrong), again) > 0.01


def opt():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "word_embed_proj_dim": 8, "ffn_dim": 8, "num_hidden_layers": 1}
    config = transformers.OPTConfig(vocab_size=20, num_attention_heads=2, pad_token_id=0, **sizes)
    model = peft.get_peft_model(transformers.OPTForCausalLM(config), peft.LoraConfig(r=2))
    return {"model": model, "processing_class": parts()["processing_class"]}


def test_a_model_that_puts_its_rows_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(example, "parts", opt)
    runs = [paired_runs.trainer("DPO", tmp_path, size) for size in (4, 2, 1)]
    adapters = [*map(example.adapter_after, runs)]
    assert_one_run(*[100 * each for each in adapters])
    assert_one_run(*[example.fine_tune(tmp_path, size, False) for size in (4, 2, 1)])


def test_padding_on_the_left(tmp_path):
    def run(batch_size, model=None, **options):
        tokenizer = parts()["processing_class"]
        tokenizer.padding_side = "left"
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, **options)
        return example.adapter_after(plain(tmp_path, batch_size, collator, model=model))

    fixed = {"padding": "max_length", "max_length": 12}
    assert_one_run(run(4, **fixed), run(1, **fixed))
    with pytest.raises(ValueError, match="padded on the left"):
        run(2)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, **rates)
    assert run(2, transformers.GPT2LMHeadModel(config)).norm() > 0


def test_pairs_have_exactly_two_copies():
    def table(**given):
        options = options_for({"input_ids": torch.ones(4, 8)}, 2, None, True, given)
        with tr.per_sample(tr.key(0), [5, 6], **options):
            return torch.rand(4), torch.rand(16, 3), torch.rand(32, 3)

    with pytest.raises(ValueError, match="shared=True"):
        table()
    with tr.per_sample(tr.key(0), [7, 8, 9], shared=True):
        expected = torch.rand(3), torch.rand(16, 3), torch.rand(32, 3)
    torch.testing.assert_close(table(shared=True)[1:], expected[1:], rtol=0, atol=0)


def test_dpo_on_two_ranks_and_resumed_on_one(tmp_path):
    result = torchrun(2, "tests/support/paired_runs.py", tmp_path)
    assert result.returncode == 0, result.stderr
    checkpoint, folder = tmp_path / f"checkpoint-{example.SAVED_AT}", tmp_path / "one"
    assert_one_run(
        example.adapter_after(paired_runs.trainer("DPO", folder, 4)),
        *[torch.load(tmp_path / f"{rank}.pt") for rank in range(2)],
        example.adapter_after(paired_runs.trainer("DPO", folder, 2), checkpoint),
    )


def test_a_table_of_positions_needs_its_option(tmp_path):
    def run(batch_size, **options):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
        config = transformers.DebertaV2Config(
            vocab_size=20, num_attention_heads=2, **sizes, **relative
        )
        model = transformers.DebertaV2ForMaskedLM(config)

        def cut(items):
            return dict.fromkeys(items[0], torch.tensor([x["input_ids"][:4] for x in items]))

        trainer = plain(tmp_path, batch_size, cut, model=model)
        trainer.model_accepts_loss_kwargs, trainer.per_sample_options = False, options
        return example.adapter_after(trainer)

    assert_one_run(run(4, shared=True), run(1, shared=True))
    with pytest.raises(ValueError, match=r"(?s)shared=True.*per_sample_options"):
        run(4)


@pytest.mark.parametrize("method", ["_get_train_sampler", "get_train_dataloader"])
def test_a_base_that_orders_the_data_is_refused(method, tmp_path):
    theirs = type("Theirs", (transformers.Trainer,), {method: lambda *_: None})
    trainer = plain(tmp_path, 2, None, type("Mine", (InvariantTrainer, theirs), {}))
    with pytest.raises(TypeError, match=f"cannot serve Theirs.* in {method}"):
        trainer.train()


def test_grpo_is_refused_by_name(tmp_path):
    class Mine(InvariantTrainer, trl.GRPOTrainer):
        pass

    args = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False)
    options = {"reward_funcs": lambda completions, **_: [0.0] * len(completions), "args": args}
    with pytest.raises(TypeError, match="cannot serve GRPOTrainer"):
        Mine(train_dataset=paired_runs.pairs(), **options, **example.parts()).train()
