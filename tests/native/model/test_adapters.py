"""The engine with adapters. The gguf library writes them, and NumPy merges them into the file that judges them."""

import json

import gguf
import numpy as np
import pytest

import ggsmith
from tests.support.adapters import random_pairs, write_adapter
from tests.support.commands import assert_refused, output_of, run
from tests.support.encoders import save_embedder
from tests.support.files import rewrite, weights_of
from tests.support.in_process import in_process
from tests.support.judges import F32_BOUND, logit_error, with_f32_cache
from tests.support.servers import serving

IDS, F32 = list(range(5, 45)), gguf.GGMLQuantizationType.F32
Q = "blk.0.attn_q.weight"


def merged(base, path, *scaled_pairs):
    weights = weights_of(base)
    for pairs, scale in scaled_pairs:
        for name in (name.removesuffix(".lora_a") for name in pairs if name.endswith(".lora_a")):
            a, b = (pairs[f"{name}.lora_{side}"].astype(np.float32) for side in "ab")
            weights[name] = weights[name] + np.float32(scale) * (b @ a)
    return rewrite(base, path, tensors={name: (values, F32) for name, values in weights.items()})


@pytest.fixture(scope="module")
def base(tiny_as):
    return tiny_as("f32")


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("lora") / "a.gguf", random_pairs(base))


@pytest.mark.parametrize("model_type", ["llama", "phi3", "mixtral"])
def test_several_adapters_add_up_by_their_scales_and_alphas(family, tmp_path, model_type):
    base = ggsmith.convert(family(model_type), tmp_path, type="f32")
    first, second = random_pairs(base, 3), random_pairs(base, 5, np.float32, r"blk\.1\.(attn_[vq]|ffn_up)")
    keys = {"general.architecture": ggsmith.inspect(base)["metadata"]["general.architecture"]}
    files = [write_adapter(tmp_path / "1.gguf", first, keys | {"adapter.lora.alpha": 6.0})]
    files.append(write_adapter(tmp_path / "2.gguf", second, keys))
    want = with_f32_cache(merged(base, tmp_path / "m.gguf", (first, 2), (second, -0.5))).eval(IDS)
    for lora in ([files[0], (files[1], -0.5)], {files[1]: -0.5, str(files[0]): 1}):
        assert logit_error(with_f32_cache(base, lora=lora).eval(IDS), want) < F32_BOUND
    assert logit_error(with_f32_cache(base).eval(IDS), want) > 0.1


def test_a_scale_of_zero_is_the_base(base, adapter):
    assert np.array_equal(ggsmith.Model(base, lora={adapter: 0}).eval(IDS), ggsmith.Model(base).eval(IDS))


def test_on_a_quantized_base_a_token_has_the_same_bits_in_any_batch_and_with_any_threads(wide_as, tmp_path):
    base, pairs = wide_as("q4_k_m"), random_pairs(wide_as("q4_k_m"), 16, size=0.03)
    adapter = write_adapter(tmp_path / "a.gguf", pairs)
    together, alone = (
        ggsmith.Model(base, lora=adapter, threads=3).eval(IDS),
        ggsmith.Model(base, lora=adapter, threads=1),
    )
    assert np.array_equal(np.concatenate([alone.eval([id_]) for id_ in IDS]), together)
    want = ggsmith.Model(merged(base, tmp_path / "m.gguf", (pairs, 1))).eval(IDS)
    assert logit_error(together, want) < 0.1 * logit_error(ggsmith.Model(base).eval(IDS), want)


def test_the_programs_take_llama_cpps_lists(base, adapter, build, tmp_path):
    (odd := tmp_path / "a,b:c.gguf").symlink_to(adapter)
    common = ["-m", base, "-p", "It was", "-n", 12, "--temp", 0]
    greedy = {"max_tokens": 12, "sampling": ggsmith.Sampling(temperature=0)}
    want = ggsmith.Model(base, lora={adapter: 1.5}).generate("It was", **greedy)
    assert want != ggsmith.Model(base, lora=adapter).generate("It was", **greedy)
    for flags in (
        ["--lora", f'{adapter},"{odd}"', "--lora-scaled", f"{adapter}:-0.5"],
        ["--lora-scaled", f'{adapter}:0.25,"{odd}:1"', "--lora-scaled", f"{adapter}:0.25"],
    ):
        assert in_process("run", *common, *flags) == f"{want}\n"
        assert run(build / "bin/ggsmith-run", *common, *flags, errors="replace").stdout == f"{want}\n"
        timed = output_of(build / "bin/ggsmith-bench", "-m", base, "-p", 0, "-n", 1, "-r", 1, "-o", "jsonl", *flags)
        assert json.loads(timed)["n_adapters"] == 3


@pytest.mark.slow
def test_the_server_applies_them(base, adapter):
    greedy = {"max_tokens": 12, "sampling": ggsmith.Sampling(temperature=0)}
    want = ggsmith.Model(base, lora={adapter: 1.5}).generate("It was", **greedy)
    with serving("-m", base, "--lora", adapter, "--lora-scaled", f"{adapter}:0.5") as server:
        assert server.complete("It was", max_tokens=12).choices[0].text == want


def test_embed_applies_them(tmp_path):
    base = ggsmith.convert(save_embedder(tmp_path / "m", "bert"), tmp_path, type="f32")
    pairs = random_pairs(base)
    adapter = write_adapter(tmp_path / "a.gguf", pairs, {"general.architecture": "bert"})
    printed = in_process("embed", "-m", base, "-p", "It was", "--lora", adapter, "--lora-scaled", f"{adapter}:0.5")
    want = ggsmith.Model(merged(base, tmp_path / "m.gguf", (pairs, 1.5))).embed(["It was"])
    assert np.abs(json.loads(printed) - want).max() < 1e-5
    assert np.abs(ggsmith.Model(base).embed(["It was"]) - want).max() > 1e-2


def test_bad_flags_are_refused(base, adapter, build, capsys):
    for flags, cause in (
        (["--lora-scaled", f"{adapter}:nan"], "finite"),
        (["--lora", f"{adapter},"], "empty"),
        (["--lora", ",".join([str(adapter)] * 65)], "more than 64"),
        (["--lora", base], "is not an adapter"),
        (["-m", adapter], "--lora"),
    ):
        assert_refused(run(build / "bin/ggsmith-run", "-m", base, "-p", "a", *flags), cause)
        with pytest.raises(ggsmith.Error, match=cause):
            in_process("run", "-m", base, "-p", "a", *flags)
    unscaled = ["-m", base, "-p", "a", "--lora-scaled", adapter]
    assert_refused(run(build / "bin/ggsmith-run", *unscaled), "and its scale")
    with pytest.raises(SystemExit, match="2"):
        in_process("run", *unscaled)
    assert "lacks a scale" in capsys.readouterr().err
    with pytest.raises(ggsmith.Error, match="is not an adapter"):
        ggsmith.Model(base, lora=[(adapter, "half")])


def pair_of(name, a_shape, b_shape):
    return {f"{name}.lora_a": np.ones(a_shape, np.float32), f"{name}.lora_b": np.ones(b_shape, np.float32)}


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "qwen2"}, {}, "for the architecture qwen2, but .*gguf is llama"),
        ({"llama.block_count": 1}, {}, "a model of 1 layers, but .*gguf has 2"),
        (
            {},
            pair_of("blk.2.attn_q.weight", (1, 64), (64, 1)),
            "adapts blk.2.attn_q.weight, which .*gguf does not have",
        ),
        ({}, pair_of(Q, (2, 32), (64, 2)), f"adapts {Q} as 32 x 64 x 1, but in .*gguf that is 64 x 64 x 1"),
        ({}, pair_of(Q, (2, 2, 64), (2, 64, 2)), "as 64 x 64 x 2"),
        ({}, pair_of(Q, (2, 64), (64, 3)), "do not fit each other"),
        ({}, pair_of(Q, (4097, 64), (64, 4097)), "the limit is 4096"),
        ({}, pair_of("blk.0.attn_norm.weight", (1, 64), (1, 1)), "takes no adapter"),
        ({}, {f"{Q}.lora_b": None}, "lora_b is missing"),
        ({}, {f"{Q}.lora_a": np.full((4, 64), np.nan, np.float32)}, "not finite"),
        ({}, {"output_norm.weight": np.ones(64, np.float32)}, "output_norm.weight is not one of"),
        ({"adapter.type": "ia3"}, {}, "ia3"),
        ({"adapter.alora.invocation_tokens": [5]}, {}, "activated LoRA"),
        ({"adapter.lora.alpha": float("nan")}, {}, "alpha"),
    ],
)
def test_another_models_adapter_and_a_damaged_one_are_refused_by_name(base, tmp_path, keys, tensors, cause):
    file = write_adapter(tmp_path / "bad.gguf", random_pairs(base) | tensors, keys)
    with pytest.raises(ggsmith.Error, match=f"bad.gguf: .*{cause}"):
        ggsmith.Model(base, lora=file)


@pytest.mark.parametrize("model_type", ["phi3", "mixtral"])
def test_mutated_adapters_are_refused_or_run_under_the_sanitizers(sanitized_build, family, tmp_path, model_type):
    base = ggsmith.convert(family(model_type), tmp_path, type="q8_0")
    table = pair_of("token_embd.weight", (448, 2), (64, 2))
    keys = {
        "general.architecture": ggsmith.inspect(base)["metadata"]["general.architecture"],
        "adapter.lora.alpha": 2.0,
    }
    file = write_adapter(tmp_path / "a.gguf", random_pairs(base, 2, pattern=r"blk\.0") | table, keys)
    outcome = json.loads(output_of(sanitized_build / "lib/load-mutants", file, 1, 600, base))
    assert outcome["loaded"] > 20 and outcome["refused"] > 300
