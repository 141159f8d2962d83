"""Line chart geometry. `templates/macros.jinja` renders it as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Point = tuple[float, float]

MAX_LINE_POINTS = 400


@dataclass(frozen=True)
class Axis:
    """The range from `low` to `high`, with `ticks` as (value, label) pairs."""

    title: str
    low: float
    high: float
    ticks: list[tuple[float, str]]
    logarithmic: bool = False

    def normalize_value(self, value: float) -> float:
        """Map `value` from [low, high] to [0, 1]."""
        if self.logarithmic:
            return math.log(value / self.low, self.high / self.low)
        return min(max((value - self.low) / (self.high - self.low), 0), 1)


def create_axis(
    title: str, values: Iterable[float], *, as_percent: bool = False, integer_ticks: bool = False
) -> Axis:
    """Create a linear axis that spans the finite `values`, with a tick step of 1, 2 or 5 times 10**n."""
    finite = [value for value in values if math.isfinite(value)] or [0.0]
    low, high = min(finite), max(finite)
    min_step = 1 if integer_ticks else 0.01 if as_percent else 1e-6 * (max(-low, high) or 1)
    raw_step = max((high - low) / 5, min_step)
    power = 10 ** math.floor(math.log10(raw_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= raw_step * 0.999)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    if first == last:
        first, last = (first - 1, last) if last > 0 else (first, last + 1)
    ticks = [float(f"{index * step:.12g}") for index in range(first, last + 1)]
    labelled_ticks = [(tick, f"{tick:.0%}" if as_percent else _format_tick(tick)) for tick in ticks]
    return Axis(title, ticks[0], ticks[-1], labelled_ticks)


def create_log_axis(title: str, values: Iterable[float]) -> Axis:
    """Create a logarithmic axis that spans the positive `values`, with ticks at powers of ten."""
    exponents = [math.log10(value) for value in values]
    ticks = [10.0**exponent for exponent in range(math.floor(min(exponents)), math.ceil(max(exponents)) + 1)]
    return Axis(title, ticks[0], ticks[-1], [(tick, _format_tick(tick)) for tick in ticks], logarithmic=True)


def _format_tick(value: float) -> str:
    """Abbreviate `value` with a magnitude suffix: `250000` becomes `250k`."""
    for minimum, divisor, suffix in ((1e9, 1e9, "bn"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(value) >= minimum:
            return _format_tick(value / divisor) + suffix
    return f"{value:g}".replace("-", "−")


@dataclass(frozen=True)
class Series:
    """A polyline. `style` holds CSS class names, and `radii` the marker radius of every point, if any."""

    name: str
    points: Sequence[Point]
    style: str = "c0"
    radii: Sequence[float] = ()


@dataclass(frozen=True)
class Chart:
    """A line chart, sized in pixels. `reference_line` is the x value and label of a vertical line."""

    x: Axis
    y: Axis
    series: Sequence[Series]
    reference_line: tuple[float, str] | None = None
    width: int = 440
    height: int = 260
    left_margin: int = 54
    bottom_margin: int = 42

    def project_x(self, value: float) -> float:
        plot_width = self.width - self.left_margin - 18
        return round(self.left_margin + self.x.normalize_value(value) * plot_width, 1)

    def project_y(self, value: float) -> float:
        return round(16 + (1 - self.y.normalize_value(value)) * (self.height - self.bottom_margin - 16), 1)

    def format_points(self, series: Series) -> str:
        """Return the SVG `points` attribute of `series`, downsampled to about `MAX_LINE_POINTS`."""
        points = [point for point in series.points if math.isfinite(point[1])]
        sampled = [*points[: -1 : len(points) // MAX_LINE_POINTS + 1], *points[-1:]]
        return " ".join(f"{self.project_x(x)},{self.project_y(y)}" for x, y in sampled)


def create_learning_chart(
    x_title: str,
    y_title: str,
    series: Iterable[Series],
    *,
    as_percent: bool,
    reference_line: tuple[float, str] | None = None,
) -> Chart | None:
    """Plot the non-empty `series`, or return `None`. The y axis includes 0 unless `as_percent` is set."""
    lines = [line for line in series if line.points]
    if not lines:
        return None
    xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
    y_axis = create_axis(y_title, ys if as_percent else (0, *ys), as_percent=as_percent)
    return Chart(create_axis(x_title, xs, integer_ticks=True), y_axis, lines, reference_line)
