"""The ways in which vision checkpoints are saved, LLaVA's surgery, and what cannot be converted."""

import json
import re
import shutil

import pytest
import safetensors.torch
import torch

import ggsmith
from tests.support.adapters import PEFT_WARNINGS, save_trained
from tests.support.checkpoints import VOCAB, edit_json, edit_weights
from tests.support.commands import GGSMITH, assert_refused, output_of, run
from tests.support.files import metadata_of
from tests.support.marks import slow
from tests.support.vision import MARKER, Source, assert_sees_as_source, picture


def renamed(weights, changes):
    for name in list(weights):
        new = next((re.sub(old, to, name) for old, to in changes.items() if re.match(old, name)), name)
        weights[new] = weights.pop(name)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_files(made, folder, output):
    text = ggsmith.convert(folder, output / "out/m.gguf", type="f16")
    assert contents(text.parent) == contents(made.text.parent)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2.5-vl", {r"visual\.": "model.visual.", r"model\.": "model.language_model."}),
        (
            "llava-1.6-clip",
            {r"language_model\.model\.": "model.language_model.", r"language_model\.": ""}
            | {r"vision_tower\.(vision_model\.)?": "model.vision_tower.", r"(multi|image_)": r"model.\1"},
        ),
        ("llava-clip", {r"vision_tower\.(vision_model\.)?": "vision_tower.vision_model."}),
    ],
)
def test_the_prefixes_of_other_versions_give_the_same_files(vision_model, kind, changes, tmp_path):
    made = vision_model(kind)
    edit_weights(folder := shutil.copytree(made.folder, tmp_path / "model"), lambda weights: renamed(weights, changes))
    assert contents(folder) != contents(made.folder)
    assert_same_files(made, folder, tmp_path)


def test_qwens_older_config_gives_the_same_files(vision_model, tmp_path):
    def flatten(config):
        config |= config.pop("text_config") | {"model_type": "qwen2_5_vl", "tie_word_embeddings": True}
        rope = config.pop("rope_parameters")
        config |= {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}

    made = vision_model("qwen2.5-vl")
    edit_json((folder := shutil.copytree(made.folder, tmp_path / "model")) / "config.json", flatten)
    edit_json(folder / "preprocessor_config.json", size=None, min_pixels=56 * 56, max_pixels=280 * 280)
    assert_same_files(made, folder, tmp_path)
    keys = metadata_of(made.mmproj)
    assert (keys["clip.vision.embedding_length"], keys["clip.vision.projection_dim"]) == (32, 64)


def as_original(made, parent, inside=False, **fields):
    """The same model as LLaVA's authors save it, and its tower as a whole CLIP or SigLIP model beside it."""
    folder, tower = shutil.copytree(made.folder, parent / "model"), parent / "tower"
    config = json.loads((folder / "config.json").read_text())
    tower.mkdir()
    (folder / "preprocessor_config.json").rename(tower / "preprocessor_config.json")
    kind = config["vision_config"]["model_type"].removesuffix("_vision_model")
    edit_json(tower / "preprocessor_config.json", image_processor_type=f"{kind.title()}ImageProcessor", do_pad=None)
    (tower / "config.json").write_text(json.dumps({"model_type": kind, "vision_config": config["vision_config"]}))

    def move(weights):
        prefix = "model.vision_tower.vision_tower."
        changes = {r"language_model\.": "", r"vision_tower\.(vision_model\.)?": f"{prefix}vision_model."}
        changes |= {rf"multi_modal_projector\.linear_{n}": f"model.mm_projector.{2 * n - 2}" for n in (1, 2)}
        renamed(weights, changes | {"image_newline": "model.image_newline"})
        take = weights.get if inside else weights.pop
        own = {name.removeprefix(prefix): take(name) for name in list(weights) if name.startswith(prefix)}
        safetensors.torch.save_file(own | {"logit_scale": torch.ones(())}, tower / "model.safetensors")

    edit_weights(folder, move)
    original = {"model_type": f"llava_{config['text_config']['model_type']}", "mm_projector_type": "mlp2x_gelu"}
    original |= {"mm_vision_tower": str(tower), "mm_vision_select_layer": config["vision_feature_layer"]}
    (folder / "config.json").write_text(json.dumps(config["text_config"] | original | fields))
    (folder / "added_tokens.json").write_text(json.dumps({"<image>": 400, "<pad>": VOCAB}))
    return folder, tower


ANYRES = {"image_aspect_ratio": "anyres", "mm_patch_merge_type": "spatial_unpad"}
ANYRES["image_grid_pinpoints"] = [[112, 56], [56, 112], [112, 112], [56, 168], [168, 56]]


@pytest.mark.parametrize(
    ("kind", "inside", "fields"),
    [
        ("llava-clip", False, {}),
        ("llava-padded", True, {"image_aspect_ratio": "pad"}),
        ("llava-siglip", False, {}),
        ("llava-1.6-clip", True, ANYRES),
    ],
)
def test_the_original_layout_answers_as_transformers(vision_model, kind, inside, fields, tmp_path):
    folder, tower = as_original(made := vision_model(kind), tmp_path, inside, **fields)
    if inside:
        (tower / "model.safetensors").unlink()
    text = ggsmith.convert(folder, tmp_path / "m.gguf", type="f16", verify=True)
    model = ggsmith.Model(text, mmproj=tmp_path / "mmproj-m.gguf")
    assert_sees_as_source(model, made.source, f"{MARKER} and {MARKER} the", [picture(150, 61), picture(97, 251)])


@PEFT_WARNINGS
def test_an_adapter_reaches_a_tower_from_elsewhere_and_brings_its_projector(vision_model, tmp_path):
    """LLaVA's own training saves the projector in a file beside the adapter."""
    folder, _ = as_original(made := vision_model("llava-clip"), tmp_path)
    source, adapter = Source(made.folder), tmp_path / "adapter"
    save_trained(source.model, adapter, target_modules=["q_proj"])
    last = source.model.model.multi_modal_projector.linear_2.weight.mul_(2)
    torch.save({"base_model.model.model.mm_projector.2.weight": last}, adapter / "non_lora_trainables.bin")
    text = ggsmith.convert(adapter, tmp_path / "m.gguf", type="f16", base=folder)
    assert_sees_as_source(ggsmith.Model(text, mmproj=tmp_path / "mmproj-m.gguf"), source, MARKER, [picture(150, 61)])


def test_a_given_tower_overrides_the_named_one(vision_model, tmp_path):
    folder, tower = as_original(made := vision_model("llava-clip"), tmp_path, mm_vision_tower="./checkpoints/gone")
    command = [*GGSMITH, "convert", folder, "-o", tmp_path / "m.gguf", "--type", "f16"]
    assert_refused(run(*command), "checkpoints/gone", "--vision-tower")
    assert not list(tmp_path.glob("*.gguf"))
    output_of(*command, "--vision-tower", tower)
    model = ggsmith.Model(tmp_path / "m.gguf", mmproj=tmp_path / "mmproj-m.gguf")
    assert_sees_as_source(model, made.source, MARKER, [picture(150, 61)])


@pytest.mark.parametrize("inside", [slow(False), True])
def test_surgery_writes_its_files_and_leaves_the_checkpoint(vision_model, inside, tmp_path):
    folder, tower = as_original(vision_model("llava-1.6-clip"), tmp_path, inside, **ANYRES)
    before, stored = contents(folder), safetensors.torch.load_file(folder / "model.safetensors")
    output_of(*GGSMITH, "surgery", folder, "-o", tmp_path / "parts")
    assert contents(folder) == before
    want = {"llava.projector": {name: t for name, t in stored.items() if re.search("mm_proj|newline", name)}}
    if inside:
        want["llava.clip"] = safetensors.torch.load_file(tower / "model.safetensors")
        del want["llava.clip"]["logit_scale"]
    got = {path.name: torch.load(path, weights_only=True) for path in (tmp_path / "parts").iterdir()}
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_dtype=False)
    assert_refused(run(*GGSMITH, "surgery", folder, "-o", tmp_path / "parts"), "llava.projector", "--force")


@pytest.mark.slow
def test_surgery_refuses_a_text_model(tiny, tmp_path):
    assert_refused(run(*GGSMITH, "surgery", tiny, "-o", tmp_path / "parts"), tiny, "LLaVA")
    assert not (tmp_path / "parts").exists()


def _tower(**fields):
    return lambda folder: edit_json(folder / "config.json", lambda config: config["vision_config"].update(fields))


def _weights(change):
    return lambda folder: edit_weights(folder, change)


def _processor(**fields):
    return lambda folder: edit_json(folder / "preprocessor_config.json", **fields)


@pytest.mark.parametrize(
    ("kind", "damage", "words"),
    [
        ("qwen2.5-vl", _tower(window_size=56), "window_size"),
        ("qwen2.5-vl", _tower(fullatt_block_indexes=[0, 3]), "fullatt_block_indexes"),
        ("qwen2.5-vl", _tower(depth=3, fullatt_block_indexes=[1]), r"blocks\.3.*no place"),
        ("qwen2.5-vl", _weights(lambda w: [w.pop(name) for name in list(w) if "visual" in name]), "missing"),
        ("qwen2.5-vl", _weights(lambda w: w["visual.blocks.3.attn.proj.weight"].fill_(torch.nan)), r"blocks\.3"),
        ("smolvlm", _tower(hidden_act="relu"), "hidden_act"),
        ("smolvlm", _tower(patch_size=7), "patch_embedding"),
        ("smolvlm", _processor(image_std=[1, 0, 1]), "preprocessor_config.json.*image_std"),
        ("llava-clip", _processor(crop_size=40), "preprocessor_config.json.*crop_size"),
        ("minicpm", _processor(max_slice_nums=10**9), "max_slice_nums"),
    ],
)
def test_a_fault_in_the_tower_leaves_neither_file(vision_model, kind, damage, words, tmp_path):
    damage(folder := shutil.copytree(vision_model(kind).folder, tmp_path / "model"))
    with pytest.raises(ggsmith.Error, match=words):
        ggsmith.convert(folder, tmp_path / "m.gguf", type="f16")
    assert list(tmp_path.iterdir()) == [folder]
    ggsmith.convert(folder, tmp_path / "m.gguf", type="f16", mmproj=False)
    assert set(tmp_path.iterdir()) == {folder, tmp_path / "m.gguf"}


def test_an_existing_projector_stops_both_files(vision_model, tmp_path):
    command = [*GGSMITH, "convert", vision_model("smolvlm").folder, "-o", tmp_path / "m.gguf"]
    assert output_of(*command, "--dry-run").count("would write") == 2
    (tmp_path / "mmproj-m.gguf").write_text("mine")
    assert_refused(run(*command), "mmproj-m.gguf", "--force")
    assert contents(tmp_path) == {"mmproj-m.gguf": b"mine"}
