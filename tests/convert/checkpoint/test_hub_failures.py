"""A hub that fails while only some of a model's files are cached. Its chat template is in a file of its own."""

import json
import time

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.errors import EntryNotFoundError

import ggsmith
from ggsmith._cli.hub import fetch
from ggsmith._convert.checkpoint.files import outline
from ggsmith._convert.checkpoint.hub import HubModel
from ggsmith._convert.checkpoint.source import Folder
from tests.support.checkpoints import TEMPLATE
from tests.support.files import metadata_of
from tests.support.hubs import running_hub

REPO, TEMPLATE_FILE, LISTING = "owner/model", "chat_template.jinja", "/api/models/"


@pytest.fixture
def files(tiny):
    files = {path.name: path.read_bytes() for path in tiny.iterdir()}
    settings = json.loads(files["tokenizer_config.json"])
    files[TEMPLATE_FILE] = settings.pop("chat_template").encode()
    return files | {"tokenizer_config.json": json.dumps(settings).encode()}


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    """The client reads its environment once, when it is imported."""
    with running_hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("GGSMITH_CACHE", str(tmp_path / "converted"))
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        hub.publish(REPO, files)
        yield hub


@pytest.fixture(params=["offline", "busy"])
def cut_off(request, hub, monkeypatch):
    """A switch that takes the hub away, or brings it back."""

    def switch(is_cut_off):
        if request.param == "offline":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_cut_off)
        else:
            hub.failures = {"": [503] * 1000 * is_cut_off}

    return switch


def cache_all_but(files, *left_out):
    for name in files.keys() - set(left_out):
        huggingface_hub.hf_hub_download(REPO, name)


def template_in(file):
    return metadata_of(file).get("tokenizer.chat_template")


@pytest.mark.parametrize(
    ("request_", "status"),
    [*((LISTING, status) for status in (429, 500, 503, 520, None)), ("HEAD .*jinja", 429), ("GET .*jinja", 502)],
)
def test_one_failure_is_retried(hub, files, request_, status):
    cache_all_but(files, TEMPLATE_FILE)
    hub.failures = {request_: [status]}
    assert template_in(fetch(f"{REPO}:f16")) == TEMPLATE
    assert hub.failures == {request_: []}


@pytest.mark.parametrize(
    ("name", "named"),
    [
        *((name, name) for name in (TEMPLATE_FILE, "generation_config.json", "tokenizer_config.json")),
        ("model.safetensors", "a file of weights"),
    ],
)
def test_a_file_that_is_not_cached_is_not_taken_for_absent(cut_off, files, tmp_path, name, named):
    cache_all_but(files, name)
    cut_off(True)
    with pytest.raises(ggsmith.Error, match=f"{named} is not in the cache, .*(503.*later|without HF_HUB_OFFLINE)"):
        fetch(f"{REPO}:f16")
    assert not list(tmp_path.rglob("*.gguf"))


def test_the_list_of_files_is_kept_for_when_the_hub_fails(cut_off, tmp_path, caplog):
    online = ggsmith.convert(REPO, tmp_path / "online.gguf")
    cut_off(True)
    assert ggsmith.convert(REPO, tmp_path / "offline.gguf").read_bytes() == online.read_bytes()
    assert "could not say" not in caplog.text
    next(tmp_path.rglob(TEMPLATE_FILE)).unlink()
    with pytest.raises(ggsmith.Error, match=f"{TEMPLATE_FILE} is not in the cache, and could not be downloaded"):
        ggsmith.convert(REPO, tmp_path / "later.gguf")


def test_a_file_that_the_client_found_absent_is_absent(hub, cut_off, files):
    del files[TEMPLATE_FILE]
    hub.publish(REPO, files)
    cache_all_but(files)
    with pytest.raises(EntryNotFoundError):
        huggingface_hub.hf_hub_download(REPO, TEMPLATE_FILE)
    cut_off(True)
    assert template_in(fetch(f"{REPO}:f16")) is None


def test_a_file_made_from_a_guess_is_replaced_when_the_hub_is_back(hub, cut_off, files, tiny, caplog):
    files |= {"tokenizer_config.json": (tiny / "tokenizer_config.json").read_bytes(), TEMPLATE_FILE: b"{{ 'newer' }}"}
    hub.publish(REPO, files)
    cache_all_but(files, TEMPLATE_FILE)
    cut_off(True)
    assert template_in(fetch(f"{REPO}:f16")) == TEMPLATE
    assert any("could not say" in line and TEMPLATE_FILE in line for line in caplog.messages)
    cut_off(False)
    assert template_in(fetch(f"{REPO}:f16")) == "{{ 'newer' }}"


def test_a_failed_download_does_not_fall_back_on_an_older_commit(hub, files):
    fetch(f"{REPO}:f16")
    hub.publish(REPO, files | {TEMPLATE_FILE: b"{{ 'newer' }}"})
    hub.failures = {"HEAD": [503]}
    assert template_in(fetch(f"{REPO}:f16")) == "{{ 'newer' }}"


def test_a_cached_gguf_file_does_not_pass_for_the_default_type(hub, cut_off):
    hub.publish(REPO, {"m-Q8_0.gguf": b"8", "m-Q4_K_M.gguf": b"4"})
    fetch(f"{REPO}:q8_0")
    cut_off(True)
    with pytest.raises(ggsmith.Error, match=r"m-Q4_K_M\.gguf is not in the cache"):
        fetch(REPO)


def test_an_unknown_repository_is_not_retried(hub, tmp_path):
    hub.failures = {LISTING: [404, 404]}
    with pytest.raises(ggsmith.Error, match=r"answers 404.*Check the names"):
        ggsmith.convert(REPO, tmp_path)
    assert hub.failures == {LISTING: [404]}


@pytest.mark.parametrize("kind", ["plain", "with a projector"])
def test_a_dry_run_downloads_no_weights_and_gives_the_exact_sizes(hub, vision_model, tmp_path, kind):
    if kind != "plain":
        hub.publish(REPO, {path.name: path.read_bytes() for path in vision_model("smolvlm").folder.iterdir()})
    planned = ggsmith.convert(REPO, tmp_path / "m.gguf", dry_run=True)
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads
    ggsmith.convert(REPO, tmp_path / "m.gguf")
    assert {file["file"]: file["bytes"] for file in planned} == {p: p.stat().st_size for p in tmp_path.glob("*.gguf")}


def test_a_dry_run_reads_the_values_that_it_needs_by_range(hub, tiny):
    name = "model.layers.1.mlp.up_proj.weight"
    remote, local = (outline(source)[name] for source in (HubModel(REPO), Folder(str(tiny))))
    assert (remote.read(3, 2) == local.read(3, 2)).all()
    assert (remote.transposed().read(3, 2) == local.transposed().read(3, 2)).all()
    assert hub.downloads == []
