"""Adapters on vision models, judged by PEFT."""

import pytest

import ggsmith
from tests.support.adapters import PEFT_WARNINGS, save_trained
from tests.support.checkpoints import VOCAB
from tests.support.marks import slow
from tests.support.minicpm import MiniCpm
from tests.support.vision import F32_VISION_BOUND, MARKER, Source, errors_of, in_f32, picture, save_vision

TEXT, PICTURES = f"Her log: {MARKER} reads", [picture(60, 40)]
pytestmark = PEFT_WARNINGS


def assert_sees_as_peft(adapter, source, tmp_path):
    with in_f32(adapter, tmp_path) as model:
        assert max(errors_of(model, source.answer(TEXT, PICTURES), TEXT, PICTURES)) < F32_VISION_BOUND
    assert not ggsmith.verify(adapter, tmp_path / "f32.gguf", mmproj=tmp_path / "mmproj-f32.gguf")["faults"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2.5-vl", {}),
        *(slow(kind, {}) for kind in ("llava-clip", "llava-1.6-siglip", "qwen2-vl", "smolvlm")),
        *(slow(kind, {}) for kind in ("qwen3-vl", "qwen3.5", "mistral3", "pixtral")),
        slow("mistral3", {"target_modules": ["patch_conv"], "trainable_token_indices": list(range(4, VOCAB))}),
        slow("qwen3-vl", {"target_modules": ["pos_embed", "proj"], "modules_to_save": ["merger"]}),
        slow("qwen3-vl-moe", {"target_modules": ["linear_fc1"], "target_parameters": ["gate_up_proj", "down_proj"]}),
        slow("qwen2-vl", {"target_modules": ["proj", "qkv"], "use_dora": True}),  # the patches' kernel is a proj too
        ("llava-siglip", {"target_modules": ["patch_embedding", "position_embedding", "q_proj"], "bias": "all"}),
        slow("llava-clip", {"target_modules": ["v_proj"], "modules_to_save": ["multi_modal_projector"]}),
        slow("smolvlm", {"target_modules": ["q_proj"], "modules_to_save": ["connector", "embed_tokens", "lm_head"]}),
        slow("qwen2.5-vl", {"target_modules": ["q_proj"], "trainable_token_indices": list(range(4, VOCAB))}),
    ],
    ids=lambda value: str(value)[:70],
)
def test_an_adapter_matches_peft_and_is_verified(tmp_path, kind, options):
    source = Source(save_vision(tmp_path / "base", kind))
    save_trained(source.model, tmp_path / "adapter", **options)
    assert_sees_as_peft(tmp_path / "adapter", source, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("targets", ["all-linear", ["attn", "kv_proj"]], ids=str)
def test_an_adapter_on_minicpm_matches_pefts_merge(tmp_path, targets):
    (base := tmp_path / "base").mkdir()
    (source := MiniCpm()).save(base)
    source.name_or_path = str(base)
    save_trained(source, tmp_path / "adapter", task_type=None, target_modules=targets).merge_and_unload()
    assert_sees_as_peft(tmp_path / "adapter", source, tmp_path)
