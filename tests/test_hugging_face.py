"""Converting Hugging Face's models, as its users would.

Some are pretrained. Their weights are downloaded from huggingface.co, once.
"""

import copy
import pickle

import pytest
import torch
from helpers import assert_same, enabled, python, stock_draws

import torchrand as tr

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.xdist_group("models")
TOKENS = tr.randint(1000, 9000, (2, 16), key=tr.key(0))


@pytest.fixture(params=["distilbert/distilgpt2", "distilbert/distilbert-base-uncased"])
def model(request):
    return transformers.AutoModel.from_pretrained(request.param).train()


def step(model):
    torch.manual_seed(0)
    model.zero_grad()
    hidden = model(TOKENS, attention_mask=(TOKENS > 2000).long()).last_hidden_state
    hidden.square().mean().backward()
    return hidden.detach(), model.get_input_embeddings().weight.grad[TOKENS].clone()


def test_no_stock_random_kernel_is_left(model):
    assert stock_draws(lambda: step(model))
    expected = step(model.eval())
    tr.patch(model, tr.Generator(0))
    torch.testing.assert_close(step(model), expected)
    assert stock_draws(lambda: step(model.train())) == []


@pytest.mark.slow
def test_the_same_run_copied_checkpointed_or_compiled(model):
    tr.patch(model)
    expected = step(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(step(twin), expected)
    for reentrant in (False, True):
        twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.testing.assert_close(step(twin), expected)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(compiled), expected)


def tiny_gpt2():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 200, "n_positions": 32}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    )


@pytest.mark.filterwarnings("error:torchrand")
def test_a_model_is_built_alike_either_way():
    """transformers replaces torch.nn.init's functions while it builds one."""

    def weights():
        torch.manual_seed(0)
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        models = transformers.ResNetForImageClassification(config), tiny_gpt2()
        return torch.cat([p.flatten() for model in models for p in model.parameters()])

    with tr.override(tr.Generator(0)):
        assert stock_draws(weights) == []
    with tr.override():
        expected = weights()
    with enabled():
        assert_same(weights(), expected)


def trained(folder, model=None, resume=None, **options):
    transformers.set_seed(1)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=7,  # of which 4 make an epoch
        save_steps=3,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    data = [{"input_ids": x, "labels": x} for x in tr.randint(200, (8, 12), key=tr.key(1))]
    trainer = transformers.Trainer(model or tiny_gpt2(), arguments, train_dataset=data)
    trainer.train(resume and str(resume))
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters())


@pytest.mark.filterwarnings("error:torchrand")
def test_a_resumed_run_equals_the_unbroken_one(tmp_path):
    with enabled():
        unbroken = trained(tmp_path)
        for step in (3, 6):
            assert_same(
                trained(tmp_path / "again", resume=tmp_path / f"checkpoint-{step}"), unbroken
            )
        assert_same(trained(tmp_path / "recomputed", gradient_checkpointing=True), unbroken)
    assert not torch.equal(trained(tmp_path / "stock"), unbroken)


def test_a_patch_is_undone_after_mixed_precision_training(tmp_path):
    model = tiny_gpt2()
    handle = tr.patch(model, tr.Generator(0))
    trained(tmp_path, model, bf16=True)
    assert stock_draws(lambda: model.train()(TOKENS % 200)) == []
    handle.undo()
    assert stock_draws(lambda: model(TOKENS % 200))


@pytest.mark.filterwarnings("error:torchrand")
@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("beams", [1, 3])
def test_generate(sample, beams):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def run(seed=0):
        torch.manual_seed(seed)
        settings = {"do_sample": sample, "num_beams": beams, "max_new_tokens": 5}
        return model.generate(TOKENS[:, :4], attention_mask=torch.ones(2, 4), **settings)

    stock = run()
    with tr.override():
        expected = run()
    with enabled():
        assert_same(run(), expected)
        assert torch.equal(run(1), expected) == (not sample)
    assert expected.shape == stock.shape and torch.equal(expected, stock) == (not sample)


def test_beams_with_too_few_candidates_are_left_to_stock():
    with enabled(), pytest.warns(UserWarning, match="leaves the draws of multinomial"):
        settings = {"do_sample": True, "num_beams": 3, "top_k": 2, "max_new_tokens": 3}
        assert len(tiny_gpt2().eval().generate(TOKENS % 200, **settings)) == 2


@pytest.mark.slow
def test_the_fine_tuning_example():
    result = python("examples/fine_tune.py", "--steps", 2, "--length", 64, "--batch", 1)
    assert result.returncode == 0 and "less memory" in result.stdout, result.stdout + result.stderr
