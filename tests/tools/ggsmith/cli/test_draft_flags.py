"""Each program gives the same text with drafts as without."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import ggsmith
from tests.support.checkpoints import PROSE
from tests.support.commands import assert_refused, output_of, run
from tests.support.in_process import in_process
from tests.support.servers import serving, wait_until

SCHEMA = {"type": "array", "items": {"enum": ["storm", "keeper", "lamp"]}, "minItems": 12}
SAMPLED = ("-p", PROSE, "-n", 60, "-t", 1, "--top-k", 2, "-s", 5)


def test_the_native_program_samples_the_same_text(build, tiny_as):
    def text(*flags):
        return run(build / "bin/ggsmith-run", "-m", tiny_as("q8_0"), *SAMPLED, *flags, errors="replace").stdout

    plain = text()
    assert len(plain) > 60
    assert text("--spec-type", "ngram-mod", "--spec-draft-n-max", 4, "--spec-draft-n-min", 2) == plain
    assert text("-md", tiny_as("q4_0"), "--spec-draft-n-min", 3) == plain
    assert text("--spec-draft-model", "missing.gguf", "--spec-type", "none") == plain
    assert_refused(run(build / "bin/ggsmith-run", "-m", tiny_as("q8_0"), "-p", "a", "-md", "missing.gguf"), "missing")


def test_run_gives_the_same_text_under_a_grammar(tiny_as, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def text(*flags):
        return in_process("run", "-m", tiny_as("q8_0"), *SAMPLED, "-j", json.dumps(SCHEMA), *flags)

    plain = text()
    assert plain.startswith('["') and plain.count(",") > 1
    assert text("--spec-type", "ngram-simple", "--spec-draft-n-max", 6, "--spec-draft-n-min", 6) == plain
    assert text("-md", tiny_as("q4_0"), "--spec-type", "ngram-simple,draft-simple") == plain
    with pytest.raises(ggsmith.Error, match="the shortest draft is 7"):
        text("--spec-draft-n-max", 6, "--spec-draft-n-min", 7)


def test_a_model_stops_at_the_same_place_and_goes_on_from_it(tiny_as):
    file, greedy = tiny_as("q8_0"), ggsmith.Sampling(temperature=0)
    plain, drafting = ggsmith.Model(file), ggsmith.Model(file, draft_model=file, longest_draft=8, shortest_draft=8)
    for count in (3, 30):
        assert len({model.generate(PROSE, max_tokens=count, sampling=greedy) for model in (plain, drafting)}) == 1
        assert (drafting.eval([7, 8]) == plain.eval([7, 8])).all()


def test_a_server_gives_each_of_several_replies_its_own_text_and_counts_its_drafts(tiny_as):
    file, prompts = tiny_as("q8_0"), [PROSE, PROSE[:40], PROSE[40:90]]
    sampling = ggsmith.Sampling(temperature=0.3, top_k=0, top_p=1, min_p=0, seed=3)
    want = [ggsmith.Model(file).generate(prompt, max_tokens=40, sampling=sampling) for prompt in prompts]
    flags = ["--spec-type", "ngram-simple", "-md", file, "--spec-draft-n-min", 3, "--spec-draft-n-max", 5]
    with serving("-m", file, *flags) as server, ThreadPoolExecutor() as pool:
        replies = pool.map(lambda prompt: server.complete(prompt, max_tokens=40, temperature=0.3, seed=3), prompts)
        assert [reply.choices[0].text for reply in replies] == want
        wait_until(lambda: server.metric("replies_running") == 0)
        assert 20 < server.metric("accepted_tokens_total") < server.metric("drafted_tokens_total")


def test_bench_times_the_reply_to_a_file_for_each_type(build, tiny_as, tmp_path):
    file, clean, saved = tiny_as("q8_0"), tmp_path / "clean.txt", tmp_path / "saved.txt"
    clean.write_text(f"{PROSE}\nAgain\n")
    saved.write_text(f"{PROSE}\nAgain\n", "utf-8-sig", newline="\r\n")
    command = [build / "bin/ggsmith-bench", "-m", file, "-n", 20, "-r", 2, "-t", 1, "--spec-draft-n-min", 4]
    types = ["--spec-type", "none,draft-simple,ngram-simple+draft-simple", "--spec-draft-n-max", 4]
    plain, drafted, both = json.loads(output_of(*command, "-f", saved, "-md", file, *types, "-o", "json"))
    assert (plain["n_depth"], plain["n_gen"]) == (len(ggsmith.Model(file).tokenize(clean.read_text())), 20)
    assert [(test["draft_n"], test["draft_n_accepted"]) for test in (plain, drafted)] == [(0, 0), (16, 16)]
    assert (both["spec_type"], both["n_gen"]) == ("ngram-simple+draft-simple", 20)
    assert "draft-simple: 16 of 16 accepted |" in output_of(*command, "-f", clean, "--spec-draft-model", file, *types)
    assert_refused(run(*command, "--spec-type", "ngram-simple"), "-f")
    assert_refused(run(*command, "-f", clean, "-p", 8), "Leave out -p")
    assert_refused(run(*command, "-f", tmp_path), str(tmp_path), "Give -f a text file")
    assert_refused(run(*command, "-f", clean, "--spec-type", "none,wrong"), "wrong")
