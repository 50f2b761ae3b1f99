"""Split files, and conversions on a cluster."""

import re

import distributed
import pytest

import ggsmith
from tests.support.commands import GGSMITH, output_of
from tests.support.files import weights_of
from tests.support.judges import stock_last_logits, stock_tool


def test_split_files_travel_both_ways(wide, wide_as, tmp_path):
    whole, (ours, theirs) = wide_as("q8_0"), (tmp_path / "ours", tmp_path / "theirs")
    first = ggsmith.convert(wide, ours / "m.gguf", type="q8_0", split_max_size="600kB", verify=True)
    assert re.fullmatch(r"m-00001-of-0000[3-9]\.gguf", first.name)
    assert all(part.stat().st_size <= 600_000 for part in ours.iterdir())
    assert (stock_last_logits(first, "The storm")[1] == stock_last_logits(whole, "The storm")[1]).all()
    theirs.mkdir()
    output_of(stock_tool("llama-gguf-split"), "--split-max-tensors", 9, "--no-tensor-first-split", whole, theirs / "m")
    for part in (first, min(theirs.iterdir())):
        assert (ggsmith.Model(part).eval([5, 6]) == ggsmith.Model(whole).eval([5, 6])).all()
        assert ggsmith.quantize(part, tmp_path / "joined.gguf", "copy", force=True).read_bytes() == whole.read_bytes()
    flags = ["--split-max-tensors", 9, "--no-tensor-first-split"]
    output_of(*GGSMITH, "quantize", *flags, whole, tmp_path / "again/m.gguf", "COPY")
    for own, stock in zip(sorted((tmp_path / "again").iterdir()), sorted(theirs.iterdir()), strict=True):
        assert (own.name, list(weights_of(own))) == (stock.name, list(weights_of(stock)))


@pytest.mark.parametrize("open_it", [ggsmith.Model, lambda path: ggsmith.quantize(path, path.with_name("q.gguf"))])
def test_a_missing_or_wrong_part_is_named(tiny, tmp_path, open_it):
    ggsmith.convert(tiny, tmp_path, type="f16", split_max_size=80_000)
    first, second, third, *_ = sorted(tmp_path.iterdir())
    with pytest.raises(ggsmith.Error, match="Give the first"):
        open_it(second)
    third.replace(second)
    with pytest.raises(ggsmith.Error, match=f"{second.name}.* is not part 2"):
        open_it(first)
    second.unlink()
    with pytest.raises(ggsmith.Error, match=f"its part .*{second.name}"):
        open_it(first)


@pytest.mark.slow
def test_a_cluster_writes_the_same_bytes_when_a_worker_is_killed(wide, wide_as, tmp_path, monkeypatch):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster:
        victims = [cluster.workers[0].process.process]

        def kill_one_midway(done, total):
            if victims and done > total / 3:
                victims.pop()._process.kill()

        monkeypatch.chdir(wide.parent)  # the workers stay where they were
        file = ggsmith.convert(
            wide.name, tmp_path / "m.gguf", scheduler=cluster.scheduler_address, progress=kill_one_midway
        )
    assert not victims and file.read_bytes() == wide_as("q4_k_m").read_bytes()


def test_a_scheduler_that_is_no_address_is_refused(tiny, tmp_path):
    with pytest.raises(ggsmith.Error, match="no Dask scheduler answers at nothing://"):
        ggsmith.convert(tiny, tmp_path, scheduler="nothing://")
    assert not list(tmp_path.iterdir())
