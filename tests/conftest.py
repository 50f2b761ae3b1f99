import functools
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

import ggsmith
from tools.build.variants import VARIANTS

pytest.register_assert_rewrite("tests.support")

from tests.support.checkpoints import save_checkpoint  # noqa: E402
from tests.support.commands import CHECKOUT, scons  # noqa: E402

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _build(folder, *options):
    result = scons("test-programs", "werror=1", f"build_dir={folder}", *options)
    assert result.returncode == 0, result.stderr
    return CHECKOUT / folder


@pytest.fixture(scope="session", autouse=True)
def build():
    return _build("build")


@pytest.fixture(scope="session")
def sanitized_build():
    return _build("build/sanitized", "sanitize=address,undefined")


@pytest.fixture(params=VARIANTS, ids=lambda variant: variant.name)
def variant(request):
    """The environment that forces each variant in turn."""
    if not set(request.param.features) <= set(ggsmith.info()["features"]):
        pytest.skip(f"this CPU does not run {request.param.name}")
    return {"GGSMITH_VARIANT": request.param.name}


def _converter(folder, tmp_path_factory):
    output = tmp_path_factory.mktemp("gguf")
    return functools.cache(lambda type_name: ggsmith.convert(folder, output / f"{type_name}.gguf", type=type_name))


@pytest.fixture(scope="session")
def smol():
    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="session")
def smol_as(smol, tmp_path_factory):
    return _converter(smol, tmp_path_factory)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_as(tiny, tmp_path_factory):
    return _converter(tiny, tmp_path_factory)


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """Rows of 256 and 512, which get the K-quants that SmolLM2-135M's rows mostly do not."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3, "initializer_range": 0.04}
    return save_checkpoint(tmp_path_factory.mktemp("wide"), **shape)


@pytest.fixture(scope="session")
def wide_as(wide, tmp_path_factory):
    return _converter(wide, tmp_path_factory)


@pytest.fixture
def checkpoint(tiny, tmp_path):
    """A copy of the tiny checkpoint, free to be edited."""
    return Path(shutil.copytree(tiny, tmp_path / "model"))
