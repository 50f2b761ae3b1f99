"""Qwen3.5 and Qwen3-Next: published checkpoints, other converters' files, and settings that llama.cpp lacks."""

import functools
import shutil

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

import ggsmith
from tests.support.adapters import PEFT_WARNINGS, save_trained
from tests.support.checkpoints import PROSE, edit_json, edit_weights
from tests.support.commands import GGSMITH, output_of
from tests.support.families import rope, save_family
from tests.support.files import metadata_of, rewrite, types_of, weights_of
from tests.support.judges import (
    F16_BOUND,
    F32_BOUND,
    answer_of,
    assert_both_engines_match,
    logit_error,
    source_ids,
    source_logits,
    stock_last_logits,
    stock_quantized,
    stock_tool,
    with_f32_cache,
)
from tests.support.marks import slow
from tests.support.qwen import add_mtp_layer, save_as_published

DENSE, MOE, NEXT = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"
IDS = list(range(5, 45))


def converted(folder, output, type_name="f32", **options):
    return ggsmith.convert(folder, output, type=type_name, mmproj=False, **options)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A checkpoint, and its file."""

    @functools.cache
    def made(model_type):
        folder = save_as_published(tmp_path_factory.mktemp(model_type), model_type)
        return folder, converted(folder, tmp_path_factory.mktemp("gguf"))

    return made


def faults_of(folder, file):
    return ggsmith.verify(folder, file, mmproj=False, logits=False)["faults"]


@pytest.mark.parametrize("model_type", [slow(DENSE), MOE])
def test_a_published_checkpoint_keeps_its_mtp_layer_and_runs_in_both_engines(family, published, model_type):
    folder, file = published(model_type)
    assert_both_engines_match(family(model_type), file)
    keys = {key.partition(".")[2]: value for key, value in metadata_of(file).items()}
    assert (keys["block_count"], keys["nextn_predict_layers"]) == (5, 1)
    added = {}
    edit_weights(shutil.copytree(folder, file.parent / "copy"), added.update)
    weights = weights_of(file)
    for ours, theirs in {
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "shared_head_norm": "norm",
    }.items():
        assert (weights[f"blk.4.nextn.{ours}.weight"] == added[f"mtp.{theirs}.weight"].float().numpy() + 1).all()
    assert ggsmith.verify(folder, file, mmproj=False)["faults"] == []


@pytest.mark.slow
def test_no_mtp_gives_a_qwen3_next_that_llama_cpp_loads(family, published, tmp_path, caplog):
    folder, with_mtp = published(NEXT)
    converted(folder, tmp_path / "kept.gguf")
    assert "build 9222 cannot load" in caplog.text and "--no-mtp" in caplog.text
    output_of(*GGSMITH, "convert", folder, "-o", file := tmp_path / "m.gguf", "--type", "f32", "--no-mtp")
    assert not any(name.startswith("blk.4.") for name in weights_of(file))
    assert_both_engines_match(family(NEXT), file)
    assert (ggsmith.Model(with_mtp).eval(IDS) == ggsmith.Model(file).eval(IDS)).all()
    assert faults_of(folder, file) == faults_of(folder, with_mtp) == []


def test_an_mtp_layer_is_left_out_if_it_was_not_saved_and_refused_if_it_is_not_whole(family, tmp_path):
    folder = shutil.copytree(family(DENSE), tmp_path / "model")
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    assert "qwen35.nextn_predict_layers" not in metadata_of(converted(folder, tmp_path / "without.gguf"))
    edit_weights(folder, add_mtp_layer)
    edit_weights(folder, lambda weights: weights.pop("mtp.fc.weight"))
    with pytest.raises(ggsmith.Error, match=r"mtp\.fc\.weight, which is missing.*--no-mtp"):
        converted(folder, tmp_path)
    assert converted(folder, tmp_path, mtp=False).exists()


def in_later_layout(file, target):
    """llama.cpp's converter of November 2026 joins the matrices that share an input, and has a flag for each layer."""
    weights, tensors = weights_of(file), {}
    pairs = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
    for layer in (0, 1, 3):
        for joined, parts in pairs.items():
            names = [f"blk.{layer}.{part}.weight" for part in parts]
            tensors |= dict.fromkeys(names)
            tensors[f"blk.{layer}.{joined}.weight"] = (np.vstack([weights[name] for name in names]), Type.F32)
    keys = {"qwen35.attention.recurrent_layers": [True, True, False, True, False], "qwen35.full_attention_interval": 4}
    return rewrite(file, target, keys, tensors)


def test_the_later_layout_runs_and_is_verified(family, published, tmp_path):
    folder, file = published(DENSE)
    later = in_later_layout(file, tmp_path / "later.gguf")
    assert logit_error(with_f32_cache(later).eval(IDS), source_logits(family(DENSE), IDS)) < F32_BOUND
    assert faults_of(folder, later) == []
    name = "blk.1.ssm_beta_alpha.weight"
    swapped = {name: (np.roll(weights_of(later)[name], 6, 0), Type.F32)}
    assert name in faults_of(folder, rewrite(later, tmp_path / "bad.gguf", tensors=swapped))[0]


@pytest.mark.slow
@PEFT_WARNINGS
@pytest.mark.parametrize("loader", [transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText])
def test_an_adapter_of_the_wrapper_or_of_its_text_model_is_merged(published, tmp_path, loader):
    folder, base = published(MOE)
    targets = ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "q_proj", "shared_expert_gate"]
    model = loader.from_pretrained(folder, dtype=torch.float32)
    model = save_trained(model, tmp_path / "adapter", target_modules=targets)
    want = answer_of(model, IDS).numpy()
    file = converted(tmp_path / "adapter", tmp_path)
    assert (
        logit_error(with_f32_cache(file).eval(IDS), want) < F32_BOUND < logit_error(ggsmith.Model(base).eval(IDS), want)
    )
    assert weights_of(file).keys() == weights_of(base).keys()


@pytest.mark.parametrize(
    ("keys", "tensors", "named"),
    [
        ({"ssm.group_count": 4}, {}, "over 4 key heads"),
        ({"ssm.conv_kernel": 17}, {}, "ssm.conv_kernel"),
        ({"attention.recurrent_layers": [True]}, {}, "a flag for layer 1"),
        ({"nextn_predict_layers": 5}, {}, "nextn_predict_layers"),
        ({}, {"ssm_a": None}, "blk.0.ssm_a is missing"),
        ({}, {"ssm_conv1d.weight": (np.zeros((320, 3), np.float16), Type.F16)}, "must be F32"),
        ({}, {"ssm_in.weight": (np.zeros((512, 64), np.float32), Type.F32)}, "an early layout"),
    ],
)
def test_the_engine_refuses_a_delta_net_that_it_cannot_run(published, tmp_path, keys, tensors, named):
    keys = {f"qwen3next.{key}": value for key, value in keys.items()}
    tensors = {f"blk.0.{name}": tensor for name, tensor in tensors.items()}
    with pytest.raises(ggsmith.Error, match=named):
        ggsmith.Model(rewrite(published(NEXT)[1], tmp_path / "bad.gguf", keys, tensors))


PLANTED_TENSORS = {
    MOE: "0.attn_qkv.weight 0.attn_gate.weight 0.ssm_beta.weight 0.ssm_alpha.weight 0.ssm_conv1d.weight 0.ssm_a "
    "0.ssm_dt.bias 0.ssm_norm.weight 0.ssm_out.weight 0.post_attention_norm.weight 2.attn_q.weight "
    "0.ffn_gate_inp_shexp.weight 0.ffn_gate_shexp.weight 0.ffn_up_shexp.weight 0.ffn_down_shexp.weight "
    "4.nextn.eh_proj.weight 4.nextn.enorm.weight 4.nextn.hnorm.weight 4.nextn.shared_head_norm.weight 4.attn_k.weight",
    NEXT: "0.attn_qkv.weight 0.attn_gate.weight 0.ssm_ba.weight",
}


@pytest.mark.parametrize("model_type", PLANTED_TENSORS)
def test_verify_names_each_new_kind_of_tensor_whose_rows_are_out_of_order(published, tmp_path, model_type):
    folder, file = published(model_type)
    names, weights = [f"blk.{name}" for name in PLANTED_TENSORS[model_type].split()], weights_of(file)
    planted = {name: (np.roll(weights[name], 1, 0), Type.F32) for name in names}
    faults = faults_of(folder, rewrite(file, tmp_path / "bad.gguf", tensors=planted))
    assert sorted(fault.split()[2] for fault in faults) == sorted(names)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("ssm.conv_kernel", 4, "ssm.conv_kernel"),
        ("ssm.state_size", 8, "ssm.state_size"),
        ("ssm.group_count", 1, "ssm.group_count"),
        ("ssm.time_step_rank", 12, "ssm.time_step_rank"),
        ("ssm.inner_size", None, "ssm.inner_size"),
        ("full_attention_interval", None, "attention.recurrent_layers"),
        ("attention.recurrent_layers", [True, False, True, True, False], "attention.recurrent_layers"),
        ("rope.dimension_sections", [2, 1, 1, 0], None),
        ("rope.dimension_sections", [11, 11, 10, 0], None),
        ("rope.dimension_sections", [3, 0, 1, 0], "rope.dimension_sections"),
        ("rope.dimension_count", 32, "rope.dimension_count"),
        ("nextn_predict_layers", None, "block_count"),
        ("nextn_predict_layers", 2, "block_count"),
        ("expert_shared_feed_forward_length", 32, "expert_shared_feed_forward_length"),
    ],
    ids=str,
)
def test_verify_names_each_new_key_that_means_something_else(published, tmp_path, key, value, named):
    folder, file = published(MOE)
    faults = faults_of(folder, rewrite(file, tmp_path / "bad.gguf", {f"qwen35moe.{key}": value}))
    assert f"qwen35moe.{named}" in faults[0] if named else not faults


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"layer_types": ["full_attention", "linear_attention", "linear_attention", "full_attention"]}, "layer_types"),
        ({"linear_value_head_dim": 24, "attention_bias": True}, "linear_value_head_dim.*attention_bias"),
        (rope({"rope_type": "default"}, partial_rotary_factor=0.5, mrope_section=[6, 1, 1]), "mrope_section"),
    ],
    ids=["order", "shapes", "sections"],
)
def test_what_llama_cpp_cannot_run_is_named_and_runs_here(tmp_path, caplog, config, named):
    folder = save_family(tmp_path / "model", DENSE, **config)
    file = converted(folder, tmp_path)
    assert all(name in caplog.text for name in named.split(".*"))
    assert logit_error(with_f32_cache(file).eval(IDS), source_logits(folder, IDS)) < F32_BOUND


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("norm_topk_prob", False),
        ("decoder_sparse_step", 2),
        ("mlp_only_layers", [1]),
        ("hidden_act", "gelu"),
        ("linear_num_key_heads", 4),
        ("linear_conv_kernel_dim", 17),
        ("layer_types", ["sliding_attention"] * 4),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(family, tmp_path, name, value):
    folder = shutil.copytree(family(NEXT), tmp_path / "model")
    edit_json(folder / "config.json", **{name: value})
    with pytest.raises(ggsmith.Error, match=f"{name} is "):
        converted(folder, tmp_path)


def test_fp8_in_blocks_converts_as_its_values_do(family, tmp_path):
    """As in the published ones, the convolution, the gates and the routers keep 16 bits."""
    packed, plain = (shutil.copytree(family(MOE), tmp_path / name) for name in ("packed", "plain"))
    values = {}

    def to_fp8(weights):
        for name in [name for name in weights if name.endswith(("_proj.weight", "qkv.weight", "_z.weight"))]:
            blocks = weights[name].float().unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            codes = (blocks / scales).to(torch.float8_e4m3fn)
            values[name] = (codes.float() * scales).view(weights[name].shape)
            weights |= {name: codes.view(weights[name].shape), f"{name}_scale_inv": scales[:, 0, :, 0].clone()}

    edit_weights(packed, to_fp8)
    edit_json(packed / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    edit_weights(plain, lambda weights: weights.update(values))
    assert logit_error(with_f32_cache(converted(packed, tmp_path)).eval(IDS), source_logits(plain, IDS)) < F32_BOUND


@pytest.mark.slow
def test_calibration_leaves_the_mtp_layer_to_plain_rounding(published, texts, tmp_path):
    folder, file = published(DENSE)
    plain = converted(folder, tmp_path / "plain.gguf", "q4_0")
    made = converted(folder, tmp_path / "m.gguf", "q4_0", calibrate=texts[0], size=plain.stat().st_size)
    name = "blk.4.nextn.eh_proj.weight"
    error = np.linalg.norm(weights_of(made)[name] - weights_of(file)[name]) / np.linalg.norm(weights_of(file)[name])
    assert error < 0.1 and faults_of(folder, made) == []


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [DENSE, MOE, NEXT])
def test_every_tensor_gets_llama_quantizes_type(tmp_path, model_type):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "linear_num_value_heads": 8}
    folder = save_as_published(tmp_path / "model", model_type, **sizes)
    file = converted(folder, tmp_path, "f16", mtp=model_type != NEXT)
    for type_name in ("q4_k_m", "q3_k_m", "q2_k"):
        ours = converted(folder, tmp_path, type_name, mtp=model_type != NEXT)
        assert types_of(ours) == types_of(stock_quantized(file, type_name, tmp_path))


@pytest.mark.slow
def test_the_heads_of_qwen3_5_27b_match_transformers(tmp_path):
    config = {"hidden_size": 256, "head_dim": 256, "num_attention_heads": 24, "num_key_value_heads": 4}
    config |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
    config |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "initializer_range": 0.04}
    config |= rope({"rope_type": "default"}, rope_theta=1e7, mrope_section=[11, 11, 10], mrope_interleaved=True)
    folder = save_family(tmp_path / "model", DENSE, **config)
    assert_both_engines_match(folder, converted(folder, tmp_path), PROSE)


@pytest.mark.slow
def test_llama_quantizes_file_runs_and_it_takes_our_imatrix(published, texts, tmp_path):
    folder, file = published(MOE)
    theirs = stock_quantized(file, "q8_0", tmp_path)
    ids, logits = stock_last_logits(theirs, PROSE)
    assert ids == source_ids(folder, PROSE)
    assert logit_error(ggsmith.Model(theirs).eval(ids)[-1], logits) < 10 * F16_BOUND  # each rounds its inputs to 8 bits
    imatrix = ggsmith.imatrix(file, texts[0], tmp_path / "imatrix.gguf", chunks=8, context=128)
    measured = {name.removesuffix(".counts") for name in weights_of(imatrix) if name.endswith(".counts")}
    quantized = {name for name, type_ in types_of(theirs).items() if type_ != "F32"}
    assert measured == {name for name in quantized if not name.startswith(("blk.4.", "token_embd"))}
    output_of(stock_tool("llama-quantize"), "--imatrix", imatrix, file, tmp_path / "weighted.gguf", "q4_0")
