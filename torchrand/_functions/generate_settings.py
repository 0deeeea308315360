"""The settings of the Hugging Face `generate` that is calling a TokenSampler.

`generate` applies its temperature and filters after the user's processors, when a sampler has left
only one token, and it tells a processor nothing. So they are read from its frames.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from .._torch import frames

_PACKAGE = "transformers.generation"
_SETTINGS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
# These come after those four, and keep no state, so they can be called an extra time.
_LATER_FILTERS = "TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper"
_HARMLESS = ("LogitNormalization",)


class Generate(NamedTuple):
    settings: dict[str, Any]
    filters: list[Callable[[Tensor, Tensor], Tensor]]
    texts_per_prompt: int


def _asks_for_top_k(generate: FrameType) -> bool:
    """Whether the call or the model sets one. `generate` falls back on 50 if neither does."""
    call = generate.f_back.f_locals if generate.f_back else {}  # which has the original arguments
    if not {"args", "kwargs"} <= call.keys():
        return True
    given = generate.f_locals["self"].generation_config, *call["args"], *call["kwargs"].values()
    configs = [each for each in given if type(each).__module__.startswith(_PACKAGE)]
    found = call["kwargs"].get("top_k"), *[getattr(each, "top_k", None) for each in configs]
    return any(each is not None for each in found)


def _later_processors(stack: list[FrameType]) -> Iterator[Any]:
    """Those after the running one, which is the sampler or a wrapper of it, in each list."""
    for names in [frame.f_locals for frame in stack]:
        if isinstance(processors := names.get("self"), list):
            yield from processors[processors.index(names["processor"]) + 1 :]


def calling_generate() -> Generate:
    """Raises for what a sampler cannot serve. Outside `generate` there are no settings."""
    found = Generate({}, [], 1)
    stack = [frame for frame in frames.outwards() if frames.module_of(frame).startswith(_PACKAGE)]
    for processor in _later_processors(stack):
        name = type(processor).__name__
        if name in _SETTINGS:
            found.settings[_SETTINGS[name]] = getattr(processor, _SETTINGS[name])
        elif name in _LATER_FILTERS:
            found.filters.append(processor)
        elif type(processor).__module__.startswith(_PACKAGE) and name not in _HARMLESS:
            raise ValueError(
                f"torchrand.TokenSampler: generate would apply {name} after the token has been "
                "chosen. Put it before the sampler in logits_processor, and not in the settings"
            )
    for generate in [frame for frame in stack if frame.f_code.co_name == "generate"][-1:]:
        config = generate.f_locals["generation_config"]
        if (config.num_beams or 1) > 1:
            raise ValueError("torchrand.TokenSampler cannot serve beam search: pass num_beams=1")
        if not _asks_for_top_k(generate):
            found.settings.pop("top_k", None)
        return found._replace(texts_per_prompt=config.num_return_sequences or 1)
    return found
