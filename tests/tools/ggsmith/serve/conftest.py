import pytest

from tests.support.servers import serving


@pytest.fixture(scope="session")
def real(smol_as):
    with serving("-m", smol_as("q8_0"), "-c", 1024) as server:
        yield server


@pytest.fixture(scope="session")
def quick(wide_as):
    """A tiny model, whose random tokens are often parts of characters."""
    with serving("-m", wide_as("q4_k_m"), "-c", 512) as server:
        yield server
