import pytest
import torch

pytest.register_assert_rewrite("helpers")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu"])
def device(request):
    """Where a test draws. What it compares with is drawn on the CPU."""
    return request.param
