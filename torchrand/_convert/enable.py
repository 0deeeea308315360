"""Serves stock PyTorch's random calls with torchrand, in the whole program."""

from __future__ import annotations

from .. import _settings
from .._arguments.numbers import check_flag
from .._settings import Settings
from .._sources.replay import follow_checkpoints
from .._torch import checkpoints, dispatcher
from .switch import lock, switch
from .written_attention import recognise_attention


class _Inherited:
    """Enables torchrand in the spawned process that unpickles it. A forked one needs nothing."""

    def __reduce__(self) -> tuple[object, ...]:
        return _inherit, (_settings.current,)


def _inherit(settings: Settings | None) -> _Inherited:
    if settings is not None:
        enable(**settings._asdict())
    return _Inherited()


def _change_to(settings: Settings | None) -> None:
    with lock:
        if settings != _settings.current:
            follow_checkpoints()
            checkpoints.prove_following_if_used()
            switch(settings)


def enable(*, attention: bool = False, drop_in: bool = True) -> None:
    """Has torchrand serve stock's dropouts, and attention with dropout, from now on.

    Every other draw stays stock's. So whatever a seed decides before the first dropout, such as
    weights and splits, is as it was. It holds in every thread, and in the processes that
    `multiprocessing` starts afterwards. Code that was compiled before is compiled again.

    `enable` and `disable` may come between a checkpointed forward and its backward, which then
    recomputes with the forward's settings. Where that cannot be done, as for a forward from before
    the program's first `enable`, backward raises a `RuntimeError`.

    Args:
        attention: Whether to serve the dropout of `scaled_dot_product_attention` on a GPU too,
            which puts torchrand's fused kernel in place of stock's.
        drop_in: False converts every draw, such as `torch.rand`, `torch.nn.init` and those that
            name a `torch.Generator`, and warns of any that it cannot. A seed then gives other
            weights and splits than in stock.

    Returns:
        Nothing. Calling it again changes only the options.

    Example:
        >>> tr.enable()
        >>> _ = torch.manual_seed(1)
        >>> y = torch.nn.functional.dropout(torch.ones(9))
        >>> tr.disable()
        >>> torch.equal(y, tr.dropout(torch.ones(9), generator=torch.manual_seed(1)))
        True
    """
    check_flag("enable", "attention", attention)
    check_flag("enable", "drop_in", drop_in)
    recognise_attention()
    dispatcher.inherited_settings()["torchrand"] = _Inherited()
    _change_to(Settings(bool(attention), bool(drop_in)))


def disable() -> None:
    """Gives stock's random calls back to stock, after `enable`.

    Returns:
        Nothing. It does nothing if torchrand is not enabled.

    Example:
        >>> tr.disable()
    """
    if is_enabled():
        dispatcher.inherited_settings().pop("torchrand", None)
        _change_to(None)


def is_enabled() -> bool:
    """Says whether `enable` is in force.

    Returns:
        True between `enable` and `disable`. It takes no account of `override` and `patch`.

    Example:
        >>> tr.is_enabled()
        False
    """
    return _settings.current is not None
