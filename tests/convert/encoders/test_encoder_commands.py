"""`ggsmith embed`, and what the other commands do with an embedder or a reranker."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers

import ggsmith
from ggsmith._binding.handles import PromptChoice
from ggsmith._generate.session import Session
from tests.support.checkpoints import PROSE
from tests.support.commands import GGSMITH, assert_refused, output_of, run
from tests.support.encoders import PROMPTS, QUERY, TEXTS, cosines, source_scores, source_vectors
from tests.support.files import rewrite, types_of, weights_of
from tests.support.in_process import in_process
from tests.support.marks import slow

F32 = gguf.GGMLQuantizationType.F32


@pytest.fixture(scope="module")
def vectors_file(embedder, tmp_path_factory):
    return ggsmith.convert(embedder("bert"), tmp_path_factory.mktemp("gguf"), type="f32")


@pytest.fixture(scope="module")
def scores_file(reranker, tmp_path_factory):
    return ggsmith.convert(reranker("bert"), tmp_path_factory.mktemp("gguf"), type="f32")


@pytest.fixture
def lines(tmp_path):
    (path := tmp_path / "lines.txt").write_text("\n".join(PROSE[at : at + 40].strip() for at in range(0, 150, 3)))
    return path


def embed(*flags):
    return np.array(json.loads(in_process("embed", *flags)), np.float32)


def test_embed_prints_a_row_for_each_text(embedder, vectors_file):
    got = embed("-m", vectors_file, "-p", TEXTS[0], "-p", "-a", "--prompt-name", "query", "-t", 1, "-ngl", 0)
    assert np.abs(got - source_vectors(embedder("bert"), [TEXTS[0], "-a"], prompt_name="query")).max() < 1e-5
    flags = ["--prompt-text", PROMPTS["query"], "--device", "CPU", "-ot", "ffn=CPU"]
    assert np.array_equal(embed("-m", vectors_file, "-p", "-a", *flags), got[1:])


def test_embed_reads_lines_and_scores_them_against_a_query(reranker, scores_file, tmp_path):
    (path := tmp_path / "lines.txt").write_text(f"\ufeff{TEXTS[0]}\n\n{TEXTS[1]}\n", newline="\r\n")
    got = embed("-m", scores_file, "--query", QUERY, "-f", path)
    assert np.abs(got - source_scores(reranker("bert"), QUERY, TEXTS[:2])).max() < 1e-5


def test_embed_takes_the_standard_input_and_warns_of_a_cut(vectors_file):
    result = run(*GGSMITH, "embed", "-m", vectors_file, "-f", "-", "-c", 8, input=f"a\n{TEXTS[0]}")
    assert np.shape(json.loads(result.stdout)) == (2, 64)
    assert result.stderr.startswith("warning: ") and "text 2 has" in result.stderr


def test_embed_takes_a_hub_model(monkeypatch, vectors_file):
    monkeypatch.setattr("ggsmith._cli.running_commands._fetch", {"owner/model:f32": vectors_file}.get)
    assert np.array_equal(embed("-hf", "owner/model:f32", "-p", "a"), embed("-m", vectors_file, "-p", "a"))


def test_token_counts_include_the_prompt_and_the_special_tokens(vectors_file):
    with Session(vectors_file, context=20) as model:
        results = model.run_texts(["a", PROSE], None, PromptChoice("title"), warns=False)
        short, long = (len(model.tokenize(PROMPTS["title"] + text)) for text in ("a", PROSE))
    assert (results.tokens, results.dropped) == ([short, 20], [0, long - 20])


def test_each_kind_of_model_names_its_own_command(vectors_file, scores_file, tiny_as, build):
    refusals = [
        (["run", "-m", vectors_file, "-p", "a"], "is an embedder, so it gives no text. Use it with `ggsmith embed`"),
        (["run", "-m", scores_file], "`ggsmith embed --query`"),
        (["embed", "-m", tiny_as("f16"), "-p", "a"], "is a text generator, so it gives no vectors.*`ggsmith run`"),
        (["embed", "-m", scores_file, "-p", "a"], "is a reranker"),
        (["embed", "-m", vectors_file, "-p", "a", "--query", "b"], "gives no scores"),
        (
            ["embed", "-m", vectors_file, "-p", "a", "--prompt-name", "b"],
            'no prompt named "b". Use one of: query, title',
        ),
    ]
    for words, message in refusals:
        with pytest.raises(ggsmith.Error, match=message):
            in_process(*words)
    assert_refused(run(build / "bin/ggsmith-run", "-m", vectors_file, "-p", "a"), "gs_embed")


def test_bad_arguments_are_refused_and_leave_the_model_usable(vectors_file):
    model = ggsmith.Model(vectors_file)
    before = model.embed(iter(TEXTS))
    for call, message in [
        (lambda: model.embed("a"), r"such as \[text\]"),
        (lambda: model.embed(["a", 3]), "text 2 is a int"),
        (lambda: model.embed(["\udc80"]), "UTF-8"),
        (lambda: model.embed(["a"], prompt="b", prompt_name="query"), "Give only one"),
        (lambda: model.embed(["a"], prompt="b\0"), "not plain text"),
        (lambda: model.eval([1]), "is an embedder"),
        (lambda: model.generate("a"), "is an embedder"),
    ]:
        with pytest.raises(ggsmith.Error, match=message):
            call()
    assert model.embed([]).shape == (0, 64) and model.embed([""]).any()
    assert np.array_equal(model.embed(TEXTS), before)


def test_a_damaged_weight_is_named(vectors_file, tmp_path):
    damaged = np.full((64, 96), np.nan, np.float32)
    file = rewrite(vectors_file, tmp_path / "m.gguf", tensors={"blk.1.ffn_down.weight": (damaged, F32)})
    with pytest.raises(ggsmith.Error, match=r"blk\.1\.ffn_down\.weight is damaged"):
        ggsmith.Model(file).embed(["a"])


def test_bench_times_texts(vectors_file, scores_file, build):
    files = f"{vectors_file},{scores_file}"
    printed = output_of(build / "bin/ggsmith-bench", "-m", files, "-p", "16,100", "-np", 3, "-r", 1, "-o", "json")
    assert [(test["n_prompt"], test["n_gen"]) for test in json.loads(printed)] == [(16, 0), (100, 0)] * 2


@pytest.mark.parametrize("model_type", ["bert", slow("gemma3_text"), slow("qwen3")])
def test_verify_passes_a_quantized_file(embedder, model_type, tmp_path):
    file = ggsmith.convert(embedder(model_type), tmp_path, type="q4_0")
    report = ggsmith.verify(embedder(model_type), file)
    assert report["faults"] == [] and 1e-4 < report["vectors"]["cosine_distance"] < 0.2


def test_verify_finds_a_wrong_key_and_a_missing_head(embedder, reranker, vectors_file, scores_file, tmp_path, caplog):
    file = rewrite(vectors_file, tmp_path / "pooling.gguf", {"bert.pooling_type": 2})
    report = ggsmith.verify(embedder("bert"), file)
    assert report["faults"] == ["the key bert.pooling_type is 2, and should be 1"]
    assert report["vectors"]["lowest_cosine"] < 0.99
    file = rewrite(scores_file, tmp_path / "head.gguf", tensors={"cls.weight": None, "cls.bias": None})
    assert "the tensor cls.weight is missing" in ggsmith.verify(reranker("bert"), file)["faults"][0]
    assert "lacks the classifier's first layer" in caplog.text
    assert "pairs in the same order  100.0%" in in_process("verify", reranker("bert"), scores_file)


@pytest.mark.slow
def test_verify_finds_vectors_that_only_the_answers_show_wrong(embedder, monkeypatch, tmp_path):
    monkeypatch.setattr("ggsmith._convert.encoders.modernbert._window", lambda sizes: {})
    with pytest.raises(ggsmith.Error, match=r"the vectors are off by .* which quantizing does not explain"):
        ggsmith.convert(embedder("modernbert"), tmp_path, type="q8_0", verify=True)


@pytest.mark.slow
def test_compare_measures_vectors_and_scores(embedder, vectors_file, scores_file, lines, tmp_path):
    texts = [line for line in lines.read_text().split("\n") if line.strip()][:32]
    files = [ggsmith.quantize(vectors_file, tmp_path / f"{name}.gguf", name) for name in ("q8_0", "q4_0")]
    report = ggsmith.compare(embedder("bert"), files, lines, chunks=2)
    want = 1 - cosines(ggsmith.Model(files[1]).embed(texts), source_vectors(embedder("bert"), texts)).mean()
    assert report["texts"] == 32 and report["files"][1]["cosine_distance"] == pytest.approx(want, rel=1e-3)
    assert "Cosine distance, on a logarithmic scale" in in_process("compare", vectors_file, *files)
    small = ggsmith.quantize(scores_file, tmp_path / "scores.gguf", "q4_0")
    same, other = ggsmith.compare(scores_file, [scores_file, small], lines)["files"]
    assert (same["score_error"], same["order_agreement"]) == (0, 1) and 0 < other["score_error"] < 0.1
    assert types_of(small)["cls.weight"] == "F32"


@pytest.mark.parametrize("model_type", ["bert", slow("modernbert"), slow("gemma3_text"), slow("qwen3")])
def test_an_importance_matrix_has_the_inputs_that_transformers_sees(embedder, model_type, texts, tmp_path):
    file = ggsmith.convert(embedder(model_type), tmp_path / "m.gguf", type="f32")
    sums = weights_of(ggsmith.imatrix(file, texts[0], tmp_path / "imatrix.gguf", chunks=1, context=64))
    source, seen = transformers.AutoModel.from_pretrained(embedder(model_type)), []
    last = [each for name, each in source.named_modules() if isinstance(each, torch.nn.Linear) and "layer" in name][-1]
    last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].detach().square().sum(0)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(embedder(model_type))
    source(**tokenizer(texts[0].read_text()[:900], truncation=True, max_length=64, return_tensors="pt"))
    got = sums[f"blk.{source.config.num_hidden_layers - 1}.ffn_down.weight.in_sum2"]
    assert got.ravel() == pytest.approx(seen[0].numpy(), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bert", "gemma3_text"])
def test_calibration_beats_rounding_and_fits_a_size(embedder, model_type, texts, lines, tmp_path):
    folder = embedder(model_type)
    plain = ggsmith.convert(folder, tmp_path / "plain.gguf", type="q4_0")
    better = ggsmith.convert(folder, tmp_path / "better.gguf", type="q4_0", calibrate=texts[0], verify=True)
    size = plain.stat().st_size + 12000
    sized = ggsmith.convert(folder, tmp_path / "sized.gguf", size=size, calibrate=texts[0])
    distances = [row["cosine_distance"] for row in ggsmith.compare(folder, [sized, better, plain], lines)["files"]]
    assert distances == sorted(distances) and sized.stat().st_size <= size
    with pytest.raises(ggsmith.Error, match="Give one with --calibrate"):
        ggsmith.convert(folder, tmp_path / "no.gguf", size=size)
