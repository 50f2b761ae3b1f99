import functools
import shutil
from pathlib import Path

import pytest

from tests.support.encoders import save_embedder, save_reranker


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return functools.cache(lambda model_type: save_embedder(tmp_path_factory.mktemp("embedder") / "m", model_type))


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return functools.cache(lambda model_type: save_reranker(tmp_path_factory.mktemp("reranker") / "m", model_type))


@pytest.fixture
def copied(tmp_path):
    """Gives a copy of a checkpoint, free to be edited."""
    return lambda folder, name="copy": Path(shutil.copytree(folder, tmp_path / name))
