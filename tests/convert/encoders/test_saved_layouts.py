"""Embedders as older tools saved them, and those that are refused."""

import json
import re
import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import ggsmith
from tests.support.checkpoints import edit_json, edit_weights
from tests.support.encoders import TEXTS, assert_vectors_match, opened, save_bare


def assert_same_vectors(folder, original, tmp_path):
    want = ggsmith.Model(ggsmith.convert(original, tmp_path / "original.gguf", type="f32")).embed(TEXTS)
    assert np.array_equal(opened(folder).embed(TEXTS), want)


def renamed(change):
    def rename(weights):
        for name in list(weights):
            weights[change(name)] = weights.pop(name)

    return rename


@pytest.mark.parametrize(
    ("model_type", "auto_class"),
    [("bert", "PreTraining"), ("bert", "QuestionAnswering"), ("xlm-roberta", "MaskedLM"), ("modernbert", "MaskedLM")],
)
def test_a_model_without_modules_gives_the_mean_and_loses_its_head(model_type, auto_class, tmp_path):
    folder = save_bare(tmp_path / "m", model_type, getattr(transformers, f"AutoModelFor{auto_class}"))
    assert_vectors_match(folder, opened(folder))


def test_the_first_layout_has_a_folder_for_each_module(embedder, copied, tmp_path):
    folder = copied(embedder("gemma3_text"))
    (inner := folder / "0_Transformer").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        shutil.move(folder / name, inner)
    (folder / "sentence_bert_config.json").unlink()
    (inner / "sentence_bert_config.json").write_text('{"max_seq_length": 300}')
    (folder / "config.json").write_text('{"__version__": "0.3.0"}')
    listed = json.loads((folder / "modules.json").read_text())
    for module in listed:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
    listed[0]["path"] = inner.name
    (folder / "modules.json").write_text("\ufeff" + json.dumps(listed, indent=1), newline="\r\n")
    flags = {"word_embedding_dimension": 64, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    dense = folder / "2_Dense/model.safetensors"
    torch.save(safetensors.torch.load_file(dense), dense.with_name("pytorch_model.bin"))
    dense.unlink()
    shutil.rmtree(folder / "4_Normalize")
    assert_same_vectors(folder, embedder("gemma3_text"), tmp_path)
    assert opened(folder, "again").context == 300


def test_berts_first_names_for_norms_are_read(embedder, copied, tmp_path):
    folder = copied(embedder("bert"))
    edit_weights(folder, renamed(lambda name: f"bert.{name}".replace("Norm.weight", "Norm.gamma")))
    edit_weights(folder, renamed(lambda name: name.replace("Norm.bias", "Norm.beta")))
    edit_weights(folder, lambda weights: weights.update({"bert.embeddings.position_ids": torch.arange(256)[None]}))
    assert_same_vectors(folder, embedder("bert"), tmp_path)


def test_nomics_own_fields_and_transformers_tensors_are_read(embedder, copied, tmp_path, caplog):
    folder = copied(embedder("nomic_bert"))
    state = transformers.AutoModel.from_pretrained(folder).state_dict()
    assert "layers.0.self_attn.q_proj.weight" in state
    safetensors.torch.save_file({name: each.clone() for name, each in state.items()}, folder / "model.safetensors")
    fields = {"model_type": "nomic_bert", "n_embd": 64, "n_inner": 96, "n_head": 4, "n_layer": 2, "vocab_size": 448}
    fields |= {"n_positions": 8192, "rotary_emb_base": 1000, "layer_norm_epsilon": 1e-12, "causal": False}
    fields |= {"activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_scaling_factor": None}
    (folder / "config.json").write_text(json.dumps(fields | {"max_trained_positions": 2048}))
    edit_json(folder / "sentence_bert_config.json", max_seq_length=8192)
    assert_same_vectors(folder, embedder("nomic_bert"), tmp_path)
    assert opened(folder, "plain").context == 8192
    assert ggsmith.verify(folder, tmp_path / "plain.gguf")["faults"] == []
    edit_json(folder / "config.json", rotary_scaling_factor=2)
    assert opened(folder, "dynamic").context == 2048 and "only up to 2048" in caplog.text


def test_modernberts_fields_of_transformers_4_are_read(embedder, copied):
    def as_in_version_4(config):
        del config["layer_types"], config["rope_parameters"]

    folder = copied(embedder("modernbert"))
    older = {"global_attn_every_n_layers": 2, "global_rope_theta": 5000.0, "local_rope_theta": 70.0}
    edit_json(folder / "config.json", as_in_version_4, **older)
    assert_vectors_match(folder, opened(folder))


@pytest.mark.slow
def test_an_adapter_is_merged(embedder, copied, tmp_path):
    base = transformers.AutoModel.from_pretrained(embedder("bert"))
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(merged := copied(embedder("bert")))
    assert_vectors_match(merged, opened(tmp_path / "adapter"))
    assert ggsmith.verify(tmp_path / "adapter", tmp_path / "adapter.gguf")["faults"] == []


def test_a_causal_embedder_of_another_family_becomes_a_generator(checkpoint, embedder, caplog):
    shutil.copy(embedder("bert") / "modules.json", checkpoint)
    assert opened(checkpoint).generate("a", max_tokens=1) is not None
    assert "modules.json is left out" in caplog.text


def _module(index, **fields):
    return lambda listed: listed[index].update(fields)


@pytest.mark.parametrize(
    ("model_type", "name", "change", "words"),
    [
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type is"),
        ("bert", "config.json", {"hidden_act": "relu"}, "hidden_act is"),
        ("bert", "config.json", {"is_decoder": True}, "is_decoder is"),
        ("bert", "config.json", {"num_hidden_layers": 1}, "has no place in the 1-layer"),
        ("roberta", "config.json", {"pad_token_id": None}, "pad_token_id is"),
        ("modernbert", "config.json", {"attention_bias": True}, "attention_bias is"),
        ("modernbert", "config.json", {"layer_types": ["sliding_attention"] * 4}, "layer_types is"),
        ("nomic_bert", "config.json", {"moe_every_n_layers": 2}, "moe_every_n_layers is"),
        ("bert", "1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode is"),
        ("bert", "config_sentence_transformers.json", {"default_prompt_name": "other"}, "default_prompt_name is"),
        ("bert", "config_sentence_transformers.json", {"prompts": {"query": 3}}, "is not laid out"),
        ("bert", "sentence_bert_config.json", {"max_seq_length": 0}, "max_seq_length is"),
        ("bert", "modules.json", _module(1, path="../1_Pooling"), "outside the checkpoint"),
        ("bert", "modules.json", _module(1, path="absent"), "has no absent/config.json"),
        ("bert", "modules.json", _module(2, type="sentence_transformers.models.LSTM"), "has a LSTM module"),
        ("bert", "modules.json", _module(0, type="custom_st.Transformer"), "own code"),
        ("bert", "modules.json", lambda listed: listed.__delitem__(slice(1, None)), "has no Pooling"),
        ("gemma3_text", "2_Dense/config.json", {"use_residual": True}, "use_residual is"),
        ("gemma3_text", "3_Dense/config.json", {"in_features": 64}, "gives 96 values"),
        ("gemma3_text", "3_Dense/config.json", {"activation_function": "os.system"}, "activation_function is"),
    ],
)
def test_what_cannot_be_followed_is_refused(embedder, copied, model_type, name, change, words, tmp_path):
    path = copied(embedder(model_type)) / name
    content = json.loads(path.read_text())
    change(content) if callable(change) else content.update(change)
    path.write_text(json.dumps(content))
    with pytest.raises(ggsmith.Error, match=re.escape(words)):
        ggsmith.convert(tmp_path / "copy", tmp_path / "m.gguf")
    assert not (tmp_path / "m.gguf").exists()


def test_a_classifier_with_several_labels_is_no_reranker(tmp_path):
    folder = save_bare(tmp_path / "m", "bert", transformers.AutoModelForSequenceClassification, num_labels=3)
    with pytest.raises(ggsmith.Error, match="A reranker gives one score"):
        ggsmith.convert(folder, tmp_path)
