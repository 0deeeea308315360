"""A logits processor that chooses each row's token from that row's own key."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._arguments.docstrings import TOKENS, documented
from .._arguments.dtypes import FLOATING, INTEGER
from .._arguments.errors import bad_value
from .._arguments.memory import is_concrete
from .._arguments.tensors import check_rows, check_tensor
from .._arguments.warning import warn_once
from .._kernels import cuda
from .._operators.through_cpu import on_cpu
from .._record.listening import listed_as
from .._sources.keys import as_key, fold_in
from .categorical import choose_by_logits, kept_logits
from .filtering import OFF, Setting, check_setting
from .generate_settings import Generate, calling_generate

_FUNCTION = "TokenSampler"
_EQUAL_ROWS = (
    "torchrand.TokenSampler has one key for rows with equal prompts, so they will get equal texts. "
    "Give it a key for each row: tr.split(key, rows)"
)


def _scaled(logits: Tensor, temperatures: Tensor) -> Tensor:
    """The logits over their temperatures, less the highest."""
    logits = logits.detach().to(torch.promote_types(logits.dtype, torch.float32))
    coldness = (1 / temperatures).clamp(max=torch.finfo(logits.dtype).max).to(logits.dtype)
    return (logits - logits.amax(-1, keepdim=True)).mul_(coldness)


def _log_prob(kept: Tensor, temperatures: Tensor, chosen: Tensor) -> Tensor:
    """The log-probability of each row's chosen class. A greedy choice is certain."""
    found = _scaled(kept, temperatures).log_softmax(-1).gather(-1, chosen)
    return torch.where(temperatures == 0, 0, found)


def _warn_of_equal_rows(input_ids: Tensor) -> None:
    """Reading the tokens waits for a GPU, so this is called only for a new prompt."""
    can_look = is_concrete(input_ids) and not cuda.is_capturing(input_ids.device)
    if can_look and len(set(map(tuple, input_ids.tolist()))) < len(input_ids):
        warn_once(_FUNCTION, _EQUAL_ROWS)


@documented(TOKENS)
class TokenSampler:
    """Samples tokens inside `generate(logits_processor=[...])`, each row from its own key.

    It leaves only the chosen token finite, so that `generate` takes it whether it samples or not.
    A row's nth new token, from 0, comes from `fold_in(key, n)`, whatever its batch and however far
    its prompt was padded. Each call must be given the whole text. The count starts again with a new
    prompt. A prompt is new unless all but its last token repeat the start of the previous text.

    A setting that the sampler is not given is the one that `generate` would apply with `do_sample`,
    from its arguments or the model's generation config, but not the `top_k=50` that it falls back
    on. `log_probs` has the log-probabilities of the chosen tokens, even those that `generate`
    replaces with padding, or that assisted decoding rejects in its last round.

    Beam search is a `ValueError`, and so is one key for `num_return_sequences` texts. Other equal
    prompts with one key get equal texts, and a warning.

    Args:
        key: Keys of shape `(rows, 2)`, or one key that every row then has.

    Example:
        >>> sampler = tr.TokenSampler(tr.key([7, 8]), top_k=3)
        >>> sampler(torch.tensor([[5], [6]]), torch.tensor([[1.0, 2.0, 0.0, 2.0]] * 2))
        tensor([[-inf, 2., -inf, -inf],
                [-inf, -inf, -inf, 2.]])
    """

    def __init__(
        self,
        key: Tensor,
        *,
        temperature: Setting = None,
        top_k: int | Tensor | None = None,
        top_p: Setting = None,
        min_p: Setting = None,
    ) -> None:
        self._key = as_key(_FUNCTION, "key", key).clone()
        if key.dim() > 2:
            raise bad_value(_FUNCTION, "key", "have shape (rows, 2) or (2,)", tuple(key.shape))
        self._settings = temperature, top_k, top_p, min_p
        for name, value in zip(OFF, self._settings, strict=True):
            if value is not None:
                check_setting(_FUNCTION, name, value)
        self.reset()

    def reset(self) -> None:
        """Has the count start again, even if the next prompt follows the last text."""
        self._last: tuple[Tensor, Tensor] | None = None  # the tokens, and how many were new
        self._log_probs = torch.empty(0, 0, device="cpu")  # the last column is the newest token's

    @property
    def log_probs(self) -> Tensor:
        """The log-probability of each new token after the temperature and filters, for each row.

        If some rows have started again since others did, the front of theirs is NaN.
        """
        if self._last is None or len(self._last[1]) == 0:
            return self._log_probs
        made = self._last[1][:, None].to(self._log_probs.device)
        age = torch.arange(int(made.max()), -1, -1, device=made.device)
        return self._log_probs[:, -len(age) :].masked_fill(age > made, torch.nan)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        """A sampler that 0.2.0 pickled has no log-probabilities for the tokens that it has made."""
        vars(self).update(stored)
        if "_log_probs" not in stored:
            shape = (0, 0) if self._last is None else self._last[0].shape
            self._log_probs = torch.full(shape, torch.nan, device="cpu")

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        check_tensor(_FUNCTION, "input_ids", input_ids, INTEGER)
        check_rows(_FUNCTION, "scores", scores, FLOATING)
        if input_ids.dim() != 2 or scores.shape[:-1] != input_ids.shape[:1]:
            needs = "have the shapes (rows, length) and (rows, classes)"
            found = tuple(input_ids.shape), tuple(scores.shape)
            raise bad_value(_FUNCTION, "input_ids and scores", needs, found)
        if self._key.shape[:-1] not in ((), scores.shape[:-1]):
            needs = f"have one key for each of the {len(scores)} rows"
            raise bad_value(_FUNCTION, "key", needs, f"shape {tuple(self._key.shape)}")

        generate = Generate({}, [], 1) if torch.compiler.is_compiling() else calling_generate()
        if generate.texts_per_prompt > 1 and self._key.dim() == 1:
            raise ValueError(_EQUAL_ROWS)
        step = self._step(input_ids)
        if step != 1 and self._key.dim() == 1 and len(input_ids) > 1:
            _warn_of_equal_rows(input_ids)
        tokens, logits = on_cpu(input_ids), on_cpu(scores)
        made = self._tokens_made(tokens, step).to(logits.device)
        self._key = self._key.to(logits.device)
        kept, temperatures = kept_logits(_FUNCTION, logits, *self._settings_in(generate))
        for each in generate.filters:  # whose own tensors are on the model's device
            filtered = each(input_ids, _scaled(kept, temperatures).to(scores.device))
            kept = kept.masked_fill(on_cpu(filtered.isinf()), -torch.inf)
        keys = fold_in(self._key, made)
        with listed_as(device=scores.device):
            chosen = choose_by_logits(_FUNCTION, kept, temperatures, 1, None, keys)
        self._note(_log_prob(kept, temperatures, chosen).to(scores.device), step)
        self._last, chosen = (tokens.clone(), made), chosen.to(scores.device)
        return torch.full_like(scores, -torch.inf).scatter_(-1, chosen, scores.gather(-1, chosen))

    def _settings_in(self, generate: Generate) -> list[Any]:
        """The temperature and the filters' settings: its own, or else those of `generate`."""
        theirs = {"temperature": 1.0} | generate.settings
        pairs = zip(OFF, self._settings, strict=True)
        return [theirs.get(name) if own is None else own for name, own in pairs]

    def _step(self, input_ids: Tensor) -> int | None:
        """How much longer the text is than the last, or None if its shape makes it a new prompt."""
        rows, length = input_ids.shape
        if self._last is None or len(self._last[0]) != rows or length == 0:
            return None
        step = length - self._last[0].shape[1]  # below 1 where assisted decoding goes back
        return step if step <= 1 else None

    def _note(self, newest: Tensor, step: int | None) -> None:
        """Appends a column of log-probabilities, after dropping those that were taken back."""
        count = 0 if step is None else max(self._log_probs.shape[1] + step - 1, 0)
        earlier = [self._log_probs[:, :count].to(newest)] if count else []
        self._log_probs = torch.cat([*earlier, newest], 1)

    def _tokens_made(self, input_ids: Tensor, step: int | None) -> Tensor:
        """Counts each row's new tokens. It stays on the device, so that nothing waits for a GPU."""
        rows, length = input_ids.shape
        if self._last is None or step is None:
            return input_ids.new_zeros(rows, dtype=torch.int64)
        tokens, made = (each.to(input_ids.device) for each in self._last)
        goes_on = (input_ids[:, :-1] == tokens[:, : length - 1]).all(-1)
        return (made + step).clamp_(min=0) * goes_on
