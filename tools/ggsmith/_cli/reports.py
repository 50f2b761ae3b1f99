"""The plain-text forms of `inspect`, `info`, `verify`, `compare` and `convert --dry-run`."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from .._publish.markdown import comparison_basis, comparison_rows, named_figures
from .._publish.plots import mark_of, text_plot

MOST_FAULTS_SHOWN = 10


def printable(text: str) -> str:
    """A file's names and values must not drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _brief(value: Any) -> str:
    if isinstance(value, list):
        shown = ", ".join(map(_brief, value[:4]))
        return f"[{shown}]" if len(value) <= 4 else f"[{shown}, ...] ({len(value):,} items)"
    if isinstance(value, float):
        return f"{value:.7g}"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."


def tensor_report(tensors: list[dict[str, Any]], file_bytes: int) -> str:
    rows = [(t["name"], t["type"], " x ".join(map(str, t["shape"])), f"{t['bytes']:,} bytes") for t in tensors]
    types = ", ".join(f"{count} {name}" for name, count in Counter(t["type"] for t in tensors).most_common())
    weights = sum(math.prod(t["shape"]) for t in tensors)
    return f"{table(rows)}\n\n{len(tensors)} tensors ({types}), {weights:,} weights, {file_bytes:,} bytes"


def file_report(file: dict[str, Any]) -> str:
    metadata = table((key, _brief(value)) for key, value in file["metadata"].items())
    return f"GGUF version {file['version']}\n\n{metadata}\n\n{tensor_report(file['tensors'], file['bytes'])}"


def comparison_report(report: dict[str, Any]) -> str:
    heading, *rows = comparison_rows(report)
    marked = [("", *heading), *((mark_of(number), *row) for number, row in enumerate(rows))]
    return "\n\n".join([table(marked), comparison_basis(report), *([text_plot(report["files"])] if rows[1:] else [])])


def _with_count(verdict: str, faults: int) -> str:
    return f"{verdict}: {faults} faults" if faults > 1 else verdict


def _tensor_rows(label: str, tensors: dict[str, Any] | None) -> list[tuple[str, str]]:
    if not tensors:
        return []
    errors = ", ".join(f"{error:.2%} in {name}" for name, error in tensors["largest_errors"].items())
    return [(label, f"{tensors['count']}, off by up to {errors}")]


def _logit_rows(when: str, logits: dict[str, Any] | None) -> list[tuple[str, str]]:
    if not logits:
        return []
    return [
        (f"largest logit error{when}", f"{logits['largest_error']:.3g} ({logits['largest_relative_error']:.2%})"),
        (f"KL divergence{when}", f"{logits['kl_divergence']:.3g}"),
        (f"same top token{when}", f"{logits['top_token_agreement']:.1%} of {logits['positions']} positions"),
    ]


def verify_report(file: str, source: str, report: dict[str, Any]) -> str:
    counts = {"chat templates": report["templates"], "texts tokenized": report["texts"]}
    rows = _tensor_rows("tensors", report["tensors"]) + [
        (name, f"{n:,}") for name, n in counts.items() if n is not None
    ]
    rows += _logit_rows("", report["logits"]) + _tensor_rows("projector's tensors", report["projector_tensors"])
    rows += named_figures(report.get("vectors") or report.get("scores"))
    images = report["images"]
    if images and images["embedding_error"] is not None:
        rows.append(("largest pixel error", f"{images['largest_pixel_error']:.2g}"))
        rows += [
            ("image embedding error", f"{images['embedding_error']:.3%}"),
            *_logit_rows(" after an image", images["logits"]),
        ]
    faults, count = report["faults"][:MOST_FAULTS_SHOWN], len(report["faults"])
    verdict = f"{file} {'differs from' if count else 'matches'} {source}"
    lines = [
        *(f"note: {note}" for note in report["notes"]),
        *(f"fault: {fault}" for fault in faults),
        _with_count(verdict, count),
    ]
    return "\n".join([table(rows), "", *map(printable, lines)]).lstrip()


def system_report(system: dict[str, Any]) -> str:
    present = (v["name"] if v["supported"] else f"{v['name']} (not for this CPU)" for v in system["variants"])
    rows = [
        ("version", system["version"]),
        ("cpu", system["cpu"]),
        ("features", " ".join(system["features"])),
        ("threads", system["threads"]),
        ("variants", ", ".join(present)),
        ("chosen", system["variant"]),
    ]
    for device in system["devices"]:
        facts = f"{device['description']}; {device['memory'] / 1e9:.1f} GB"
        rows.append((device["name"], facts if device["gpu"] else f"{facts}; not a GPU"))
    rows += [(backend["name"], backend["fault"]) for backend in system["backends"] if backend["fault"]]
    if not system["backends"]:
        rows.append(("devices", "none: this build has no GPU back end"))
    return table(rows)
