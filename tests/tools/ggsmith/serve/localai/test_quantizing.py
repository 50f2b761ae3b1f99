"""StartQuantization, QuantizationProgress and StopQuantization."""

from pathlib import Path

import pytest

import ggsmith
from tests.support.localai import failing
from tests.support.servers import wait_until


def start(service, model, folder, **fields):
    return service.call("StartQuantization", model=str(model), output_dir=str(folder), **fields)


def updates(service, started):
    assert started.success, started.message
    return list(service.call("QuantizationProgress", job_id=started.job_id))


def test_a_checkpoint_becomes_the_file_that_convert_writes(service, tiny, tiny_as, tmp_path):
    started = start(service, tiny, tmp_path / "new", quantization_type="Q8_0", job_id="mine")
    *earlier, last = updates(service, started)
    assert {update.status for update in earlier} - {"queued"} == {"converting"}
    assert (last.job_id, last.status, last.progress_percent) == ("mine", "completed", 100)
    assert Path(last.output_file).read_bytes() == tiny_as("q8_0").read_bytes()
    assert updates(service, started) == [last]
    assert "already exists" in start(service, tiny, tmp_path, job_id="mine").message


@pytest.mark.slow
def test_a_gguf_file_gets_another_type_and_no_file_is_replaced(service, tiny_as, tmp_path):
    want = ggsmith.quantize(tiny_as("f16"), tmp_path / "want.gguf", "q4_k_m").read_bytes()
    first, second = (start(service, tiny_as("f16"), tmp_path) for _ in range(2))
    failure = updates(service, second)[-1]
    assert failure.status == "failed" and "exists" in failure.message
    assert Path(updates(service, first)[-1].output_file).read_bytes() == want


@pytest.mark.slow
def test_a_stopped_job_leaves_no_file(service, smol, tmp_path):
    running, queued = (start(service, smol, tmp_path, quantization_type=name) for name in ("q4_k_m", "q8_0"))
    wait_until(lambda: list(tmp_path.iterdir()))
    for job in (queued, running):
        assert service.call("StopQuantization", job_id=job.job_id).success
        assert updates(service, job)[-1].status == "stopped"
    assert list(tmp_path.iterdir()) == []


def test_bad_jobs_are_refused(service, tiny, tmp_path):
    for model, fields, words in [
        ("", {}, "needs a model"),
        ("a\0b", {}, "zero byte"),
        (tiny, {"quantization_type": "../q8_0"}, "is not a type"),
        (tiny, {"extra_options": [{"key": "imatrix", "value": "a"}]}, "'imatrix' is not supported"),
    ]:
        result = start(service, model, tmp_path, **fields)
        assert not result.success and words in result.message
    assert "no job 'absent'" in service.call("StopQuantization", job_id="absent").message
    with failing("NOT_FOUND", "no job 'absent'"):
        list(service.call("QuantizationProgress", job_id="absent"))
