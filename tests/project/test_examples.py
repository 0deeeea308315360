"""The examples run. Each checks its own claims, and exits with an error if one fails."""

import pytest
from helpers import python


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("train", "identical"),
        ("vae", "bound rose"),
        ("token_sampling", "same text"),
        ("batch_invariance", "gave one run"),
        ("bfloat16_adamw", "kept the small updates"),
    ],
)
def test_example(name, says, tmp_path):
    arguments = [tmp_path / "plot.png"] * (name == "batch_invariance")
    result = python(f"examples/{name}.py", *arguments)
    assert result.returncode == 0 and says in result.stdout, result.stdout + result.stderr
