"""The examples run. Each checks its own claims, and exits with an error if one fails."""

from helpers import python


def test_train():
    result = python("examples/train.py")
    assert result.returncode == 0, result.stderr
    assert "identical" in result.stdout
