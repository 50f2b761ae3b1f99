"""DeepSeek V3's attention and its compressed cache."""

import numpy as np
import pytest
import safetensors.torch

import ggsmith
from ggsmith._generate.loaded_model import LoadedModel
from tests.support.checkpoints import PROSE
from tests.support.families import YARN, rope, save_family
from tests.support.files import rewrite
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
from tests.support.marks import slow

DENSE = {"first_k_dense_replace": 3, "num_hidden_layers": 2}  # a router may turn a rounding into another choice


@pytest.mark.parametrize("weights", [{"mscale": 2.0, "mscale_all_dim": 0.5}, slow({"mscale_all_dim": 1.0})], ids=str)
def test_yarns_two_magnitudes(tmp_path, weights):
    folder = save_family(tmp_path / "model", "deepseek_v3", **DENSE, **rope(YARN, **weights))
    assert_both_engines_match(folder, ggsmith.convert(folder, tmp_path, type="f32"))


def test_kimis_ramp_needs_the_flags_that_the_warning_gives(tmp_path, caplog):
    ramp = rope(YARN, mscale=1.0, mscale_all_dim=1.0, beta_fast=1.0, beta_slow=1.0)
    folder = save_family(tmp_path / "model", "deepseek_v3", **DENSE, **ramp)
    file, ids = ggsmith.convert(folder, tmp_path, type="f32"), source_ids(folder, PROSE)
    want, flags = source_logits(folder, ids), caplog.messages[-1].partition("Give it ")[2].rstrip(".").split()
    assert logit_error(with_f32_cache(file).eval(ids), want) < F32_BOUND
    assert logit_error(stock_last_logits(file, PROSE, flags=["-fa", "off", *flags])[1], want[-1]) < F16_BOUND


@pytest.mark.slow
def test_the_published_sizes_of_heads_in_every_type_of_cache(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    folder = save_family(tmp_path / "model", "deepseek_v3", **DENSE, **sizes, initializer_range=0.05)
    file = assert_both_engines_match(folder, ggsmith.convert(folder, tmp_path, type="f32"))
    ids = source_ids(folder, PROSE * 2)
    assert logit_error(ggsmith.Model(file, cache_type_k="q8_0").eval(ids), source_logits(folder, ids)) < 3 * F16_BOUND
    with LoadedModel(file) as model:
        caches = {(each["kv_heads"], each["key_size"]) for each in model.handle.describe_plan()["states"]}
    assert caches == {(1, 576)}


def test_an_older_file_with_keys_and_values_in_one_matrix(family, tmp_path):
    folder, prefix = family("deepseek_v3"), "deepseek2.attention"
    stored, tensors = safetensors.torch.load_file(folder / "model.safetensors"), {}
    for layer in range(3):
        whole = stored[f"model.layers.{layer}.self_attn.kv_b_proj.weight"].float().numpy()
        tensors |= {f"blk.{layer}.attn_{half}_b.weight": None for half in "kv"}
        tensors[f"blk.{layer}.attn_kv_b.weight"] = (whole, None)
    keys = {f"{prefix}.key_length_mla": None, f"{prefix}.value_length_mla": None, f"{prefix}.head_count_kv": 4}
    keys |= {f"{prefix}.key_length": 40, f"{prefix}.value_length": 24}
    older = rewrite(ggsmith.convert(folder, tmp_path, type="f32"), tmp_path / "older.gguf", keys, tensors)
    ids = source_ids(folder, PROSE)
    want, model = source_logits(folder, ids), with_f32_cache(older)
    assert logit_error(stock_last_logits(older, PROSE)[1], want[-1]) < F16_BOUND
    assert logit_error(np.vstack([model.eval(ids[:-1]), model.eval(ids[-1:])]), want) < F32_BOUND
    assert ggsmith.verify(folder, older, logits=False)["faults"] == []
