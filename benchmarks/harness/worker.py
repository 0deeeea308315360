"""Runs measurements in another process, so that a crash or a hang costs only one of them.

A CUDA error such as a bad address spoils every later call in its process, so catching it is not
enough.
"""

from __future__ import annotations

import multiprocessing
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch


class Failure(Exception):
    """A call raised an error, ended its process, or took too long."""


def finish() -> None:
    """Waits for the GPU, if this process has used it."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _is_sound() -> bool:
    try:
        finish()
    except RuntimeError:
        return False
    return True


def _serve(make: Callable[[], object], pipe: Connection) -> None:
    served = make()
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            return
        try:
            result = getattr(served, method)(*args)
            finish()  # so that a kernel's error is blamed on the call that launched it
            pipe.send((result, None, True))
        except Exception:
            pipe.send((None, traceback.format_exc(), _is_sound()))


class Worker:
    """Calls the methods of `make()` in a process of its own, and starts another if that is lost."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make
        self._process: BaseProcess | None = None

    def send(self, method: str, *args: object) -> None:
        """Starts a call, which has the `limit` of `receive` from now."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self._make, theirs))
            self._process.start()
            theirs.close()
        self._sent = time.monotonic()
        try:
            self._pipe.send((method, args))
        except OSError:
            raise self._lost() from None

    def receive(self, limit: float) -> Any:
        """The call's result, if it comes within `limit` seconds."""
        if not self._pipe.poll(max(0, self._sent + limit - time.monotonic())):
            self.close(patience=0)
            raise Failure(f"it took more than {limit:g} s")
        try:
            result, error, is_sound = self._pipe.recv()
        except (EOFError, OSError):
            raise self._lost() from None
        if not is_sound:
            self.close(patience=0)
        if error:
            raise Failure(error)
        return result

    def call(self, method: str, *args: object, limit: float = 120) -> Any:
        self.send(method, *args)
        return self.receive(limit)

    def _lost(self) -> Failure:
        return Failure(f"its process ended with status {self.close()}")

    def close(self, patience: float = 3) -> int | None:
        """Ends the process, by force after `patience` seconds, and returns its status."""
        process, self._process = self._process, None
        if process is None:
            return None
        self._pipe.close()
        process.join(patience)
        process.kill()
        process.join()
        return process.exitcode
