"""The towers of Gemma 3 and Gemma 4 in their other forms. test_towers.py has one usual form of each."""

import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import ggsmith
from ggsmith._generate.session import Session
from ggsmith._verify.images import engine_pixels
from tests.support.adapters import PEFT_WARNINGS, save_trained
from tests.support.checkpoints import edit_json, edit_weights
from tests.support.files import metadata_of, rewrite, weights_of
from tests.support.judges import F16_BOUND
from tests.support.marks import slow
from tests.support.stock_server import stock_vision_model
from tests.support.vision import (
    F32_VISION_BOUND,
    FORMS,
    MARKER,
    Source,
    assert_sees_as_source,
    errors_of,
    in_f32,
    picture,
    save_vision,
    stock_error,
)

GEMMA_FORMS = [kind for kind in FORMS if kind.startswith("gemma")]
TEXT, PICTURES = f"Her log: {MARKER} and {MARKER} reads", [picture(97, 251), picture(163, 50, seed=1)]
F32 = gguf.GGMLQuantizationType.F32
AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
AUDIO |= {"subsampling_conv_channels": [8, 4]}
THREE_LAYERS = {"num_hidden_layers": 3, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}


def assert_exact(folder, output, source=None):
    answer = (source or Source(folder)).answer(TEXT, PICTURES)
    with in_f32(folder, output) as model:
        assert max(errors_of(model, answer, TEXT, PICTURES)) < F32_VISION_BOUND


def edited(made, tmp_path, file, section=None, **fields):
    folder = shutil.copytree(made.folder, tmp_path / "model")
    edit_json(folder / file, lambda saved: (saved[section] if section else saved).update(fields))
    return folder


@pytest.mark.parametrize("kind", GEMMA_FORMS)
def test_each_form_matches_transformers(vision_model, kind, tmp_path):
    made = vision_model(kind)
    with ggsmith.Model(made.text, mmproj=made.mmproj) as model, in_f32(made.folder, tmp_path) as exact:
        assert_sees_as_source(model, made.source, TEXT, PICTURES, exact)


@pytest.mark.parametrize("kind", ["gemma3-crops", slow("gemma4")])
def test_sizes_and_pixel_values_are_the_processors(vision_model, kind):
    made = vision_model(kind)
    model = Session(made.text, mmproj=made.mmproj)
    for size in [(60, 50), (120, 100), (119, 100), *np.random.default_rng(0).integers(3, 260, (40, 2)).tolist()]:
        want = made.source.images([image := picture(*size)], return_tensors="np")
        pixels = want["pixel_values"]
        if kind == "gemma4":
            columns, rows = want["image_position_ids"][0].max(0) + 1
            pixels = pixels[0, : rows * columns].reshape(rows, columns, 4, 4, 3).transpose(4, 0, 2, 1, 3)
        assert np.abs(engine_pixels(model, image) - pixels.ravel()).max() < 1e-6


OTHER_CONFIGS = {
    "a full layer first": {"text_config": THREE_LAYERS},
    "experts": {
        "text_config": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    },
    "num_key_value_heads": {"vision_config": {"num_key_value_heads": 1}},
    "head_dim": {"vision_config": {"head_dim": 24}},
    "rope_theta": {"vision_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}},
    "hidden_activation": {"vision_config": {"hidden_activation": "gelu", "rms_norm_eps": 1e-2}},
    "pad_token_id": {
        "text_config": {"pad_token_id": 3, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512}
    },
    "max_soft_tokens": {
        "vision_config": {"pooling_kernel_size": 2, "intermediate_size": 32},
        "processor_changes": {
            "pooling_kernel_size": 2,
            "max_soft_tokens": 140,
            "do_normalize": True,
            "image_std": [0.4] * 3,
        },
    },
    "audio_config": {"audio_config": AUDIO},
}


@pytest.mark.parametrize("name", [name if name == "audio_config" else slow(name) for name in OTHER_CONFIGS])
def test_other_configs_of_gemma_4_are_followed_and_warned_of(name, tmp_path, caplog):
    assert_exact(save_vision(tmp_path / "model", "gemma4", **OTHER_CONFIGS[name]), tmp_path)
    assert "use_bidirectional_attention is" in caplog.text
    assert name in caplog.text or "_" not in name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tower", "processor"),
    [
        (
            "gemma3",
            {"hidden_size": 1152, "num_attention_heads": 16, "image_size": 224, "patch_size": 14},
            {"size": 224},
        ),
        ("gemma4", {"hidden_size": 1152, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72}, {}),
        (
            "gemma4-small",
            {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64},
            {},
        ),
    ],
)
def test_the_published_heads_and_field_names(kind, tower, processor, tmp_path):
    if kind != "gemma3":
        tower, processor = tower | {"patch_size": 16}, {"patch_size": 16}
    folder = save_vision(
        tmp_path / "model", kind, vision_config=tower | {"num_hidden_layers": 1}, processor_changes=processor
    )
    published = {"vision_use_head": False}
    if kind != "gemma3":
        published = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}, "default_output_length": 280}
    edit_json(folder / "config.json", lambda config: config["vision_config"].update(published))
    assert_exact(folder, tmp_path)


@pytest.mark.slow
def test_bounds_that_were_never_set_bound_nothing(vision_model, tmp_path):
    def unset(weights):
        for name in weights:
            if name.endswith(("input_min", "output_max")):
                weights[name].mul_(torch.inf)

    edit_weights(folder := shutil.copytree(vision_model("gemma4-small").folder, tmp_path / "model"), unset)
    assert_exact(folder, tmp_path)


def test_stock_llama_cpp_agrees_on_gemma_3(vision_model):
    """It leaves the blank lines around a picture to the prompt."""
    made, image = vision_model("gemma3"), picture(56, 56)
    with stock_vision_model(made.text, made.mmproj) as next_token:
        got = next_token(f"Her log: \n\n{MARKER}\n\n reads", [image])
    right, wrong = (
        made.source.answer(f"Her log: {MARKER} reads", [each])[2][-1] for each in (image, picture(56, 56, 1))
    )
    assert stock_error(got, right) < F16_BOUND < stock_error(got, wrong)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4", "gemma4-small"])
def test_stock_llama_cpp_agrees_on_gemma_4_but_for_what_it_is_warned_of(kind, tmp_path, caplog):
    """Build 9222 also clamps an input in place. That does no harm when its products share their bounds."""

    def share_bounds(weights):
        for name in weights:
            if name.endswith(("input_min", "input_max")):
                weights[name].sign_()

    edit_weights(
        folder := save_vision(tmp_path / "model", kind, processor_changes={"max_soft_tokens": 280}), share_bounds
    )
    files = ggsmith.convert(folder, tmp_path / "m.gguf", type="f16"), tmp_path / "mmproj-m.gguf"
    assert "after embed_vision's projection" in caplog.text and "use_bidirectional_attention" in caplog.text
    source, text, image = Source(folder), f"Her log: {MARKER} reads", picture(240, 168)
    source.model.config.text_config.use_bidirectional_attention = "vision"
    embedder = source.model.model.embed_vision
    embedder.register_forward_hook(lambda *call: embedder.embedding_pre_projection_norm(call[2]))
    with stock_vision_model(*files) as next_token:
        got = next_token(text, [image])
    right, wrong = (source.answer(text, [each])[2][-1] for each in (image, picture(240, 168, 1)))
    assert stock_error(got, right) < F16_BOUND < stock_error(got, wrong)


@pytest.mark.slow
def test_another_converters_projector_with_an_audio_tower_runs_and_is_verified(tmp_path, caplog):
    folder = save_vision(tmp_path / "model", "gemma4", processor_changes={"max_soft_tokens": 280})
    text, ours = ggsmith.convert(folder, tmp_path / "m.gguf", type="f16"), tmp_path / "mmproj-m.gguf"
    keys = {
        key: None for key in metadata_of(ours) if "ggsmith" in key or key.endswith(("type", "scale_factor", "gelu"))
    }
    keys |= {"clip.vision.projector_type": "gemma4v", "clip.audio.projector_type": "gemma4a"}
    audio = {
        name: (np.ones((4, 8), np.float32), F32) for name in ("a.blk.0.attn_q.weight", "mm.a.input_projection.weight")
    }
    caplog.clear()
    report = ggsmith.verify(folder, text, mmproj=rewrite(ours, tmp_path / "theirs.gguf", keys, audio))
    assert report["faults"] == [] and report["images"]["embedding_error"] < 1e-3 and "does not know" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "placeholder"),
    [("gemma3", "<start_of_image>"), ("gemma3-crops", "<start_of_image>"), ("gemma4", "<|image|>")],
)
def test_a_templates_placeholder_becomes_the_picture(vision_model, kind, placeholder, tmp_path):
    made = vision_model(kind)
    template = "{% for part in messages[0].content %}{{ part.text if part.type == 'text' else 'PICTURE' }}{% endfor %}"
    text = rewrite(
        made.text, tmp_path / "m.gguf", {"tokenizer.chat_template": template.replace("PICTURE", placeholder)}
    )
    content = [
        {"type": "text", "text": "Look"},
        {"type": "image", "image": PICTURES[0]},
        {"type": "text", "text": "now"},
    ]
    prompt = ggsmith.Model(text, mmproj=made.mmproj).chat_prompt([{"role": "user", "content": content}])
    assert prompt.ids == made.source.answer(f"Look{MARKER}now", PICTURES[:1])[0]


@PEFT_WARNINGS
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("gemma3", {}, {}),
        ("gemma3", {}, {"target_modules": ["q_proj"], "modules_to_save": ["multi_modal_projector"]}),
        ("gemma4", {}, {"use_dora": True}),
        ("gemma4-small", {"audio_config": AUDIO}, {}),
        ("gemma4-unified", {}, {}),
    ],
    ids=str,
)
def test_an_adapter_matches_peft_and_is_verified(kind, changes, options, tmp_path):
    source = Source(save_vision(tmp_path / "base", kind, **changes))
    save_trained(source.model, adapter := tmp_path / "adapter", **options)
    assert_exact(adapter, tmp_path, source)
    assert not ggsmith.verify(adapter, tmp_path / "f32.gguf", mmproj=tmp_path / "mmproj-f32.gguf")["faults"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", GEMMA_FORMS)
def test_a_sound_pair_passes_verify_in_q8_0(vision_model, kind, tmp_path):
    report = ggsmith.verify(folder := vision_model(kind).folder, ggsmith.convert(folder, tmp_path, type="q8_0"))
    assert report["faults"] == [] and report["images"]["largest_pixel_error"] < 1e-5


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("gemma3", "clip.vision.projector.scale_factor", None),
        ("gemma3-crops", "clip.ggsmith.most_crops", None),
        ("gemma3-crops", "clip.ggsmith.smallest_crop", 41),
        ("gemma3-crops", "clip.ggsmith.cropped_ratio", 1.5),
        ("gemma4", "clip.vision.projector.scale_factor", 2),
        ("gemma4", "clip.vision.attention.head_count_kv", 1),
        ("gemma4", "clip.ggsmith.most_tokens", 60),
        ("gemma4", "clip.ggsmith.rope_base", 1e4),
        ("gemma4", "clip.ggsmith.causal", True),
        ("gemma4-small", "clip.ggsmith.causal", None),
        ("gemma4-small", "clip.ggsmith.token_id", 5),
    ],
)
def test_verify_names_a_wrong_key(vision_model, kind, key, value, tmp_path):
    made = vision_model(kind)
    mmproj = rewrite(made.mmproj, tmp_path / "p.gguf", {key: value})
    assert key in " ".join(ggsmith.verify(made.folder, made.text, mmproj=mmproj, logits=False)["faults"])


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("gemma3", ["mm.soft_emb_norm.weight", "mm.input_projection.weight"]),
        ("gemma4", ["v.std_bias", "v.std_scale", "v.position_embd.weight", "v.patch_embd.weight"]),
        ("gemma4", [f"v.blk.1.{name}_norm.weight" for name in ("attn_q", "attn_k", "attn_post", "ffn_post")]),
        ("gemma4-small", ["v.blk.0.attn_v.input_min", "v.blk.1.ffn_down.output_max"]),
        ("gemma4-unified", ["v.patch_norm.1.weight", "v.patch_norm.3.bias", "v.position_embd.weight"]),
    ],
    ids=str,
)
def test_verify_names_wrong_tensors(vision_model, kind, names, tmp_path):
    made = vision_model(kind)
    tensors = {name: (weights_of(made.mmproj)[name] * np.float32(1.1), F32) for name in names}
    mmproj = rewrite(made.mmproj, tmp_path / "p.gguf", tensors=tensors)
    faults = " ".join(ggsmith.verify(made.folder, made.text, mmproj=mmproj, logits=False)["faults"])
    assert all(name in faults for name in names)


@pytest.mark.slow
def test_verify_sees_a_wrong_mask_that_the_converter_itself_chose(vision_model, monkeypatch, tmp_path):
    def causal(projector, *_, **__):
        projector.set("clip.ggsmith", {"causal": True})

    monkeypatch.setattr("ggsmith._convert.towers.gemma4._describe_tokens", causal)
    with pytest.raises(ggsmith.Error, match="logits after an image are off"):
        ggsmith.convert(vision_model("gemma4").folder, tmp_path, type="f16", verify=True)


@pytest.mark.parametrize(
    ("kind", "file", "section", "fields"),
    [
        ("gemma3", "config.json", None, {"mm_tokens_per_image": 9}),
        ("gemma3", "config.json", "vision_config", {"model_type": "clip_vision_model"}),
        ("gemma3", "preprocessor_config.json", None, {"size": {"height": 56, "width": 64}}),
        ("gemma3-crops", "preprocessor_config.json", None, {"pan_and_scan_max_num_crops": 0}),
        ("gemma4", "config.json", "vision_config", {"hidden_activation": "quick_gelu"}),
        ("gemma4", "config.json", "vision_config", {"head_dim": 18}),
        ("gemma4", "config.json", None, {"vision_config": None}),
        ("gemma4", "preprocessor_config.json", None, {"pooling_kernel_size": 2}),
        ("gemma4", "preprocessor_config.json", None, {"do_resize": False}),
        ("gemma4-unified", "config.json", "vision_config", {"output_proj_dims": 32}),
    ],
    ids=str,
)
def test_what_cannot_be_run_is_refused_by_name(vision_model, kind, file, section, fields, tmp_path):
    folder = edited(vision_model(kind), tmp_path, file, section, **fields)
    with pytest.raises(ggsmith.Error, match=f"{file}: {next(iter(fields))} is "):
        ggsmith.convert(folder, tmp_path / "p.gguf", mmproj=True)


def test_a_picture_past_the_learned_positions_is_refused(vision_model, tmp_path):
    made = vision_model("gemma4")
    model = ggsmith.Model(made.text, mmproj=rewrite(made.mmproj, tmp_path / "p.gguf", {"clip.ggsmith.most_tokens": 71}))
    with pytest.raises(ggsmith.Error, match="900 x 3 pixels is too long"):
        model.prompt(MARKER, [Image.new("RGB", (900, 3))])


def without_tower(folder):
    edit_weights(folder, lambda weights: [weights.pop(name) for name in list(weights) if "vision_tower" in name])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without_tower, "which is missing"),
        (lambda folder: edit_json(folder / "config.json", mm_tokens_per_image=9), "mm_tokens_per_image"),
        (lambda folder: (folder.parent / "mmproj-m.gguf").write_text("another's"), "exists"),
    ],
)
def test_gemma_3_gives_its_text_model_even_if_not_its_projector(vision_model, change, cause, tmp_path, caplog):
    made = vision_model("gemma3")
    change(folder := shutil.copytree(made.folder, tmp_path / "model"))
    before = {path: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    text = ggsmith.convert(folder, tmp_path / "m.gguf", type="f16")
    assert "no projector" in caplog.text and cause in caplog.text
    assert {path: path.read_bytes() for path in tmp_path.glob("mmproj*")} == before
    assert np.array_equal(ggsmith.Model(text).eval([5, 6]), ggsmith.Model(made.text).eval([5, 6]))


def test_gemma_3_under_the_names_that_it_was_published_with(vision_model, tmp_path):
    made = vision_model("gemma3")
    state = transformers.AutoModelForImageTextToText.from_pretrained(made.folder).model.state_dict()
    published = {
        name.replace("language_model.", "language_model.model.").replace(
            "tower.", "tower.vision_model."
        ): tensor.clone()
        for name, tensor in state.items()
    }
    assert "vision_tower.vision_model.post_layernorm.bias" in published
    folder = shutil.copytree(made.folder, tmp_path / "model")
    edit_weights(folder, lambda weights: (weights.clear(), weights.update(published)))
    assert_exact(folder, tmp_path, made.source)
