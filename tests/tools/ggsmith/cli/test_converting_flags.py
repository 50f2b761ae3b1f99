"""What each flag of `convert`, `verify` and `surgery` does. test_quantizing_flags.py has those shared with quantize."""

import json
import shutil

import pytest
import torch
import transformers

import ggsmith
from tests.convert.towers.test_layouts import as_original
from tests.support.adapters import PEFT_WARNINGS, save_trained
from tests.support.checkpoints import edit_json
from tests.support.files import types_of
from tests.support.hub_caches import cache_repository, go_offline
from tests.support.in_process import in_process


@pytest.fixture
def hub(tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path / "hub")
    return tmp_path / "hub"


def verified(*words):
    return json.loads(in_process("verify", *words, "--no-logits", "--json"))


@PEFT_WARNINGS
def test_base_takes_the_place_of_the_one_that_an_adapter_names(tiny, tmp_path):
    adapter, file = tmp_path / "adapter", tmp_path / "m.gguf"
    save_trained(transformers.AutoModelForCausalLM.from_pretrained(tiny), adapter)
    want = ggsmith.convert(adapter, tmp_path / "named.gguf", type="f16").read_bytes()
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="./moved")
    for command in (
        lambda: in_process("convert", adapter, "-o", file),
        lambda: verified(adapter, tmp_path / "named.gguf"),
    ):
        with pytest.raises(ggsmith.Error, match="moved"):
            command()
    in_process("convert", adapter, "-o", file, "--type", "f16", "--base", tiny)
    assert file.read_bytes() == want and verified(adapter, file, "--base", tiny)["faults"] == []


def test_verify_prints_its_report_and_keeps_the_file(tiny, tiny_as, tmp_path):
    report = in_process("convert", tiny, "-o", tmp_path / "m.gguf", "--type", "f16", "--verify")
    assert " matches " in report and (tmp_path / "m.gguf").read_bytes() == tiny_as("f16").read_bytes()


@pytest.mark.parametrize(
    ("flags", "names"),
    [([], ["m.gguf", "mmproj-m.gguf"]), (["--no-mmproj"], ["m.gguf"]), (["--mmproj"], ["mmproj-m.gguf"])],
)
def test_a_vision_model_gives_both_files_or_one(vision_model, tmp_path, flags, names):
    made = vision_model("smolvlm")
    in_process("convert", made.folder, "-o", tmp_path / names[0], "--type", "f16", *flags)
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert all((tmp_path / name).read_bytes() == made.text.with_name(name).read_bytes() for name in names)


def test_the_projector_has_a_type_of_its_own(vision_model, tmp_path):
    flags = ["-o", tmp_path / "m.gguf", "--type", "q8_0", "--mmproj-type", "f32"]
    in_process("convert", vision_model("smolvlm").folder, *flags)
    assert set(types_of(tmp_path / "mmproj-m.gguf").values()) == {"F32"}
    assert "Q8_0" in types_of(tmp_path / "m.gguf").values()


def test_verify_checks_the_projector_that_it_is_given_or_none(vision_model, tmp_path):
    made = vision_model("smolvlm")
    alone = shutil.copy(made.text, tmp_path)
    assert verified(made.folder, alone, "--mmproj", made.mmproj)["projector_tensors"]["count"] > 0
    assert verified(made.folder, made.text)["projector_tensors"]["count"] > 0
    assert verified(made.folder, made.text, "--no-mmproj")["projector_tensors"] is None


def test_verify_takes_a_tower(vision_model, tmp_path):
    folder, tower = as_original(vision_model("llava-clip"), tmp_path, mm_vision_tower="./gone")
    file = ggsmith.convert(folder, tmp_path / "m.gguf", type="f16", vision_tower=tower)
    with pytest.raises(ggsmith.Error, match="gone"):
        verified(folder, file)
    report = verified(folder, file, "--vision-tower", tower)
    assert report["faults"] == [] and report["projector_tensors"]["count"] > 0


def test_verify_and_compare_take_a_revision(hub, tiny, wide, tiny_as):
    cache_repository(hub, "owner/model", main=wide, v1=tiny)
    assert verified("owner/model", tiny_as("f16"), "--revision", "v1")["faults"] == []
    with pytest.raises(SystemExit, match="1"):
        verified("owner/model", tiny_as("f16"))
    reports = [
        in_process("compare", "owner/model", tiny_as("f16"), "--json", *flags) for flags in (["--revision=v1"], [])
    ]
    same, other = (json.loads(report)["files"][0]["kl_divergence"] for report in reports)
    assert same < 1e-4 and other > 0.1


def test_surgery_takes_a_revision_and_replaces_its_files_only_by_force(hub, tiny, vision_model, tmp_path):
    cache_repository(hub, "owner/model", main=tiny, v1=as_original(vision_model("llava-clip"), tmp_path)[0])
    (file := tmp_path / "llava.projector").write_text("old")
    with pytest.raises(ggsmith.Error, match="--force"):
        in_process("surgery", "owner/model", "--revision", "v1", "-o", tmp_path)
    assert file.read_text() == "old"
    in_process("surgery", "owner/model", "--revision", "v1", "-o", tmp_path, "--force")
    assert "model.mm_projector.0.weight" in torch.load(file, weights_only=True)


def test_the_idle_flags_of_convert_hf_to_gguf_change_no_byte(tiny, tiny_as, tmp_path):
    idle = ["--remote", "--no-mtp", "--no-nextn", "--use-temp-file", "--no-lazy", "--verbose"]
    in_process("convert", *idle, tiny, "--outfile", tmp_path / "m.gguf", "--outtype", "q8_0")
    assert (tmp_path / "m.gguf").read_bytes() == tiny_as("q8_0").read_bytes()


@pytest.mark.parametrize(
    "flag",
    [
        *("--mistral-format", "--disable-mistral-community-chat-template", "--fp8-as-q8", "--fuse-qkv"),
        *("--fuse-gate-up-exps", "--mtp", "--dspark", "--target-model-dir", "--sentence-transformers-dense-modules"),
        *("--ple-only", "--no-ple"),
    ],
)
def test_the_rest_of_its_flags_are_refused_by_name(tiny, tmp_path, flag):
    with pytest.raises(ggsmith.Error, match=f"{flag} is not supported"):
        in_process("convert", flag, tiny, "-o", tmp_path)
    assert not list(tmp_path.iterdir())
