"""BrownianMotion's law, its definition, and an SDE that it drives."""

import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from helpers import KEY, assert_same
from scipy import stats
from torch.testing import assert_close

import torchrand as tr

T0, T1, PATHS = -1.0, 2.0, 20_000
RESOLUTION = (T1 - T0) / 2**24


def motion(size=PATHS, dtype=torch.float64, **options):
    return tr.BrownianMotion(T0, T1, size, **{"key": KEY, "dtype": dtype, **options})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("cells", [1, 2, 3, 1000, 2**20 + 1, 2**21])
@pytest.mark.parametrize("first", [0, 2**23 - 2, 5_432_101])
def test_increments_are_independent_normals_down_to_the_resolution(first, cells, dtype):
    times, path = T0 + RESOLUTION * (first + cells * np.arange(5)), motion(dtype=dtype)
    steps = torch.stack([path(a, b) for a, b in itertools.pairwise(times)]).double()
    steps /= math.sqrt(cells * RESOLUTION)
    assert min(stats.kstest(step, "norm").pvalue for step in steps) > 1e-4
    assert (steps.cov() - torch.eye(4)).abs().max() < 0.05
    assert abs(stats.pearsonr(steps[0, 1:], steps[0, :-1]).statistic) < 0.03


def test_the_covariance_at_any_times():
    times = tr.uniform(T0, T1, (8,), key=KEY, dtype=torch.float64)
    found = torch.stack([motion(100_000)(t) for t in times]).cov()
    assert_close(found, torch.minimum(times, times[:, None]) - T0, rtol=0.03, atol=0.02)


def test_the_path_is_straight_below_the_resolution():
    start, path = T0 + 12345 * RESOLUTION, motion(9)
    assert_close(4 * path(start, start + RESOLUTION / 4), path(start, start + RESOLUTION))


def test_it_is_the_midpoint_construction_of_the_docs():
    def normal(node):
        return tr.randn(5, key=tr.fold_in(tr.fold_in(KEY, node), 0), dtype=torch.float64)

    def path(time):
        (a, b), (left, right), node = (T0, T1), (0, math.sqrt(T1 - T0) * normal(0)), 1
        for _ in range(24):
            middle, value = (a + b) / 2, (left + right) / 2 + math.sqrt(b - a) / 2 * normal(node)
            if time < middle:
                b, right, node = middle, value, 2 * node
            else:
                a, left, node = middle, value, 2 * node + 1
        return left + (right - left) * (time - a) / (b - a)

    for time in T0, -0.3, 0.5, 1.2345678, T1:
        assert_close(
            motion(5)(time), path(time), rtol=0, atol=1e-11
        )  # a time rounds, on a steep path


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_increments_add_up_and_depend_on_no_query_row_or_device(dtype, device):
    keys, times = tr.split(tr.split(KEY, 3), 2), [T0, -0.25, 0.3, 0.30001, T1]
    path = motion((2, 3, 70), dtype, key=keys.to(device), device=device)
    steps = [path(a, b) for a, b in itertools.pairwise(times)]
    assert steps[0].dtype == dtype and steps[0].device.type == torch.device(device).type
    assert_close(sum(steps), path(T1), rtol=0, atol=30 * torch.finfo(dtype).eps)
    assert_same(steps[2][1, 2].cpu(), motion(70, dtype, key=keys[1, 2])(0.3, 0.30001))
    assert_same(pickle.loads(pickle.dumps(path))(0.3, -0.25), -steps[1])
    assert not path(0.3, 0.3).any() and not path(T0).any()


def test_it_keeps_its_own_key_and_leaves_the_generators_alone():
    key, state = KEY.clone(), torch.get_rng_state()
    path = tr.BrownianMotion(torch.tensor(0), np.float32(1), (), key=key)
    expected = path(0.5)
    key += 8
    with tr.per_sample(KEY, [1, 2, 3]):
        assert_same(path(torch.tensor(0.5)), expected)
    assert expected.shape == () and torch.equal(state, torch.get_rng_state())
    assert motion((0, 3), key=tr.split(KEY, 0))(1).shape == motion((0, 3))(1).shape == (0, 3)


@pytest.mark.parametrize(
    ("method", "kind", "tolerance"),
    [("euler", "ito", 0.03), ("milstein", "ito", 0.003), ("heun", "stratonovich", 0.003)],
)
def test_torchsde_solves_geometric_brownian_motion(method, kind, tolerance):
    torchsde = pytest.importorskip("torchsde")

    class Growth:
        noise_type, sde_type = "diagonal", kind

        def f(self, t, y):
            return 0.3 * y

        def g(self, t, y):
            return 0.5 * y

    path, times = tr.BrownianMotion(0, 0.7, (50, 2), key=KEY), torch.tensor([0, 0.7])
    found = torchsde.sdeint(Growth(), torch.ones(50, 2), times, path, method, dt=0.002)[-1]
    exact = torch.exp((0.3 - 0.125 * (kind == "ito")) * 0.7 + 0.5 * path(0.7))
    assert_close(found, exact, rtol=tolerance, atol=0)
    start, options = torch.ones(50, 2, requires_grad=True), {"dt": 0.002, "adjoint_params": ()}
    torchsde.sdeint_adjoint(Growth(), start, times, path, method, **options)[-1].sum().backward()
    assert_close(start.grad, exact, rtol=2 * tolerance, atol=0)
    with pytest.raises(ValueError, match="Lévy"):
        path(0, 0.1, return_U=True)
    with pytest.raises(ValueError, match="levy_area"):
        torchsde.sdeint(type("Ito", (Growth,), {"sde_type": "ito"})(), found, times, path, "srk")


def test_a_float32_time_may_round_past_an_end():
    path = tr.BrownianMotion(0.7, 1.1, 3, key=KEY)
    assert_same(path(*torch.tensor([0.7, 1.1])), path(1.1))


@pytest.mark.parametrize(
    "time",
    [T0 - 1e-12, T1 + 1e-12, math.nan, math.inf, torch.tensor(2.001), torch.ones(2), "1", 1j],
)
def test_bad_times(time):
    for times in (time,), (time, 0), (0, time):
        with pytest.raises((TypeError, ValueError), match=r"BrownianMotion: [ab] must"):
            motion(3)(*times)


@pytest.mark.parametrize(
    "changes",
    [
        *({"t1": x} for x in (0, -1, math.nan, math.inf, None)),
        *({"size": -1}, {"size": 0.5}, {"key": 3}, {"key": tr.split(KEY, 2)}),
        *({"dtype": torch.int64}, {"dtype": torch.cfloat}, {"device": "nowhere"}),
    ],
    ids=str,
)
def test_bad_arguments(changes):
    with pytest.raises((TypeError, ValueError), match="BrownianMotion"):
        tr.BrownianMotion(**{"t0": 0, "t1": 1, "size": 3, "key": KEY} | changes)
