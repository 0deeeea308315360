"""Samples from distilgpt2, so that a request's text depends on its seed and not on its batch.

It needs `transformers`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchrand as tr

MODEL = "distilbert/distilgpt2"


class Request(NamedTuple):
    prompt: str
    seed: int
    temperature: float
    top_p: float


def generate(model: Any, tokenizer: Any, requests: list[Request], length: int = 12) -> list[str]:
    prompts, seeds, temperatures, top_ps = zip(*requests, strict=True)
    sampler = tr.TokenSampler(
        tr.key(seeds), temperature=torch.tensor(temperatures), top_p=torch.tensor(top_ps)
    )
    batch = tokenizer(list(prompts), padding=True, padding_side="left", return_tensors="pt")
    tokens = model.generate(
        **batch,
        logits_processor=[sampler],
        max_new_tokens=length,
        pad_token_id=tokenizer.eos_token_id,
    )
    return tokenizer.batch_decode(tokens[:, batch.input_ids.shape[1] :], skip_special_tokens=True)


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    requests = [
        Request("The moon", 1, 1.0, 0.9),
        Request("The moon", 2, 1.0, 0.9),
        Request("After a long winter in the hills, the farmers", 3, 0.7, 0.95),
    ]
    together = generate(model, tokenizer, requests)
    for request, text in zip(requests, together, strict=True):
        print(f"seed {request.seed}: {request.prompt + text!r}")

    if together != [generate(model, tokenizer, [request])[0] for request in requests]:
        raise SystemExit("a request depended on its batch")
    print("Each request gives the same text alone and in the padded batch.")


if __name__ == "__main__":
    main()
