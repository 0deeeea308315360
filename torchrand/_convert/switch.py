"""Puts the kernels of `enable` and of `record` in force, and takes them out again."""

import contextlib
import os
import threading
from collections.abc import Iterator

from .. import _settings
from .._record import logs
from .._settings import Settings
from .._sources import checkpoint, replay
from .._sources.overrides import marks
from .._torch import compiler
from .._torch.patches import Patch, holding, is_in_force
from .._version import __version__
from . import python_patches, registration

lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
_converting, _listening = contextlib.ExitStack(), contextlib.ExitStack()
_has_checkpoints = False


def _convert(settings: Settings) -> None:
    with contextlib.ExitStack() as undo:  # which leaves torch as it was, if this fails
        if not settings.drop_in:
            python_patches.prepare_for_enable()
        undo.callback(compiler.forget_compiled_code)
        undo.callback(compiler.tag_caches(f"+torchrand {__version__}, {settings}"))
        _settings.current = settings
        undo.callback(setattr, _settings, "current", None)
        registration.register(registration.converters(settings), undo)
        compiler.forget_compiled_code()
        undo.enter_context(
            holding(Patch.ATEN_KERNELS, Patch.COMPILER_CACHE_TAG, Patch.SPAWNED_PROCESSES)
        )
        _converting.push(undo.pop_all())


def _listen(for_checkpoints: bool = False) -> None:
    """Watches stock's draws while a record is open, and from a checkpoint to the next switch."""
    global _has_checkpoints
    with lock:
        _has_checkpoints |= for_checkpoints and _settings.current is not None
        if not (logs.open_records or _has_checkpoints):
            _listening.close()
        elif not is_in_force(Patch.LISTENING_KERNELS):
            registration.register(registration.listeners(_settings.current), _listening)
            _listening.enter_context(holding(Patch.LISTENING_KERNELS))


@contextlib.contextmanager
def _replaying_named() -> Iterator[None]:
    before, marks.replays_named = marks.replays_named, _settings.current is not None
    try:
        if marks.replays_named and not _has_checkpoints:
            _listen(for_checkpoints=True)
        yield
    finally:
        marks.replays_named = before


logs.on_change.append(_listen)
checkpoint.watchers.append(_replaying_named)


def switch(settings: Settings | None) -> None:
    """None gives the calls back to stock."""
    global _has_checkpoints
    with lock:
        if settings == _settings.current:
            return
        _listening.close()
        _converting.close()
        _has_checkpoints = False
        try:
            if settings is not None:
                _convert(settings)
        finally:
            _listen()


@contextlib.contextmanager
def switched(settings: Settings | None) -> Iterator[None]:
    """Has these settings hold in every thread, for the length of the block."""
    with lock:
        before = _settings.current
        try:
            switch(settings)
            yield
        finally:
            switch(before)


replay.switchers.append(switched)
