"""verify passes sound projectors, and names what was planted in others."""

import gguf
import pytest

import ggsmith
from tests.support.files import rewrite, weights_of
from tests.support.vision import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_pair_passes_with_figures(vision_model, kind):
    report = ggsmith.verify(vision_model(kind).folder, vision_model(kind).text)
    assert report["faults"] == []
    assert report["images"]["largest_pixel_error"] < 1e-5 and 0 < report["images"]["embedding_error"] < 1e-3


def test_a_quantized_pair_passes(vision_model, tmp_path):
    report = ggsmith.verify(folder := vision_model("smolvlm").folder, ggsmith.convert(folder, tmp_path, type="q8_0"))
    assert report["faults"] == [] and report["images"]["embedding_error"] > 5e-3


def test_what_was_not_compared_is_said(vision_model):
    report = ggsmith.verify(vision_model("minicpm").folder, vision_model("minicpm").text)
    assert report["faults"] == [] and report["projector_tensors"] and "no class for this tower" in report["notes"][0]
    report = ggsmith.verify(vision_model("smolvlm").folder, vision_model("smolvlm").text, mmproj=False)
    assert "no projector was checked" in report["notes"]


@pytest.mark.parametrize(
    ("kind", "keys", "words"),
    [
        ("llava-clip", {"clip.vision.image_mean": [0.5, 0.5, 0.5]}, ["image_mean", "pixel values"]),
        ("llava-siglip", {"clip.ggsmith.resample": 2}, ["pixel values"]),
        ("llava-siglip", {"clip.use_gelu": None}, ["use_gelu"]),
        ("llava-clip", {"clip.vision.feature_layer": [1]}, ["feature_layer"]),
        ("qwen2.5-vl", {"clip.vision.n_wa_pattern": 0}, ["n_wa_pattern"]),
        ("smolvlm", {"clip.vision.preproc_image_size": 112}, ["pixel values"]),
    ],
)
def test_a_wrong_key_is_a_fault(vision_model, kind, keys, words, tmp_path):
    made = vision_model(kind)
    report = ggsmith.verify(made.folder, made.text, mmproj=rewrite(made.mmproj, tmp_path / "p.gguf", keys))
    assert all(word in " ".join(report["faults"]) for word in words), report


def test_swapped_tensors_are_named(vision_model, tmp_path):
    made, names = vision_model("qwen2-vl"), ["v.blk.1.attn_q.weight", "v.blk.1.attn_k.weight"]
    swapped = [(weights_of(made.mmproj)[name], gguf.GGMLQuantizationType.F32) for name in names[::-1]]
    mmproj = rewrite(made.mmproj, tmp_path / "p.gguf", tensors=dict(zip(names, swapped, strict=True)))
    report = ggsmith.verify(made.folder, made.text, mmproj=mmproj)
    assert names[0] in " ".join(report["faults"]) and report["images"]["embedding_error"] > 0.01


def test_a_fault_of_the_converter_itself_shows_in_the_embeddings(vision_model, monkeypatch, tmp_path):
    """Keys and tensors then agree with what the converter wants, and only transformers can tell."""
    folder = vision_model("qwen2.5-vl").folder
    monkeypatch.setattr("ggsmith._convert.towers.qwen2_vl._full_attention_period", lambda tower: 0)
    with pytest.raises(ggsmith.Error, match="image embeddings are off"):
        ggsmith.convert(folder, tmp_path, type="f16", verify=True)
    assert not list(tmp_path.iterdir())
