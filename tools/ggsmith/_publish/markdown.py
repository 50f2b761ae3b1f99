"""Markdown in which a checkpoint's text stays text, and the table of a comparison."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

# Of a generator, an embedder and a reranker: the key in a report, the name and the format.
_GENERATOR_FIGURES = (
    ("kl_divergence", "KL divergence", ".4g"),
    ("perplexity", "perplexity", ".4g"),
    ("top_token_agreement", "same top token", ".1%"),
)
_ENCODER_FIGURES = (
    ("cosine_distance", "mean cosine distance", ".3g"),
    ("lowest_cosine", "lowest cosine", ".6f"),
    ("neighbour_agreement", "same nearest text", ".1%"),
    ("score_error", "mean score error", ".3g"),
    ("largest_error", "largest score error", ".3g"),
    ("order_agreement", "pairs in the same order", ".1%"),
)
# Also what starts a bare link or an emoji. An underscore inside a word starts nothing.
_MARKUP = re.compile(r"[\\`*\[\]<>|&#!~$:@{}]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)


def one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def escaped(text: str) -> str:
    """For a place that is not the start of a line."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def code_block(language: str, lines: Iterable[str]) -> str:
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    """The first column has names, and the others numbers."""
    heading, *body = (f"| {' | '.join(map(escaped, row))} |" for row in rows)
    return "\n".join([heading, "|---" + "|--:" * (len(rows[0]) - 1) + "|", *body])


def named_figures(figures: dict[str, Any] | None) -> list[tuple[str, str]]:
    """Each one's name and text."""
    known = (*_GENERATOR_FIGURES, *_ENCODER_FIGURES)
    return [(name, f"{figures[key]:{form}}") for key, name, form in known if figures and key in figures]


def comparison_rows(report: dict[str, Any]) -> list[tuple[str, ...]]:
    """The first is the heading."""
    files = report["files"]
    rows = [("file", "size, MB", *(name for name, _ in named_figures(files[0])))]
    return rows + [(f["file"], f"{f['bytes'] / 1e6:,.1f}", *(text for _, text in named_figures(f))) for f in files]


def comparison_basis(report: dict[str, Any]) -> str:
    if "texts" in report:
        return f"Over {report['texts']:,} texts."
    return f"The source's perplexity is {report['perplexity']:.4g}, over {report['tokens']:,} tokens."


def comparison_table(report: dict[str, Any]) -> str:
    """It is for others to read, so the files' folders are left out, unless two files have one name."""
    heading, *rows = comparison_rows(report)
    if len({Path(row[0]).name for row in rows}) == len(rows):
        rows = [(Path(file).name, *figures) for file, *figures in rows]
    return f"{_table([heading, *rows])}\n\n{comparison_basis(report)}"
