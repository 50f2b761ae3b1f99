from types import SimpleNamespace

import pytest

import ggsmith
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


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """A tiny embedder and a tiny reranker: their checkpoints, and their files in F32."""
    from tests.support.encoders import save_embedder, save_reranker  # sentence-transformers is slow to import

    def made(save):
        folder = save(tmp_path_factory.mktemp("encoder") / "m", "bert")
        return SimpleNamespace(folder=folder, file=ggsmith.convert(folder, folder.with_suffix(".gguf"), type="f32"))

    return SimpleNamespace(embedder=made(save_embedder), reranker=made(save_reranker))
