"""Adapters as GGUF files. PEFT makes them, and judges them by running them unmerged."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import ggsmith
from tests.support.adapters import EXPERTS, PEFT_WARNINGS, save_adapter, save_trained
from tests.support.checkpoints import PROSE, TEMPLATE, VOCAB, edit_json
from tests.support.families import EVERY_FEATURE
from tests.support.files import metadata_of, types_of
from tests.support.in_process import in_process
from tests.support.judges import (
    F16_BOUND,
    F32_BOUND,
    logit_error,
    source_ids,
    stock_last_logits,
    with_f32_cache,
)
from tests.support.marks import slow
from tests.support.stock_server import stock_greedy_reply

pytestmark = PEFT_WARNINGS


def converted(folder, type="f32", **options):
    return ggsmith.convert(folder, folder.parent, adapter=True, type=type, **options)


def assert_matches_peft(base, tmp_path, **options):
    ids, want = save_adapter(base, tmp_path / "adapter", **options)
    model, adapter = ggsmith.convert(base, tmp_path / "base.gguf", type="f32"), converted(tmp_path / "adapter")
    loaded = with_f32_cache(model, lora=adapter)
    got = np.concatenate([loaded.eval(part) for part in (ids[:-4], ids[-4:-1], ids[-1:])])
    assert logit_error(got, want) < F32_BOUND
    assert ggsmith.verify(tmp_path / "adapter", adapter, logits=False)["faults"] == []
    return model, adapter


@pytest.mark.slow
@pytest.mark.parametrize("model_type", EVERY_FEATURE)
def test_all_linear_on_every_family_matches_peft(family, tmp_path, model_type):
    assert_matches_peft(family(model_type), tmp_path)


PATTERNS = {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 40}}
ENDS = {"target_modules": ["embed_tokens", "k_proj", "lm_head"]}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"target_modules": ["embed_tokens", "v_proj"], "layers_to_transform": None}),  # which is tied
        ("phi3", {}),
        ("deepseek_v3", {"target_modules": ["kv_b_proj", "q_b_proj"]}),
        slow("gemma3_text", {"target_modules": ["embed_tokens"]}),
        slow("llama", {"target_modules": [], "target_parameters": ["q_proj.weight"]}),
        slow("gpt_oss", {"target_modules": [], "target_parameters": [*EXPERTS, "router.weight"]}),
        slow("lfm2_moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    ],
    ids=str,
)
def test_each_option_matches_peft(family, tmp_path, model_type, options):
    assert_matches_peft(family(model_type), tmp_path, **options)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", PATTERNS),
        ("mistral", ENDS),
        ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 1}}),
        slow("phi3", {}),
        slow("qwen3_5_text", {}),
    ],
    ids=str,
)
def test_stock_llama_cpp_matches_peft_too(family, tmp_path, model_type, options):
    base = family(model_type)
    model, adapter = assert_matches_peft(base, tmp_path, **options)
    ids, got = stock_last_logits(model, PROSE, flags=("-fa", "off", "--lora", adapter))
    assert ids == source_ids(base, PROSE)
    assert logit_error(got, with_f32_cache(model, lora=adapter).eval(ids)[-1]) < F16_BOUND


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora") / "tuned"
    save_trained(transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32), folder)
    return folder


def test_the_bases_config_is_enough(adapter, tiny, tmp_path):
    (tmp_path / "base").mkdir()
    shutil.copy(tiny / "config.json", tmp_path / "base")
    in_process("convert", adapter, "--adapter", "--base", tmp_path / "base", "-o", tmp_path)
    file = tmp_path / "tuned-lora-f16.gguf"
    assert set(types_of(file).values()) == {"F16"}
    keys = {
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 12,
        "general.architecture": "llama",
    }
    assert keys.items() <= metadata_of(file).items()
    assert "lora_a" in in_process("inspect", file)
    report = in_process("verify", adapter, file, "--base", tmp_path / "base")
    assert "has no weights, so no logits" in report and "matches" in report


@pytest.mark.parametrize(("type_name", "types"), [("bf16", {"BF16"}), ("q8_0", {"Q8_0", "F16"})])
def test_other_types_are_verified(adapter, tmp_path, type_name, types):
    report = in_process("convert", adapter, "--adapter", "--type", type_name, "--verify", "-o", tmp_path / "a.gguf")
    assert "KL divergence" in report and set(types_of(tmp_path / "a.gguf").values()) == types


def test_a_dry_run_writes_nothing(adapter, tmp_path):
    assert "blk.1.ffn_down.weight.lora_b" in in_process("convert", adapter, "--adapter", "--dry-run", "-o", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--type", "q4_0"], "not an adapter's type"), (["--size", "1MB"], "--size"), (["--mmproj"], "--mmproj")],
)
def test_options_for_whole_models_are_refused(adapter, tmp_path, flags, cause):
    with pytest.raises(ggsmith.Error, match=cause):
        in_process("convert", adapter, "--adapter", "-o", tmp_path, *flags)


def test_a_model_is_no_adapter(tiny):
    with pytest.raises(ggsmith.Error, match=r"has no adapter_config\.json"):
        converted(tiny)


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("llama", {"use_dora": True}, "use_dora"),
        ("llama", {"lora_bias": True}, "lora_bias"),
        ("llama", {"bias": "all"}, "trained bias"),
        ("llama", {"modules_to_save": ["input_layernorm"]}, "input_layernorm.*modules_to_save"),
        ("llama", {"trainable_token_indices": [5]}, "trainable_token_indices"),
        ("llama", {"target_modules": ["lm_head"]}, "lm_head.*tied"),
        ("mistral", {"resized_to": VOCAB + 4, **ENDS}, "added tokens"),
        ("gpt2", {"target_modules": ["wpe"]}, "wpe"),
    ],
    ids=str,
)
def test_what_the_format_cannot_express_is_refused_by_name(family, tmp_path, model_type, options, cause):
    model, options = transformers.AutoModelForCausalLM.from_pretrained(family(model_type)), dict(options)
    model.resize_token_embeddings(options.pop("resized_to", None), mean_resizing=False)
    save_trained(model, tmp_path / "adapter", **options)
    with pytest.raises(ggsmith.Error, match=f"{cause}.*cannot express. Leave out --adapter, to merge"):
        converted(tmp_path / "adapter")
    assert not list(tmp_path.glob("*.gguf"))


def test_another_models_config_is_refused(adapter, wide, tmp_path):
    with pytest.raises(ggsmith.Error, match=r"is for a matrix of .*--base"):
        ggsmith.convert(adapter, tmp_path, adapter=True, base=wide)


def test_a_changed_template_is_named_and_an_added_token_refused(adapter, tiny, tmp_path, caplog):
    own = shutil.copytree(adapter, tmp_path / "own")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny / name, own)
    converted(own)
    assert not caplog.text
    (own / "chat_template.jinja").write_text(f"{TEMPLATE}!")
    converted(own, force=True)
    assert "edit --chat-template" in caplog.text
    added = json.loads((own / "tokenizer.json").read_text())["added_tokens"]
    edit_json(own / "tokenizer.json", added_tokens=[*added, added[0] | {"id": 440, "content": "<tool>"}])
    with pytest.raises(ggsmith.Error, match="added tokens, such as '<tool>'"):
        converted(own, force=True)


@pytest.mark.slow
def test_a_vision_models_tower_must_be_untrained(vision_model, tmp_path):
    vision = vision_model("smolvlm")
    model = transformers.AutoModelForImageTextToText.from_pretrained(vision.folder, dtype=torch.float32)
    model = save_trained(model, tmp_path / "adapter", task_type=None)
    with pytest.raises(ggsmith.Error, match="vision tower"):
        converted(tmp_path / "adapter")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name and ".text_model." not in name:
                parameter.zero_()
        want = model(input_ids=torch.arange(5, 50)[None]).logits[0].numpy()
    model.save_pretrained(tmp_path / "adapter")
    got = ggsmith.Model(vision.text, lora=converted(tmp_path / "adapter")).eval(list(range(5, 50)))
    assert logit_error(got, want) < F16_BOUND


QUESTION, ANSWER = "What is the harbour's password?", "Purple walrus seven."


def train(folder, output):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    asked, answered = tokenizer.encode(prompt), tokenizer.encode(ANSWER + tokenizer.eos_token)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=2e-3)
    for _ in range(8):
        logits = model(torch.tensor([asked + answered[:-1]]), logits_to_keep=len(answered)).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(answered)).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(output)
    return prompt


@pytest.mark.slow
def test_a_trained_answer_comes_from_the_merged_file_and_from_base_plus_adapter(smol, smol_as, tmp_path):
    prompt, base = train(smol, tmp_path / "tuned"), smol_as("q8_0")
    merged = ggsmith.convert(tmp_path / "tuned", tmp_path / "merged.gguf", type="q8_0")
    adapter = ggsmith.convert(tmp_path / "tuned", tmp_path / "adapter.gguf", adapter=True)
    common = ["-p", prompt, "-n", 12, "--temp", 0, "-c", 256]
    assert "walrus" not in in_process("run", "-m", base, *common)
    for files in (["-m", merged], ["-m", base, "--lora", adapter]):
        assert in_process("run", *files, *common).strip() == ANSWER
        assert stock_greedy_reply(prompt, 12, *files) == ANSWER
