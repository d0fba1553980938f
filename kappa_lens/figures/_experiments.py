"""The figure of each of the paper's experiments."""

from dataclasses import dataclass, replace
from itertools import cycle

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import _theme as theme
from kappa_lens.figures._frames import checked
from kappa_lens.utils.errors import KappaLensError

_UNITS = {
    "gain": theme.Unit("Gain in accuracy (points)", "+.1%", "+.0%"),
    "one_layer_gain": theme.Unit("Gain on one layer (points)", "+.1%", "+.0%"),
    "gap": theme.Unit("Probe's lead over the model (points)", "+.1%", "+.0%"),
    "agr_gain": theme.Unit("Gain in AGR (points)", "+.1%", "+.0%"),
    "agr": theme.share("Agreement, AGR"),
    "disagreement": theme.share("Gap, 1 − AGR"),
    "mean_angle": theme.Unit("Knowledge to prediction (°)", ".1f", suffix="°"),
    "prediction_unembedding_angle": theme.Unit("Prediction to logit space (°)", ".1f", suffix="°"),
    "cka": theme.Unit("CKA (0 to 1)", ".2f", limit=1),
    "layer": theme.Unit("Layer", "d"),
    "first_layer": theme.Unit("First edited layer", "d"),
    "value": theme.Unit("Strength", "g"),
    "share": theme.share("Share of the training questions"),
}
_LABELS = {"data": "Question set", "fitted_on": "Fitted on", "tested_on": "Tested on"}
_TITLES = {"recipe": "{} recipe", "n_layers": "{} edited"}


@dataclass(frozen=True)
class _Plot:
    """`series` gets the colours, or a heat map's rows. `panels` splits the figure."""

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
    """The figure for `kl.experiments.<name>`. Dashed lines are the default recipe."""
    if name not in _PLOTS:
        raise KappaLensError(f"Unknown experiment {name!r}; use one of {', '.join(_PLOTS)}.")
    plot = _PLOTS[name]
    if name == "generation" and "one_layer_gain" not in getattr(frame, "columns", ()):
        plot = replace(plot, ys=("gain",))  # a table from release 1.0
    frame = checked(frame, f"kl.experiments.{name}", plot.ys, [plot.x, plot.series, *plot.panels])
    frame = frame[frame.get("method", frame[plot.x]) != "base"]
    groups = frame.groupby(list(plot.panels), sort=False) if plot.panels else [((), frame)]
    cells = [(_title(plot, key), rows, y) for key, rows in groups for y in plot.ys]
    gap = 100 if plot.x in _UNITS else 150  # room for slanted names
    figure = theme.panels([250] * len(cells), [title for title, *_ in cells], gap=gap)
    colours = dict(
        zip(
            frame[plot.series].unique(),
            cycle((*theme.OTHERS, theme.MODEL, theme.PREDICTION, theme.KNOWLEDGE)),
        )
    )
    for place, (_, rows, y) in enumerate(cells, 1):
        traces = [_heat(plot, rows, y)] if plot.kind == "heat" else _series(plot, rows, y, colours)
        for trace in traces:
            seen = not trace.name or any(other.name == trace.name for other in figure.data)
            figure.add_trace(
                trace.update(showlegend=plot.kind != "heat" and not seen), row=place, col=1
            )
        y_axis = _axis(plot.series if plot.kind == "heat" else y)
        figure.update_yaxes(y_axis | {"zeroline": True, "zerolinecolor": theme.NEUTRAL}, row=place)
    scale = {
        "colorscale": theme.DIVERGING,
        "cmid": 0,
        "colorbar": theme.colour_bar(_UNITS[plot.ys[0]]),
    }
    scale["colorbar"] |= {"lenmode": "pixels", "len": 250, "y": 1, "yanchor": "top"}  # type: ignore[operator]
    figure.update_layout(coloraxis=scale, scattermode="group" if plot.x in _LABELS else "overlay")
    figure.update_layout(legend={"y": 1, "yanchor": "top"}, height=figure.layout.height + 90)
    return figure.update_xaxes(_axis(plot.x))


def _axis(column: str) -> dict:
    return (
        _UNITS[column].axis()
        if column in _UNITS
        else {"title": _LABELS[column], "type": "category"}
    )


def _name(value: object) -> str:
    return theme.literal(str(value).rstrip("/").rpartition("/")[2], 32)


def _title(plot: _Plot, key: tuple) -> str:
    parts = zip(plot.panels, key, strict=True)
    return ", ".join(_TITLES.get(column, "{}").format(_name(value)) for column, value in parts)


def _series(plot: _Plot, rows: pd.DataFrame, y: str, colours: dict) -> list[go.Scatter]:
    traces = []
    keys = [plot.series, "recipe"] if plot.kind == "lines" else [plot.series]
    for (series, *recipe), points in rows.groupby(keys, sort=False):
        label, colour = _name(series), colours[series]
        x = points[plot.x].map(_name) if plot.x in _LABELS else points[plot.x]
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
            above, below = points[f"{y}_high"] - points[y], points[y] - points[f"{y}_low"]
            trace.error_y = {
                "array": above.tolist(),
                "arrayminus": below.tolist(),
                "width": 0,
                "thickness": 1,
            }
        traces.append(trace)
        if plot.kind == "lines" and f"{y}_low" in points:
            traces += theme.error_band(trace, *(points[end] for end in theme.ends(y)))
    return traces


def _heat(plot: _Plot, rows: pd.DataFrame, y: str) -> go.Heatmap:
    grid = rows.pivot_table(y, plot.series, plot.x, sort=False)
    return go.Heatmap(
        z=grid.to_numpy().tolist(),
        x=list(map(_name, grid.columns)),
        y=list(map(_name, grid.index)),
        text=(100 * grid).map("{:+z.0f}".format).where(grid.notna(), "").to_numpy().tolist(),
        texttemplate="%{text}",
        coloraxis="coloraxis",
        hovertemplate=f"Fitted on %{{y}}, tested on %{{x}}: {_UNITS[y].value('z')}<extra></extra>",
    )
