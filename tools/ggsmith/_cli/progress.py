"""Shows the progress of long work on stderr."""

import datetime
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from .._convert.lora_file import LoraConversion
from .._convert.options import Progress
from .._convert.pipeline import Conversion

SECONDS_BETWEEN_LINES = 2


class _Clock:
    """Expects a stage to go on at its pace since its first report, which may be of resumed work."""

    def __init__(self) -> None:
        self._stage, self._first_done, self._latest_done, self._start = "", 0, 0, 0.0

    def time_left(self, stage: str, done: int, total: int) -> str:
        if stage != self._stage or done < self._latest_done:
            self._stage, self._first_done, self._start = stage, done, time.monotonic()
        self._latest_done = done
        if done in (self._first_done, total):
            return ""
        seconds = (time.monotonic() - self._start) * (total - done) / (done - self._first_done)
        return f"{datetime.timedelta(seconds=round(seconds))} left"


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import console, progress

    clock, columns = _Clock(), ("{task.description}", progress.BarColumn(), progress.TaskProgressColumn())
    with progress.Progress(
        *columns, "{task.fields[left]}", console=console.Console(stderr=True), transient=True
    ) as display:
        task = display.add_task("starting", left="")
        yield lambda stage, done, total: display.update(
            task, description=stage, completed=done, total=total, left=clock.time_left(stage, done, total)
        )


@contextmanager
def _lines() -> Iterator[Progress]:
    """For logs, where a bar cannot be redrawn."""
    clock, last = _Clock(), time.monotonic()

    def report(stage: str, done: int, total: int) -> None:
        nonlocal last
        left = clock.time_left(stage, done, total)
        if done == total or time.monotonic() - last >= SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(f"{stage}: {100 * done // total}%{left and ', '}{left}", file=sys.stderr)

    yield report


def progress_display() -> AbstractContextManager[Progress]:
    return _bar() if sys.stderr.isatty() else _lines()


@contextmanager
def writing_display(conversion: Conversion | LoraConversion) -> Iterator[Progress]:
    start = time.monotonic()
    with progress_display() as progress:
        yield progress
    files = " and ".join(f"{path} ({layout.size / 1e6:,.1f} MB)" for path, layout in conversion.layouts.items())
    print(f"wrote {files} in {time.monotonic() - start:.1f} s", file=sys.stderr)
