"""The other forms that a family comes in, and those that only ggsmith runs."""

import pytest

import ggsmith
from tests.support.checkpoints import PROSE
from tests.support.families import YARN, rope, save_family
from tests.support.files import metadata_of, types_of
from tests.support.judges import (
    F32_BOUND,
    assert_both_engines_match,
    logit_error,
    source_ids,
    source_logits,
    stock_quantized,
    with_f32_cache,
)

NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "nope"}
DENSE_NEMOTRON = {"layers_block_type": ["mamba", "mlp", "attention", "mlp", "mamba"], "mlp_bias": True}
SECOND_BASE = {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
SECOND_BASE |= {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model_type", "changes", "architecture"),
    [
        ("granitemoehybrid", NO_EXPERTS | {"mamba_conv_bias": False}, "granitehybrid"),
        ("granitemoehybrid", NO_EXPERTS | {"layer_types": ["attention"] * 3}, "granite"),
        ("granitemoehybrid", {"layer_types": ["attention"] * 3}, "granitemoe"),
        ("nemotron_h", DENSE_NEMOTRON, "nemotron_h"),
        ("nemotron_h", {"moe_latent_size": None, "norm_topk_prob": False}, "nemotron_h_moe"),
        ("lfm2_moe", {"use_expert_bias": False, "num_dense_layers": 0}, "lfm2moe"),
        ("glm4_moe", {"use_qk_norm": False, "norm_topk_prob": False}, "glm4moe"),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}, "gemma2"),
        ("gemma2", {"attn_logit_softcapping": 50.0, "num_hidden_layers": 46, "initializer_range": 0.03}, "gemma2"),
        ("olmo3", {"layer_types": ["full_attention"] * 5}, "olmo2"),
        ("olmo3", {"layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"]}, "olmo2"),
        (
            "ministral3",
            rope(YARN, original_max_position_embeddings=32, beta_fast=2.0, llama_4_scaling_beta=0.2),
            "mistral3",
        ),
    ],
    ids=str,
)
def test_both_engines_run_it(tmp_path, caplog, model_type, changes, architecture):
    folder = save_family(tmp_path / "model", model_type, **changes)
    file = assert_both_engines_match(folder, ggsmith.convert(folder, tmp_path, type="f32"))
    assert metadata_of(file)["general.architecture"] == architecture
    assert not [record for record in caplog.records if record.name == "ggsmith"]


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("granitemoehybrid", {"mamba_expand": 3}, "mamba_expand"),
        ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "attention", "moe", "mamba"]}, "mlp and moe"),
        ("lfm2", {"layer_types": ["full_attention"] * 3}, "one kind"),
        ("olmo3", {"layer_types": ["sliding_attention"] * 5}, "all layers"),
        ("olmo3", {"rope_parameters": SECOND_BASE}, "rope_theta"),
    ],
    ids=str,
)
def test_a_warning_says_that_only_ours_runs_it(tmp_path, caplog, model_type, changes, cause):
    folder = save_family(tmp_path / "model", model_type, **changes)
    file, ids = ggsmith.convert(folder, tmp_path, type="f32"), source_ids(folder, PROSE)
    assert logit_error(with_f32_cache(file).eval(ids), source_logits(folder, ids)) < F32_BOUND
    (warning,) = (record.message for record in caplog.records if record.name == "ggsmith")
    assert cause in warning and "llama.cpp" in warning


@pytest.mark.parametrize("model_type", ["deepseek_v3", "lfm2_moe", "granitemoehybrid", "nemotron_h"])
def test_each_tensor_gets_llama_quantizes_type(tmp_path, model_type):
    wide = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "kv_lora_rank": 256}
    folder = save_family(tmp_path / "model", model_type, **wide)
    stock = stock_quantized(ggsmith.convert(folder, tmp_path, type="f16"), "q4_k_m", tmp_path)
    assert types_of(ggsmith.convert(folder, tmp_path, type="q4_k_m")) == types_of(stock)
