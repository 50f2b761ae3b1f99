"""verify passes sound projectors, and names what was planted in others."""

import gguf
import pytest

import ggsmith
from tests.support.files import rewrite, weights_of
from tests.support.vision import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_pair_passes_with_figures(seeing, kind):
    report = ggsmith.verify(seeing(kind).folder, seeing(kind).text)
    assert report["faults"] == []
    assert report["images"]["largest_pixel_error"] < 1e-5 and 0 < report["images"]["embedding_error"] < 1e-3


def test_a_quantized_pair_passes(seeing, tmp_path):
    report = ggsmith.verify(folder := seeing("smolvlm").folder, ggsmith.convert(folder, tmp_path, type="q8_0"))
    assert report["faults"] == [] and report["images"]["embedding_error"] > 5e-3


def test_what_was_not_compared_is_said(seeing):
    report = ggsmith.verify(seeing("minicpm").folder, seeing("minicpm").text)
    assert report["faults"] == [] and report["projector_tensors"] and "no class for this tower" in report["notes"][0]
    report = ggsmith.verify(seeing("smolvlm").folder, seeing("smolvlm").text, mmproj=False)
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
def test_a_wrong_key_is_a_fault(seeing, kind, keys, words, tmp_path):
    made = seeing(kind)
    report = ggsmith.verify(made.folder, made.text, mmproj=rewrite(made.mmproj, tmp_path / "p.gguf", keys))
    assert all(word in " ".join(report["faults"]) for word in words), report


def test_swapped_tensors_are_named(seeing, tmp_path):
    made, names = seeing("qwen2-vl"), ["v.blk.1.attn_q.weight", "v.blk.1.attn_k.weight"]
    swapped = [(weights_of(made.mmproj)[name], gguf.GGMLQuantizationType.F32) for name in names[::-1]]
    mmproj = rewrite(made.mmproj, tmp_path / "p.gguf", tensors=dict(zip(names, swapped, strict=True)))
    report = ggsmith.verify(made.folder, made.text, mmproj=mmproj)
    assert names[0] in " ".join(report["faults"]) and report["images"]["embedding_error"] > 0.01


def test_a_fault_of_the_converter_itself_shows_in_the_embeddings(seeing, monkeypatch, tmp_path):
    """Keys and tensors then agree with what the converter wants, and only transformers can tell."""
    folder = seeing("qwen2.5-vl").folder
    monkeypatch.setattr("ggsmith._convert.vision.qwen._full_attention_period", lambda tower: 0)
    with pytest.raises(ggsmith.Error, match="image embeddings are off"):
        ggsmith.convert(folder, tmp_path, type="f16", verify=True)
    assert not list(tmp_path.iterdir())
