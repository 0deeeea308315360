"""Assertions and samples that many tests share."""

import contextlib
import itertools
import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchrand as tr
from torchrand._kernels import native

ROOT = Path(__file__).parents[2]
KEY = tr.key(20261225)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same(actual, expected):
    """Equal dtypes, shapes and bits, on whatever devices. One NaN is as good as another."""
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = _BITS[actual.element_size()]
    differ = actual.contiguous().view(bits) != expected.contiguous().view(bits)
    if differ.any() and actual.is_floating_point():
        differ &= ~(actual.double().isnan() & expected.double().isnan())
    assert not differ.any(), f"{int(differ.sum())} differ, the first at {differ.nonzero()[0]}"


def assert_mean(samples, expected, std=None):
    """The mean is within five standard errors."""
    samples = samples.detach().double()
    error = float(samples.std() if std is None else std) / math.sqrt(samples.numel())
    assert abs(float(samples.mean()) - expected) <= 5 * error, (samples.mean(), expected, error)


def assert_rate(hits, n, p):
    assert abs(int(hits) - n * p) <= 5 * math.sqrt(n * p * (1 - p)), (int(hits), n * p)


def assert_moments(samples, mean, variance):
    assert_mean(samples, mean)
    assert_mean((samples.double() - mean) ** 2, variance)


def chunks(function, *params, total, **options):
    """`total` values of one stream, a few million at a time."""
    generator = tr.Generator(7)
    for _ in range(total // 4_000_000):
        yield function(*params, 4_000_000, generator=generator, **options)


@contextlib.contextmanager
def cpu_path(name):
    before = tr.info()["cpu_path"]
    native.use_cpu_path(name)
    try:
        yield
    finally:
        native.use_cpu_path(before)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def enabled(**options):
    tr.enable(**options)
    try:
        yield
    finally:
        tr.disable()


@contextlib.contextmanager
def both(outer, inner):
    with outer(), inner():
        yield


def everything(**options):
    return enabled(drop_in=False, **options)


# The ways to convert every draw, and the ways to convert dropouts.
each_conversion = pytest.mark.parametrize(
    "converted", [everything, tr.override], ids=["everything", "override"]
)
each_dropout_conversion = pytest.mark.parametrize(
    "converted", [enabled, everything, tr.override], ids=["enable", "everything", "override"]
)
each_enable = pytest.mark.parametrize(
    "converted", [enabled, everything], ids=["enable", "everything"]
)


def interrupted_after_the_write(function):
    """Raises Ctrl-C at the first moment at which Python could, once an update has been made."""

    def profile(frame, event, called):
        if event == "c_return" and called is native.entry.update:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            function()
        finally:
            sys.setprofile(None)


def saved_bytes(function):
    """What autograd keeps while `function` runs."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function()
    return sum(t.numel() * t.element_size() for t in saved)


def _memory_events(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    return [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]


def allocations(function):
    """The sizes of the CPU allocations of a kilobyte or more that `function` makes."""
    return [event.nbytes() for event in _memory_events(function) if event.nbytes() >= 1024]


def python(*arguments, cwd=ROOT, **environment):
    path = f"{cwd}:{ROOT / 'tools'}:{ROOT / 'build_support'}"
    env = {**os.environ, "PYTHONPATH": path, **environment}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)


def torchrun(processes, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    where = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={processes}"]
    return python(
        "-m",
        "torch.distributed.run",
        *where,
        *arguments,
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
    )


def with_gradient(function, x):
    """function(x), and the gradient of a weighted sum of it."""
    x = x.detach().requires_grad_()
    y = function(x)
    (y * torch.linspace(1, 2, y.numel()).view(y.shape)).sum().backward()
    return y.detach(), x.grad


def assert_alike(actual, expected):
    """Pairs from with_gradient: the same values, and gradients that differ by rounding at most."""
    assert_same(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1])


STOCK_DRAW = re.compile(
    r"aten::.*(rand|uniform|normal|bernoulli|dropout|poisson|nomial|exponential|gamma$|dirichlet|attention)"
)


def stock_draws(function):
    """The random kernels of stock PyTorch that the profiler sees while `function` runs."""
    with torch.profiler.profile() as profile:
        function()
    return sorted({event.name for event in profile.events() if STOCK_DRAW.match(event.name)})


def peak_bytes(function):
    """The most CPU memory that `function` has allocated at one time."""
    events = sorted(_memory_events(function), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))
