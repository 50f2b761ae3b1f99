"""--calibrate and --size."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import ggsmith
from ggsmith._binding.library import library
from ggsmith._convert import pipeline, requantizing
from ggsmith._convert.calibration import feedback, layers, streams
from ggsmith._convert.calibration.feedback import Rounder
from ggsmith._convert.calibration.layers import predictor
from ggsmith._convert.calibration.moments import Moments
from ggsmith._convert.calibration.network import Network
from ggsmith._convert.options import Options
from ggsmith._convert.quantize.encoding import Feedback, quantized
from ggsmith._convert.texts import chunk_length
from ggsmith._generate.loaded_model import LoadedModel
from tests.support.checkpoints import PROSE
from tests.support.commands import output_of
from tests.support.families import FAMILY_CASES, save_family
from tests.support.files import metadata_of, rewrite, types_of, weights_of
from tests.support.judges import logit_error, source_ids, source_logits, stock_last_logits, stock_tool


def divergences(source, files, text):
    return [file["kl_divergence"] for file in ggsmith.compare(source, files, text, chunks=4, context=128)["files"]]


@pytest.mark.parametrize("model_type", FAMILY_CASES)
def test_every_family_runs_as_in_transformers_and_gains(family, texts, tmp_path, model_type):
    source = ggsmith.convert(folder := family(model_type), tmp_path, type="f32")
    network, ids = Network(source, LoadedModel(source)), source_ids(folder, PROSE * 2)
    memory = network.begin([ids])
    for steps in network.layers:
        memory = network.run(steps, memory, network.exactly)
    assert logit_error(network.logits(memory, network.exactly)[0].cpu().numpy(), source_logits(folder, ids)) < 1e-3
    plain = ggsmith.quantize(source, tmp_path / "plain.gguf", "q4_0")
    size = plain.stat().st_size
    calibrated = ggsmith.quantize(source, tmp_path / "calibrated.gguf", calibrate=texts[0], size=size)
    before, after = divergences(source, [plain, calibrated], texts[1])
    assert after < before and calibrated.stat().st_size <= size


@pytest.mark.slow
@pytest.mark.parametrize("type_name", ["q3_k_m", "iq4_xs", "iq2_m"])
def test_calibration_beats_llama_quantize_with_an_imatrix(wide, wide_as, texts, tmp_path, type_name):
    imatrix, peer = ggsmith.imatrix(wide_as("f16"), texts[0], tmp_path / "imatrix.gguf"), tmp_path / "peer.gguf"
    output_of(stock_tool("llama-quantize"), "--imatrix", imatrix, wide_as("f16"), peer, type_name)
    ours = ggsmith.convert(wide, tmp_path, type=type_name, calibrate=texts[0], verify=True)
    theirs, own = divergences(wide_as("f32"), [peer, ours], texts[1])
    assert own < 0.75 * theirs and types_of(ours) == types_of(peer) and ours.stat().st_size <= peer.stat().st_size
    ids, logits = stock_last_logits(ours, PROSE)
    assert logit_error(logits, ggsmith.Model(ours).eval(ids)[-1]) < 0.05
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted([imatrix.name, peer.name, ours.name])


SCALAR_TYPES = [Type.Q4_0, Type.Q5_1, Type.Q8_0, Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q6_K, Type.IQ4_NL, Type.IQ4_XS]
SCALAR_TYPES += [Type.MXFP4, Type.NVFP4]


@pytest.mark.parametrize("type_", SCALAR_TYPES, ids=lambda type_: type_.name)
def test_feedback_rounds_each_column_with_the_errors_of_those_before_it(type_):
    size, chance = gguf.GGML_QUANT_SIZES[type_][0], np.random.default_rng(0)
    given, order = chance.normal(size=(9, size)).astype("f4"), chance.permutation(size).astype("u1")
    shares, importance = np.zeros((size, size), "f4"), np.ones(size, "f4")
    shares[order[: size // 2], order[size // 2 :]] = 2
    blocks = quantized(values := given.copy(), type_, importance, "it", Feedback(shares, order))
    moved, expected = given + (given - values) @ shares, quantized(given, type_, importance, "it")
    assert library().gs_round_onto(type_, moved.ctypes, moved.size, expected.ctypes)
    assert np.array_equal(values, gguf.dequantize(expected, type_).reshape(values.shape))
    assert np.array_equal(values, gguf.dequantize(blocks, type_).reshape(values.shape))
    with pytest.raises(ggsmith.Error, match="each column once"):
        quantized(values, type_, importance, "it", Feedback(shares, order // 2))


def test_threads_that_share_a_block_round_it_as_one_does(monkeypatch):
    inputs, weights = torch.randn(2, 70, 512, generator=torch.Generator().manual_seed(0))
    rounder = Rounder(Moments.of(inputs), Type.Q4_K)
    blocks = rounder.round(values := weights.clone(), "it")
    monkeypatch.setattr(feedback, "FEWEST_VALUES_FOR_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert np.array_equal(rounder.round(weights, "it"), blocks) and torch.equal(weights, values)


@pytest.mark.parametrize("type_", [Type.Q4_0, Type.Q2_K, Type.IQ2_S, Type.IQ3_XXS], ids=lambda type_: type_.name)
def test_error_feedback_helps_on_unseen_tokens(type_):
    chance = torch.Generator().manual_seed(0)
    weights, mixing = torch.randn(64, 512, generator=chance), torch.randn(48, 512, generator=chance)
    seen, unseen = torch.randn(2, 4096, 48, generator=chance) @ mixing + torch.randn(2, 4096, 512, generator=chance)
    blocks = Rounder(Moments.of(seen), type_).round(values := weights.clone(), "it")
    assert np.allclose(gguf.dequantize(blocks, type_), values, atol=1e-5)
    plain = torch.tensor(gguf.dequantize(quantized(weights.numpy(), type_, None, "it"), type_)).view(64, 512)
    assert (unseen @ (values - weights).T).square().sum() < 0.5 * (unseen @ (plain - weights).T).square().sum()


def test_an_expert_that_saw_few_tokens_is_rounded_plainly(tmp_path, texts):
    folder = save_family(tmp_path / "model", "qwen3_moe", num_experts=64, num_experts_per_tok=2, num_hidden_layers=1)
    source, name = ggsmith.convert(folder, tmp_path, type="f32"), "blk.0.ffn_up_exps.weight"
    imatrix = ggsmith.imatrix(source, texts[0], tmp_path / "measured.gguf")
    counts = weights_of(imatrix)[f"{name}.counts"].ravel()
    rare, common = (counts > 0) & (counts < 64), counts > 256  # with room for routes that rounding changes
    plain = weights_of(ggsmith.quantize(source, tmp_path / "plain.gguf", "q4_0"))[name]
    for option, value in (("calibrate", texts[0]), ("imatrix", imatrix)):
        own = weights_of(ggsmith.quantize(source, tmp_path / f"{option}.gguf", "q4_0", **{option: value}))[name]
        is_plain = (own == plain).reshape(len(counts), -1).all(1)
        assert rare.any() and is_plain[rare].all() and common.any() and not is_plain[common].any()


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_batches_and_tokens_that_pass_only_the_rounded_model_count(family, texts, tmp_path, monkeypatch, model_type):
    source, measured = ggsmith.convert(family(model_type), tmp_path, type="f32"), []
    for name, value in {"BATCH_TOKENS": 1, "ENOUGH_TOKENS": 512, "ENOUGH_TOKENS_PER_COLUMN": 0}.items():
        monkeypatch.setattr(streams, name, value)
    monkeypatch.setattr(layers, "Rounder", lambda own, *rest: measured.append(own.tokens) or Rounder(own, *rest))
    files = [
        ggsmith.quantize(source, tmp_path / f"{bool(text)}.gguf", "q4_0", calibrate=text, chunks=64)
        for text in (None, texts[0])
    ]
    plain, calibrated = divergences(source, files, texts[1])
    tokens = metadata_of(files[1])["quantize.imatrix.chunks_count"] * chunk_length(LoadedModel(source))
    assert calibrated < plain and measured[0] == measured[-1] == tokens > 512
    ggsmith.quantize(source, tmp_path / "usual.gguf", "q4_0", calibrate=texts[0])
    assert measured[-1] == (tokens if model_type == "mixtral" else 512)


def test_making_up_for_earlier_errors_helps_on_unseen_tokens_when_most_of_them_is_noise():
    """At three tokens for a column, plain least squares would add half of the noise again."""
    chance = torch.Generator().manual_seed(0)
    inputs, noise = torch.randn(2, 2, 768, 256, generator=chance)
    lost = noise + 0.4 * inputs
    matrix = predictor(Moments.of(inputs[0]), inputs[0].T @ lost[0])
    assert (lost[1] - inputs[1] @ matrix.T).square().mean() < 0.98 * lost[1].square().mean()


def test_verify_finds_damage_that_a_calibrated_files_tensors_hide(wide, wide_as, texts, tmp_path):
    file, name = (
        ggsmith.quantize(wide_as("f16"), tmp_path / "m.gguf", "q8_0", calibrate=texts[0]),
        "blk.1.ffn_up.weight",
    )
    assert not ggsmith.verify(wide, file)["faults"]
    weights, type_ = weights_of(file)[name], gguf.GGMLQuantizationType.Q8_0
    for damaged, fault in ((0.8 * weights, "plain rounding gives"), (weights[::-1], f"{name} is off by")):
        changed = rewrite(file, tmp_path / "changed.gguf", tensors={name: (gguf.quantize(damaged, type_), type_)})
        assert fault in ggsmith.verify(wide, changed)["faults"][0]


@pytest.mark.parametrize("type_name", ["q4_0", "iq2_xs"])
def test_verify_finds_one_damaged_row_of_a_calibrated_file(wide, wide_as, texts, tmp_path, type_name):
    file = ggsmith.quantize(wide_as("f16"), tmp_path / "m.gguf", type_name, calibrate=texts[0], chunks=2)
    assert not ggsmith.verify(wide, file)["faults"]
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name in ("blk.1.ffn_up.weight", "blk.2.ffn_down.weight", "output.weight"):
        for damage in (np.zeros_like, lambda _, name=name: stored[name].data[3]):
            blocks = stored[name].data.copy()
            blocks[7] = damage(blocks[7])
            changed = rewrite(file, tmp_path / "changed.gguf", tensors={name: (blocks, stored[name].tensor_type)})
            faults = ggsmith.verify(wide, changed, logits=False)["faults"]
            assert faults == [f"the tensor {name} is wrong in 1 of its rows, from row 7"]


def test_verify_allows_for_feedback_in_the_output_matrix_and_still_finds_a_wrong_row(wide, wide_as, texts, tmp_path):
    calibrated = ggsmith.quantize(wide_as("f16"), tmp_path / "m.gguf", "q8_0", calibrate=texts[0])
    exact, type_ = weights_of(wide_as("f32")), gguf.GGMLQuantizationType.Q8_0
    name = "output.weight" if "output.weight" in exact else "token_embd.weight"
    weights = exact[name]
    rounding_error = gguf.dequantize(gguf.quantize(weights[:1], type_), type_) - weights[:1]

    def faults(file, first_row):
        blocks = gguf.quantize(np.vstack([first_row, weights[1:]]), type_)
        changed = rewrite(file, tmp_path / "changed.gguf", tensors={name: (blocks, type_)})
        return ggsmith.verify(wide, changed)["faults"]

    wrong_row = [f"the tensor {name} is wrong in 1 of its rows, from row 0"]
    assert not faults(calibrated, weights[:1] + 6 * rounding_error)
    assert faults(wide_as("q8_0"), weights[:1] + 6 * rounding_error) == wrong_row
    assert faults(calibrated, 0.85 * weights[:1]) == wrong_row


def test_size_alone_fills_the_size_and_beats_the_mix(wide_as, texts, tmp_path):
    size = wide_as("q3_k_l").stat().st_size
    chosen = ggsmith.quantize(wide_as("f16"), tmp_path / "chosen.gguf", size=size, tensor_types=["blk.2.attn_k=q5_1"])
    mixed, own = divergences(wide_as("f32"), [wide_as("q3_k_l"), chosen], texts[1])
    assert own < mixed and 0.99 * size < chosen.stat().st_size <= size
    assert types_of(chosen)["blk.2.attn_k.weight"] == "Q5_1"


def test_an_interrupted_run_resumes_and_gives_the_same_bytes(tiny_as, texts, tmp_path):
    def calibrate(name, text, stop_at=None):
        layers = []

        def progress(stage, done, total):
            layers.extend([done] * (stage == "calibrating"))
            if layers[-1:] == [stop_at]:
                raise KeyboardInterrupt

        pipeline.write(requantizing.plan(tiny_as("f16"), tmp_path / name, "q4_0", Options(calibrate=text)), 1, progress)
        return layers[0]

    calibrate("whole.gguf", texts[0])
    for name, first_text, resumes_at in (("resumed.gguf", texts[0], 1), ("changed.gguf", texts[1], 0)):
        with pytest.raises(KeyboardInterrupt):
            calibrate(name, first_text, stop_at=1)
        assert not (tmp_path / name).exists() and calibrate(name, texts[0]) == resumes_at
        assert (tmp_path / name).read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert len(list(tmp_path.iterdir())) == 3


def test_a_short_text_is_refused_with_the_numbers_and_a_dull_one_does_no_harm(tiny, tiny_as, tmp_path):
    (text := tmp_path / "text.txt").write_text(PROSE, newline="\n")
    with pytest.raises(ggsmith.Error, match=r"text.txt has \d+ tokens, and at least 1024"):
        ggsmith.convert(tiny, tmp_path, calibrate=text)
    assert list(tmp_path.iterdir()) == [text]
    text.write_text("a " * 2000)
    assert np.isfinite(ggsmith.Model(ggsmith.convert(tiny, tmp_path, calibrate=text)).eval([5, 6])).all()


def test_a_second_calibration_to_one_output_is_refused_and_the_first_goes_on(tiny_as, texts, tmp_path):
    output, refusals = tmp_path / "m.gguf", []

    def start_another(stage, done, total):
        with pytest.raises(ggsmith.Error, match=f"another ggsmith is calibrating {output}"):
            ggsmith.quantize(tiny_as("f16"), output, "q4_0", calibrate=texts[1])
        refusals.append(stage)

    pipeline.write(requantizing.plan(tiny_as("f16"), output, "q4_0", Options(calibrate=texts[0])), 1, start_another)
    assert set(refusals) >= {"calibrating", "converting"} and list(tmp_path.iterdir()) == [output]
