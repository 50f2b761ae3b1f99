"""Shows a conversion's progress on stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ._convert.pipeline import Conversion, Progress

SECONDS_BETWEEN_LINES = 2


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as display:
        task = display.add_task("converting")
        yield lambda done, total: display.update(task, completed=done, total=total)


@contextmanager
def _lines() -> Iterator[Progress]:
    """For logs, where a bar cannot be redrawn."""
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if done == total or time.monotonic() - last >= SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(f"converting: {100 * done // total}%", file=sys.stderr)

    yield report


@contextmanager
def progress_display(conversion: Conversion) -> Iterator[Progress]:
    start = time.monotonic()
    with _bar() if sys.stderr.isatty() else _lines() as progress:
        yield progress
    files = " and ".join(f"{path} ({layout.size / 1e6:,.1f} MB)" for path, layout in conversion.layouts.items())
    print(f"wrote {files} in {time.monotonic() - start:.1f} s", file=sys.stderr)
