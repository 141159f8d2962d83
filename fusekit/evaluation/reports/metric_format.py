"""Format the values of a metric, and differences between them."""

import math
from collections.abc import Sequence

from fusekit.core.interfaces.tasks import Metric


class MetricFormat:
    """Format a proportion as a percentage, and other metrics to four significant digits of `reference`."""

    def __init__(self, metric: Metric, reference: float) -> None:
        self.metric = metric
        self.scale = 100 if metric.is_share else 1
        self.difference_title = "Points" if metric.is_share else "Difference"
        exponent = math.log10(abs(reference)) if reference and math.isfinite(reference) else 0
        self.decimals = 1 if metric.is_share else max(3 - math.floor(exponent), 0)

    def format_magnitude(self, value: float, sign: str = "") -> str:
        """Format `value` without a percent sign. `sign` is the sign option of the format specification."""
        if value and not (self.metric.is_share or round(value, self.decimals)):
            return f"{value:{sign}.2g}"  # A nonzero value far below the reference must not print as 0.
        return f"{self.scale * value:{sign}z,.{self.decimals}f}"

    def format_value(self, value: float) -> str:
        return self.format_magnitude(value) + ("%" if self.metric.is_share else "")

    def format_interval(self, bounds: Sequence[float]) -> str:
        return " to ".join(map(self.format_value, bounds))

    def format_difference(self, difference: float) -> str:
        return self.format_magnitude(difference, "+")
