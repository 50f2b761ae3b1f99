"""A device against the reference and the CPU back end. It is SYCL0, unless pytest gets --device."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import ggsmith
from tests.support import gpus
from tests.support.checkpoints import PROSE
from tests.support.commands import assert_refused, output_of, run
from tests.support.families import EVERY_FEATURE
from tests.support.files import rewrite
from tests.support.gemma4 import save_size
from tests.support.gpt_oss import FEW_HEADS, save_gpt_oss
from tests.support.gpus import ggsmith_in
from tests.support.judges import F32_CACHE, logit_error, source_ids, source_logits
from tests.support.marks import slow
from tests.support.variants import KERNEL_CHECKS
from tests.support.vision import embedding_error, picture, save_long_gemma

# The sides differ only in the order of sums, but that can round a cached key to the next F16.
AS_THE_CPU = 2e-3


@pytest.fixture(scope="module")
def in_gpu_process(gpu_build):
    """Calls a function in a process that has the engine with back ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), gpus.use_engine, [gpu_build]) as pool:
        yield lambda function, *arguments, **options: pool.submit(function, *arguments, **options).result()


@pytest.fixture
def logits_of(in_gpu_process):
    return lambda *arguments, **placement: np.concatenate(in_gpu_process(gpus.logits_of, *arguments, **placement))


@pytest.fixture
def assert_as_the_cpu(logits_of):
    def check(file, ids, placed):
        want = logits_of(file, ids, device="CPU")
        for placement in placed:
            assert 0 < logit_error(logits_of(file, ids, **placement), want) < AS_THE_CPU, placement

    return check


def placements(device, rules):
    return [{"device": device}, {"device": device, "gpu_layers": 1}] + [
        {"device": device, "gpu_layers": layers, "override_tensor": rule.format(device)} for layers, rule in rules
    ]


def test_every_kernel_matches_the_reference(gpu_build, device):
    assert output_of(gpu_build / "lib/check-steps", device).startswith(f"{device}: {KERNEL_CHECKS} checks, 0 failed")


@pytest.mark.parametrize("model_type", EVERY_FEATURE)
def test_each_family_matches_transformers_and_the_cpu(
    logits_of, assert_as_the_cpu, family, model_type, device, tmp_path
):
    file = ggsmith.convert(folder := family(model_type), tmp_path / "m.gguf", type="f16")
    ids = source_ids(folder, PROSE)[:60]
    assert logit_error(logits_of(file, ids, device=device), source_logits(folder, ids)) < 0.01
    assert_as_the_cpu(file, ids, placements(device, [(-1, "attn_.*norm|ffn_down=CPU")]))


def test_gemma_4s_heads_of_256_and_512_match_transformers(logits_of, device, tmp_path):
    file = ggsmith.convert(folder := save_size(tmp_path / "model", "E2B"), tmp_path / "m.gguf", type="f16")
    ids = source_ids(folder, PROSE)[:60]
    assert logit_error(logits_of(file, ids, device=device), source_logits(folder, ids)) < 0.01


def test_a_text_model_split_in_any_way_matches_the_cpu(assert_as_the_cpu, wide_as, device):
    rules = [
        (2, ""),
        (3, r"blk\.\d\.attn_k=CPU;^output=CPU"),
        (0, "ffn_up={0},token_embd={0}"),
        (-1, r"blk\.1\.={};blk=CPU"),
    ]
    assert_as_the_cpu(wide_as("f16"), list(range(5, 75)), placements(device, rules))


def test_a_prompt_of_several_batches_matches_the_cpu(assert_as_the_cpu, tiny_as, device):
    assert_as_the_cpu(tiny_as("f16"), [i * 7 % 400 for i in range(600)], placements(device, []))


def test_rings_go_back_on_the_device_as_on_the_cpu(in_gpu_process, tiny_as, device, tmp_path):
    file = rewrite(tiny_as("f16"), tmp_path / "m.gguf", {"llama.attention.sliding_window": 24})
    want = in_gpu_process(gpus.logits_after_going_back, file, device="CPU")
    for placement in placements(device, []):
        assert 0 < logit_error(in_gpu_process(gpus.logits_after_going_back, file, **placement), want) < AS_THE_CPU


def test_an_indexers_keys_go_back_on_the_device_as_on_the_cpu(in_gpu_process, family, device, tmp_path):
    file = ggsmith.convert(family("qwen4_exp_text"), tmp_path / "m.gguf", type="f16")
    want = in_gpu_process(gpus.logits_after_going_back, file, device="CPU")
    got = in_gpu_process(gpus.logits_after_going_back, file, device=device, override_tensor="per_layer_token_embd=CPU")
    assert 0 < logit_error(got, want) < AS_THE_CPU


@pytest.mark.parametrize("type_name", ["q4_k_m", "q8_0"])
def test_quantized_weights_lose_no_more_than_on_the_cpu(logits_of, wide_as, device, type_name):
    """Activations round to 8 bits on both sides, and a last bit can flip one. So each is held to the F16 file."""
    ids = list(range(5, 75))
    want = logits_of(wide_as("f16"), ids, device="CPU")
    cpu, own = (logits_of(wide_as(type_name), ids, device=name) for name in ("CPU", device))
    assert np.linalg.norm(own - want) == pytest.approx(np.linalg.norm(cpu - want), 0.05)
    assert np.linalg.norm(own - cpu) < 0.02 * np.linalg.norm(cpu)


def test_experts_in_mxfp4_lose_no_more_than_on_the_cpu(logits_of, device, tmp_path):
    folder, ids = save_gpt_oss(tmp_path / "model", True, max_position_embeddings=1024, **FEW_HEADS), list(range(5, 75))
    floats = ggsmith.convert(folder, tmp_path / "floats.gguf", type="f32", tensor_types="_exps=f32")
    want, file = logits_of(floats, ids, device="CPU"), ggsmith.convert(folder, tmp_path / "m.gguf", type="f32")
    cpu, own = (logits_of(file, ids, device=name) for name in ("CPU", device))
    assert np.linalg.norm(own - want) == pytest.approx(np.linalg.norm(cpu - want), 0.1)


def test_experts_split_in_any_way_match_the_cpu(assert_as_the_cpu, family, device, tmp_path):
    file = ggsmith.convert(family("qwen3_moe"), tmp_path / "m.gguf", type="f32")
    rules = [(-1, "exps=CPU"), (0, "exps={}"), (-1, "gate_inp=CPU"), (1, r"blk\.0\.ffn_up_exps={}")]
    assert_as_the_cpu(file, list(range(5, 105)), placements(device, rules))


@pytest.mark.parametrize(
    "kind",
    [
        "qwen2.5-vl",
        "qwen3-vl",
        "llava-clip",
        "smolvlm",
        "minicpm",
        "gemma3",
        "gemma4",
        "gemma4-small",
        slow("mistral3"),
    ],
)
def test_pictures_match_the_cpu(in_gpu_process, vision_model, kind, device):
    given = vision_model(kind).text, vision_model(kind).mmproj, [picture(170, 120), picture(30, 50)]
    want = in_gpu_process(gpus.image_outputs, *given, device="CPU", **F32_CACHE)
    # A plain product of F32 weights may give the CPU's very bits. An activation shows that the device ran.
    split = [(-1, r"v\.blk\.1\.|token_embd|ln2=CPU"), (0, r"^(mm|resampler)\.={0};attn_out|post_norm|ffn_up={0}")]
    for placement in placements(device, split)[:: 1 if kind.startswith("qwen") else 3]:
        embeddings, logits = in_gpu_process(gpus.image_outputs, *given, **placement, **F32_CACHE)
        assert 0 < embedding_error(embeddings, want[0]) < 1e-4, placement
        assert logit_error(np.concatenate(logits), np.concatenate(want[1])) < AS_THE_CPU, placement


def test_a_view_of_several_batches_matches_the_cpu(in_gpu_process, vision_model, device, tmp_path):
    files = vision_model("qwen2.5-vl")
    rewrite(files.mmproj, large := tmp_path / "large.gguf", {"clip.vision.image_max_pixels": 200_000})
    want, got = (
        in_gpu_process(gpus.image_outputs, files.text, large, [picture(400, 360)], device=name, **F32_CACHE)[0]
        for name in ("CPU", device)
    )
    assert 4 * len(want) > 512 and 0 < embedding_error(got, want) < 1e-4


@pytest.mark.parametrize("kind", ["gemma3", "gemma4"])
def test_a_picture_that_is_longer_than_a_batch_matches_the_cpu(in_gpu_process, kind, device, tmp_path):
    text = ggsmith.convert(save_long_gemma(tmp_path / "model", kind), tmp_path / "m.gguf", type="f16")
    given = text, tmp_path / "mmproj-m.gguf", [picture(96, 96), picture(70, 70)]
    want = np.concatenate(in_gpu_process(gpus.image_outputs, *given, device="CPU")[1])
    for layers in (-1, 1):
        got = np.concatenate(in_gpu_process(gpus.image_outputs, *given, device=device, gpu_layers=layers)[1])
        assert 0 < logit_error(got, want) < AS_THE_CPU, layers


def test_sequences_share_a_batch_on_the_device(gpu_build, vision_model, device):
    files = vision_model("qwen2.5-vl")
    assert output_of(gpu_build / "tests/check-api", files.text, files.mmproj, device) == "ok\n"


def test_smollm2_answers(gpu_build, smol_as, device):
    flags = ["-m", smol_as("q4_k_m"), "--chat", "-p", "What is the capital of France?", "-n", 7, "--temp", 0, "-c", 99]
    assert output_of(*ggsmith_in(gpu_build), "run", *flags, "--device", device) == "The capital of France is Paris.\n"


def test_info_lists_the_device(in_gpu_process, gpu_build, device):
    (facts,) = (each for each in in_gpu_process(ggsmith.info)["devices"] if each["name"] == device)
    assert facts["memory"] > 1e9 and facts["description"] in output_of(*ggsmith_in(gpu_build), "info")


def test_bench_takes_layers_and_overrides_as_axes(gpu_build, tiny_as, device):
    flags = ["-m", tiny_as("q8_0"), "-p", 0, "-n", 1, "-r", 1, "-dev", device, "-ngl", "0,1", "-o", "json"]
    tests = json.loads(output_of(gpu_build / "bin/ggsmith-bench", *flags, "-ot", f",ffn={device};attn=CPU"))
    rules = f"ffn={device};attn=CPU"
    assert [(t["n_gpu_layers"], t["tensor_buft_overrides"], t["devices"], t["backends"]) for t in tests] == [
        (0, "none", "CPU", "CPU"),
        *((layers, text, device, device[:4]) for layers, text in ((0, rules), (1, "none"), (1, rules))),
    ]


def test_a_cache_of_smollm2_too_large_for_the_device_is_refused_with_the_numbers(gpu_build, smol_as, device):
    flags = ["-m", smol_as("q4_k_m"), "-p", "a", "-c", 2**24, "-ngl", 99, "--device", device]
    assert_refused(run(gpu_build / "bin/ggsmith-run", *flags), device, "too little free memory", "386", "-c", "-ngl")


def test_a_forked_process_is_told_why_it_has_no_device(in_gpu_process, tiny_as, device):
    assert "after a fork" in in_gpu_process(gpus.message_after_a_fork, tiny_as("f16"), device)
