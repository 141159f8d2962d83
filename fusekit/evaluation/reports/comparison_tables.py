"""Format a `Comparison` as terminal, CSV, Markdown or LaTeX tables."""

import re
from typing import Any

from fusekit.core.console import escape_control_characters, format_metric_name
from fusekit.core.errors import FusekitError, format_suggestion
from fusekit.evaluation.comparison import Comparison, Score, Variant
from fusekit.evaluation.reports.metric_format import MetricFormat
from fusekit.evaluation.reports.rendering import capitalize_first
from fusekit.evaluation.reports.terminal import format_text_table
from fusekit.inference.formats import format_csv_row

Rows = list[list[str]]
"""A header row followed by the body rows."""

LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # Without braces, LaTeX parses these as an option of the preceding row terminator.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)
# An underscore inside a word is not Markdown emphasis.
MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def format_comparison(
    comparison: Comparison, output_format: str = "terminal", *, per_class: bool = False
) -> str:
    """Format `comparison` as "terminal", "markdown", "latex", or "csv" with unrounded values and no notes."""
    if per_class and not comparison.baseline.per_class:
        raise FusekitError(f"--per-class: these runs have no {comparison.metric.title} by class. Omit it.")
    if output_format == "csv":
        rows = [_build_csv_row(comparison, variant, per_class) for variant in comparison.variants]
        return format_csv_row(rows[0]) + "".join(format_csv_row(row.values()) for row in rows)
    formatters = {"terminal": _format_terminal, "markdown": _format_markdown, "latex": _format_latex}
    if output_format not in formatters:
        suggestion = format_suggestion(output_format, [*formatters, "csv"])
        raise FusekitError(f'--format: no format named "{output_format}". {suggestion}')
    tables = [_build_score_table(comparison)]
    tables += [_build_difference_table(comparison)] if len(comparison.variants) > 1 else []
    tables += [_build_class_table(comparison)] if per_class else []
    tables = [[[escape_control_characters(cell) for cell in row] for row in rows] for rows in tables]
    return "\n\n".join(formatters[output_format](tables, list_comparison_notes(comparison))) + "\n"


def list_comparison_notes(comparison: Comparison) -> list[str]:
    """Return the conclusion, the table legend, the caveats and the trial failures, escaped for a terminal."""
    count, metric = getattr(comparison.baseline, comparison.split).count, comparison.metric
    title = capitalize_first(metric.title) + (" in %" if metric.is_share else "")
    direction = "" if metric.higher_is_better else " Lower is better."
    legend = (
        f"{title} of {count:,} documents, ± its standard deviation between seeds.{direction} Intervals cover "
        "the noise of seeds and documents. p has Holm's correction. Parameters are the trainable ones."
    )
    notes = [comparison.conclusion, legend, *comparison.caveats]
    notes += (f"No result from {name}: {' '.join(text.split())}" for name, text in comparison.failed.items())
    return list(map(escape_control_characters, notes))


def _format_score(score: Score | None, formatter: MetricFormat) -> str:
    if score is None:
        return "-"
    spread = "" if score.spread is None else f" ± {formatter.format_magnitude(score.spread)}"
    return formatter.format_magnitude(score.mean) + spread


def _build_score_table(comparison: Comparison) -> Rows:
    formatter = comparison.units
    rows = [["Variant", "Seeds", "Validation", "Test", "95% interval", "Parameters", "Train s", "Predict ms"]]
    for variant in comparison.variants:
        score = getattr(variant, comparison.split)
        means = _format_score(variant.val, formatter), _format_score(variant.test, formatter)
        interval = " to ".join(map(formatter.format_magnitude, score.interval))
        costs = f"{variant.parameters:,}", f"{variant.train_seconds:,.1f}"
        latency = f"{1000 * variant.predict_seconds:,.1f}"
        rows.append([variant.name, str(len(score.by_seed)), *means, interval, *costs, latency])
    return rows


def _build_difference_table(comparison: Comparison) -> Rows:
    formatter, title = comparison.units, f"Against {comparison.baseline.name}"
    rows = [[title, formatter.difference_title, "95% interval", "p", "Verdict"]]
    for variant in comparison.variants:
        if difference := variant.difference:
            mean, low, high = map(formatter.format_difference, (difference.mean, *difference.interval))
            p_value = "<0.001" if difference.p < 0.001 else f"{difference.p:.3f}"
            rows.append([variant.name, mean, f"{low} to {high}", p_value, difference.verdict])
    return rows


def _build_class_table(comparison: Comparison) -> Rows:
    labels = list(comparison.baseline.per_class)
    rows = [[f"{capitalize_first(format_metric_name(comparison.per_class_metric))} by class", *labels]]
    for variant in comparison.variants:
        values = map(variant.per_class.get, labels)
        rows.append([variant.name, *("-" if value is None else f"{100 * value:.1f}" for value in values)])
    return rows


def _build_csv_row(comparison: Comparison, variant: Variant, per_class: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"variant": variant.name, "runs": len(variant.runs)}
    row["seeds"] = len(getattr(variant, comparison.split).by_seed)
    for split, score in (("val", variant.val), ("test", variant.test)):
        values = (score.mean, score.spread, *score.interval) if score else [None] * 4
        columns = [f"{split}_{name}" for name in (comparison.metric.name, "spread", "low", "high")]
        row |= zip(columns, values, strict=True)
    cells: tuple[Any, ...] = (*[None] * 4, "baseline")
    if difference := variant.difference:
        cells = difference.mean, *difference.interval, difference.p, difference.verdict
    row |= zip(["difference", "difference_low", "difference_high", "p", "verdict"], cells, strict=True)
    row["best_on_validation"] = variant is comparison.winner
    row |= {name: getattr(variant, name) for name in ("parameters", "train_seconds", "predict_seconds")}
    for label in comparison.baseline.per_class if per_class else ():
        row[f"{comparison.per_class_metric}({label})"] = variant.per_class.get(label)
    return row


def _format_terminal(tables: list[Rows], notes: list[str]) -> list[str]:
    return [*(format_text_table(header, body) for header, *body in tables), "\n".join(notes)]


def _format_markdown(tables: list[Rows], notes: list[str]) -> list[str]:
    def escape_text(text: str) -> str:
        # HTML entities work in every Markdown dialect, unlike backslash escapes.
        return MARKDOWN_SPECIALS.sub(lambda match: f"&#{ord(match[0])};", text)

    def format_table(rows: Rows) -> str:
        header, *body = ([escape_text(cell) for cell in row] for row in rows)
        alignments = [":--", *["--:"] * (len(header) - 1)]
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *body))

    return [*map(format_table, tables), *map(escape_text, notes)]


def _format_latex(tables: list[Rows], notes: list[str]) -> list[str]:
    def format_table(rows: Rows) -> str:
        header, *body = (" & ".join(cell.translate(LATEX_ESCAPES) for cell in row) + r" \\" for row in rows)
        begin = f"\\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
        return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"])

    return [*map(format_table, tables), *(note.translate(LATEX_ESCAPES) for note in notes)]
