"""Fine-tunes distilgpt2, with stock and torchrand taking turns. It needs `transformers`."""

from __future__ import annotations

import argparse
import inspect
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchrand as tr

MODEL = "distilbert/distilgpt2"


def step(
    model: Any, optimiser: torch.optim.Optimizer, tokens: torch.Tensor
) -> tuple[float, float, int]:
    """The loss, the seconds, and the bytes of activations kept for backward."""
    weights, kept = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    start = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    return loss.item(), time.perf_counter() - start, sum(kept.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="of each kind")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()

    print(f"torchrand's kernels on this CPU: {tr.info()['cpu_path']}")
    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=5e-5, fused=True)
    text = inspect.getsource(argparse)  # any long text will do
    corpus = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)

    results: dict[str, list[tuple[float, float, int]]] = {"stock": [], "enabled": []}
    for i in range(options.steps):
        for kind, runs in results.items():
            tokens = torch.stack(
                [tr.random_crop(corpus, options.length) for _ in range(options.batch)]
            )
            if kind == "enabled":
                tr.enable()  # the one line
            with tr.record() as draws:  # which only watches
                runs.append(step(model, optimiser, tokens))
            tr.disable()
            print(f"step {i} {kind:8} loss {runs[-1][0]:.3f} {runs[-1][1]:6.2f} s", flush=True)

    print(f"\nThe draws of the last step:\n{draws}\n")
    seconds = {kind: min(run[1] for run in runs) for kind, runs in results.items()}
    kept = {kind: runs[0][2] for kind, runs in results.items()}
    for kind in results:
        print(f"{kind:8} best step {seconds[kind]:.2f} s, {kept[kind] / 2**20:.0f} MiB kept")
    if not (draws and all(draw.served for draw in draws)):
        raise SystemExit("the converted step left draws to stock")
    if kept["enabled"] >= kept["stock"]:
        raise SystemExit("the converted step saved no memory")
    speed, saving = seconds["stock"] / seconds["enabled"], 1 - kept["enabled"] / kept["stock"]
    print(f"With torchrand: {speed:.2f} times the speed, and {saving:.0%} less memory")


if __name__ == "__main__":
    main()
