"""A logits processor that chooses each row's token from that row's own key."""

from __future__ import annotations

import torch
from torch import Tensor

from .._arguments.docstrings import documented
from .._arguments.dtypes import FLOATING, INTEGER
from .._arguments.errors import bad_value
from .._arguments.tensors import check_rows, check_tensor
from .._sources.keys import as_key, fold_in
from .categorical import choose_by_logits
from .filtering import OFF, Setting, check_setting

_FUNCTION = "TokenSampler"


@documented
class TokenSampler:
    """Samples tokens inside `generate(logits_processor=[...])`, each row from its own key.

    It leaves only the chosen token finite, so that `generate` takes it whether it samples or not.
    A row's nth new token, from 0, comes from `fold_in(key, n)`, whatever its batch and however far
    its prompt was padded. Each call must be given the whole text. The count starts again with a new
    prompt, which is one that parts from the last text before its own last token.

    Args:
        key: Keys of shape `(rows, 2)`, or one key that every row then has.
        {token_settings}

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
        temperature: float | Tensor = 1.0,
        top_k: int | Tensor | None = None,
        top_p: Setting = None,
        min_p: Setting = None,
    ) -> None:
        self._key = as_key(_FUNCTION, "key", key).clone()
        if key.dim() > 2:
            raise bad_value(_FUNCTION, "key", "have shape (rows, 2) or (2,)", tuple(key.shape))
        self._settings = temperature, top_k, top_p, min_p
        for name, value in zip(OFF, self._settings, strict=True):
            check_setting(_FUNCTION, name, value)
        self.reset()

    def reset(self) -> None:
        """Has the count start again, even if the next prompt follows the last text."""
        self._last: tuple[Tensor, Tensor] | None = None  # the tokens, and how many were new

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

        made = self._tokens_made(input_ids).to(scores.device)
        self._key = self._key.to(scores.device)
        keys = fold_in(self._key, made)
        chosen = choose_by_logits(_FUNCTION, scores, 1, *self._settings, None, keys)
        self._last = input_ids.clone(), made
        return torch.full_like(scores, -torch.inf).scatter_(-1, chosen, scores.gather(-1, chosen))

    def _tokens_made(self, input_ids: Tensor) -> Tensor:
        """For each row. It is found on the device, so that nothing waits for a GPU."""
        rows, length = input_ids.shape
        if self._last is None or len(self._last[0]) != rows:
            return input_ids.new_zeros(rows, dtype=torch.int64)
        tokens, made = (each.to(input_ids.device) for each in self._last)
        step = length - tokens.shape[1]  # below 1 where assisted decoding goes back
        if step > 1 or length == 0:
            return torch.zeros_like(made)
        goes_on = (input_ids[:, :-1] == tokens[:, : length - 1]).all(-1)
        return (made + step).clamp_(min=0) * goes_on
