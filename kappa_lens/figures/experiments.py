"""Draw the figure of each of the paper's experiments."""

from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.figures.frames import checked_copy
from kappa_lens.utils.errors import KappaLensError

_UNITS = {
    "gain": theme.Unit("Gain in accuracy (points)", "+.1%", "+.0%"),
    "one_layer_gain": theme.Unit("Gain on one layer (points)", "+.1%", "+.0%"),
    "gap": theme.Unit("Probe's lead over the model (points)", "+.1%", "+.0%"),
    "agr_gain": theme.Unit("Gain in AGR (points)", "+.1%", "+.0%"),
    "agr": theme.share_unit("Agreement, AGR"),
    "disagreement": theme.share_unit("Gap, 1 − AGR"),
    "mean_angle": theme.Unit("Knowledge to prediction (°)", ".1f", suffix="°"),
    "prediction_unembedding_angle": theme.Unit("Prediction to logit space (°)", ".1f", suffix="°"),
    "cka": theme.Unit("CKA (0 to 1)", ".2f", limit=1),
    "layer": theme.Unit("Layer", "d"),
    "first_layer": theme.Unit("First edited layer", "d"),
    "value": theme.Unit("Strength", "g"),
    "share": theme.share_unit("Share of the training questions"),
}
_LABELS = {"data": "Question set", "fitted_on": "Fitted on", "tested_on": "Tested on"}
_COLOURS = (*theme.PALETTE, theme.MODEL, theme.PREDICTION, theme.KNOWLEDGE)
_TITLES = {"recipe": "{} recipe", "n_layers": "{} edited"}


@dataclass(frozen=True)
class _Plot:
    """The columns that an experiment's figure shows.

    Attributes:
        kind: "dots", "lines" or "heat".
        ys: Each gets a plot of its own.
        series: It gets the colours, or a heat map's rows.
        panels: Each combination of their values gets its own plots.
    """

    kind: str
    x: str
    ys: tuple[str, ...]
    series: str
    panels: tuple[str, ...]


_ANGLES = ("mean_angle", "cka", "prediction_unembedding_angle")
_PLOTS = {
    "main": _Plot("dots", "data", ("gain",), "method", ("model", "recipe")),
    "portable": _Plot("dots", "data", ("gain",), "method", ("model",)),
    "gap": _Plot("dots", "data", ("gap",), "model", ()),
    "geometry": _Plot("lines", "layer", _ANGLES, "data", ("model",)),
    "correlation": _Plot("dots", "mean_angle", ("disagreement",), "data", ("model", "recipe")),
    "strength": _Plot("lines", "value", ("agr",), "data", ("model", "parameter")),
    "layers": _Plot("lines", "first_layer", ("gain",), "data", ("model", "n_layers")),
    "data_efficiency": _Plot("lines", "share", ("gain",), "data", ("model",)),
    "transfer": _Plot("heat", "data", ("agr_gain",), "fitted_on", ("model", "recipe")),
    "formats": _Plot("heat", "tested_on", ("gain",), "fitted_on", ("model", "data", "recipe")),
    "generation": _Plot("dots", "data", ("gain", "one_layer_gain"), "recipe", ("model",)),
}


def experiment(name: str, frame: pd.DataFrame) -> go.Figure:
    """Plot the table from `kl.experiments.<name>`. Dashed lines are the default recipe."""
    if name not in _PLOTS:
        raise KappaLensError(f"Unknown experiment {name!r}; use one of {', '.join(_PLOTS)}.")
    plot = _PLOTS[name]
    if name == "generation" and "one_layer_gain" not in getattr(frame, "columns", ()):
        plot = replace(plot, ys=("gain",))
    labels = [plot.x, plot.series, *plot.panels]
    frame = checked_copy(frame, f"kl.experiments.{name}", plot.ys, labels)
    if "method" in frame:
        frame = frame[frame["method"] != "base"]

    groups = frame.groupby(list(plot.panels), sort=False) if plot.panels else [((), frame)]
    cells = [(_title(plot, key), rows, y) for key, rows in groups for y in plot.ys]
    gap = 100 if plot.x in _UNITS else 150  # room for slanted names
    figure = theme.subplots([250] * len(cells), [title for title, _, _ in cells], gap=gap)
    colours = dict(zip(frame[plot.series].unique(), cycle(_COLOURS)))
    for row, (_, rows, y) in enumerate(cells, 1):
        if plot.kind == "heat":
            figure.add_trace(_heat_map(plot, rows, y), row=row, col=1)
            figure.update_yaxes(_axis(plot.series) | theme.ZERO_LINE, row=row)
            continue
        for trace in _series(plot, rows, y, colours):
            is_new = all(other.name != trace.name for other in figure.data)
            figure.add_trace(trace.update(showlegend=bool(trace.name) and is_new), row=row, col=1)
        figure.update_yaxes(_axis(y) | theme.ZERO_LINE, row=row)

    colour_bar = theme.colour_bar(_UNITS[plot.ys[0]])
    colour_bar.update(lenmode="pixels", len=250, y=1, yanchor="top")
    figure.update_layout(
        coloraxis={"colorscale": theme.DIVERGING, "cmid": 0, "colorbar": colour_bar},
        scattermode="group" if plot.x in _LABELS else "overlay",
        legend={"y": 1, "yanchor": "top"},
        height=figure.layout.height + 90,
    )
    return figure.update_xaxes(_axis(plot.x))


def _axis(column: str) -> dict[str, Any]:
    if column in _UNITS:
        return _UNITS[column].axis()
    return {"title": _LABELS[column], "type": "category"}


def _short_name(value: object) -> str:
    return theme.escape(str(value).rstrip("/").rpartition("/")[2], 32)


def _title(plot: _Plot, key: tuple) -> str:
    parts = zip(plot.panels, key, strict=True)
    return ", ".join(
        _TITLES.get(column, "{}").format(_short_name(value)) for column, value in parts
    )


def _series(plot: _Plot, rows: pd.DataFrame, y: str, colours: dict) -> list[go.Scatter]:
    """Draw one plot's dots or lines, with their intervals."""
    traces = []
    keys = [plot.series, "recipe"] if plot.kind == "lines" else [plot.series]
    for (series, *recipe), points in rows.groupby(keys, sort=False):
        label, colour = _short_name(series), colours[series]
        x = points[plot.x].map(_short_name) if plot.x in _LABELS else points[plot.x]
        trace = go.Scatter(
            x=x.tolist(),
            y=points[y].tolist(),
            name=label,
            legendgroup=label,
            offsetgroup=label,
            mode="lines" if plot.kind == "lines" else "markers",
            line={"color": colour, "dash": "dash" if recipe == ["default"] else "solid"},
            marker={"color": colour, "size": 7},
            hovertemplate=f"{', '.join([label, *recipe])}<br>%{{x}}: "
            f"{_UNITS[y].value('y')}<extra></extra>",
        )
        if plot.kind == "dots" and f"{y}_low" in points:
            trace.error_y = theme.error_bars(points, y)
        traces.append(trace)
        if plot.kind == "lines" and f"{y}_low" in points:
            traces += theme.error_band(trace, points[f"{y}_low"], points[f"{y}_high"])
    return traces


def _heat_map(plot: _Plot, rows: pd.DataFrame, y: str) -> go.Heatmap:
    grid = rows.pivot_table(y, plot.series, plot.x, sort=False)
    return go.Heatmap(
        z=grid.to_numpy().tolist(),
        x=list(map(_short_name, grid.columns)),
        y=list(map(_short_name, grid.index)),
        text=(100 * grid).map("{:+z.0f}".format).where(grid.notna(), "").to_numpy().tolist(),
        texttemplate="%{text}",
        coloraxis="coloraxis",
        showlegend=False,
        hovertemplate=f"Fitted on %{{y}}, tested on %{{x}}: {_UNITS[y].value('z')}<extra></extra>",
    )
