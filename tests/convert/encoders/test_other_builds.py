"""Embedders and rerankers in C, under the sanitizers, and on a device: SYCL0, unless pytest gets --device."""

import json
import re

import numpy as np
import pytest

import ggsmith
from tests.native.format.test_reader import assert_mutants_are_survived
from tests.support.checkpoints import PROSE
from tests.support.commands import CHECKOUT, output_of
from tests.support.encoders import QUERY, TEXTS, save_embedder
from tests.support.gpus import ggsmith_in
from tests.support.judges import logit_error

AS_THE_CPU = 1e-4  # the sides differ only in the order of sums


def test_the_manuals_c_example_gives_the_product_of_two_vectors(embedder, build, tmp_path):
    source = re.findall(r"```c\n(.*?)```", (CHECKOUT / "docs/embeddings.md").read_text("utf-8"), re.DOTALL)[0]
    flags = [f"-I{build}/include", f"-L{build}/lib", f"-Wl,-rpath,{build}/lib", "-lggsmith", "-Wall", "-Werror"]
    output_of("cc", "-x", "c", "-", *flags, "-o", tmp_path / "example", input=source)
    file = ggsmith.convert(embedder("bert"), tmp_path, type="f32")
    first, second = ggsmith.Model(file).embed(re.findall(r'\{"(.*?)", \d+\}', source))
    assert float(output_of(tmp_path / "example", file)) == pytest.approx(first @ second, abs=1e-5)


def test_mutated_files_are_refused_or_run_under_the_sanitizers(sanitized_build, embedder, reranker, tmp_path):
    for number, folder in enumerate([embedder("gemma3_text"), reranker("bert"), reranker("qwen3")]):
        file = ggsmith.convert(folder, tmp_path / f"{number}.gguf", type="q8_0")
        assert_mutants_are_survived(sanitized_build, file, number, 300)


def printed_on_device(gpu_build, file, texts, *flags):
    words = [word for text in texts for word in ("-p", text)]
    return np.array(json.loads(output_of(*ggsmith_in(gpu_build), "embed", "-m", file, *words, *flags)))


@pytest.mark.parametrize("model_type", ["modernbert", "qwen3"])
def test_a_device_embeds_short_and_long_texts_as_the_cpu_does(gpu_build, device, model_type, tmp_path):
    folder = save_embedder(tmp_path / "m", model_type, max_position_embeddings=600, num_hidden_layers=2)
    file, texts = ggsmith.convert(folder, tmp_path, type="f32"), [*TEXTS, PROSE * 9, "a b"]
    got = printed_on_device(gpu_build, file, texts, "--device", device)
    assert 1e-7 < logit_error(got, ggsmith.Model(file).embed(texts)) < AS_THE_CPU


@pytest.mark.parametrize("layers", ["all", 1])
def test_a_device_scores_as_the_cpu_does(gpu_build, device, reranker, layers, tmp_path):
    file = ggsmith.convert(reranker("bert"), tmp_path, type="f32")
    got = printed_on_device(gpu_build, file, TEXTS, "--query", QUERY, "--device", device, "-ngl", layers)
    assert np.abs(got - ggsmith.Model(file).rerank(QUERY, TEXTS)).max() < AS_THE_CPU
