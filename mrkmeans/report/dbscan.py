"""The DBSCAN parts of the report: core rows, noise, and the core distance curve from which eps is chosen."""

import math
from typing import Any

from mrkmeans.core.dbscan.parameters import CORE_DISTANCE_QUANTILES
from mrkmeans.core.encoders.geo import GeoEncoder
from mrkmeans.core.model import Model
from mrkmeans.drivers.fit import FitOutput
from mrkmeans.report.charts import render_line_chart
from mrkmeans.report.formatting import format_count, format_percent
from mrkmeans.report.markup import Element, render_section, render_tag


def format_distance(value: float, model: Model) -> str:
    """Format eps or a bandwidth with enough digits to be passed back as an option."""
    return f"{value:.12g}" + " km" * bool(model.encoding.find_encoder(GeoEncoder))


def build_dbscan_key_metrics(fit_output: FitOutput[Any]) -> list[tuple[str, str, str, str]]:
    """Return the fields of each KeyMetric."""
    result = fit_output.result
    density, row_count = result.model.density, int(result.sizes.sum()) + result.outlier_count
    assert density
    eps, min_rows_text = format_distance(density.eps, result.model), _format_min_rows(fit_output, density.min_rows)
    core_text, noise_text = (
        f"{format_percent(count / row_count)} of the rows"
        for count in (density.core_checksum.row_count, result.outlier_count)
    )
    return [
        ("Core rows", "Core rows are", core_text, f"each has {min_rows_text} or more within {eps}, counting itself"),
        ("Noise", "Noise is", noise_text, f"they have no core row within {eps}, and get cluster -1"),
    ]


def render_core_distance_section(fit_output: FitOutput[Any]) -> Element | None:
    model = fit_output.result.model
    if not (density := model.density):
        return None
    text = (
        "A row's core distance is the least eps that would give it "
        f"{_format_min_rows(fit_output, density.min_rows)} within reach. "
        "The curve sorts these distances, as the sample estimates them. The dashed line is at eps, "
        f"{format_distance(density.eps, model)}, and the rows under it are core rows. A good eps lies where the curve "
        "turns steeply upwards: a smaller one breaks clusters up, and a larger one joins them through the noise."
    )
    chart = render_line_chart(
        (100 * CORE_DISTANCE_QUANTILES).tolist(),
        density.core_distance_curve.tolist(),
        "% of the rows",
        "Core distance",
        density.eps,
    )
    return render_section("Choosing eps", render_tag("p", text), render_tag("div", chart, class_="panels"))


def _format_min_rows(fit_output: FitOutput[Any], min_rows: float) -> str:
    return (
        format_count(math.ceil(min_rows), "row")
        if fit_output.sample.rows.weights is None
        else f"a weight of {min_rows:,}"
    )
