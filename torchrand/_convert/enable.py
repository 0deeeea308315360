"""Serves stock PyTorch's random calls with torchrand, in the whole program."""

from __future__ import annotations

from .. import _settings
from .._arguments.numbers import check_flag
from .._settings import Settings
from .._torch import checkpoints, dispatcher
from .recomputation import follow_checkpoints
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
            checkpoints.prove_wrapping_if_used()
            switch(settings)


def enable(*, attention: bool = False, drop_in: bool = False) -> None:
    """Has torchrand serve stock's random calls, such as `torch.rand` and `nn.Dropout`, from now on.

    It holds in every thread, and in the processes that `multiprocessing` starts afterwards. Code
    that was compiled before is compiled again. A draw that torchrand cannot make is left to stock,
    with a warning.

    `enable` and `disable` may come between a checkpointed forward and its backward, which then
    recomputes with the forward's settings. Only a forward from before the program's first `enable`
    or `override` cannot be followed, and its backward is warned of.

    Args:
        attention: Whether to serve the dropout of `scaled_dot_product_attention` on a GPU too,
            which puts torchrand's fused kernel in place of stock's.
        drop_in: Whether to keep what programs rely on. Calls that name a `torch.Generator`,
            `randperm`, and eager draws of fewer than 1,024 elements on the CPU stay stock's, and a
            GPU's draws follow that GPU's generator. Without it every draw is torchrand's, and a
            seed gives the same values on every device.

    Returns:
        Nothing. Calling it again changes only the options.

    Example:
        >>> tr.enable(drop_in=True)
        >>> _ = torch.manual_seed(1)
        >>> x = torch.rand(2000)
        >>> tr.disable()
        >>> torch.equal(x, tr.rand(2000, generator=torch.manual_seed(1)))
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
