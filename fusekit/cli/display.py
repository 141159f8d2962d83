"""Print lines, tables and metrics to stdout."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from fusekit.core.console import escape_lines, format_metric_name, format_number, format_percent, get_console

if TYPE_CHECKING:
    from fusekit.core.interfaces.tasks import Metric


def print_line(line: str = "") -> None:
    get_console(stderr=False).print(escape_lines(line), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from fusekit.evaluation.reports.terminal import format_text_table

    print_line(format_text_table(headers, rows, get_console(stderr=False).width))


def format_interval(bounds: Sequence[float]) -> str:
    return f"{format_percent(bounds[0])} to {format_percent(bounds[1])}"


def print_metrics(title: str, metric: "Metric", scores: dict[str, Any]) -> None:
    """Print the per-class table of `scores`, then `metric` with its interval and the secondary metrics."""
    if per_class := scores.get("per_class"):
        columns = [key for key in next(iter(per_class.values())) if key not in ("count", "f1")]
        rows = (
            [name, *(format_percent(row[key]) for key in columns), row["count"]]
            for name, row in per_class.items()
        )
        print_table(["Class", *map(str.capitalize, columns), "Records"], rows)
        print_line()
    bounds = scores.get(f"{metric.name}_bounds")
    interval = f" (95% interval {' to '.join(map(metric.show, bounds))})" if bounds else ""
    secondary = [
        f"; {format_metric_name(key)} {format_number(value)}"
        for key, value in scores.items()
        if isinstance(value, float) and key != metric.name
    ]
    headline = f"{title}: {metric.show(scores[metric.name])} of {scores['count']} records{interval}"
    print_line(f"{headline}{''.join(secondary)}.")
