import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ggsmith
from ggsmith import Sampling
from tests.support.checkpoints import PROSE
from tests.support.commands import CHECKOUT, GGSMITH, output_of
from tests.support.files import rewrite
from tests.support.judges import source_ids

GREEDY = Sampling(temperature=0)


def test_stream_yields_whole_characters(smol_as):
    model = ggsmith.Model(smol_as("f16"))
    assert len(per_repeat := model.tokenize("鹦鹉")) > 2
    assert list(model.stream("鹦鹉" * 20, max_tokens=2 * len(per_repeat), sampling=GREEDY)) == list("鹦鹉鹦鹉")


def test_generation_stops_at_any_listed_end_token(smol, smol_as, tmp_path):
    file = rewrite(
        smol_as("q8_0"), tmp_path / "ends.gguf", {"tokenizer.ggml.eos_token_ids": [2, 0, 1, *source_ids(smol, "8")]}
    )
    assert ggsmith.Model(file).generate("1 2 3 4 5", max_tokens=20, sampling=GREEDY) == " 6 7 "


def test_a_stream_notices_that_its_sequence_was_replaced(smol_as):
    model = ggsmith.Model(smol_as("q4_k_m"))
    next(stream := model.stream("1 2 3", sampling=GREEDY))
    model.generate("a b c", max_tokens=1)
    with pytest.raises(ggsmith.Error, match="used for something else"):
        next(stream)


def test_threads_can_share_a_model(tiny_as):
    model = ggsmith.Model(tiny_as("f16"))

    def generate(seed):
        return model.generate("storms", max_tokens=30, sampling=Sampling(seed=seed))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, range(16))) == list(map(generate, range(16)))


def test_a_forked_process_can_use_and_close_a_model(tiny_as):
    program = (
        "import ggsmith, os, signal, sys; model = ggsmith.Model(sys.argv[1], threads=2);"
        "say = lambda: print(model.reset(), model.eval([5, 6]).sum(), flush=True);"
        "say(); os.fork() and os.wait(); signal.alarm(60); say(); model.close()"
    )
    first, *others = output_of(sys.executable, "-c", program, tiny_as("f16")).splitlines()
    assert others == [first, first]


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([448], "no token 448"),
        ([2**32 + 5], "4294967301"),
        ([-1], "is -1"),
        ([1] * 9, "9 tokens, but the context holds 8"),
    ],
)
def test_bad_ids_are_refused(tiny_as, ids, cause):
    with pytest.raises(ggsmith.Error, match=cause):
        ggsmith.Model(tiny_as("f16"), context=8).eval(ids)


def test_a_closed_model_is_an_error_not_a_crash(tiny_as):
    with ggsmith.Model(tiny_as("f16")) as model:
        assert model.eval([1, 2]).shape == (2, 448)
    for use in (model.reset, lambda: model.tokenize("a"), lambda: model.eval([1])):
        with pytest.raises(ggsmith.Error, match="closed"):
            use()


def test_converting_and_running_import_neither_torch_nor_transformers(tiny, tmp_path):
    program = "import ggsmith, sys; ggsmith.Model(ggsmith.convert(*sys.argv[1:])).eval([1]); print(*sys.modules)"
    modules = output_of(sys.executable, "-c", program, tiny, tmp_path).split()
    assert "numpy" in modules and not {"torch", "transformers"} & set(modules)


def test_tokenize_prints_json_in_any_locale(smol, smol_as):
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    printed = output_of(*GGSMITH, "tokenize", "-m", smol_as("f16"), "-p", PROSE, env=ascii_locale)
    assert json.loads(printed) == source_ids(smol, PROSE)


def test_plain_reports_show_the_facts_and_no_terminal_codes(tiny_as, tmp_path):
    report = output_of(*GGSMITH, "inspect", rewrite(tiny_as("f16"), tmp_path / "odd.gguf", {"odd\x1b[2J": "\x9b31m"}))
    assert ["blk.1.ffn_down.weight", "F16", "96", "x", "64", "12,288", "bytes"] in map(str.split, report.splitlines())
    assert "(448 items)" in report and report.replace("\n", "").isprintable()
    assert ["chosen", ggsmith.info()["variant"]] in map(str.split, output_of(*GGSMITH, "info").splitlines())


def test_the_public_names_are_those_in_the_manual():
    manual = (CHECKOUT / "docs/api.md").read_text("utf-8")
    package, model = (
        {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)[(`]", row.split("|")[1])}
        for table in re.findall(r"(?:^\|.*\n)+", manual, re.MULTILINE)[:2]
    )
    assert set(ggsmith.__all__) == package | {"Prompt"}
    assert all(callable(getattr(ggsmith, name)) and name in dir(ggsmith) for name in ggsmith.__all__)
    assert {name for name in dir(ggsmith.Model) if not name.startswith("_")} == model | {"close"}
