"""What a new family can say without a change to the code that all share."""

import re
from dataclasses import replace

import numpy as np
import safetensors.torch

import ggsmith
from ggsmith._convert import decoder, families
from ggsmith._convert.checkpoint.rearrange import join_rows
from ggsmith._convert.discovery import defined_in
from ggsmith._convert.families.common.family import Family
from ggsmith._convert.families.common.parts import attention, experts, feed_forward, head_norms, norms
from ggsmith._convert.families.common.weight import Weight
from ggsmith._convert.families.gemma3 import GEMMA3
from ggsmith._convert.families.llama import LLAMA
from ggsmith._convert.families.qwen3_moe import QWEN3_MOE
from tests.support.checkpoints import save_checkpoint
from tests.support.commands import CHECKOUT
from tests.support.families import save_family
from tests.support.files import rewrite, weights_of
from tests.support.judges import assert_both_engines_match


def test_the_manuals_new_family_is_found_in_the_folder_and_works(tmp_path, monkeypatch):
    code = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/families.md").read_text("utf-8"), re.DOTALL)[0]
    (tmp_path / "ernie.py").write_text(code)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    monkeypatch.setattr(decoder, "FAMILIES", defined_in(families.__name__, Family))
    folder = save_checkpoint(tmp_path / "model", model_type="ernie4_5", use_bias=True)
    assert_both_engines_match(folder, ggsmith.convert(folder, tmp_path, type="f32"))
    assert code.count("\n") < 50


def test_a_dense_first_layer_with_a_width_of_its_own(tmp_path, monkeypatch):
    def layer(sizes, index):
        last_part = feed_forward(replace(sizes, hidden=96)) if index == 0 else experts(sizes)
        return [*norms(sizes), *attention(sizes), *head_norms(sizes), *last_part]

    monkeypatch.setattr(decoder, "FAMILIES", [replace(QWEN3_MOE, layer=layer, fixed={})])
    folder = save_family(tmp_path / "model", "qwen3_moe", mlp_only_layers=[0])
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    got = weights_of(ggsmith.convert(folder, tmp_path, type="f32"))
    assert [name for name in got if "ffn_up" in name] == ["blk.0.ffn_up.weight", "blk.1.ffn_up_exps.weight"]
    assert np.array_equal(got["blk.0.ffn_up.weight"], stored["model.layers.0.mlp.up_proj.weight"].float())
    last_expert = stored["model.layers.1.mlp.experts.5.up_proj.weight"]
    assert np.array_equal(got["blk.1.ffn_up_exps.weight"][5], last_expert.float())


def test_q_k_and_v_joined_into_one_matrix(tiny, tiny_as, tmp_path, monkeypatch):
    def layer(sizes, index):
        q, k, v, output = attention(sizes, permute=True)

        def joined(tensors):
            return join_rows([part.combine([tensor]) for part, tensor in zip((q, k, v), tensors, strict=True)])

        qkv = Weight("attn_qkv.weight", q.sources + k.sources + v.sources, joined)
        return [*norms(sizes), qkv, output, *feed_forward(sizes)]

    apart = weights_of(tiny_as("f32"))
    monkeypatch.setattr(decoder, "FAMILIES", [replace(LLAMA, layer=layer)])
    got = weights_of(ggsmith.convert(tiny, tmp_path, type="f32"))["blk.1.attn_qkv.weight"]
    assert np.array_equal(got, np.vstack([apart[f"blk.1.attn_{part}.weight"] for part in ("q", "k", "v")]))


def test_verify_asks_the_family_what_an_absent_key_means(family, tmp_path, monkeypatch):
    """Our file leaves out Gemma's usual pattern of windows, and another converter's states it."""
    folder, key = family("gemma3_text"), "gemma3.attention.sliding_window_pattern"
    file = rewrite(ggsmith.convert(folder, tmp_path, type="f16"), tmp_path / "foreign.gguf", {key: 6})
    assert ggsmith.verify(folder, file, logits=False)["faults"] == []
    monkeypatch.setattr(decoder, "FAMILIES", [replace(GEMMA3, assumed=lambda sizes: {})])
    assert key in ggsmith.verify(folder, file, logits=False)["faults"][0]
