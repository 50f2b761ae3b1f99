"""Makes the small files that go beside a finished set."""

import hashlib
import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._convert.checkpoint.source import Folder, Overlay, checked_path
from .._convert.gguf.reader import GgufFile
from .._convert.options import COMPARED_CHUNKS, Progress
from .._convert.output import check_output, write_bytes
from .._convert.sets import FileSet
from .._convert.texts import lines_of
from .._errors import Error, check_installed
from .._names import unsplit_name
from .._verify import comparison
from .._verify.report import check_ready
from . import plots
from .card import CHECKSUMS, MODELFILE, PLOT, REPORT_ENDING, Card
from .modelfile import check_name, modelfile

KINDS = ("card", "checksums", "reports", "modelfile")
CARD = "README.md"
LICENSE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
USUAL_TYPE = "q4_k_m"


def _suggested(files: FileSet) -> Path:
    """The type that most users take, or else the first."""
    outputs = [each.output for each in files.conversions]
    return next((path for path in outputs if GgufFile(path).type_name == USUAL_TYPE), outputs[0])


def _checksums(paths: list[Path]) -> bytes:
    lines = []
    for path in paths:
        with path.open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n")
    return "".join(lines).encode(errors="surrogateescape")


def _license_files(source: Folder) -> dict[str, bytes]:
    """A link could lead to any file of the user's, so only those of the hub's cache are followed."""
    paths = {name: path for name in LICENSE_FILES if (path := source.find(name))}
    return {
        name: checked_path(path).read_bytes()
        for name, path in paths.items()
        if not path.is_symlink() or path.resolve().parent.name == "blobs"
    }


def _write(folder: Path, contents: Mapping[str, bytes], force: bool, inputs: Collection[Path]) -> list[Path]:
    """One that exists with other contents may have been edited, so it stays. It may be stale too, hence the error."""
    written, kept = [], []
    for name, content in contents.items():
        if (path := folder / name).is_file() and path.read_bytes() == content:
            continue
        check_output(path, True, inputs)
        if path.exists() and not force:
            kept.append(name)
            continue
        write_bytes(path, content, force)
        written.append(path)
    if kept:
        raise Error(
            f"{folder} has all its GGUF files, but these exist with other contents and were kept: {', '.join(kept)}. "
            "Delete them and run this again, or leave them out of --extras."
        )
    return written


@dataclass(frozen=True)
class Extras:
    kinds: frozenset[str]
    test_text: Path | None = None

    @classmethod
    def named(cls, names: Collection[str], test_text: Path | None) -> "Extras":
        if unknown := next((name for name in names if name not in (*KINDS, "all")), None):
            raise Error(f"{unknown!r} is not one of --extras. Use any of: {', '.join(KINDS)}, all.")
        kinds = frozenset(KINDS if "all" in names else names)
        if test_text and "card" not in kinds:
            raise Error("--test-text is for the model card's table. Add card to --extras, or leave it out.")
        return cls(kinds, test_text)

    @property
    def has_reports(self) -> bool:
        return "reports" in self.kinds

    def check(self, files: FileSet) -> None:
        """Refuses before any long work."""
        if "card" in self.kinds:
            check_ready()
            check_installed("a model card", "matplotlib", "verify")
            check_output(files.folder / CARD, True, files.inputs)
        if self.test_text and not (self.test_text.is_file() and next(lines_of(self.test_text), None)):
            raise Error(f"{self.test_text} is not a file with text in it. Give one to measure the files on.")
        for path in files.files if self.kinds else ():
            check_name(path)

    def _card(
        self, files: FileSet, beside: Collection[str], threads: int | None, progress: Progress
    ) -> dict[str, bytes]:
        checkpoint, description = files.opened
        outputs = [each.output for each in files.conversions]
        report = comparison.compare(checkpoint, outputs, self.test_text, COMPARED_CHUNKS, None, None, threads, progress)
        report["files"].sort(key=lambda row: -row["bytes"])
        contents = _license_files(Overlay(checkpoint.source, checkpoint.base))
        if outputs[1:]:
            contents[PLOT] = plots.picture(report["files"], files.name, Path(PLOT).suffix)
        suggested, pipeline_tag = _suggested(files), description.card.text("pipeline_tag")
        if "general.license" not in GgufFile(suggested).metadata:
            logging.getLogger("ggsmith").warning(
                f"{files.folder / CARD} names no licence, since the source has none. Give one with --metadata."
            )
        card = Card(files.name, suggested, files.projector, pipeline_tag, report, self.test_text, [*beside, *contents])
        return contents | {CARD: card.text().encode(errors="replace")}

    def write(
        self,
        files: FileSet,
        reports: Mapping[Path, dict[str, Any]],
        force: bool,
        threads: int | None,
        progress: Progress,
    ) -> list[Path]:
        """Returns those that were written."""
        contents = {}
        if "checksums" in self.kinds:
            contents[CHECKSUMS] = _checksums(files.files)
        for path, report in reports.items() if self.has_reports else ():
            name = unsplit_name(path.name).removesuffix(".gguf") + REPORT_ENDING
            contents[name] = f"{json.dumps(report, indent=2)}\n".encode()
        if "modelfile" in self.kinds:
            contents[MODELFILE] = modelfile(_suggested(files), files.projector).encode()
        if "card" in self.kinds:
            contents |= self._card(files, list(contents), threads, progress)
        return _write(files.folder, contents, force, [*files.inputs, *filter(None, [self.test_text])])
