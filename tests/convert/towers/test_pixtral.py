"""What Mistral Small 3, Ministral 3 and Pixtral 12B have beyond the tests that every tower takes."""

import json
import shutil

import numpy as np
import pytest
import torch

import ggsmith
from ggsmith._generate import pacing
from tests.support.checkpoints import edit_json, edit_weights
from tests.support.files import metadata_of, rewrite
from tests.support.vision import F32_VISION_BOUND, MARKER, Source, errors_of, in_f32, picture, save_vision

TEXT, PICTURES = f"Her log: {MARKER} reads", [picture(150, 97)]
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


def assert_sees_as(source, folder, output, pictures=PICTURES):
    with in_f32(folder, output) as model:
        assert max(errors_of(model, source.answer(TEXT, pictures), TEXT, pictures)) < F32_VISION_BOUND


def files_of(text):
    return [path.read_bytes() for path in sorted(text.parent.iterdir())]


def with_older_fields(config):
    del config["tie_word_embeddings"]
    for section in (config["text_config"], config["vision_config"]):
        section["rope_theta"] = section.pop("rope_parameters")["rope_theta"]


def as_in_memory(weights):
    for name in list(weights):
        new = f"model.{name.replace('language_model.model.', 'language_model.')}"
        weights["lm_head.weight" if "lm_head" in name else new] = weights.pop(name)


def as_transformers_4(folder):
    edit_json(folder / "config.json", with_older_fields)
    edit_json(folder / "preprocessor_config.json", image_processor_type="PixtralImageProcessorFast", crop_size=None)


def as_transformers_5(folder):
    images = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": images, "image_token": "[IMG]"}))
    edit_weights(folder, as_in_memory)


def with_mistrals_own_files(folder):
    (folder / "consolidated.safetensors").write_text("never read")
    (folder / "params.json").write_text(json.dumps({"dim": 5120, "vision_encoder": {"image_size": 1540}}))


@pytest.mark.parametrize("kind", ["mistral3", "pixtral"])
@pytest.mark.parametrize("change", [as_transformers_4, as_transformers_5, with_mistrals_own_files])
def test_published_layouts_give_the_same_files(vision_model, kind, change, tmp_path):
    made = vision_model(kind)
    change(folder := shutil.copytree(made.folder, tmp_path / made.folder.name))
    assert files_of(ggsmith.convert(folder, tmp_path / "out/m.gguf", type="f16")) == files_of(made.text)


@pytest.mark.slow
def test_ministral_3_with_fp8_text_weights_and_a_tied_output(tmp_path):
    text = {"model_type": "ministral3", "rope_parameters": YARN, "max_position_embeddings": 256}
    source = Source(folder := save_vision(tmp_path / "model", "mistral3", text_config=text, tie_word_embeddings=True))

    def quantize(weights):
        for name in [name for name in weights if "language_model" in name and name.endswith("_proj.weight")]:
            scale = weights[name].abs().max() / 448
            weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
            weights |= {f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): torch.tensor(0.1)}
            own = source.model.model.language_model.get_parameter(name[name.index("layers.") :])
            own.data = weights[name].float() * scale.float()

    edit_weights(folder, quantize)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_json(folder / "config.json", lambda config: config.pop("tie_word_embeddings"), quantization_config=settings)
    assert_sees_as(source, folder, tmp_path)
    assert metadata_of(tmp_path / "f32.gguf")["general.architecture"] == "mistral3"
    assert ggsmith.verify(folder, tmp_path / "f32.gguf")["faults"] == []


def test_the_towers_rope_base_and_the_mergers_epsilon_are_followed(tmp_path, caplog):
    tower = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    changes = {"vision_config": tower, "text_config": {"rms_norm_eps": 0.1}, "spatial_merge_size": 3}
    assert_sees_as(Source(folder := save_vision(tmp_path / "model", "mistral3", **changes)), folder, tmp_path)
    assert "rope_theta is 50.0, and llama.cpp always takes 10000" in caplog.text
    assert "rms_norm_eps is 0.1, and llama.cpp" in caplog.text


@pytest.mark.slow
def test_a_picture_of_the_published_size_spans_many_batches(tmp_path):
    """1540 pixels are 110 patches. transformers holds every score, so the other side is short."""
    changes = {"text_config": {"max_position_embeddings": 4096}, "vision_config": {"image_size": 1540}}
    folder = save_vision(tmp_path / "model", "mistral3", processor_changes={"size": {"longest_edge": 1540}}, **changes)
    assert_sees_as(Source(folder), folder, tmp_path, [picture(2000, 500)])
    model = ggsmith.Model(tmp_path / "f32.gguf", mmproj=tmp_path / "mmproj-f32.gguf")
    assert model.measure_image(8000, 8000)["tokens"] == 55 * 55


def test_a_prompt_is_never_cut_between_a_pictures_rows(vision_model, monkeypatch):
    """The tower would then run once for each piece."""
    monkeypatch.setattr(pacing, "PIECE_SECONDS", 0)
    made = vision_model("mistral3")
    with ggsmith.Model(made.text, mmproj=made.mmproj) as model:
        ids = model.prompt(MARKER + "~" * 99, [picture(280, 280)]).ids
    for keys in ([5] * before + ids for before in range(12)):
        pieces = list(pacing.Pacer().pieces(keys, 0, 0))
        assert len(pieces) > 2 and sum(min(keys[piece.start : piece.stop]) < 0 for piece in pieces) == 1


@pytest.mark.parametrize("kind", ["mistral3", "pixtral"])
def test_a_projector_without_our_keys_sizes_pictures_by_its_image_size(vision_model, kind, tmp_path):
    """As llama.cpp's converter writes it."""
    made, large = vision_model(kind), [picture(611, 431)]
    ours = dict.fromkeys(key for key in metadata_of(made.mmproj) if "ggsmith" in key)
    model = ggsmith.Model(made.text, mmproj=rewrite(made.mmproj, tmp_path / "p.gguf", ours))
    assert max(errors_of(model, made.source.answer(TEXT, large), TEXT, large)) < 0.01


def test_a_templates_img_becomes_the_picture_and_a_users_stays_text(vision_model, tmp_path):
    made = vision_model("mistral3")
    template = (
        "{% for m in messages %}Q:{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '[IMG]' }}{% endfor %}{% endif %}{% endfor %}A:"
    )
    text = rewrite(made.text, tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    model = ggsmith.Model(text, mmproj=made.mmproj)

    def ids(words):
        parts = [{"type": "image", "image": PICTURES[0]}, {"type": "text", "text": words}]
        return np.array(model.chat_prompt([{"role": "user", "content": parts}]).ids)

    assert ids("What?").tolist() == made.source.answer(f"Q:{MARKER}What?A:", PICTURES)[0]
    special = made.source.tokenizer.convert_tokens_to_ids(["[IMG]", "[IMG_END]"])
    assert np.isin(ids("[IMG] [IMG_END]"), special).sum() == 1


@pytest.mark.parametrize(
    ("kind", "file", "fields"),
    [
        ("mistral3", "config.json", {"vision_feature_layer": [-1, -2]}),
        ("mistral3", "config.json", {"projector_hidden_act": "relu"}),
        ("mistral3", "config.json", {"spatial_merge_size": 17}),
        ("pixtral", "config.json", {"vision_feature_select_strategy": "default"}),
        ("mistral3", "preprocessor_config.json", {"size": {"height": 280, "width": 140}}),
        ("mistral3", "preprocessor_config.json", {"size": {"longest_edge": 5000}}),
        ("pixtral", "preprocessor_config.json", {"do_center_crop": True}),
    ],
)
def test_what_gguf_cannot_express_is_refused_by_name(vision_model, kind, file, fields, tmp_path):
    folder = shutil.copytree(vision_model(kind).folder, tmp_path / "model")
    edit_json(folder / file, **fields)
    with pytest.raises(ggsmith.Error, match=f"{file}: {next(iter(fields))} is"):
        ggsmith.convert(folder, tmp_path / "m.gguf")


@pytest.mark.slow
def test_mistral_small_is_verified_under_either_architecture(vision_model, tmp_path):
    """llama.cpp's converter has written both llama and mistral3."""
    made = vision_model("mistral3")
    ours = {key: value for key, value in metadata_of(made.text).items() if key.startswith("llama.")}
    theirs = dict.fromkeys(ours) | {key.replace("llama", "mistral3"): value for key, value in ours.items()}
    theirs["general.architecture"] = "mistral3"
    for changes, faults in (({}, False), ({"mistral3.rope.freq_base": 50.0}, True)):
        text = rewrite(made.text, tmp_path / f"{faults}.gguf", theirs | changes)
        assert bool(ggsmith.verify(made.folder, text, mmproj=made.mmproj)["faults"]) == faults
