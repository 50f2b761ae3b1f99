"""What the benchmarks share: a measured run of a command, and a table of figures over rounds."""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
GGSMITH = [sys.executable, "-m", "ggsmith"]


@dataclass(frozen=True)
class Run:
    output: str
    log: str
    seconds: float
    cpu_seconds: float  # with its children's
    peak_bytes: int


def run(*command: object) -> Run:
    words = list(map(str, command))
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        start = time.monotonic()
        try:
            process = subprocess.Popen(words, stdout=output, stderr=log)
        except OSError as error:
            sys.exit(f"error: {words[0]}: {error.strerror}. Check the path.")
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start
        output.seek(0)
        log.seek(0)
        text, logged = (stream.read().decode(errors="replace") for stream in (output, log))
    if process.returncode:
        sys.exit(f"error: {shlex.join(words)} failed:\n{logged[-2000:]}")
    return Run(text, logged, seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def print_table(rounds: list[dict[str, float]]) -> None:
    print("| Figure | Median | Lowest | Highest |\n|---|---:|---:|---:|")
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"| {name} | {statistics.median(values):.3g} | {min(values):.3g} | {max(values):.3g} |")
