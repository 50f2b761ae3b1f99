import json
import shutil
import statistics

import pytest

from tests.support.commands import GGSMITH, assert_refused, output_of, run
from tests.support.judges import stock_tool


def test_matrix_and_fields_are_llama_benchs(tiny_as, tmp_path):
    file = shutil.copy(tiny_as("q8_0"), tmp_path / 'a "quoted" name.gguf')
    flags = ["-m", file, "-p", "8,0", "-p", 16, "-n", 4, "-d", "0,5", "-t", "1,2", "-r", 3, "-o", "json"]
    ours, stock = (
        json.loads(output_of(*program, *flags)) for program in ([*GGSMITH, "bench"], [stock_tool("llama-bench")])
    )
    same = ["model_filename", "model_size", "model_n_params", "n_threads", "n_depth", "n_prompt", "n_gen", "type_k"]
    assert [[test[name] for name in same] for test in ours] == [[test[name] for name in same] for test in stock]
    for test in ours:
        assert test.keys() - stock[0].keys() == {"variant", "n_parallel", "n_adapters"}
        rates = [1e9 * (test["n_prompt"] + test["n_gen"]) / time for time in test["samples_ns"]]
        assert len(rates) == 3
        assert (test["avg_ts"], test["stddev_ts"]) == pytest.approx(
            (statistics.mean(rates), statistics.stdev(rates)), 1e-2
        )


def test_default_output_is_a_table_of_pp512_and_tg128(tiny_as):
    rows = output_of(*GGSMITH, "bench", "-m", tiny_as("f16")).splitlines()
    assert [row.split(" | ")[4] for row in rows[2:]] == ["pp512", "tg128"]


def test_commas_separate_runs_of_overrides_and_an_empty_one_has_none(tiny_as):
    command = [*GGSMITH, "bench", "-m", tiny_as("f16"), "-p", 0, "-n", 1, "-r", 1, "-ngl", 0]
    rules = ["-ot", r"ffn_(up|down)=CPU;attn=CPU,,\.[0-9]{1,2}\.=CPU;", "-ot", ""]
    tests = json.loads(output_of(*command, *rules, "-o", "json"))
    expected = ["ffn_(up|down)=CPU;attn=CPU", "none", r"\.[0-9]{1,2}\.=CPU;", "none"]
    assert [(test["n_gpu_layers"], test["tensor_buft_overrides"]) for test in tests] == [(0, each) for each in expected]
    assert " | CPU | 0 | ffn_(up\\|down)=CPU;attn=CPU | tg1 | " in output_of(*command, *rules)


def test_cache_types_and_sequences_are_axes_and_the_rate_is_the_total(tiny_as):
    flags = ["-m", tiny_as("f16"), "-p", 0, "-n", 3, "-d", 2, "-r", 1, "-np", "1,4", "-ctv", "q8_0,f32", "-o", "json"]
    tests = json.loads(output_of(*GGSMITH, "bench", *flags))
    assert [(test["type_v"], test["n_parallel"]) for test in tests] == [
        ("q8_0", 1),
        ("q8_0", 4),
        ("f32", 1),
        ("f32", 4),
    ]
    assert [round(test["avg_ts"] * test["avg_ns"] / 1e9) for test in tests] == [3, 12, 3, 12]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-p", "8,x"], '-p is "x"'),
        (["-r", 0], "-r"),
        (["-o", "xml"], "xml"),
        (["--fast"], "--fast"),
        (["-ot", "ffn=CPU,exps=CPU"], "matches no tensor"),
        (["-ngl", "0,1"], "no GPU back end"),
        (["-ctk", "f16,q4_0"], 'no type "q4_0"'),
        (["-np", "1,0"], "sequences is 0"),
        (["-n"], "needs a value"),
        (["-p", 0, "-n", 0], "nothing to time"),
        (["-m", "absent.gguf"], "absent.gguf"),
    ],
)
def test_bad_arguments_get_one_message(tiny_as, flags, cause):
    assert_refused(run(*GGSMITH, "bench", "-m", tiny_as("f16"), *flags), cause)
