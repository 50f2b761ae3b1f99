"""Checkpoints as their makers publish them: older field names, other prefixes, and layers that no model runs."""

import shutil

import pytest
import torch

import ggsmith
from tests.support.checkpoints import edit_json, edit_weights
from tests.support.drafts import add_numbered_mtp_layer
from tests.support.files import metadata_of, rewrite, weights_of
from tests.support.judges import assert_both_engines_match


def older_rope(config):
    scaling = config.pop("rope_parameters")
    config |= {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    kind = scaling.pop("rope_type")
    config["rope_scaling"] = None if kind == "default" else {"type": kind} | scaling


def without(config, *names):
    for name in names:
        config.pop(name, None)


def deepseek(config):
    older_rope(config)
    without(config, "head_dim", "qk_head_dim", "rope_interleave", "num_mtp_layers")
    config |= {"num_nextn_predict_layers": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def kimi(config):
    deepseek(config)
    config |= {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}


def minimax(config):
    older_rope(config)
    config |= {"rotary_dim": int(config.pop("partial_rotary_factor") * config["head_dim"]), "use_mtp": True}


def lfm2(config):
    older_rope(config)
    without(config, "layer_types")
    config |= {"full_attn_idxs": [1], "block_ff_dim": config.pop("intermediate_size")}
    config["tie_embedding"] = config.pop("tie_word_embeddings")


def granite(config):
    older_rope(config)
    config["time_step_limit"] = [0.0, float("inf")]
    config["layer_types"] = ["mamba", "attention", "mamba"]


def nemotron(config):
    without(config, "layers_block_type")
    config |= {"hybrid_override_pattern": "ME*ME", "num_hidden_layers": 5, "time_step_limit": [0.0, 1e308]}


def as_backbone(weights):
    renamed = {name.replace("model.", "backbone.", 1): weights.pop(name) for name in list(weights)}
    weights |= renamed | {"mtp.layers.0.enorm.weight": torch.ones(64)}


def gemma(config):
    older_rope(config)
    config |= {"hidden_act": "gelu", "hidden_activation": None}


@pytest.mark.parametrize(
    ("model_type", "of_config", "of_weights"),
    [
        ("deepseek_v3", deepseek, add_numbered_mtp_layer),
        ("deepseek_v3", kimi, None),
        ("minimax_m2", minimax, None),
        ("lfm2", lfm2, None),
        ("granitemoehybrid", granite, None),
        ("nemotron_h", nemotron, as_backbone),
        ("gemma", gemma, None),
        ("glm4", older_rope, None),
    ],
)
def test_it_gives_the_same_file_as_a_freshly_saved_one(family, tmp_path, model_type, of_config, of_weights):
    folder = shutil.copytree(family(model_type), tmp_path / "published")
    edit_json(folder / "config.json", of_config)
    if of_weights:
        edit_weights(folder, of_weights)
    file = ggsmith.convert(folder, tmp_path, type="f32")
    assert file.read_bytes() == ggsmith.convert(family(model_type), tmp_path, type="f32").read_bytes()
    assert ggsmith.verify(folder, file)["faults"] == []


def test_olmo_3_with_one_rope_for_all_layers(family, tmp_path):
    """Other converters also copy its attention_factor into a key of their own."""
    folder = shutil.copytree(family("olmo3"), tmp_path / "published")
    yarn = {
        "rope_type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 128,
        "attention_factor": 1.2079441541679836,
    }
    edit_json(folder / "config.json", lambda config: config.pop("rope_parameters"), rope_theta=5e5, rope_scaling=yarn)
    file = ggsmith.convert(folder, tmp_path, type="f32")
    assert_both_engines_match(folder, file)
    foreign = rewrite(
        file, tmp_path / "foreign.gguf", {"olmo2.rope.scaling.yarn_attn_factor": yarn["attention_factor"]}
    )
    assert ggsmith.verify(folder, foreign)["faults"] == []


def test_glms_mtp_layer_is_kept_and_not_run(family, tmp_path):
    folder = shutil.copytree(family("glm4_moe"), tmp_path / "published")
    edit_weights(folder, add_numbered_mtp_layer)
    file = assert_both_engines_match(folder, ggsmith.convert(folder, tmp_path, type="f32"))
    assert metadata_of(file)["glm4moe.nextn_predict_layers"] == 1
    stored = weights_of(file)
    assert stored["blk.3.nextn.eh_proj.weight"].shape == (64, 128)
    with_copy = {"blk.3.nextn.embed_tokens.weight": (stored["token_embd.weight"], None)}
    assert ggsmith.verify(folder, rewrite(file, tmp_path / "foreign.gguf", tensors=with_copy))["faults"] == []
    plain = ggsmith.convert(folder, tmp_path / "plain.gguf", type="f32", mtp=False)
    assert plain.read_bytes() == ggsmith.convert(family("glm4_moe"), tmp_path, type="f32").read_bytes()
