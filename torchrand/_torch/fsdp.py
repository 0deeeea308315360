"""Telling FSDP2's gathered copies of parameters from the parameters themselves."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from .lookup import require, unsupported
from .private import storage_address

_FEATURE = "changing a model under FSDP2"


def _gathered() -> Iterator[tuple[Any, Tensor, Tensor]]:
    """For the modules that are not resharded: the module, a parameter, and its gathered copy."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return
    for module in list(
        require(_FEATURE, "torch.distributed._composable_state:_module_state_mapping")
    ):
        if isinstance(module, fsdp.FSDPModule):
            try:
                yield from [(module, *pair) for pair in _copies_of(module._get_fsdp_state())]
            except AttributeError as error:
                raise unsupported(_FEATURE, str(error)) from None


def _copies_of(state: Any) -> Iterator[tuple[Tensor, Tensor]]:
    has_many = hasattr(state, "_fsdp_param_groups")  # as in later versions
    for group in filter(None, state._fsdp_param_groups if has_many else [state._fsdp_param_group]):
        for each in () if group.is_sharded else group.fsdp_params:
            copy = each._unsharded_param if group.is_unsharded else each._sharded_post_forward_param
            yield each.sharded_param, copy


def has_gathered_copy(tensors: Sequence[object]) -> bool:
    """Whether one of these is such a copy, or a view of one."""
    copies = {storage_address(copy) for *_, copy in _gathered()} - {0}
    return bool(copies) and any(
        isinstance(x, Tensor) and storage_address(x) in copies for x in tensors
    )


def reshard(params: Sequence[Tensor]) -> None:
    """Has the modules that own these parameters drop any copies that they have gathered."""
    ids = set(map(id, params))
    for module in {module for module, param, _ in _gathered() if id(param) in ids}:
        module.reshard()
