"""The stock calls that `enable(drop_in=True)` keeps as stock's, with no warning."""

from .._torch import compiler, private
from .._types import Args, Kwargs
from .counts import tensors_among
from .table import RANDPERM, Call

LEAST_SERVED = 1024  # elements of an eager draw on the CPU

_ORDER = "randperm decides splits and orders"
_SMALL = f"it has fewer than {LEAST_SERVED:,} elements"
_NO_VALUES = "it draws nothing"


def reason_to_keep(call: Call, args: Args, kwargs: Kwargs) -> str | None:
    """Why a call that names no generator stays stock's, or None if it is served.

    A checkpoint's recomputation must get the same answer, so no mode and no gradient plays a part.
    """
    if call is RANDPERM:
        return _ORDER
    tensors = tensors_among(args, kwargs)
    device = kwargs.get("device") or (tensors[0].device if tensors else None)
    if device is not None and device.type == "meta":
        return _NO_VALUES
    is_eager = not (compiler.is_tracing() or private.transforming())
    is_plain = is_eager and len(tensors) > 0 and all(map(private.has_no_handler, tensors))
    if is_plain and tensors[0].is_cpu and not tensors[0].is_nested:
        return _SMALL if call.elements(args, kwargs) < LEAST_SERVED else None
    return _NO_VALUES if call.is_idle(args, kwargs) else None
