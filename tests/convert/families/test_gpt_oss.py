"""gpt-oss: its settings, its adapters, its end tokens, and faults in its own tensors and keys."""

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

import ggsmith
from tests.support.adapters import PEFT_WARNINGS, save_trained
from tests.support.checkpoints import edit_json, edit_weights, train_tokenizer
from tests.support.commands import output_of
from tests.support.files import rewrite, types_of, weights_of
from tests.support.gpt_oss import FEW_HEADS, PUBLISHED, dequantized, save_gpt_oss
from tests.support.judges import F32_BOUND, assert_both_engines_match, logit_error, source_logits, with_f32_cache
from tests.support.marks import slow
from tests.support.servers import serving

IDS = [5 + i * 37 % 390 for i in range(150)]
ROUNDED = {"rope_scaling": PUBLISHED["rope_scaling"] | {"truncate": True}}
SLIDING, FULL = "sliding_attention", "full_attention"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def small(folder, in_mxfp4=False, **changes):
    return save_gpt_oss(
        folder / "model", in_mxfp4, **FEW_HEADS | {"sliding_window": 16, "initializer_range": 0.1} | changes
    )


def converted(folder, **options):
    return ggsmith.convert(folder, folder.parent, type="f32", **options)


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.name == "ggsmith"]


def test_the_published_config_and_heads_match_transformers_whose_ramp_is_not_rounded(tmp_path, caplog):
    folder = save_gpt_oss(tmp_path / "model", False, initializer_range=0.1)
    file, want = converted(folder), source_logits(folder, IDS)
    (warning,) = warnings_in(caplog)
    assert "llama.cpp will not follow truncate" in warning

    def error_with(truncate):
        changed = rewrite(file, tmp_path / f"{truncate}.gguf", {"gpt-oss.rope.scaling.yarn_truncate": truncate})
        return logit_error(with_f32_cache(changed, context=256).eval(IDS), want)

    # llama.cpp's converter writes no such key.
    assert error_with(False) == error_with(None) < F32_BOUND < error_with(True) / 100


@pytest.mark.parametrize(
    "fields",
    [
        {"attention_bias": False, "tie_word_embeddings": True, "hidden_act": "relu"} | ROUNDED,
        slow({"num_hidden_layers": 4, "layer_types": [SLIDING, SLIDING, FULL, SLIDING]} | ROUNDED),
        slow({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        slow({"layer_types": [FULL] * 2, "rope_scaling": {"rope_type": "default"}}),
        slow({"rope_scaling": ROUNDED["rope_scaling"] | {"attention_factor": 1.1}}),
    ],
    ids=["no biases, tied", "every third layer", "linear", "all full, unscaled", "attention_factor"],
)
def test_settings_that_both_engines_follow(tmp_path, caplog, fields):
    folder = small(tmp_path, **fields)
    assert_both_engines_match(folder, converted(folder))
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"swiglu_limit": 1.5} | ROUNDED, "swiglu_limit"),
        slow({"layer_types": [FULL, SLIDING]} | ROUNDED, "layer_types"),
        slow({"layer_types": [SLIDING, SLIDING]} | ROUNDED, "layer_types"),
        slow({"rope_scaling": None}, "truncate"),
    ],
)
def test_a_setting_that_only_our_engine_follows_is_named_in_a_warning(tmp_path, caplog, fields, named):
    file = converted(folder := small(tmp_path, **fields))
    (warning,) = warnings_in(caplog)
    assert f"llama.cpp will not follow {named}" in warning
    assert logit_error(with_f32_cache(file, context=256).eval(IDS), source_logits(folder, IDS)) < F32_BOUND


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ({"swiglu_limit": 0}, "swiglu_limit"),
        ({"rope_scaling": PUBLISHED["rope_scaling"] | {"beta_fast": 31.0}}, "beta_fast"),
        ({"rope_scaling": PUBLISHED["rope_scaling"] | {"beta_slow": 4.0}}, "beta_slow"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type"),
    ],
)
def test_a_setting_that_we_cannot_run_is_refused_by_name(tmp_path, fields, named):
    edit_json((folder := small(tmp_path)) / "config.json", **fields)
    with pytest.raises(ggsmith.Error, match=rf"config\.json: {named} is"):
        converted(folder)


@PEFT_WARNINGS
@pytest.mark.parametrize(
    ("in_mxfp4", "options", "kept"),
    [
        (True, {"target_parameters": [*EXPERTS, "mlp.router.weight"]}, 0),
        slow(False, {"target_parameters": EXPERTS}, 0),
        slow(False, {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}, 0),
        slow(True, {"target_parameters": [f"1.{EXPERTS[0]}", f"0.{EXPERTS[1]}"]}, 3),
        slow(True, {}, 6),
    ],
    ids=str,
)
def test_an_adapter_matches_peft_and_leaves_other_experts_in_mxfp4(tmp_path, in_mxfp4, options, kept):
    """As in the published model, down_proj is square, so its shape cannot tell which side is which."""
    base = small(tmp_path, in_mxfp4, intermediate_size=96)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = dequantized(base) if in_mxfp4 else load(base, dtype=torch.float32)
    with torch.no_grad():
        want = save_trained(model, tmp_path / "adapter", **options)(torch.tensor([IDS])).logits[0].numpy()
    assert list(types_of(converted(tmp_path / "adapter", verify=True)).values()).count("MXFP4") == kept
    in_floats = converted(tmp_path / "adapter", tensor_types="_exps=f32", force=True)
    assert logit_error(with_f32_cache(in_floats, context=256).eval(IDS), want) < F32_BOUND


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = small(tmp_path_factory.mktemp("published"), in_mxfp4=True)
    return folder, converted(folder)


def test_verify_passes_a_file_of_an_mxfp4_source(published):
    report = ggsmith.verify(*published)
    assert (report["faults"], report["tensors"]["largest_errors"]["MXFP4"]) == ([], 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["attn_sinks.weight", "ffn_gate_inp.bias", "ffn_gate_exps.bias", "ffn_up_exps.bias", "ffn_down_exps.bias"]
)
def test_verify_finds_one_wrong_sink_or_bias(published, tmp_path, name):
    folder, file = published
    values = weights_of(file)[f"blk.1.{name}"].copy()
    values.flat[-1] += 0.1
    damaged = rewrite(file, tmp_path / "damaged.gguf", tensors={f"blk.1.{name}": (values, Type.F32)})
    assert f"blk.1.{name}" in ggsmith.verify(folder, damaged, logits=False)["faults"][0]


@pytest.mark.parametrize("byte", [0, 1], ids=["a scale", "a code"])
def test_verify_finds_one_wrong_bit_in_mxfp4(published, tmp_path, byte):
    folder, file = published
    tensor = next(each for each in ggsmith.inspect(file)["tensors"] if each["name"] == "blk.1.ffn_up_exps.weight")
    content = bytearray(file.read_bytes())
    content[tensor["offset"] + 100 * 17 + byte] ^= 1
    (damaged := tmp_path / "damaged.gguf").write_bytes(content)
    assert tensor["name"] in ggsmith.verify(folder, damaged, logits=False)["faults"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rope.scaling.yarn_truncate", True),
        ("rope.scaling.yarn_beta_fast", 16.0),
        ("swiglu_clamp_exp", 6.0),
        ("attention.sliding_window", 17),
        ("attention.sliding_window_pattern", 3),
    ],
)
def test_verify_finds_a_wrong_key(published, tmp_path, key, value):
    folder, file = published
    damaged = rewrite(file, tmp_path / "damaged.gguf", {f"gpt-oss.{key}": value})
    assert f"gpt-oss.{key}" in ggsmith.verify(folder, damaged, logits=False)["faults"][0]


# In gpt-oss's format, <|end|> closes the reasoning and every earlier turn. Only the last turn has <|return|>.
CHANNELS = (
    "{% for m in messages %}{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>{{ m.role }}<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
HELLO = {"role": "user", "content": "Hello"}


def files_that_say(tmp_path, *texts):
    """Ours, and one with the single end token of llama.cpp's converter. They repeat these tokens, in a circle."""
    tokenizer = train_tokenizer()
    tokenizer.add_special_tokens(["<|channel|>", "<|message|>", "<|return|>", "<|call|>"])
    ids, ends = ([tokenizer.token_to_id(text) for text in each] for each in (texts, ("<|return|>", "<|call|>")))

    def change(weights):
        for name, tensor in weights.items():
            tensor.fill_(float("norm" in name))
        embedding, output = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
        embedding[:, 0] = 1
        for place, id_ in enumerate(ids):
            output[id_, place] = 1
            embedding[id_] = torch.eye(embedding.shape[1])[(place + 1) % len(ids)]

    edit_weights(folder := small(tmp_path, tokenizer=tokenizer), change)
    edit_json(folder / "tokenizer_config.json", eos_token="<|return|>", chat_template=CHANNELS)
    edit_json(folder / "generation_config.json", eos_token_id=ends)
    file, unlisted = converted(folder), {f"tokenizer.ggml.{key}": None for key in ("eos_token_ids", "eot_token_id")}
    return file, rewrite(file, tmp_path / "theirs.gguf", unlisted)


@pytest.mark.parametrize("last", [slow("<|return|>"), "<|call|>"])
def test_a_reply_goes_on_after_the_end_of_its_reasoning(build, tmp_path, last):
    for file in files_that_say(tmp_path, "a", "<|end|>", "b", last):
        model = ggsmith.Model(file, context=256)
        assert (
            model.generate(model.chat_prompt([HELLO]), max_tokens=9, sampling=ggsmith.Sampling(temperature=0)) == "ab"
        )
        assert output_of(build / "bin/ggsmith-run", "-m", file, "-p", "x", "-n", 9, "--temp", 0).strip() == "ab"
        assert ggsmith.verify(tmp_path / "model", file, logits=False)["faults"] == []


@pytest.mark.slow
def test_the_server_goes_on_after_the_end_of_the_reasoning_too(tmp_path):
    with serving("-m", files_that_say(tmp_path, "a", "<|end|>", "b", "<|return|>")[1]) as server:
        (choice,) = server.chat(HELLO, max_tokens=9).choices
    assert (choice.message.content, choice.finish_reason) == ("ab", "stop")
