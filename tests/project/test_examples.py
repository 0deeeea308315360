"""The examples run. Each checks its own claims, and exits with an error if one fails."""

import pytest
from helpers import python


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("train.py", "identical"),
        ("flattened_batches.py", "same adapter"),
        ("diffusion.py {folder}/samples.png", "the same for any batching"),
        ("vae.py", "bound rose"),
        ("token_sampling.py", "same text"),
        ("batch_invariance.py {folder}/plot.png", "gave one run"),
        ("bfloat16_training.py --steps 3", "kept the small updates"),
        ("zeroth_order.py --steps 4", "rebuilt the same weights"),
    ],
)
def test_example(command, says, tmp_path):
    result = python(*f"examples/{command}".format(folder=tmp_path).split())
    assert result.returncode == 0 and says in result.stdout, result.stdout + result.stderr
