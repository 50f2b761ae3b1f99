"""Hub ids and -hf: one real model, and repositories laid out in a hub cache of our own."""

import json
import shutil

import pytest

from tests.support.commands import GGSMITH, assert_refused, output_of, run
from tests.support.files import metadata_of, without_description
from tests.support.servers import CHAT, serving, user
from tests.support.vision import picture

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_a_checkpoint_is_converted_once_and_answers(smol_as, tmp_path):
    command = [*GGSMITH, "run", "-hf", SMOL, "--chat", "-p", "What is the capital of France?", "--temp", 0]
    empty_caches = {"GGSMITH_CACHE": tmp_path, "HF_HUB_CACHE": tmp_path / "hub"}
    first = run(*command, env=empty_caches)
    assert "Paris" in first.stdout and "wrote" in first.stderr
    (cached,) = tmp_path.rglob("*.gguf")
    assert without_description(cached) == without_description(smol_as("q4_k_m"))
    assert metadata_of(cached)["general.license"] == "apache-2.0"
    downloaded = {path.name for path in tmp_path.glob("hub/*/snapshots/*/*")}
    assert downloaded == {
        "model.safetensors",
        "README.md",
        *(f"{x}.json" for x in ("config", "generation_config", "tokenizer", "tokenizer_config", "special_tokens_map")),
    }
    for offline in (0, 1):
        again = run(*command, env=empty_caches | {"HF_HUB_OFFLINE": offline})
        assert again.stdout == first.stdout and "wrote" not in again.stderr


@pytest.mark.slow
def test_convert_takes_a_hub_id(smol_as, tmp_path):
    output_of(*GGSMITH, "convert", SMOL, "--type", "Q8_0", cwd=tmp_path)
    assert without_description(tmp_path / "SmolLM2-135M-Instruct-q8_0.gguf") == without_description(smol_as("q8_0"))


@pytest.fixture
def offline(tmp_path):
    return {"HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 1, "GGSMITH_CACHE": tmp_path / "converted"}


def publish(offline, commit, files):
    repo = offline["HF_HUB_CACHE"] / "models--owner--model"
    for folder in (repo / "refs", repo / "snapshots" / commit):
        folder.mkdir(parents=True, exist_ok=True)
    (repo / "refs/main").write_text(commit)
    for name, path in files.items():
        shutil.copy(path, repo / "snapshots" / commit / name)


def file_chosen(offline, reference):
    printed = output_of(*GGSMITH, "bench", "-hf", reference, "-p", 1, "-n", 0, "-o", "json", env=offline)
    return json.loads(printed)[0]["model_filename"]


def test_a_new_commit_or_type_is_converted_again(offline, tiny):
    files = {path.name: path for path in tiny.iterdir()}
    publish(offline, "a" * 40, files)
    chosen = {file_chosen(offline, "owner/model"), file_chosen(offline, "owner/model:F16")}
    publish(offline, "b" * 40, files)
    assert len(chosen | {file_chosen(offline, "owner/model")}) == 3


def test_a_revision_is_a_branch_or_a_commit(offline, tiny, tiny_as, wide, tmp_path):
    publish(offline, "a" * 40, {path.name: path for path in tiny.iterdir()})
    (offline["HF_HUB_CACHE"] / "models--owner--model/refs/v1").write_text("a" * 40)
    publish(offline, "b" * 40, {path.name: path for path in wide.iterdir()})
    for revision in ("v1", "a" * 40):
        output_of(*GGSMITH, "convert", "owner/model", "--revision", revision, "-o", tmp_path / revision, env=offline)
        assert without_description(tmp_path / revision) == without_description(tiny_as("q4_k_m"))
    assert_refused(run(*GGSMITH, "convert", "owner/model", "--revision", "v2", env=offline), "revision v2")
    assert_refused(run(*GGSMITH, "convert", tiny, "--revision", "v1"), "is a folder")


def test_a_repository_of_gguf_files_is_used_as_it_is(offline, tiny_as):
    names = ["m-Q4_K_M.gguf", "m-F16.gguf", "m-BF16.gguf", "mmproj-m-F16.gguf"]
    publish(offline, "a" * 40, dict.fromkeys(names, tiny_as("f16")))
    assert file_chosen(offline, "owner/model").endswith("/m-Q4_K_M.gguf")
    assert file_chosen(offline, "owner/model:f16").endswith("/m-F16.gguf")
    assert_refused(run(*GGSMITH, "run", "-hf", "owner/model:q2_k", "-p", "a", env=offline), "q2_k", "m-BF16.gguf")


@pytest.mark.slow
def test_a_projector_is_made_only_for_pictures(offline, vision_model, tmp_path):
    made = vision_model("smolvlm")
    publish(offline, "a" * 40, {path.name: path for path in made.folder.iterdir()})
    picture(60, 40).save(tmp_path / "a.png")
    command, image = [*GGSMITH, "run", "-hf", "owner/model:f16", "-p", "a", "-n", 1], ["--image", tmp_path / "a.png"]
    for flags, count in (([], 0), (["--no-mmproj"], 0), ([*image, "--mmproj", made.mmproj], 0), (image, 1)):
        output_of(*command, *flags, env=offline)
        assert len(list(offline["GGSMITH_CACHE"].rglob("mmproj*"))) == count


@pytest.mark.slow
def test_a_repositorys_own_projector_is_fetched_only_for_pictures(offline, vision_model, tmp_path):
    made = vision_model("smolvlm")
    picture(60, 40).save(tmp_path / "a.png")
    command, image = [*GGSMITH, "run", "-hf", "owner/model", "-p", "a", "-n", 1], ["--image", tmp_path / "a.png"]
    publish(offline, "a" * 40, {"m-F16.gguf": made.text})
    assert_refused(run(*command, *image, env=offline), "has no mmproj file")
    publish(offline, "a" * 40, {"mmproj-m-Q8_0.gguf": tmp_path / "a.png"})
    output_of(*command, env=offline)
    assert_refused(run(*command, *image, env=offline), "mmproj-m-Q8_0.gguf")
    publish(offline, "a" * 40, {"mmproj-m-F16.gguf": made.mmproj})
    output_of(*command, *image, env=offline)


def test_what_is_neither_a_folder_nor_reachable_gets_one_message(offline):
    assert_refused(run(*GGSMITH, "convert", "owner/absent", env=offline), "owner/absent is not a folder", "hub")
    assert_refused(run(*GGSMITH, "convert", "./absent", env=offline), "./absent", "not a folder")


@pytest.mark.slow
def test_serve_takes_a_hub_models_projector_if_it_has_one(offline, vision_model, tiny):
    asking = {"messages": [user(picture(60, 40), "a")], "max_tokens": 1}
    for commit, folder, status in (("a", tiny, 400), ("b", vision_model("smolvlm").folder, 200)):
        publish(offline, commit * 40, {path.name: path for path in folder.iterdir()})
        with serving("-hf", "owner/model:f16", env=offline) as server:
            assert server.call(CHAT, asking)[0] == status
