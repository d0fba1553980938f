"""Read a frame of layers, and draw one of its columns as a line."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.figures.frames import (
    checked_copy,
    require_unique,
)
from kappa_lens.figures.theme import Unit, share_unit
from kappa_lens.utils.errors import KappaLensError

GAP = "kl.measure_gap()"
GEOMETRY = "kl.measure_geometry()"
HOOK_POINTS = ("resid_post", "resid_pre", "resid_mid", "attn_out", "mlp_out")
_MARKERS = ("circle", "square", "diamond", "triangle-up", "cross")
# No fixed range: angles crowd just under 90°, where the lines must be told from the bands.
ANGLE = Unit("Mean principal angle (°)", ".1f", suffix="°")
CKA = Unit("CKA (0 to 1)", ".3f", limit=1)
UNITS = {
    "knowledge_accuracy": share_unit("Knowledge probe's accuracy"),
    "prediction_accuracy": share_unit("Prediction probe's accuracy"),
    "option_accuracy": share_unit("Option probe's accuracy"),
    "lens_accuracy": share_unit("Logit lens's accuracy"),
    "agr": share_unit("Agreement, AGR"),
    "kld": Unit("Divergence, KLD (nats)", ".3f", suffix=" nats"),
    "mean_angle": ANGLE,
    "cka": CKA,
}


@dataclass(frozen=True)
class Series:
    """One column of a frame, and how to draw it."""

    column: str
    name: str
    colour: str
    dash: str = "solid"


def read_layers(
    layers: pd.DataFrame, source: str, columns: list[str], optional: Sequence[str] = ()
) -> pd.DataFrame:
    """Check a frame of layers, give every row a hook point, and sort it by layer."""
    ends = theme.interval_columns(*columns, *optional)
    layers = checked_copy(layers, source, ["layer", *columns], optional=["head", *optional, *ends])
    layers = layers.reindex(columns=layers.columns.union(["hook_point"], sort=False))
    layers["hook_point"] = layers["hook_point"].astype(object).fillna(HOOK_POINTS[0])
    layers = layers.dropna(subset="layer").sort_values("layer", kind="stable")
    if layers.empty:
        raise KappaLensError(f"Column 'layer' is empty. Pass the frame from {source}.")
    require_unique(layers, ["layer", "hook_point", "head"], "To compare studies, use overlay().")
    return layers


def line_with_band(rows: pd.DataFrame, series: Series, unit: Unit, style: int) -> list[go.Scatter]:
    """Draw one series as a line, with its band where the rows have one."""
    style %= len(theme.DASHES)
    line = go.Scatter(
        x=rows.get("depth", rows["layer"]).tolist(),
        y=rows[series.column].tolist(),
        customdata=rows["layer"].tolist(),
        name=series.name,
        legendgroup=series.name,
        mode="lines+markers",
        line={"color": series.colour, "dash": theme.DASHES[style] if style else series.dash},
        marker={"size": 5, "symbol": _MARKERS[style]},
        hovertemplate=f"{series.name}<br>Layer %{{customdata}}: {unit.value('y')}<extra></extra>",
    )
    low, high = theme.interval_columns(series.column)
    return [line, *theme.error_band(line, rows[low], rows[high])]


def lines_first(figure: go.Figure) -> go.Figure:
    """Move the bands last, so that each line has the same place in `figure.data` without them."""
    figure.data = sorted(figure.data, key=lambda trace: trace.name is None)
    return figure
