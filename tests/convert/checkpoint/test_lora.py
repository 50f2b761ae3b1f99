"""Adapters that PEFT makes and saves, judged by PEFT running them unmerged."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

import ggsmith
from ggsmith._convert.checkpoint import tensor
from tests.support.adapters import EXPERTS, PEFT_WARNINGS, save_adapter, save_trained
from tests.support.checkpoints import VOCAB, edit_json, save_checkpoint
from tests.support.families import FAMILY_CASES, save_family, save_wrapped_gemma
from tests.support.judges import F32_BOUND, logit_error, with_f32_cache
from tests.support.marks import slow

GROWN, SHRUNK = VOCAB + 4, VOCAB - 8
NEW_IDS, BOTH_SIDES = list(range(VOCAB, GROWN)), ["embed_tokens", "lm_head"]
NO_EMBEDDINGS = {"save_embedding_layers": False}
pytestmark = PEFT_WARNINGS


def converted(folder, **options):
    return ggsmith.convert(folder, folder.parent, type="f32", **options)


def assert_matches_peft(base, tmp_path, verify=False, **options):
    ids, want = save_adapter(base, tmp_path / "adapter", **options)
    file = converted(tmp_path / "adapter", verify=verify)
    assert logit_error(with_f32_cache(file).eval(ids), want) < F32_BOUND
    return file


@pytest.mark.parametrize("model_type", FAMILY_CASES)
def test_all_linear_on_every_family_matches_peft_and_is_verified(family, tmp_path, model_type):
    assert_matches_peft(family(model_type), tmp_path, verify=True)


def test_all_linear_on_gemma_with_a_tower(family, tmp_path):
    assert_matches_peft(save_wrapped_gemma(tmp_path / "base", family("gemma3_text")), tmp_path, verify=True)


# The llama, gemma3_text, gpt2 and qwen3 here are tied, and the others are not.
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 40}}),
        (
            "llama",
            {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": 1, "exclude_modules": ["v_proj"]},
        ),
        ("llama", {"use_dora": True, "target_modules": ["embed_tokens", "k_proj", "lm_head"]}),
        ("llama", {"bias": "all", "lora_bias": True}),
        ("llama", {"bias": "all", "target_modules": ["q_proj"], "modules_to_save": ["mlp", "input_layernorm"]}),
        ("llama", {"target_modules": ["embed_tokens", "k_proj"]}),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
        ("llama", {"target_modules": [], "target_parameters": ["q_proj.weight"], "rank_pattern": {"weight": 2}}),
        ("llama", {"saving": {"safe_serialization": False}}),
        slow("qwen2", {"bias": "lora_only", "task_type": None}),
        slow("llama", {"init_lora_weights": "orthogonal"}),
        slow("llama", {"init_lora_weights": "mica"}),
        slow("llama", {"velora_config": {}}),
        slow("llama", {"monteclora_config": {}}),
        slow("gemma3_text", {"use_dora": True, "target_modules": ["embed_tokens", "o_proj"]}),
        ("gpt2", {"use_dora": True, "target_modules": ["wte", "wpe", "c_attn"], "modules_to_save": ["c_fc"]}),
        ("gpt2", {"modules_to_save": ["wte"], "ensure_weight_tying": True}),  # which PEFT then does not tie
        # A resized vocabulary
        ("llama", {"resized_to": GROWN}),
        ("llama", {"resized_to": GROWN, "modules_to_save": BOTH_SIDES}),
        ("llama", {"resized_to": GROWN, "modules_to_save": ["embed_tokens"]}),
        ("llama", {"resized_to": GROWN, "modules_to_save": BOTH_SIDES, "ensure_weight_tying": True}),
        ("llama", {"resized_to": GROWN, "target_modules": ["lm_head"]}),
        ("mistral", {"resized_to": GROWN, "modules_to_save": BOTH_SIDES}),
        ("mistral", {"resized_to": GROWN, "target_modules": BOTH_SIDES}),
        ("mistral", {"resized_to": SHRUNK, "target_modules": ["embed_tokens"]}),
        ("llama", {"resized_to": SHRUNK, "target_modules": ["lm_head"], "saving": NO_EMBEDDINGS}),
        slow("gpt2", {"resized_to": GROWN, "modules_to_save": ["wte", "lm_head"]}),
        # Trained tokens
        ("llama", {"trainable_token_indices": [14, 5]}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [14, 23]}}),
        ("llama", {"resized_to": GROWN, "trainable_token_indices": {"embed_tokens": NEW_IDS}}),
        (
            "llama",
            {"resized_to": GROWN, "trainable_token_indices": NEW_IDS, "saving": NO_EMBEDDINGS},
        ),
        ("mistral", {"resized_to": GROWN, "trainable_token_indices": NEW_IDS}),
        slow("mistral", {"trainable_token_indices": {"embed_tokens": [5, 14], "lm_head": [7]}}),
        slow("gemma3_text", {"resized_to": GROWN, "trainable_token_indices": NEW_IDS}),
        slow("gpt2", {"trainable_token_indices": [14, 5]}),
        slow("llama", {"config": peft.TrainableTokensConfig(token_indices=[14, 5])}),
        # Experts. Those of this qwen3_moe have a square gate_up_proj.
        ("mixtral", {"target_modules": ["q_proj", "w2"]}),
        ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj"], "use_rslora": True}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 1}}),
        slow("qwen3_5_moe_text", {"target_modules": ["out_proj"], "target_parameters": EXPERTS}),
        slow("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba"], "use_dora": True}),
        slow("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["experts", "gate"]}),
    ],
    ids=str,
)
def test_each_option_matches_peft(family, tmp_path, monkeypatch, model_type, options):
    monkeypatch.setattr(tensor, "SLAB_VALUES", 50 * 64)  # so that slabs end among the new tokens
    assert_matches_peft(family(model_type), tmp_path, **options)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILY_CASES)
def test_a_grown_vocabulary_on_every_family_matches_peft_and_is_verified(family, tmp_path, model_type):
    others = {"gpt2": ["wte", "lm_head"], "gemma4_text": [*BOTH_SIDES, "embed_tokens_per_layer"]}
    others["nemotron_h"] = ["embeddings", "lm_head"]
    sides = others.get(model_type, BOTH_SIDES)
    assert_matches_peft(family(model_type), tmp_path, verify=True, resized_to=GROWN, modules_to_save=sides)


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["embed_tokens"]}, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}],
    ids=str,
)
def test_a_tie_that_peft_keeps_is_stored_once(family, tmp_path, options):
    file = assert_matches_peft(family("qwen3"), tmp_path, ensure_weight_tying=True, **options)
    assert "output.weight" not in [each["name"] for each in ggsmith.inspect(file)["tensors"]]


def test_experts_as_peft_saved_them_before_0_19_1(tmp_path):
    """It had the inputs in B and the outputs in A. Here gate_up_proj is square, and down_proj is not."""
    base, adapter = save_family(tmp_path / "base", "qwen3_moe"), tmp_path / "adapter"
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    for layer in model.model.layers:
        layer.mlp.experts.is_transposed = True  # for which PEFT still has that layout
    model = save_trained(model, adapter, target_modules=[], target_parameters=EXPERTS).merge_and_unload()
    for layer in model.model.layers:
        layer.mlp.experts.is_transposed = False
    edit_json(adapter / "adapter_config.json", peft_version="0.18.1")
    with torch.no_grad():
        want = model(torch.arange(5, 50)[None]).logits[0].numpy()
    assert logit_error(with_f32_cache(converted(adapter)).eval(list(range(5, 50))), want) < F32_BOUND


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_experts_that_were_adapted_one_by_one(family, tmp_path, model_type):
    """Under transformers 4 each expert had modules of its own. PEFT still loads such an adapter, and so judges it."""
    base, adapter, pairs = family(model_type), tmp_path / "adapter", {}
    torch.manual_seed(0)
    for name, weight in safetensors.torch.load_file(base / "model.safetensors").items():
        if ".experts." in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            pairs[f"{module}.lora_A.weight"] = torch.randn(4, weight.shape[1]) / 10
            pairs[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 4) / 10
    targets = sorted({name.split(".")[-3] for name in pairs})
    peft.LoraConfig(r=4, target_modules=targets, base_model_name_or_path=str(base)).save_pretrained(adapter)
    safetensors.torch.save_file(pairs, adapter / "adapter_model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    with torch.no_grad():
        want = peft.PeftModel.from_pretrained(model, adapter)(torch.arange(5, 50)[None]).logits[0].numpy()
    assert logit_error(with_f32_cache(converted(adapter)).eval(list(range(5, 50))), want) < F32_BOUND


def test_new_tokens_come_with_the_adapters_tokenizer(tiny, tmp_path):
    save_adapter(tiny, adapter := tmp_path / "adapter", resized_to=GROWN, modules_to_save=BOTH_SIDES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens([f"<new{number}>" for number in range(GROWN - len(tokenizer))])
    tokenizer.save_pretrained(adapter)
    text = f"a{tokenizer.convert_ids_to_tokens(GROWN - 1)}"
    assert ggsmith.Model(converted(adapter, verify=True)).tokenize(text) == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target_modules": ["embed_tokens"]}, "lacks the new rows of lm_head"),
        ({"target_modules": BOTH_SIDES, "saving": NO_EMBEDDINGS}, "save_embedding_layers=True"),
        ({"trainable_token_indices": [GROWN - 1], "saving": NO_EMBEDDINGS}, "has only 448 rows"),
    ],
    ids=str,
)
def test_new_rows_that_were_not_saved_are_not_made_up(tiny, tmp_path, options, cause):
    save_adapter(tiny, tmp_path / "adapter", resized_to=GROWN, **options)
    with pytest.raises(ggsmith.Error, match=cause):
        converted(tmp_path / "adapter")


def test_a_base_that_has_moved_is_asked_for_and_then_given(checkpoint, tmp_path):
    ids, want = save_adapter(checkpoint, adapter := tmp_path / "adapter")
    moved = shutil.move(checkpoint, tmp_path / "moved")
    with pytest.raises(ggsmith.Error, match=r"adapter_config\.json: base_model_name_or_path .*--base"):
        converted(adapter)
    assert logit_error(with_f32_cache(converted(adapter, base=moved)).eval(ids), want) < F32_BOUND


def test_another_models_adapter_is_refused(tiny, tmp_path):
    save_adapter(tiny, adapter := tmp_path / "adapter")
    with pytest.raises(ggsmith.Error, match=r"adapter_model\.safetensors.*is for a matrix of"):
        converted(adapter, base=save_checkpoint(tmp_path / "other", intermediate_size=128))


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"alora_invocation_tokens": [5]},
        slow({"layer_replication": [[0, 2], [1, 2]]}),
        slow({"kasa_config": {}}),
    ],
    ids=str,
)
def test_an_adapter_that_is_no_plain_sum_is_refused_by_name(tiny, tmp_path, options):
    save_trained(transformers.AutoModelForCausalLM.from_pretrained(tiny), tmp_path / "adapter", **options)
    with pytest.raises(ggsmith.Error, match=rf"adapter_config\.json: {next(iter(options))} is"):
        converted(tmp_path / "adapter")


@pytest.mark.parametrize(
    "fields", [{"peft_type": "IA3"}, {"task_type": "SEQ_CLS"}, {"trainable_token_indices": [5, 6]}], ids=str
)
def test_a_config_for_something_else_is_refused_by_name(tiny, tmp_path, fields):
    save_adapter(tiny, adapter := tmp_path / "adapter", trainable_token_indices=[5])
    edit_json(adapter / "adapter_config.json", **fields)
    with pytest.raises(ggsmith.Error, match=rf"adapter_config\.json: {next(iter(fields))} is"):
        converted(adapter)


@pytest.mark.slow
def test_any_value_in_any_field_is_refused_or_gives_a_file(family, tmp_path):
    adapter, refused = tmp_path / "adapter", 0
    save_adapter(family("qwen3_moe"), adapter, trainable_token_indices=[5])
    original = json.loads((adapter / "adapter_config.json").read_text())
    for name in original.keys() - {"base_model_name_or_path"}:  # which would be looked for on the hub
        for value in (None, True, -1, 10**30, "(", [10**30], [[]], ["("], {"(": 1}, {"embed_tokens": [10**6]}):
            (adapter / "adapter_config.json").write_text(json.dumps(original | {name: value}))
            try:
                converted(adapter, force=True)
            except ggsmith.Error:
                refused += 1
    assert refused > 50


def test_pissa_that_peft_saved_as_plain_lora_is_merged(tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights="pissa"))
    model.save_pretrained(tmp_path / "initial")
    with torch.no_grad():
        for trained in (parameter for parameter in model.parameters() if parameter.requires_grad):
            trained.mul_(1.2)
        want = model(torch.arange(5, 50)[None]).logits[0].numpy()
    model.save_pretrained(tmp_path / "adapter", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    assert logit_error(with_f32_cache(converted(tmp_path / "adapter")).eval(list(range(5, 50))), want) < F32_BOUND
