import pytest


def slow(*values):
    """One case of a parametrized test that runs only with --all."""
    return pytest.param(*values, marks=pytest.mark.slow)
