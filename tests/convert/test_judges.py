"""Small faults hide in the rounding of an F16 cache. These show that the F32 bound sees them."""

import shutil

import pytest

import ggsmith
from tests.support.checkpoints import PROSE, edit_json
from tests.support.files import rewrite
from tests.support.judges import F16_BOUND, F32_BOUND, logit_error, source_ids, source_logits, with_f32_cache
from tests.support.vision import F16_EMBEDDING_BOUND, F32_VISION_BOUND, MARKER, errors_of, picture


def assert_only_the_f32_bound_fails(folder, file):
    ids = source_ids(folder, PROSE * 2)
    want = source_logits(folder, ids)
    assert logit_error(ggsmith.Model(file).eval(ids), want) < F16_BOUND
    assert logit_error(with_f32_cache(file).eval(ids), want) > 2 * F32_BOUND


@pytest.mark.parametrize(
    ("model_type", "field"), [("gemma3_text", "hidden_activation"), ("gpt2", "activation_function")]
)
def test_the_tanh_gelu_in_place_of_the_exact_one(family, tmp_path, model_type, field):
    file = ggsmith.convert(family(model_type), tmp_path, type="f32")
    folder = shutil.copytree(family(model_type), tmp_path / "exact")
    edit_json(folder / "config.json", **{field: "gelu"})
    assert_only_the_f32_bound_fails(folder, file)


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_an_epsilon_of_1e_5_in_place_of_1e_6(family, tmp_path, model_type):
    folder = shutil.copytree(family(model_type), tmp_path / "planted")
    edit_json(folder / "config.json", rms_norm_eps=1e-5)
    assert_only_the_f32_bound_fails(family(model_type), ggsmith.convert(folder, tmp_path, type="f32"))


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("smolvlm", {"clip.ggsmith.exact_gelu": True}),
        ("smolvlm", {"clip.vision.attention.layer_norm_epsilon": 1e-5}),
        ("llava-clip", {"clip.vision.attention.layer_norm_epsilon": 1e-4}),
    ],
    ids=str,
)
def test_the_same_faults_in_a_tower(vision_model, tmp_path, kind, fault):
    made, prompt = vision_model(kind), (f"{MARKER} is", [picture(150, 97)])
    answer = made.source.answer(*prompt)
    planted = rewrite(made.mmproj, tmp_path / "planted-f16.gguf", fault)
    in_embeddings, in_logits = errors_of(ggsmith.Model(made.text, mmproj=planted), answer, *prompt)
    assert in_embeddings < F16_EMBEDDING_BOUND and in_logits < F16_BOUND
    text = ggsmith.convert(made.folder, tmp_path / "f32.gguf", type="f32")
    planted = rewrite(tmp_path / "mmproj-f32.gguf", tmp_path / "planted-f32.gguf", fault)
    assert max(errors_of(with_f32_cache(text, mmproj=planted), answer, *prompt)) > 2 * F32_VISION_BOUND
