"""tr.patch on real models. Their weights are downloaded from huggingface.co, once."""

import copy
import pickle

import pytest
import torch
from helpers import python, stock_draws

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


def test_the_fine_tuning_example():
    result = python("examples/fine_tune.py", "--steps", 2, "--length", 64, "--batch", 1)
    assert result.returncode == 0 and "less memory" in result.stdout, result.stdout + result.stderr
