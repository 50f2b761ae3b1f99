"""What each flag of `run` and ggsmith-run does, one at a time."""

import json

import pytest

import ggsmith
from tests.support.checkpoints import PROSE
from tests.support.commands import output_of
from tests.support.hub_caches import cache_repository, go_offline
from tests.support.in_process import in_process
from tests.support.judges import source_ids


@pytest.fixture(params=["native", "python"])
def reply(request, build, tiny_as):
    def replied(*flags):
        words = ["-m", tiny_as("f32"), "-p", "The storm", "-n", 200, "-t", 1, *flags]
        text = output_of(build / "bin/ggsmith-run", *words) if request.param == "native" else in_process("run", *words)
        return text.replace("\r\n", "\n").replace("\r", "\n")  # as a pipe in text mode has it

    return replied


def test_each_filter_at_its_tightest_leaves_only_the_best_token(reply):
    free = ["--temp", 5, "-s", 1, "--top-k", 0, "--top-p", 1, "--min-p", 0]
    greedy = reply("--temp", 0)
    assert reply(*free) != greedy
    assert [reply(*free, *flags) for flags in (["--top-k", 1], ["--top-p", 1e-6], ["--min-p", 1])] == [greedy] * 3


def test_the_penalty_looks_as_far_back_as_it_is_told(reply):
    texts = [reply("--temp", 0, "--repeat-penalty", 9, "--repeat-last-n", count) for count in (0, 4, -1)]
    assert texts[0] == reply("--temp", 0) and len(set(texts)) == 3


def test_each_cache_type_reaches_its_own_side(reply, tiny_as):
    def in_python(keys, values):
        model = ggsmith.Model(tiny_as("f32"), cache_type_k=keys, cache_type_v=values)
        text = model.generate("The storm", max_tokens=200, sampling=ggsmith.Sampling(temperature=0))
        return f"{text}\n".replace("\r\n", "\n").replace("\r", "\n")

    pairs = [("f32", "f32"), ("q8_0", "f32"), ("f32", "q8_0")]
    texts = [reply("--temp", 0, "-ctk", keys, "-ctv", values) for keys, values in pairs]
    assert texts == [in_python(*pair) for pair in pairs] and len(set(texts)) == 3


def test_tokenize_takes_a_hub_model(tiny, tmp_path, monkeypatch):
    cache_repository(tmp_path, "owner/model", main=tiny)
    go_offline(monkeypatch, tmp_path)
    assert json.loads(in_process("tokenize", "-hf", "owner/model", "-p", PROSE)) == source_ids(tiny, PROSE)
