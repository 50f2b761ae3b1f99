import shlex
import sys

import pytest

from tests.support.commands import CHECKOUT, output_of


@pytest.mark.slow
def test_it_counts_the_cpu_time_of_both_builds_with_their_children():
    spinner = shlex.join([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"])
    flags = ["--rounds", 1, "--peer-build", shlex.join(["sh", "-c", f"{spinner}; true"]), "variants=x64", "debug=1"]
    table = output_of(sys.executable, "-m", "tools.bench.build_time", *flags, cwd=CHECKOUT)
    figures = {cells[1].strip(): float(cells[2]) for cells in (line.split("|") for line in table.splitlines()[2:])}
    assert figures["Peer's build, CPU s"] >= 0.5
    ratio = figures["Clean build, CPU s"] / figures["Peer's build, CPU s"]
    assert figures["CPU time / peer's"] == pytest.approx(ratio, rel=0.02)
    assert figures["Files compiled"] > 20 and figures["Files compiled again"] == 0
