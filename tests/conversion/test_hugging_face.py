"""Converting Hugging Face's models, as its users would.

Some are pretrained. Their weights are downloaded from huggingface.co, once.
"""

import copy
import pickle
from functools import partial

import pytest
import torch
from helpers import assert_same, enabled, everything, python, stock_draws
from stock_programs import assert_as_override, assert_stocks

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


def new_weights():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    models = transformers.ResNetForImageClassification(config), tiny_gpt2()
    return torch.cat([p.flatten() for model in models for p in model.parameters()])


@pytest.mark.filterwarnings("error:torchrand")
def test_under_enable_a_model_is_built_as_in_stock():
    def new_head():
        load = transformers.AutoModelForSequenceClassification.from_pretrained
        return load("distilbert/distilbert-base-uncased", n_layers=1).pre_classifier.weight

    assert_stocks(enabled, [new_weights, new_head])


@pytest.mark.filterwarnings("error:torchrand")
def test_a_model_is_built_alike_wherever_fills_are_converted():
    """transformers replaces torch.nn.init's functions while it builds one."""
    with tr.override(tr.Generator(0)):
        assert stock_draws(new_weights) == []
    assert_as_override(everything, new_weights)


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
        assert_same(run(), stock)
    with everything():
        assert_same(run(), expected)
        assert torch.equal(run(1), expected) == (not sample)
    assert expected.shape == stock.shape and torch.equal(expected, stock) == (not sample)


def test_beams_with_too_few_candidates_are_left_to_stock():
    with everything(), pytest.warns(UserWarning, match="leaves the draws of multinomial"):
        settings = {"do_sample": True, "num_beams": 3, "top_k": 2, "max_new_tokens": 3}
        assert len(tiny_gpt2().eval().generate(TOKENS % 200, **settings)) == 2


@pytest.mark.slow
def test_the_fine_tuning_example():
    result = python("examples/fine_tune.py", "--steps", 2, "--length", 64, "--batch", 1)
    assert result.returncode == 0 and "less memory" in result.stdout, result.stdout + result.stderr
    assert "and left none to stock" in result.stdout


def test_a_token_sampler_inside_generate():
    model, prompt = tiny_gpt2().eval(), TOKENS[:1, :4] % 200
    settings = {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 5}
    generate = partial(model.generate, prompt, eos_token_id=None, pad_token_id=0, **settings)
    with pytest.raises(ValueError, match=r"tr\.split"):
        generate(logits_processor=[tr.TokenSampler(tr.key(1))])
    sampler = tr.TokenSampler(tr.split(tr.key(1), 3), temperature=0.5)
    texts = generate(logits_processor=[sampler])
    assert len(texts.unique(dim=0)) == 3
    scores = (model(texts).logits[:, 3:-1] / 0.5).log_softmax(-1)
    torch.testing.assert_close(sampler.log_probs, scores.gather(-1, texts[:, 4:, None])[..., 0])


def one_gpt2():
    torch.manual_seed(0)
    return tiny_gpt2().eval()


def sampled(model=None, own=None, **settings):
    model, sampler = model or one_gpt2(), tr.TokenSampler(tr.key(range(40)), **own or {})
    prompts = TOKENS[:1, :4].expand(40, -1) % 200
    settings = {"do_sample": True, "max_new_tokens": 2, "pad_token_id": 0, **settings}
    return model.generate(prompts, logits_processor=[sampler], **settings), sampler.log_probs


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 2}, {"top_k": 50}, {"temperature": 0.05}, {"top_p": 0.1}, {"min_p": 0.9}],
    ids=str,
)
def test_a_token_sampler_applies_the_settings_that_it_lacks(settings):
    expected, model = sampled(own=settings), one_gpt2()
    assert not torch.equal(expected[1], sampled()[1])
    torch.testing.assert_close(sampled(**settings), expected)
    config = transformers.GenerationConfig(**settings, do_sample=True)
    torch.testing.assert_close(sampled(generation_config=config), expected)
    model.generation_config.update(**settings, do_sample=True)
    torch.testing.assert_close(sampled(model), expected)
    off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    torch.testing.assert_close(sampled(model, off), sampled())


def test_a_wrapped_token_sampler_applies_them_too():
    sampler, prompts = tr.TokenSampler(tr.key(range(40))), TOKENS[:1, :4].expand(40, -1) % 200
    options = {"do_sample": True, "max_new_tokens": 2, "pad_token_id": 0, "top_k": 2}
    texts = one_gpt2().generate(prompts, logits_processor=[lambda x, y: sampler(x, y)], **options)
    assert_same(texts, sampled(top_k=2)[0])


@pytest.mark.parametrize("settings", [{"typical_p": 0.05}, {"epsilon_cutoff": 0.02}], ids=str)
def test_a_token_sampler_applies_generates_other_filters(settings):
    texts, log_probs = sampled(**settings, temperature=0.1, top_k=0)
    options = {"do_sample": True, "max_new_tokens": 1, "temperature": 0.1, "top_k": 0, **settings}
    stock = one_gpt2().generate(
        texts[:, :4], output_scores=True, return_dict_in_generate=True, **options
    )
    assert stock.scores[0].isinf().any()
    expected = stock.scores[0].log_softmax(-1).gather(-1, texts[:, 4:5])
    torch.testing.assert_close(log_probs[:, :1], expected)


@pytest.mark.parametrize(
    ("settings", "words"), [({"num_beams": 4}, "beam search"), ({"top_h": 0.5}, "TopH")]
)
def test_a_token_sampler_refuses_what_it_cannot_apply(settings, words):
    with pytest.raises(ValueError, match=words):
        one_gpt2().generate(
            TOKENS[:1, :4] % 200,
            logits_processor=[tr.TokenSampler(tr.key(1))],
            do_sample=True,
            **settings,
        )


ADAPTERS = {
    "FourierFTConfig": {"n_frequency": 200},
    "VeraConfig": {"r": 32, "save_projection": False},
    "WaveFTConfig": {"n_frequency": 200},
}


@pytest.mark.filterwarnings("error:torchrand", "ignore:Specified to not")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_that_rebuilds_tensors_from_a_seed_loads_under_enable(kind, tmp_path):
    peft = pytest.importorskip("peft")
    base, x = torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(5, 64)
    config = getattr(peft, kind)(target_modules=["0"], init_weights=False, **ADAPTERS[kind])
    model = peft.get_peft_model(copy.deepcopy(base), config)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        torch.nn.init.normal_(parameter)
    model.save_pretrained(tmp_path)

    def loaded():
        return peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)(x)

    assert_stocks(enabled, [loaded])
    with enabled():
        assert_same(loaded(), model(x))
    with everything():  # which is why that is not the default
        assert not torch.allclose(loaded(), model(x), atol=0.01)


ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = "dog cat horse cow sheep goat fox wolf bear lion red blue green pink grey black white brown"


def accuracy_after_fine_tuning(seed):
    """A pretrained layer learns whether a text has more animals than colours, from noisy labels."""
    vocabulary = transformers.AutoTokenizer.from_pretrained(ENCODER)(WORDS).input_ids[:-1]
    words = tr.randint(1, len(vocabulary), (1024, 8), key=tr.key(2)).index_fill(
        1, torch.tensor(0), 0
    )
    labels = ((words[:, 1:] <= 10).sum(1) + tr.normal(0, 0.5, 1024, key=tr.key(3)) > 3.5).long()
    tokens = torch.tensor(vocabulary)[words]
    torch.manual_seed(seed)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load(ENCODER, num_hidden_layers=1).train()
    model.base_model.embeddings.requires_grad_(False)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.01, 64)
    for batch in (torch.randperm(1024) % 512).split(16):
        model(tokens[batch], labels=labels[batch]).loss.backward()
        optimiser.step(), schedule.step(), optimiser.zero_grad()
    return (model.eval()(tokens[512:]).logits.argmax(-1) == labels[512:]).double().mean()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:torchrand")
def test_a_classifier_fine_tunes_to_the_same_accuracy_under_enable():
    stock = torch.stack([accuracy_after_fine_tuning(seed) for seed in range(5)])
    with enabled(), tr.record() as draws:
        ours = torch.stack([accuracy_after_fine_tuning(seed) for seed in range(5)])
    served = {draw.function for draw in draws if draw.served}
    assert served >= {"dropout", "scaled_dot_product_attention"}
    assert min(stock.mean(), ours.mean()) > 0.72  # the commoner label has 0.6
    assert abs(ours.mean() - stock.mean()) <= stock.max() - stock.min(), (stock, ours)
