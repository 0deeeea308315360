"""The other libraries that a row is timed against, where they are installed.

Each function gives, for a row's name, the ways in which that library can make n values.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness.timing import Job

Ways = dict[str, list[Job]]


def numpy_ways(n: int) -> Ways:
    import numpy as np

    g, f32 = np.random.Generator(np.random.SFC64(0)), np.float32  # its fastest engine
    jobs: dict[str, Job] = {
        "uniform": partial(g.random, n, f32),
        "normal": partial(g.standard_normal, n, f32),
        "exponential": partial(g.standard_exponential, n, f32),
        "log-normal": lambda: np.exp(g.standard_normal(n, f32)),
        "Bernoulli": lambda: g.random(n, f32) < 0.3,
        "float64 uniform": partial(g.random, n),
        "float64 normal": partial(g.standard_normal, n),
        "binomial(100, 0.3)": partial(g.binomial, 100, 0.3, n),
        "binomial, tensor parameters": partial(g.binomial, np.full(n, 100), np.full(n, 0.3)),
        "gamma(2.5)": partial(g.standard_gamma, 2.5, n, f32),
        "gamma, tensor parameter": partial(g.standard_gamma, np.full(n, 2.5, f32), n, f32),
        "poisson(30)": partial(g.poisson, 30, n),
        "poisson, tensor parameter": partial(g.poisson, np.full(n, 30.0)),
        "randint": partial(g.integers, 1000, size=n),
        "randperm": partial(g.permutation, n),
    }
    return {name: [job] for name, job in jobs.items()}


def jax_ways(n: int) -> Ways:
    import jax
    from jax import random

    full, shape = partial(jax.numpy.full, n, dtype="float32"), (n,)
    functions: dict[str, tuple[Callable[..., Any], Any]] = {
        "uniform": (lambda k, _: random.uniform(k, shape), 0),
        "normal": (lambda k, _: random.normal(k, shape), 0),
        "exponential": (lambda k, _: random.exponential(k, shape), 0),
        "log-normal": (lambda k, _: random.lognormal(k, shape=shape), 0),
        "truncated normal": (lambda k, _: random.truncated_normal(k, -2, 2, shape), 0),
        "Bernoulli": (lambda k, _: random.bernoulli(k, 0.3, shape), 0),
        "dropout, forward and backward": (
            lambda k, x: jax.vjp(lambda x: x * random.bernoulli(k, 0.9, shape) / 0.9, x)[1](x),
            full(1.0),
        ),
        "bfloat16 normal": (lambda k, _: random.normal(k, shape, "bfloat16"), 0),
        "binomial(100, 0.3)": (lambda k, _: random.binomial(k, 100, 0.3, shape), 0),
        "gamma(2.5)": (lambda k, _: random.gamma(k, 2.5, shape), 0),
        "poisson(30)": (lambda k, _: random.poisson(k, 30, shape), 0),
        "randint": (lambda k, _: random.randint(k, shape, 0, 1000), 0),
        "randperm": (lambda k, _: random.permutation(k, n), 0),
        "multinomial": (lambda k, x: random.categorical(k, x.reshape(32, -1)), full(1.0)),
    }

    def job(function: Callable[..., Any], operand: Any) -> Job:
        compiled, key = jax.jit(function), random.key(0)
        return lambda: jax.block_until_ready(compiled(key, operand))

    return {name: [job(*entry)] for name, entry in functions.items()}


# oneMKL's engines with long periods: MT19937, MT2203, SFMT19937, ARS5 and Philox4x32-10.
_ENGINES = [number << 20 for number in (8, 9, 13, 15, 16)]


@functools.cache
def _mkl() -> Any:
    os.environ["MKL_THREADING_LAYER"] = "SEQUENTIAL"
    (file,) = [
        f for f in importlib.metadata.files("mkl") or [] if f.name.startswith("libmkl_rt.so")
    ]
    return ctypes.CDLL(os.path.normpath(str(file.locate())))


def mkl_ways(n: int) -> Ways:
    f, d, i = ctypes.c_float, ctypes.c_double, ctypes.c_int
    # The routine, its methods, the dtype that it writes, and its parameters.
    calls: dict[str, tuple[str, list[int], torch.dtype, list[Any]]] = {
        "uniform": ("vsRngUniform", [0], torch.float32, [f(0), f(1)]),
        "normal": ("vsRngGaussian", [1, 2], torch.float32, [f(0), f(1)]),
        "exponential": ("vsRngExponential", [0], torch.float32, [f(0), f(1)]),
        "log-normal": ("vsRngLognormal", [0, 1], torch.float32, [f(1), f(2), f(0), f(1)]),
        "Bernoulli": ("viRngBernoulli", [0], torch.int32, [d(0.3)]),
        "float64 uniform": ("vdRngUniform", [0], torch.float64, [d(0), d(1)]),
        "float64 normal": ("vdRngGaussian", [1, 2], torch.float64, [d(0), d(1)]),
        "binomial(100, 0.3)": ("viRngBinomial", [0], torch.int32, [i(100), d(0.3)]),
        "gamma(2.5)": ("vsRngGamma", [0], torch.float32, [f(2.5), f(0), f(1)]),
        "poisson(30)": ("viRngPoisson", [0], torch.int32, [d(30)]),
        "randint": ("viRngUniform", [0], torch.int32, [i(0), i(1000)]),
    }

    def job(engine: int, routine: str, method: int, dtype: torch.dtype, params: list[Any]) -> Job:
        stream = ctypes.c_void_p()
        _mkl().vslNewStream(ctypes.byref(stream), engine, 1)

        def run() -> None:
            out = torch.empty(n, dtype=dtype)
            if getattr(_mkl(), routine)(
                method, stream, n, ctypes.c_void_p(out.data_ptr()), *params
            ):
                raise RuntimeError(f"{routine} failed")

        return run

    return {
        name: [
            job(engine, routine, method, dtype, params) for engine in _ENGINES for method in methods
        ]
        for name, (routine, methods, dtype, params) in calls.items()
    }


def installed(n: int) -> dict[str, Ways]:
    found = {}
    for name, package, ways in [
        ("NumPy", "numpy", numpy_ways),
        ("JAX", "jax", jax_ways),
        ("oneMKL", "mkl", mkl_ways),
    ]:
        try:
            importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            print(f"{name} is not installed (pip install {package}), so it is left out")
        else:
            found[name] = ways(n)
    return found
