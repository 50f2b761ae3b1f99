"""Every family, judged by transformers, through both our engine and stock llama.cpp."""

import shutil

import numpy as np
import pytest
import transformers

import ggsmith
from ggsmith._convert import families
from tests.support.checkpoints import PROSE, edit_json, edit_weights, save_checkpoint
from tests.support.families import (
    EVERY_FEATURE,
    LLAMA3,
    QUICK_FAMILY_CASES,
    YARN,
    rope,
    save_family,
    save_wrapped_gemma,
)
from tests.support.files import metadata_of
from tests.support.judges import (
    F16_BOUND,
    F32_BOUND,
    assert_both_engines_match,
    logit_error,
    source_ids,
    source_logits,
    stock_last_logits,
    with_f32_cache,
)


def converted(folder, tmp_path, type_name="f32"):
    return ggsmith.convert(folder, tmp_path, type=type_name)


def random_ids(count):
    return np.random.default_rng(0).integers(4, 390, count).tolist()


def test_every_family_has_a_config_here():
    elsewhere = ["qwen2_vl_text"]
    elsewhere += ["gemma4_unified_text", "kimi_k2", "qwen4_moe_text"]
    elsewhere += ["qwen3_vl_text", "qwen3_vl_moe_text"]
    assert sorted([*EVERY_FEATURE, *elsewhere]) == sorted(family.model_type for family in families.FAMILIES)


@pytest.mark.parametrize("model_type", EVERY_FEATURE)
def test_every_feature_matches_transformers(family, tmp_path, model_type):
    assert_both_engines_match(family(model_type), converted(family(model_type), tmp_path))


@pytest.mark.parametrize("model_type", QUICK_FAMILY_CASES)
def test_token_by_token_matches_transformers(family, tmp_path, model_type):
    file, ids = converted(family(model_type), tmp_path), random_ids(60)
    want = source_logits(family(model_type), ids)
    for model, bound in ((ggsmith.Model(file), F16_BOUND), (with_f32_cache(file), F32_BOUND)):
        assert logit_error(np.vstack([model.eval([id_]) for id_ in ids]), want) < bound


@pytest.mark.slow
def test_real_gpt2_matches_transformers(gpt2, tmp_path):
    assert_both_engines_match(gpt2, converted(gpt2, tmp_path, "f16"), PROSE)


def test_longrope_takes_its_short_factors_for_a_short_text(family, tmp_path):
    file, ids = converted(family("phi3"), tmp_path), source_ids(family("phi3"), "storms by 1987")
    want = source_logits(family("phi3"), ids)
    assert logit_error(ggsmith.Model(file).eval(ids), want) < F16_BOUND
    assert logit_error(with_f32_cache(file).eval(ids), want) < F32_BOUND
    folder = save_family(tmp_path / "model", "phi3", original_max_position_embeddings=256)  # llama.cpp's least context
    assert (
        logit_error(
            stock_last_logits(converted(folder, tmp_path), "storms by 1987", 256)[1], source_logits(folder, ids)[-1]
        )
        < 0.01
    )


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("mistral", {}), ("phi3", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})],
    ids=str,
)
def test_a_window_that_llama_cpp_ignores_ends_its_context_and_works_here(tmp_path, caplog, model_type, config):
    folder = save_checkpoint(
        tmp_path / "model", model_type=model_type, sliding_window=1024, max_position_embeddings=4096, **config
    )
    file, ids = converted(folder, tmp_path), random_ids(1300)
    assert [value for key, value in metadata_of(file).items() if key.endswith(".context_length")] == [1024]
    assert "sliding_window" in caplog.text
    want = source_logits(folder, ids, exact_angles=True)
    assert logit_error(ggsmith.Model(file, context=2048).eval(ids), want) < F16_BOUND
    assert logit_error(with_f32_cache(file, context=2048).eval(ids), want) < F32_BOUND


def test_gemma_with_another_pattern_of_windows(tmp_path):
    folder = save_family(
        tmp_path / "model", "gemma3_text", num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2
    )
    assert_both_engines_match(folder, converted(folder, tmp_path))


def test_gemma_at_the_depth_where_llama_cpp_guesses_another_scale(tmp_path):
    folder = save_family(tmp_path / "model", "gemma3_text", num_hidden_layers=62, initializer_range=0.03)
    assert_both_engines_match(folder, converted(folder, tmp_path), PROSE)


def _older_gemma(config):
    by_layer = config.pop("rope_parameters")
    del config["layer_types"]
    config |= {"rope_theta": 5e4, "rope_local_base_freq": 300, "sliding_window_pattern": 6}
    config["rope_scaling"] = {"rope_type": "linear", "factor": by_layer["full_attention"]["factor"]}


def _older_rope(config, **changes):
    scaling = config.pop("rope_parameters")
    config |= {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    config["rope_scaling"] = {"type": scaling.pop("rope_type")} | scaling | changes


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        ("gemma3_text", _older_gemma),
        ("qwen2", _older_rope),
        ("phi3", _older_rope),
        ("phi3", lambda c: _older_rope(c, type="su")),
    ],
)
def test_the_config_layout_of_transformers_4_gives_the_same_file(family, tmp_path, model_type, change):
    edit_json(shutil.copytree(family(model_type), folder := tmp_path / "older") / "config.json", change)
    assert converted(folder, tmp_path).read_bytes() == converted(family(model_type), tmp_path).read_bytes()


def test_gemma_inside_a_vision_model_gives_its_text_model(family, tmp_path):
    """In transformers the whole model, unlike the text model alone, does not cap its logits."""
    folder, ids = save_wrapped_gemma(tmp_path / "wrapped", family("gemma3_text")), random_ids(60)
    assert logit_error(with_f32_cache(converted(folder, tmp_path)).eval(ids), source_logits(folder, ids)) < F32_BOUND


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "lfm2_moe", "granitemoehybrid", "nemotron_h"])
def test_experts_saved_fused_give_the_same_file(family, tmp_path, model_type):
    folder = shutil.copytree(family(model_type), tmp_path / "fused")
    fused = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert any(name.endswith("experts.down_proj") for name in fused)
    edit_weights(folder, lambda weights: (weights.clear(), weights.update({k: v.clone() for k, v in fused.items()})))
    assert converted(folder, tmp_path).read_bytes() == converted(family(model_type), tmp_path).read_bytes()


@pytest.mark.parametrize(
    ("model_type", "fields", "named"),
    [
        ("mistral", {"sliding_window": 16}, "sliding_window"),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen2", rope(LLAMA3), "rope_type"),
        ("qwen3", rope(YARN, beta_fast=2), "beta_fast"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma3_text", {"layer_types": ["full_attention"] + ["sliding_attention"] * 6}, "layer_types"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier"),  # which llama.cpp would take for 1
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0, 1]}, "no_rope_layers"),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}, "no_rope_layer_interval"),
        ("smollm3", {"layer_types": ["sliding_attention"] * 5, "sliding_window": 16}, "layer_types"),
        ("smollm3", {"layer_types": None, "use_sliding_window": True, "sliding_window": 16}, "use_sliding_window"),
        ("smollm3", {"mlp_bias": True}, "mlp_bias"),
        ("smollm3", rope(LLAMA3), "rope_type"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"topk_group": 1, "num_experts_per_tok": 4}, "topk_group"),
        ("deepseek_v3", rope(YARN, beta_fast=2, truncate=False), "truncate"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense", "sparse", "dense"]}, "mlp_layer_types"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("granitemoehybrid", {"mamba_n_groups": 3}, "mamba_n_groups"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M?"}, "hybrid_override_pattern"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
    ],
    ids=str,
)
def test_a_setting_that_gguf_cannot_express_is_refused_by_name(family, tmp_path, model_type, fields, named):
    edit_json(shutil.copytree(family(model_type), folder := tmp_path / "model") / "config.json", **fields)
    with pytest.raises(ggsmith.Error, match=rf"config\.json: {named} is "):
        converted(folder, tmp_path)


def test_gpt2_refuses_a_context_past_its_positions(family, tmp_path):
    with pytest.raises(ggsmith.Error, match="1024"):
        ggsmith.Model(converted(family("gpt2"), tmp_path), context=1025).eval([5])
