"""Puts `enable`'s settings in force, and takes them out again."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from .. import _settings
from .._kernels.native import entry
from .._settings import Settings
from .._sources import gpu_keys
from .._torch import compiler
from .._torch.patches import Patch, holding
from .._version import __version__
from . import compiled_stock, python_patches, registration

lock = threading.RLock()
_undo = contextlib.ExitStack()


def _publish(settings: Settings | None) -> None:
    _settings.current = settings
    gpu_keys.follow_settings()


def _switch_on(settings: Settings, undo: contextlib.ExitStack) -> None:
    python_patches.prepare_for_enable()
    undo.callback(compiler.forget_compiled_code)
    compiled_stock.seen.forget()
    undo.callback(compiler.tag_caches(f"+torchrand {__version__}, {settings}"))

    random_ = registration.stock_kernel("random_.from", "CPU")
    entry.use_key_kernel(functools.partial(random_, registration.key_set("CPU")))
    undo.callback(entry.use_key_kernel, None)

    _publish(settings)
    undo.callback(_publish, None)

    registration.register(settings, undo)
    compiler.forget_compiled_code()
    undo.enter_context(
        holding(Patch.ATEN_KERNELS, Patch.COMPILER_CACHE_TAG, Patch.SPAWNED_PROCESSES)
    )


def switch(settings: Settings | None) -> None:
    """None gives the calls back to stock."""
    global _undo
    with lock:
        if settings == _settings.current:
            return
        _undo.close()
        if settings is not None:
            with contextlib.ExitStack() as undo:  # which leaves torch as it was, if this fails
                _switch_on(settings, undo)
                _undo = undo.pop_all()


@contextlib.contextmanager
def switched(settings: Settings | None) -> Iterator[None]:
    """Has these settings hold in every thread, for the length of the block."""
    with lock:
        before = _settings.current
        if settings != before:
            try:
                switch(settings)
                yield
            finally:
                switch(before)
            return
    yield
