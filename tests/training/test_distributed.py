"""Four gloo processes on loopback. The scenarios are in ranks.py."""

import pytest
from helpers import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]
SCENARIOS = ["draws", "gradients", "refusals", "fsdp", "converted", "resume", "ddp", "compiled"]
SCENARIOS += ["per_sample", "attention", "updates", "seeds_by_rank", "gathered_copies"]
SCENARIOS += ["sharded_averages"]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    runs = (
        torchrun(2, "tests/support/ranks.py", folder, "save"),
        torchrun(4, "tests/support/ranks.py", folder, *SCENARIOS),
    )
    return folder, "".join(run.stderr for run in runs)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario, outcome):
    folder, errors = outcome
    assert len(list(folder.glob(f"{scenario}-*"))) == 4, errors


def test_the_sharded_initialisation_example():
    result = torchrun(4, "examples/sharded_init.py")
    assert result.returncode == 0 and "equal" in result.stdout, result.stdout + result.stderr
