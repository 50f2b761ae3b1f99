"""Shows the progress of long work on stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from .._convert.lora_file import LoraConversion
from .._convert.options import Progress
from .._convert.pipeline import Conversion

SECONDS_BETWEEN_LINES = 2


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as display:
        task = display.add_task("starting")
        yield lambda stage, done, total: display.update(task, description=stage, completed=done, total=total)


@contextmanager
def _lines() -> Iterator[Progress]:
    """For logs, where a bar cannot be redrawn."""
    last = time.monotonic()

    def report(stage: str, done: int, total: int) -> None:
        nonlocal last
        if done == total or time.monotonic() - last >= SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(f"{stage}: {100 * done // total}%", file=sys.stderr)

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
