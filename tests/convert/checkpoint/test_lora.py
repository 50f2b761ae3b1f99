"""Adapters, judged by PEFT running them unmerged."""

import shutil

import peft
import pytest
import torch
import transformers

import ggsmith
from tests.support.checkpoints import VOCAB, edit_json, save_checkpoint
from tests.support.judges import logit_error, source_logits

IDS = list(range(5, 390, 9))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(base, folder, grown_to=None, **options):
    """Gives PEFT's logits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    torch.manual_seed(1)
    if grown_to:
        model.resize_token_embeddings(grown_to, mean_resizing=False)
    model = peft.get_peft_model(
        model,
        peft.LoraConfig(
            **{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options
        ),
    )
    with torch.no_grad():
        for trained in (parameter for parameter in model.parameters() if parameter.requires_grad):
            trained.add_(torch.randn_like(trained), alpha=0.05)
        model.save_pretrained(folder)
        return model.eval()(torch.tensor([IDS])).logits[0].numpy()


def our_logits(folder, **options):
    return ggsmith.Model(ggsmith.convert(folder, folder.parent, type="f32", **options)).eval(IDS)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 40}}),
        ("llama", {"use_dora": True}),
        ("llama", {"bias": "all", "lora_bias": True}),
        ("llama", {"target_modules": ["embed_tokens", "k_proj"]}),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "input_layernorm"]}),
        ("mistral", {"target_modules": ["embed_tokens", "lm_head"], "grown_to": VOCAB + 32}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("phi3", {}),
        ("gemma3_text", {}),
        ("mixtral", {"target_modules": ["q_proj", "o_proj"]}),
    ],
    ids=str,
)
def test_a_merged_adapter_matches_peft(family, tmp_path, model_type, options):
    want = save_adapter(family(model_type), tmp_path / "adapter", **options)
    assert logit_error(our_logits(tmp_path / "adapter", verify=True), want) < 0.01
    assert logit_error(source_logits(family(model_type), IDS), want[:, :VOCAB]) > 0.05


def test_a_base_that_has_moved_is_asked_for_and_then_given(checkpoint, tmp_path):
    want = save_adapter(checkpoint, adapter := tmp_path / "adapter")
    moved = shutil.move(checkpoint, tmp_path / "moved")
    with pytest.raises(ggsmith.Error, match=r"adapter_config\.json: base_model_name_or_path .*--base"):
        our_logits(adapter)
    assert logit_error(our_logits(adapter, base=moved), want) < 0.01


def test_another_models_adapter_is_refused(tiny, tmp_path):
    save_adapter(tiny, adapter := tmp_path / "adapter")
    with pytest.raises(ggsmith.Error, match=r"adapter_model\.safetensors.*is for a matrix of"):
        our_logits(adapter, base=save_checkpoint(tmp_path / "other", intermediate_size=128))


@pytest.mark.parametrize(
    "fields",
    [{"peft_type": "IA3"}, {"task_type": "SEQ_CLS"}, {"init_lora_weights": "pissa"}, {"layer_replication": [[0, 2]]}],
    ids=str,
)
def test_an_adapter_that_is_no_plain_sum_is_refused_by_name(tiny, tmp_path, fields):
    save_adapter(tiny, adapter := tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", **fields)
    with pytest.raises(ggsmith.Error, match=rf"adapter_config\.json: {next(iter(fields))} is"):
        our_logits(adapter)
