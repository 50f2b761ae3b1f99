"""A device that computes wrongly or has too little memory, through a stand-in for its back end's library."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.support import gpus
from tests.support.commands import CHECKOUT, assert_refused, find_tool, output_of, run


@pytest.fixture(scope="module")
def faulty(gpu_build, device, tmp_path_factory):
    """The stand-in, in a copy of the engine that has no other back end."""
    tree, backend = tmp_path_factory.mktemp("faulty"), device[:4].lower()
    for folder in ("bin", "lib"):
        shutil.copytree(gpu_build / folder, tree / folder, True, shutil.ignore_patterns("*-cuda.so*", "*-sycl.so*"))
    library = f"lib/libggsmith-{backend}.so"
    flags = [f"-DSYMBOL=gs_backend_{backend}", f'-DREAL_LIBRARY="{gpu_build / library}"', "-Wall", "-Werror"]
    flags += [f"-I{CHECKOUT}/native", f"-I{CHECKOUT}/native/include", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    output_of(find_tool("cc"), *flags, Path(__file__).with_name("faulty_backend.c"), "-ldl", "-o", tree / library)
    return tree / library


@pytest.fixture
def generate(faulty, tiny_as):
    words = [faulty.parents[1] / "bin/ggsmith-run", "-m", tiny_as("f16"), "-p", "one", "-n", 8, "--temp", 0, "-c", 64]
    return lambda *flags, **faults: run(*words, *flags, env=faults)


@pytest.fixture(scope="module")
def in_faulty_process(faulty):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), gpus.use_engine, [faulty.parents[1]]) as pool:
        yield lambda function, *arguments: pool.submit(function, faulty, *arguments).result()


@pytest.mark.parametrize(("op", "rows"), [("matmul", 1), ("attention", 9), ("gated", 9)])
def test_a_demanded_device_that_computes_wrongly_is_refused(generate, device, op, rows):
    result = generate("-ngl", 99, FAULTY_OP=op, FAULTY_ROWS=rows)
    assert_refused(result, device, "failed its self-check", f"the {op} step on {rows} token", "driver")


def test_otherwise_the_cpu_runs_with_a_warning(generate):
    sound, wrong = generate(), generate(FAULTY_OP="matmul", FAULTY_ROWS=1)
    assert (sound.returncode, wrong.returncode) == (0, 0) and "warning" not in sound.stderr
    assert "failed its self-check" in wrong.stderr and "The CPU runs instead" in wrong.stderr
    assert wrong.stdout == generate("-ngl", 0).stdout


def test_a_run_takes_no_memory_that_its_context_did_not(in_faulty_process, tiny_as):
    before, after = in_faulty_process(gpus.allocations_around_a_run, tiny_as("f16"))
    assert 0 < before == after


def test_the_weights_leave_a_device_that_has_no_room_for_the_context(in_faulty_process, tiny_as):
    assert in_faulty_process(gpus.after_a_fallback, tiny_as("f16"), False) == (["CPU", "CPU"], False)


def test_they_stay_for_a_context_that_has_room(in_faulty_process, tiny_as, device):
    assert in_faulty_process(gpus.after_a_fallback, tiny_as("f16"), True) == ([device, "CPU", device], True)
