import random

import pytest

from tests.support.checkpoints import PROSE


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """Two shuffles of the tiny models' words, each of over 2,048 tokens: one to calibrate on, and one to judge by."""
    folder = tmp_path_factory.mktemp("texts")
    for seed in range(2):
        (folder / f"{seed}.txt").write_text(" ".join(random.Random(seed).choices(PROSE.split(), k=1100)))
    return folder / "0.txt", folder / "1.txt"
