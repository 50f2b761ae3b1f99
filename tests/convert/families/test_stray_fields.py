"""Fields that a family's forward pass does not read change nothing here either. transformers is the judge."""

import json
import shutil

import pytest

import ggsmith
from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.families import QUICK_FAMILY_CASES
from tests.support.judges import F32_BOUND, logit_error, source_logits, with_f32_cache
from tests.support.vision import F32_VISION_BOUND, MARKER, Source, in_f32, picture, save_vision

IDS = list(range(5, 390, 9))
OF_OTHER_FAMILIES = {
    **{"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 0, "sliding_window_pattern": 2},
    **{"attn_logit_softcapping": 0.5, "final_logit_softcapping": 0.5, "query_pre_attn_scalar": 2},
    **{"embedding_multiplier": 2.0, "residual_multiplier": 2.0, "attention_multiplier": 2.0, "logits_scaling": 2.0},
    **{"attention_bias": True, "mlp_bias": True, "hidden_act": "relu", "hidden_activation": "relu"},
    **{"num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": False, "no_rope_layer_interval": 2},
    **{"layer_norm_epsilon": 0.5, "rms_norm_eps": 0.5, "n_inner": 8, "intermediate_size": 8, "num_key_value_heads": 1},
}


def assert_as_in_transformers(folder, output):
    file = ggsmith.convert(folder, output, type="f32")
    assert logit_error(with_f32_cache(file).eval(IDS), source_logits(folder, IDS)) < F32_BOUND


@pytest.mark.parametrize("model_type", QUICK_FAMILY_CASES)
def test_other_families_fields_change_nothing(family, tmp_path, model_type):
    path = shutil.copytree(family(model_type), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(OF_OTHER_FAMILIES | json.loads(path.read_text())))
    assert_as_in_transformers(path.parent, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"sliding_window": 16, "layer_types": ["sliding_attention"] * 2}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("qwen3", {"partial_rotary_factor": 0.5, "sliding_window": 16}),
        ("gemma3_text", {"attn_logit_softcapping": 0.5}),
        ("gpt2", {"head_dim": 8}),
        ("mistral", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 1024}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 16}),  # its layer_types are all full
    ],
    ids=str,
)
def test_a_field_that_plays_no_part_is_accepted(tmp_path, model_type, fields):
    folder = save_checkpoint(tmp_path / "model", model_type=model_type)
    edit_json(folder / "config.json", **fields)
    assert_as_in_transformers(folder, tmp_path)


@pytest.mark.parametrize("kind", ["llava-siglip", "llava-1.6-siglip"])
def test_granites_logits_are_scaled_only_where_the_vision_model_does_it(tmp_path, kind):
    folder = save_vision(tmp_path / "model", kind, text_config={"model_type": "granite", "logits_scaling": 4.0})
    text, pictures = f"Her log: {MARKER} reads", [picture(60, 40)]
    with in_f32(folder, tmp_path) as model:
        logits = model.eval(model.prompt(text, pictures))
    assert logit_error(logits, Source(folder).answer(text, pictures)[2]) < F32_VISION_BOUND
