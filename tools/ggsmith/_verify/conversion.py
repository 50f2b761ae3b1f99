"""`convert --verify`: a conversion whose files get their names only if they pass."""

from pathlib import Path
from typing import Any

from .._convert import pipeline
from .._convert.options import Progress
from .._errors import Error, naming_files
from .report import check_ready, compare


@naming_files()
def write_verified(
    conversion: pipeline.Conversion, threads: int | None, progress: Progress, projector: Path | None = None
) -> dict[str, Any]:
    """Returns the report. `projector` is one that exists, for a conversion that writes none."""
    checkpoint = conversion.checkpoint
    if not (conversion.text and checkpoint):
        raise Error("a projector is verified along with its text model. Leave out --mmproj or --verify.")
    check_ready()
    if checkpoint.like:
        from .reference import check_own_class

        check_own_class(checkpoint)
    report: dict[str, Any] = {}

    def check(files: list[Path]) -> None:
        report.update(compare(checkpoint, files[0], files[-1] if conversion.projector else projector, threads=threads))
        if report["faults"]:
            raise Error(f"{conversion.output} was not written, since it fails verification: {report['faults'][0]}.")

    pipeline.write(conversion, threads, progress, check)
    return report
