"""The distance from the source against size, for a terminal or as a picture."""

import io
import math
import string
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .._convert.output import check_output, write_bytes
from .._errors import Error, check_installed

WIDTH, HEIGHT = 60, 14
LEAST_SHOWN = 1e-7  # the scale is logarithmic
FORMATS = (".svg", ".png", ".pdf")
# The figure of a report's rows that is drawn, by the kind of model.
_MEASURES = {"kl_divergence": "KL divergence", "cosine_distance": "Cosine distance", "score_error": "Score error"}

Row = dict[str, Any]


def mark_of(number: int) -> str:
    return string.ascii_letters[number % len(string.ascii_letters)]


def _measure_of(files: Sequence[Row]) -> tuple[str, str]:
    """Its key and its name."""
    return next((key, name) for key, name in _MEASURES.items() if key in files[0])


def _place(value: float, values: Sequence[float], cells: int) -> int:
    return round((cells - 1) * (value - min(values)) / (max(values) - min(values) or 1))


def text_plot(files: Sequence[Row]) -> str:
    key, name = _measure_of(files)
    sizes, heights = (
        [row["bytes"] / 1e6 for row in files],
        [math.log10(max(row[key], LEAST_SHOWN)) for row in files],
    )
    lines = [[" "] * WIDTH for _ in range(HEIGHT)]
    for number, (size, height) in enumerate(zip(sizes, heights, strict=True)):
        line, x = lines[HEIGHT - 1 - _place(height, heights, HEIGHT)], _place(size, sizes, WIDTH)
        line[x] = mark_of(number) if line[x] == " " else "*"
    labels = [f"{10 ** max(heights):.3g}", *[""] * (HEIGHT - 2), f"{10 ** min(heights):.3g}"]
    body = (f"{label:>9} |{''.join(line).rstrip()}" for label, line in zip(labels, lines, strict=True))
    ends = f"{f'{min(sizes):,.1f} MB':<{WIDTH // 2}}{f'{max(sizes):,.1f} MB':>{WIDTH // 2}}"
    return "\n".join([f"{name}, on a logarithmic scale", *body, f"{'':9} +{'-' * WIDTH}", f"{'':11}{ends}"])


def check_picture(path: Path, force: bool, inputs: Iterable[Path]) -> None:
    if path.suffix.lower() not in FORMATS:
        raise Error(f"{path} is not a name for a plot. End it in {', '.join(FORMATS)}.")
    check_installed("--plot", "matplotlib", "verify")
    check_output(path, force, inputs)


def picture(files: Sequence[Row], title: str, suffix: str) -> bytes:
    """The files of one folder make one line."""
    import matplotlib
    from matplotlib.figure import Figure

    key, measure = _measure_of(files)
    by_folder = defaultdict(list)
    for row in sorted(files, key=lambda row: row["bytes"]):
        path = Path(row["file"]).absolute()
        by_folder[path.parent].append((row["bytes"] / 1e6, max(row[key], LEAST_SHOWN), path.stem))
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": "0", "text.parse_math": False, "axes.formatter.min_exponent": 9}
    ):
        figure = Figure((7, 4.5), layout="constrained")
        axes = figure.subplots()
        for folder, points in by_folder.items():
            axes.plot([point[0] for point in points], [point[1] for point in points], "o-", label=folder.name)
            for size, divergence, name in points:
                axes.annotate(name, (size, divergence), (4, 4), textcoords="offset points", fontsize=7)
        axes.set(title=title, xlabel="Size, MB", ylabel=f"{measure} from the source", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "25" else "")
        axes.grid(alpha=0.3, which="both")
        if len(by_folder) > 1:
            axes.legend()
        drawn = io.BytesIO()
        figure.savefig(drawn, format=suffix[1:].lower(), dpi=130)
    return drawn.getvalue()


def write_picture(path: Path, files: Sequence[Row], title: str, force: bool) -> None:
    write_bytes(path, picture(files, title, path.suffix), force)
