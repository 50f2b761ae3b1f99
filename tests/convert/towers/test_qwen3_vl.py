"""The tower of Qwen3-VL and Qwen3.5, and their published checkpoints. test_towers.py has what all towers do."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import ggsmith
from ggsmith._generate.context import Piece
from ggsmith._generate.loaded_model import LoadedModel
from tests.support.adapters import PEFT_WARNINGS, save_trained
from tests.support.checkpoints import END, PROSE, VOCAB, edit_json, edit_weights
from tests.support.commands import output_of
from tests.support.families import YARN
from tests.support.files import metadata_of, rewrite, types_of, weights_of
from tests.support.judges import F32_CACHE, logit_error, stock_tool
from tests.support.marks import slow
from tests.support.stock_server import stock_vision_model
from tests.support.vision import (
    F32_VISION_BOUND,
    MARKER,
    Source,
    errors_of,
    in_f32,
    picture,
    save_vision,
    stock_error,
)

TEXT, PICTURES = f"Her log: {MARKER} reads", [picture(150, 97)]


def assert_exact(folder, tmp_path, pictures=PICTURES):
    with in_f32(folder, tmp_path) as model:
        assert max(errors_of(model, Source(folder).answer(TEXT, pictures), TEXT, pictures)) < F32_VISION_BOUND


def with_rope(**fields):
    return {"text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0} | fields}}


def with_tower(**fields):
    return {"vision_config": fields}


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        (with_tower(deepstack_visual_indexes=[0, 1, 2]), "deepstack_visual_indexes"),
        (with_rope(mrope_section=[5, 2, 1]), "mrope_section"),
        slow(with_tower(deepstack_visual_indexes=[]), None),
        slow(with_tower(deepstack_visual_indexes=[1, 1, 8]), None),
        slow(with_tower(intermediate_size=32, hidden_act="silu", num_position_embeddings=1), None),
        slow(with_rope(), None),  # the usual sections, which are longer than this head
        slow(with_rope(mrope_section=[3, 3, 2], **YARN), None),
    ],
    ids=lambda value: str(value)[-50:],
)
def test_other_configs_match_and_warn_where_llama_cpp_fails(changes, warning, tmp_path, caplog):
    assert_exact(save_vision(tmp_path / "model", "qwen3-vl", **changes), tmp_path)
    warnings = [record.message for record in caplog.records if "llama.cpp" in record.message]
    assert len(warnings) == bool(warning) and all(warning in each for each in warnings)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3-vl-moe", "qwen3.5-moe"])
def test_with_experts_in_both_engines_and_in_verify(vision_model, kind, tmp_path):
    made, prompt = vision_model(kind), (TEXT, [picture(128, 128)])
    assert_exact(made.folder, tmp_path)
    with stock_vision_model(made.text, made.mmproj) as next_token:
        assert stock_error(next_token(*prompt), made.source.answer(*prompt)[2][-1]) < 0.01
    report = ggsmith.verify(made.folder, made.text)
    assert report["faults"] == [] and 0 < report["images"]["embedding_error"] < 1e-3


def test_a_qwen3_5_without_its_towers_weights_gives_the_text_model_and_says_so(vision_model, tmp_path, caplog):
    folder = shutil.copytree(vision_model("qwen3.5").folder, tmp_path / "model")
    edit_weights(folder, lambda weights: [weights.pop(name) for name in list(weights) if "visual" in name])
    text = ggsmith.convert(folder, tmp_path / "m.gguf", type="f16", verify=True)
    assert set(tmp_path.iterdir()) == {folder, text} and "no projector" in caplog.text
    with pytest.raises(ggsmith.Error, match=r"patch_embed.*missing"):
        ggsmith.convert(folder, tmp_path, mmproj=True)


@pytest.mark.slow
@PEFT_WARNINGS
@pytest.mark.parametrize("kind", ["qwen3-vl-moe", "qwen3.5"])
def test_an_adapters_text_model_is_verified_without_a_projector(vision_model, kind, tmp_path):
    save_trained(Source(vision_model(kind).folder).model, tmp_path / "adapter", target_modules=["q_proj"])
    text = ggsmith.convert(tmp_path / "adapter", tmp_path / "m.gguf", type="f16", mmproj=False)
    report = ggsmith.verify(tmp_path / "adapter", text)
    assert report["faults"] == [] and report["logits"]


@pytest.mark.slow
def test_the_published_heads_positions_and_processor(tmp_path, caplog):
    """The 30B's: heads of 72 in the tower, and 32 of 128 over 4 in the text. The picture is over one batch."""
    text = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 262144}
    text |= with_rope(rope_theta=5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)["text_config"]
    tower = {"hidden_size": 144, "num_position_embeddings": 2304}
    folder = save_vision(tmp_path / "model", "qwen3-vl-moe", text_config=text, vision_config=tower)
    settings = {"size": {"longest_edge": 16777216, "shortest_edge": 65536}, "patch_size": 16, "merge_size": 2}
    settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_processor_type": "Qwen2VLImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    assert_exact(folder, tmp_path, [picture(900, 620)])
    assert "llama.cpp" not in caplog.text
    as_by_llama_cpp = {"clip.vision.image_min_pixels": None, "clip.vision.image_size": 768}
    unbounded = rewrite(tmp_path / "mmproj-f32.gguf", tmp_path / "unbounded.gguf", as_by_llama_cpp)
    assert ggsmith.verify(folder, tmp_path / "f32.gguf", mmproj=unbounded)["faults"] == []
    (folder / "preprocessor_config.json").unlink()
    assert (
        ggsmith.convert(folder, tmp_path / "usual.gguf", type="f32").with_name("mmproj-usual.gguf").read_bytes()
        == (tmp_path / "mmproj-f32.gguf").read_bytes()
    )


def test_the_published_config_and_transposed_experts_give_the_same_files(vision_model, tmp_path):
    def as_published(config):
        text, rope = config["text_config"], config["text_config"].pop("rope_parameters")
        text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "norm_topk_prob": True}
        text["num_experts"] = text.pop("num_local_experts")
        del text["tie_word_embeddings"], config["vision_config"]["rope_parameters"]
        config["vision_config"] |= {"model_type": "qwen3_vl_moe", "deepstack_visual_indexes": [2.0, 0.0]}

    def with_inputs_first(weights):
        for name in (name for name in weights if ".experts." in name):
            if weights[name].shape[1 if "gate_up" in name else 2] != 64:
                weights[name] = weights[name].mT.contiguous()

    made = vision_model("qwen3-vl-moe")
    edit_json((folder := shutil.copytree(made.folder, tmp_path / "model")) / "config.json", as_published)
    edit_weights(folder, with_inputs_first)
    assert (folder / "model.safetensors").read_bytes() != (made.folder / "model.safetensors").read_bytes()
    assert ggsmith.convert(folder, tmp_path / "m.gguf", type="f16").read_bytes() == made.text.read_bytes()
    assert (tmp_path / "mmproj-m.gguf").read_bytes() == made.mmproj.read_bytes()


def test_the_published_fp8_experts_are_read_as_transformers_dequantizes_them(vision_model, tmp_path):
    def quantize(weights):
        for name in [name for name in weights if ".experts." in name]:
            values = (weights[name].mT.contiguous() * 100).to(torch.float8_e4m3fn)
            scales = torch.rand(len(values), values.shape[1] // 32, values.shape[2] // 32) / 100 + 0.01
            weights |= {name: values, f"{name}_scale_inv": scales}
            plain[name] = torch.stack(list(map(Fp8Dequantize(None)._dequantize_one, values, scales)))

    folders, plain = [shutil.copytree(vision_model("qwen3-vl-moe").folder, tmp_path / name) for name in "ab"], {}
    edit_weights(folders[0], quantize)
    edit_json(folders[0] / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    edit_weights(folders[1], lambda weights: weights.update(plain))
    got, want = (weights_of(ggsmith.convert(each, each / "m.gguf", type="f32", mmproj=False)) for each in folders)
    assert plain and all(np.array_equal(got[name], want[name]) for name in want)


@pytest.mark.parametrize(
    "fields",
    [
        {"spatial_merge_size": 4},
        {"temporal_patch_size": 1},
        {"num_position_embeddings": 60},
        {"deepstack_visual_indexes": "8,16"},
        {"hidden_act": "relu"},
    ],
    ids=str,
)
def test_what_gguf_cannot_express_is_refused_by_name(vision_model, fields, tmp_path):
    folder = shutil.copytree(vision_model("qwen3-vl").folder, tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config["vision_config"].update(fields))
    with pytest.raises(ggsmith.Error, match=f"config.json: {next(iter(fields))} is"):
        ggsmith.convert(folder, tmp_path / "m.gguf")


@pytest.mark.slow
def test_stock_llama_cpp_differs_at_other_sizes_only_by_not_aligning_the_corners(tmp_path):
    source = Source(folder := save_vision(tmp_path / "model", "qwen3-vl", **with_tower(intermediate_size=32)))
    source.model.model.visual.interpolation_align_corners = False
    prompt = TEXT, [picture(160, 256)]
    files = ggsmith.convert(folder, tmp_path / "m.gguf", type="f16"), tmp_path / "mmproj-m.gguf"
    with stock_vision_model(*files) as next_token:
        assert stock_error(next_token(*prompt), source.answer(*prompt)[2][-1]) < 0.01


@pytest.mark.parametrize("kind", ["qwen3-vl", slow("qwen3.5")])
def test_replays_and_copies_keep_all_of_a_picture(vision_model, kind, tmp_path):
    """Qwen3.5's recurrent states forget, and in Qwen3-VL a window makes the cache a ring that does."""
    made = vision_model(kind)
    text = rewrite(made.text, tmp_path / "m.gguf", {"qwen3vl.attention.sliding_window": 100})
    model = LoadedModel(text, mmproj=made.mmproj, context=2048, **F32_CACHE)
    context, prompt = model.new_context(2), model.prompt(TEXT, PICTURES)

    def last_logits(sequence, ids):
        context.append([Piece(sequence, ids, 1)], logits := np.empty((1, VOCAB), np.float32))
        return logits

    for part in (range(9), range(9, len(prompt))):  # which meet inside the picture
        context.append_part(0, prompt, part, 0, np.empty((0, VOCAB), np.float32))
    want = last_logits(0, [END])
    for filler in (5, 6):  # the second prompt takes the place of the first one's snapshot
        last_logits(0, [filler] * 800)
    context.copy(0, 1, len(prompt))
    context.truncate(0, len(prompt))
    assert logit_error(want, made.source.answer(f"{TEXT}<|end|>", PICTURES)[2][-1:]) < 0.01
    for sequence in (0, 1):
        assert logit_error(last_logits(sequence, [END]), want) < 1e-5


def test_a_text_model_that_expects_other_layers_refuses_the_projector(vision_model, tmp_path):
    made = vision_model("qwen3-vl")
    text = rewrite(made.text, tmp_path / "m.gguf", {"qwen3vl.n_deepstack_layers": 1})
    with pytest.raises(ggsmith.Error, match=r"width 192.* takes 128"):
        ggsmith.Model(text, mmproj=made.mmproj)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("text", "qwen3vl.n_deepstack_layers", None),
        slow("text", "qwen3vl.rope.dimension_sections", [4, 2, 2, 0]),
        slow("mmproj", "clip.vision.is_deepstack_layers", [False, True, True]),
        slow("mmproj", "clip.vision.spatial_merge_size", 4),
    ],
)
def test_verify_names_a_wrong_key(vision_model, file, key, value, tmp_path):
    made = vision_model("qwen3-vl")
    files = {"text": made.text, "mmproj": made.mmproj}
    assert key in metadata_of(files[file])
    files[file] = rewrite(files[file], tmp_path / "wrong.gguf", {key: value})
    assert key in " ".join(ggsmith.verify(made.folder, files["text"], mmproj=files["mmproj"])["faults"])


def test_verify_names_each_wrong_tensor(vision_model, tmp_path):
    made, weights = vision_model("qwen3-vl"), weights_of(vision_model("qwen3-vl").mmproj)
    names = ["v.position_embd.weight", "v.patch_embd.bias", "v.blk.1.attn_qkv.weight", "v.blk.2.attn_qkv.bias"]
    names += ["v.deepstack.0.norm.weight", "v.deepstack.1.fc1.weight", "v.deepstack.1.fc2.bias"]
    reversed_rows = {name: (weights[name][::-1].copy(), gguf.GGMLQuantizationType.F32) for name in names}
    mmproj = rewrite(made.mmproj, tmp_path / "p.gguf", tensors=reversed_rows)
    faults = " ".join(ggsmith.verify(made.folder, made.text, mmproj=mmproj)["faults"])
    assert [name for name in names if name not in faults] == []


@pytest.mark.slow
def test_verify_sees_mergers_that_the_converter_itself_has_swapped(vision_model, monkeypatch, tmp_path):
    """The picture's own tokens are then right, and only the logits after it can tell."""
    folder = vision_model("qwen3-vl").folder
    monkeypatch.setattr("ggsmith._convert.towers.qwen3_vl._deepstack_mergers", lambda config: {0: 1, 1: 0})
    with pytest.raises(ggsmith.Error, match="logits after an image are off"):
        ggsmith.convert(folder, tmp_path, type="f16", verify=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3-vl", "qwen3-vl-moe"])
def test_the_text_model_calibrates_with_llama_quantizes_mix(kind, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    folder = save_vision(tmp_path / "model", kind, text_config=sizes, vision_config={"out_hidden_size": 256})
    (text := tmp_path / "text.txt").write_text(PROSE * 40)
    source, stock = ggsmith.convert(folder, tmp_path / "f32.gguf", type="f32"), tmp_path / "stock.gguf"
    output_of(stock_tool("llama-quantize"), source, stock, "q4_k_m")
    own = ggsmith.convert(folder, tmp_path / "own.gguf", type="q4_k_m", calibrate=text, verify=True)
    plain, calibrated = ggsmith.compare(source, [stock, own], text, chunks=2, context=128)["files"]
    assert types_of(own) == types_of(stock) and calibrated["kl_divergence"] < plain["kl_divergence"]
