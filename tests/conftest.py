import contextlib
import functools
import gc
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import snapshot_download

import ggsmith

pytest.register_assert_rewrite("tests.support")

from tests.support.builds import DIST, Builds  # noqa: E402
from tests.support.checkpoints import PROSE, save_checkpoint  # noqa: E402
from tests.support.commands import CHECKOUT, built  # noqa: E402
from tests.support.families import save_family  # noqa: E402
from tests.support.marks import slow  # noqa: E402
from tests.support.minicpm import MiniCpm  # noqa: E402
from tests.support.variants import ON_HARDWARE  # noqa: E402
from tests.support.vision import Source, save_vision  # noqa: E402

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption(
        "--all", action="store_true", help="also the slow tests: other platforms, and real weights at length"
    )
    parser.addoption("--wine", action="store_true", help="as --all, and run the Windows release under Wine")
    parser.addoption("--device", default="SYCL0", help="the device of tests/native/gpu, such as CUDA0")


def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):
        built("test-programs", "--cache-force")


def _group_of(item):
    """A group runs on one worker, so its fixtures are made once, and no two workers write to the build folder."""
    if "builds" in item.fixturenames or item.path.name == "test_build.py":
        return "builds"
    return "serve" if item.path.parent.name == "serve" else f"{item.path.parent.name}-{item.path.stem}"


def _deselect(config, items, marker):
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
    items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Those that wait for a slow build go last."""
    for item in items:
        if "builds" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    if not config.getoption("wine"):
        _deselect(config, items, "wine")
    if not config.getoption("all") and not config.getoption("wine"):
        _deselect(config, items, "slow")
    items.sort(key=lambda item: "builds" in item.fixturenames)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))


def pytest_collection_finish():
    gc.freeze()  # else each full collection walks all of torch and transformers


@pytest.fixture(scope="session")
def build():
    return CHECKOUT / "build"


@pytest.fixture(scope="session")
def builds(request):
    with contextlib.closing(Builds()) as opened:
        if not (request.config.option.file_or_dir or request.config.option.keyword):
            opened.start_all()
        yield opened


@pytest.fixture(scope="session")
def sanitized_build(builds):
    return builds.folder("sanitized")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device")


@pytest.fixture(scope="session")
def gpu_build(builds, device):
    return builds.folder("cuda" if device.startswith("CUDA") else "gpu")


@pytest.fixture(scope="session")
def release(builds, tmp_path_factory):
    """A target's archive, unpacked and then moved."""

    @functools.cache
    def unpacked(target):
        builds.folder(target)
        (archive,) = DIST.glob(f"ggsmith-*-{target}.*")
        shutil.unpack_archive(archive, folder := tmp_path_factory.mktemp("unpacked"))
        (top,) = folder.iterdir()
        return top.rename(tmp_path_factory.mktemp("other_folder") / "moved")

    return unpacked


_OLDEST, *_BETWEEN, _BEST = (variant.name for variant in ON_HARDWARE)


@pytest.fixture(params=[_OLDEST, *map(slow, _BETWEEN), _BEST])
def variant(request):
    """The environment that forces each variant that this CPU runs. test_kernels.py emulates the others."""
    return {"GGSMITH_VARIANT": request.param}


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


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A tiny checkpoint of a model type, with every feature on."""
    return functools.cache(lambda model_type: save_family(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """A tiny vision model of a kind: its checkpoint, its judge, and its two files in F16."""

    @functools.cache
    def made(kind):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "minicpm":
            (source := MiniCpm()).save(folder)
        else:
            source = Source(save_vision(folder, kind))
        text = ggsmith.convert(folder, tmp_path_factory.mktemp("gguf") / "m.gguf", type="f16")
        return SimpleNamespace(folder=folder, source=source, text=text, mmproj=text.with_name("mmproj-m.gguf"))

    return made


@pytest.fixture(scope="session")
def smolvlm():
    return Path(
        snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    )


@pytest.fixture(scope="session")
def gpt2():
    return Path(
        snapshot_download(
            "openai-community/gpt2",
            allow_patterns=["config.json", "tokenizer*.json", "vocab.json", "merges.txt", "model.safetensors"],
        )
    )


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """Two shuffles of the tiny models' words, each of over 2,048 tokens: one to calibrate on, and one to judge by."""
    folder = tmp_path_factory.mktemp("texts")
    for seed in range(2):
        (folder / f"{seed}.txt").write_text(" ".join(random.Random(seed).choices(PROSE.split(), k=1100)))
    return folder / "0.txt", folder / "1.txt"


@pytest.fixture
def checkpoint(tiny, tmp_path):
    """A copy of the tiny checkpoint, free to be edited."""
    return Path(shutil.copytree(tiny, tmp_path / "model"))
