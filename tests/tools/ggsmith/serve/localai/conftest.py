import pytest

from tests.support.localai import backend


@pytest.fixture(scope="session")
def service():
    """Each test loads the model that it needs."""
    with backend(token="secret") as running:
        yield running
