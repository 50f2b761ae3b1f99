"""Writes the files of a set that are missing, and verifies them all."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from .._convert import pipeline
from .._convert.options import Progress
from .._convert.sets import FileSet
from .._errors import Error, naming_files
from .._verify.conversion import write_verified
from .._verify.report import compare

Display = Callable[[pipeline.Conversion], AbstractContextManager[Progress]]


@naming_files()
def write_set(files: FileSet, verify: bool, threads: int | None, display: Display) -> dict[Path, dict[str, Any]]:
    """Returns each type's report, if they are verified. Those of an unlisted model always are."""
    checkpoint, reports = files.opened[0], {}
    verify = verify or bool(checkpoint.like)
    with ExitStack() as stack:
        improve = None
        if any(each.options.calibrate for each in files.missing):
            from .._convert.calibration import improver

            improve = stack.enter_context(improver(files.folder / files.name))
        for conversion in files.missing:
            conversion.improve = improve
            with display(conversion) as progress:
                if verify and conversion.text:
                    reports[conversion.output] = write_verified(conversion, threads, progress, files.projector)
                else:
                    pipeline.write(conversion, threads, progress)
    outputs = [each.output for each in files.conversions] if verify else []
    for path in (path for path in outputs if path not in reports):
        reports[path] = compare(checkpoint, path, files.projector, threads=threads)
        if faults := reports[path]["faults"]:
            raise Error(f"{path} exists, and fails verification: {faults[0]}. Delete it, or pass --force.")
    return {path: reports[path] for path in outputs}
