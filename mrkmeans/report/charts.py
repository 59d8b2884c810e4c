"""The report's charts, as inline SVG. They are sized for a phone screen, and scale with the page."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from mrkmeans.report.markup import GRAY, PALETTE, Element, HtmlContent, render_tag

# Margins in pixels: for the y labels, for the x labels, and at the top and right.
LEFT_MARGIN, BOTTOM_MARGIN, OUTER_MARGIN = 62, 36, 14
# (width, height) in pixels.
LINE_CHART_SIZE, SCATTER_SIZE = (340, 200), (480, 360)
SCATTER_ASPECT = (SCATTER_SIZE[0] - LEFT_MARGIN - OUTER_MARGIN) / (SCATTER_SIZE[1] - BOTTOM_MARGIN - OUTER_MARGIN)
# In a box plot: the height of one box, and the margins for its label and for the axis.
BOX_HEIGHT, BOX_LEFT_MARGIN, BOX_BOTTOM_MARGIN = 13, 30, 20
# The radius of the circle around a center's number, and the maximum number of centers that get a marker.
CENTER_MARKER_RADIUS, MAX_MARKED_CENTERS = 9, 1000
# With more points than this, a line's markers would overlap.
MAX_LINE_MARKERS = 60
# An axis extends past the data by this fraction of its range, so that no marker lies on the edge.
AXIS_PADDING = 0.04
# The approximate maximum number of tick intervals per axis, so that the labels do not overlap.
MAX_TICK_STEPS = 5


@dataclasses.dataclass(frozen=True)
class Axis:
    low: float
    high: float
    title: str = ""
    is_integer: bool = False
    is_year: bool = False
    has_ticks: bool = True
    hemisphere_letters: str = ""  # for degrees: the suffixes of negative and positive values, such as "SN"

    @classmethod
    def from_values(cls, values: np.ndarray, title: str = "", **options: bool) -> Axis:
        """Return an axis that spans `values`. Its limits differ even if all the values are equal."""
        low, high = float(values.min()), float(values.max())
        magnitude = max(abs(low), abs(high))
        margin = max((high - low) * AXIS_PADDING, magnitude * 1e-9) if high > low else magnitude * 0.1 or 1.0
        return cls(low - margin, high + margin, title, **options)  # type: ignore[arg-type]

    def to_degree_axis(self, length: float, hemisphere_letters: str) -> Axis:
        middle = (self.low + self.high) / 2
        return Axis(middle - length / 2, middle + length / 2, self.title, hemisphere_letters=hemisphere_letters)

    def normalize_value(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)

    def compute_ticks(self) -> list[tuple[float, str]]:
        """Return (value, label) for each tick. The step is 1, 2 or 5 times a power of ten."""
        if not self.has_ticks:
            return []
        min_step = (self.high - self.low) / MAX_TICK_STEPS
        power_of_ten = 10.0 ** math.floor(math.log10(min_step))
        step = min(
            candidate for multiplier in (1, 2, 5, 10) if (candidate := multiplier * power_of_ten) >= min_step * 0.999
        )
        step = max(step, 1) if self.is_integer or self.is_year else step
        step = (
            next((candidate for candidate in (30, 45, 90) if candidate >= min_step), 180)
            if self.hemisphere_letters and step > 20
            else step
        )
        values = [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        values = [value for value in values if self.hemisphere_letters != "SN" or abs(value) <= 90]
        return [(value, self._format_tick(value, step)) for value in values]

    def _format_tick(self, value: float, step: float) -> str:
        if self.hemisphere_letters:
            value = round((value + 180) % 360 - 180, 8)
            return f"{abs(value):.9g}°{self.hemisphere_letters[value > 0] * (0 < abs(value) < 180)}"
        if step >= 1 and abs(value) < 1e7:
            return f"{value:.0f}" if self.is_year else f"{value:,.0f}"
        return f"{value:.{max(math.ceil(math.log10(max(abs(self.low), abs(self.high)) / step)) + 1, 1)}g}"


class _PlotArea:
    """Axes, and the mapping from data to pixels."""

    def __init__(
        self,
        x_axis: Axis,
        y_axis: Axis,
        size: tuple[int, int],
        left_margin: int = LEFT_MARGIN,
        bottom_margin: int = BOTTOM_MARGIN,
    ) -> None:
        self._x_axis, self._y_axis, self._size = x_axis, y_axis, size
        self._left, self._right, self._bottom = left_margin, size[0] - OUTER_MARGIN, size[1] - bottom_margin

    def to_pixel_x(self, value: float) -> int:
        return round(self._left + self._x_axis.normalize_value(value) * (self._right - self._left))

    def to_pixel_y(self, value: float) -> int:
        return round(self._bottom - self._y_axis.normalize_value(value) * (self._bottom - OUTER_MARGIN))

    def render_svg(self, title: str, elements: HtmlContent) -> Element:
        left, right, bottom, (width, height) = self._left, self._right, self._bottom, self._size
        axes = [
            render_tag("text", self._x_axis.title, x=(left + right) / 2, y=height - 4, text_anchor="middle"),
            render_tag(
                "text", self._y_axis.title, transform=f"translate(10 {bottom / 2}) rotate(-90)", text_anchor="middle"
            ),
        ]
        for value, text in self._x_axis.compute_ticks():
            axes.append(render_tag("path", d=f"M{self.to_pixel_x(value)} {OUTER_MARGIN}V{bottom}", class_="grid"))
            axes.append(render_tag("text", text, x=self.to_pixel_x(value), y=bottom + 14, text_anchor="middle"))
        for value, text in self._y_axis.compute_ticks():
            axes.append(render_tag("path", d=f"M{left} {self.to_pixel_y(value)}H{right}", class_="grid"))
            axes.append(render_tag("text", text, x=left - 4, y=self.to_pixel_y(value) + 4, text_anchor="end"))
        return render_tag("svg", axes, elements, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)


def render_line_chart(
    x_values: Sequence[float], y_values: Sequence[float], x_title: str, y_title: str, reference_y: float | None = None
) -> Element | None:
    """Return a line chart of the points whose y is finite, or None if there are none.

    `x_values` are integers. If `reference_y` is set, a dashed horizontal line is drawn at that value.
    """
    finite_points = np.array([(x, y) for x, y in zip(x_values, y_values) if math.isfinite(y)], float)
    if not len(finite_points):
        return None
    x_axis = Axis.from_values(finite_points[:, 0], x_title, is_integer=True)
    y_axis_values = np.append(finite_points[:, 1], reference_y or finite_points[0, 1])
    plot_area = _PlotArea(x_axis, Axis.from_values(y_axis_values), LINE_CHART_SIZE)
    positions = [f"{plot_area.to_pixel_x(x)} {plot_area.to_pixel_y(y)}" for x, y in finite_points.tolist()]
    elements = [render_tag("path", d="M" + "L".join(positions), class_="line")]
    if reference_y:
        left, right = plot_area.to_pixel_x(x_axis.low), plot_area.to_pixel_x(x_axis.high)
        reference_path = f"M{left} {plot_area.to_pixel_y(reference_y)}H{right}"
        elements.append(render_tag("path", d=reference_path, stroke=PALETTE[3], stroke_dasharray="5 3"))
    if len(positions) <= MAX_LINE_MARKERS:
        elements.append(render_tag("path", d="".join(f"M{position}h0" for position in positions), class_="line dots"))
    return render_tag(
        "figure", render_tag("figcaption", y_title), plot_area.render_svg(f"{y_title} by {x_title}", elements)
    )


def render_box_plot(
    quantiles: np.ndarray, labels_and_colors: Sequence[tuple[str, str]], title: str, is_year: bool
) -> Element:
    """Return one box for each (label, color) in `labels_and_colors`, from its row of `quantiles` (n, 5)."""
    size = LINE_CHART_SIZE[0], OUTER_MARGIN + BOX_HEIGHT * len(quantiles) + BOX_BOTTOM_MARGIN
    y_axis = Axis(len(quantiles) - 0.5, -0.5, has_ticks=False)
    plot_area = _PlotArea(
        Axis.from_values(quantiles, is_year=is_year), y_axis, size, BOX_LEFT_MARGIN, BOX_BOTTOM_MARGIN
    )
    elements = []
    for index, (box_quantiles, (label, color)) in enumerate(zip(quantiles.tolist(), labels_and_colors)):
        y, (low_whisker, low, median, high, high_whisker) = (
            plot_area.to_pixel_y(index),
            map(plot_area.to_pixel_x, box_quantiles),
        )
        elements += [
            render_tag("text", label, x=BOX_LEFT_MARGIN - 6, y=y + 4, text_anchor="end"),
            render_tag("path", d=f"M{low_whisker} {y}H{high_whisker}", stroke=color),
            render_tag("path", d=f"M{low} {y}H{high}", stroke=color, class_="box"),
            render_tag("path", d=f"M{median} {y - 5}v10", class_="median"),
        ]
    return render_tag("figure", render_tag("figcaption", title), plot_area.render_svg(f"{title} by cluster", elements))


def render_scatter_plot(
    points: np.ndarray,
    clusters: np.ndarray,
    centers: np.ndarray,
    axes: tuple[Axis, Axis],
    colors: Sequence[str],
    numbered_clusters: Sequence[int],
) -> Element:
    """Plot `points` (n, 2) colored by cluster, where k marks an outlier, and `centers` (k, 2) on top."""
    plot_area = _PlotArea(*axes, SCATTER_SIZE, *(() if axes[0].has_ticks else (OUTER_MARGIN, OUTER_MARGIN)))
    paths_by_color: dict[str, list[str]] = {}
    for cluster, (x, y) in zip(clusters.tolist(), points.tolist()):
        paths_by_color.setdefault(colors[cluster] if cluster < len(centers) else GRAY, []).append(
            f"M{plot_area.to_pixel_x(x)} {plot_area.to_pixel_y(y)}h0"
        )
    elements = [
        render_tag("path", d="".join(paths), stroke=color, class_="points") for color, paths in paths_by_color.items()
    ]
    positions = [(plot_area.to_pixel_x(x), plot_area.to_pixel_y(y)) for x, y in centers[:MAX_MARKED_CENTERS].tolist()]
    elements.append(render_tag("path", d="".join(f"M{x} {y}h0" for x, y in positions), stroke="#000", class_="points"))
    marker_positions = list(_position_markers([positions[cluster] for cluster in numbered_clusters]))
    for cluster, (x, y) in zip(numbered_clusters, marker_positions):
        elements.append(render_tag("path", d="M{} {}L{} {}".format(*positions[cluster], x, y), class_="leader"))
    for cluster, (x, y) in zip(numbered_clusters, marker_positions):
        elements.append(
            render_tag("circle", cx=x, cy=y, r=CENTER_MARKER_RADIUS, stroke=colors[cluster], class_="center")
        )
        elements.append(render_tag("text", str(cluster), x=x, y=y + 3.5, text_anchor="middle", class_="number"))
    return plot_area.render_svg("The sampled rows, colored by cluster", elements)


def _position_markers(positions: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield for each of `positions` the nearest position in the plot where a marker overlaps no previous one."""
    offsets = np.mgrid[-20:21, -20:21].reshape(2, -1).T * (CENTER_MARKER_RADIUS - 2)
    offsets = offsets[np.square(offsets).sum(axis=1).argsort(kind="stable")]
    marker_positions: list[tuple[int, int]] = []
    for x, y in positions:
        candidates = ((x + int(dx), y + int(dy)) for dx, dy in offsets)
        visible_candidates = (
            candidate
            for candidate in candidates
            if all(
                CENTER_MARKER_RADIUS < coordinate < size - CENTER_MARKER_RADIUS
                for coordinate, size in zip(candidate, SCATTER_SIZE)
            )
        )
        marker_positions.append(
            next(
                (
                    candidate
                    for candidate in visible_candidates
                    if all(math.dist(candidate, other) > 2 * CENTER_MARKER_RADIUS + 1 for other in marker_positions)
                ),
                (x, y),
            )
        )
        yield marker_positions[-1]
