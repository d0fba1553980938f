"""Measures by layer: lines for whole hook points, layer × head heat maps for heads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import _theme as theme
from kappa_lens.figures._frames import checked, require_unique, with_gaps
from kappa_lens.figures._theme import Unit, literal, share
from kappa_lens.utils.errors import KappaLensError

_GAP = "kl.measure_gap()"
_GEOMETRY = "kl.measure_geometry()"
_HOOK_POINTS = ("resid_post", "resid_pre", "resid_mid", "attn_out", "mlp_out")
_MARKERS = ("circle", "square", "diamond", "triangle-up", "cross")
# No fixed range: angles crowd just under 90°, where the lines must be told from the bands.
_ANGLE = Unit("Mean principal angle (°)", ".1f", suffix="°")
_CKA = Unit("CKA (0 to 1)", ".3f", limit=1)
_UNITS = {
    "knowledge_accuracy": share("Knowledge probe's accuracy"),
    "prediction_accuracy": share("Prediction probe's accuracy"),
    "option_accuracy": share("Option probe's accuracy"),
    "lens_accuracy": share("Logit lens's accuracy"),
    "agr": share("Agreement, AGR"),
    "kld": Unit("Divergence, KLD (nats)", ".3f", suffix=" nats"),
    "mean_angle": _ANGLE,
    "cka": _CKA,
}
_AGAINST_THE_ANSWER = ("knowledge_accuracy", "option_accuracy", "lens_accuracy")
_READERS = {"knowledge": theme.KNOWLEDGE, "prediction": theme.PREDICTION, "jacobian": theme.KAPPA}
_BANDS = {
    "null": ("Random subspaces", theme.NEUTRAL),
    "ceiling": ("Split-half ceiling", theme.CEILING),
}


@dataclass(frozen=True)
class _Series:
    column: str
    name: str
    colour: str
    dash: str = "solid"


def accuracy(frame: pd.DataFrame) -> go.Figure:
    """The probes' and the logit lens's accuracy, against the model's and chance."""
    optional = ["option_accuracy", "lens_accuracy", "model_accuracy", "chance"]
    layers = _read(frame, _GAP, ["knowledge_accuracy"], optional)
    series = [
        _Series("knowledge_accuracy", "Knowledge probe", theme.KNOWLEDGE),
        _Series("option_accuracy", "Option probe", theme.OPTION),
        _Series("lens_accuracy", "Logit lens", theme.LENS),
    ]
    figure = _draw(layers, {share("Accuracy"): series})
    whole, x = layers[layers["head"].isna()], layers["layer"]
    # A weak model, its lens and chance coincide. So chance is a wide stripe under all lines, and
    # the model is sparse dashes over them.
    if whole["model_accuracy"].notna().any():
        line = theme.flat_line(x, whole["model_accuracy"].mean(), "Model", theme.MODEL, "5px,7px")
        ends = (whole[end].mean() for end in theme.ends("model_accuracy"))
        shading = [band.update(opacity=0.07) for band in theme.error_band(line, *ends)]
        figure.add_traces([line, *shading], rows=1, cols=1)
    if whole["chance"].notna().any():
        line = theme.flat_line(x, whole["chance"].mean(), "Chance", theme.CHANCE, "solid")
        figure.add_trace(line.update(line_width=8, zorder=-1), row=1, col=1)
    return _lines_first(figure)


def gap(frame: pd.DataFrame) -> go.Figure:
    """How often the model agrees with each layer's knowledge probe (AGR), and their KLD."""
    layers = _read(frame, _GAP, ["agr", "kld"])
    name = "Model vs knowledge probe"
    plots = {_UNITS[c]: [_Series(c, name, theme.KNOWLEDGE)] for c in ("agr", "kld")}
    return _lines_first(_draw(layers, plots))


def geometry(frame: pd.DataFrame) -> go.Figure:
    """Angles and CKA between the probes' subspaces, and of each against other directions."""
    pattern = re.compile("(knowledge|prediction|jacobian)_(.+)_(angle|cka)", re.DOTALL)
    found = [m for c in getattr(frame, "columns", ()) if (m := pattern.fullmatch(str(c)))]
    bands = [f"{b}_{m}_{end}" for b in _BANDS for m in ("angle", "cka") for end in ("low", "high")]
    layers = _read(frame, _GEOMETRY, ["mean_angle", "cka"], [m[0] for m in found] + bands)

    between = _Series("cka", "Knowledge vs prediction", theme.MODEL)
    series = {"angle": [replace(between, column="mean_angle")], "cka": [between]}
    others = list(dict.fromkeys(match[2] for match in found))
    for match in found:
        probe, other, measure = match.groups()
        colour = _READERS[probe]
        dash = theme.DASHES[1 + others.index(other) % (len(theme.DASHES) - 1)]
        name = (
            f"{probe.capitalize()} vs {'Jacobian' if other == 'jacobian' else literal(other, 40)}"
        )
        series[measure].append(_Series(match[0], name, colour, dash))

    figure = _draw(layers, {_ANGLE: series["angle"], _CKA: series["cka"]})
    for _, rows in layers[layers["head"].isna()].groupby("hook_point"):
        for row, (measure, unit) in enumerate((("angle", _ANGLE), ("cka", _CKA)), 1):
            for band, (name, colour) in _BANDS.items():
                low, high = f"{band}_{measure}_low", f"{band}_{measure}_high"
                if len(edges := rows[["layer", low, high]].dropna()):
                    figure.add_trace(_band(edges, name, colour, unit), row=row, col=1)
    return _lines_first(_one_legend_entry_each(figure))


def overlay(
    studies: Mapping[str, pd.DataFrame | Sequence[pd.DataFrame]],
    *,
    column: str = "knowledge_accuracy",
) -> go.Figure:
    """One column of several studies' layer frames, by relative depth if their depths differ.

    A label may have a list of frames, or one with a `seed` column: its line is then their mean,
    and its band their range. Under a probe's accuracy, each study's model is a dashed line.
    """
    if not isinstance(studies, Mapping) or not studies:
        raise KappaLensError("Pass the studies as a dict of labels to layer frames.")
    frames = {label: _over_seeds(label, given, column) for label, given in studies.items()}
    relative = len({frame["layer"].max() for frame in frames.values()}) > 1
    kinds = {"angle": _ANGLE, "cka": _CKA, "accuracy": share(literal(column))}
    unit = _UNITS.get(column) or kinds.get(column.split("_")[-1], Unit(literal(column), ".3g"))

    figure, models = theme.panels([300]), []
    for index, (label, frame) in enumerate(frames.items()):
        frame["depth"] = frame["layer"] / (max(frame["layer"].max(), 1) if relative else 1)
        hook_points = frame.groupby("hook_point", sort=False)
        lap, colour = index // len(theme.OTHERS), theme.OTHERS[index % len(theme.OTHERS)]
        for style, (hook_point, rows) in enumerate(hook_points, lap):
            name = literal(label, 60) + (f", {literal(hook_point)}" if len(hook_points) > 1 else "")
            figure.add_traces(_line(rows, _Series(column, name, colour), unit, style))
        if column in _AGAINST_THE_ANSWER and pd.notna(model := frame["model_accuracy"].mean()):
            # Dashes of unequal lengths keep models that are equally good apart.
            title, dash = f"{literal(label, 60)}: model", f"5px,{5 + 3 * index}px"
            line = theme.flat_line(frame["depth"], model, title, colour, dash)
            models.append(line.update(legendgroup=name))
    if relative:
        figure.update_xaxes(title="Relative depth (% of the last layer)", tickformat=".0%")
    else:
        figure.update_xaxes(title="Layer", **theme.whole_ticks(frame["layer"]))
    figure.add_traces(models).update_yaxes(unit.axis()).update_layout(showlegend=True)
    return _lines_first(figure)


def _over_seeds(label: str, given: Any, column: str) -> pd.DataFrame:
    if "seed" in getattr(given, "columns", ()):
        given = [rows for _, rows in given.groupby("seed", dropna=False)] or given
    source, others = f"{_GAP} or {_GEOMETRY}", {"model_accuracy"} - {column}
    seeds = given if isinstance(given, list | tuple) and given else [given]
    frames = [_read(frame, source, [column], list(others)) for frame in seeds]
    if any(frame["head"].notna().any() for frame in frames):
        raise KappaLensError(f"{label!r} has a row a head. Select one head and drop 'head'.")
    if len(frames) == 1:
        return frames[0]
    if len({tuple(frame["layer"]) for frame in frames}) > 1:
        raise KappaLensError(f"The frames of {label!r} have other layers; give each its own label.")
    sites = pd.concat(frames).groupby(["layer", "hook_point"], sort=False)
    low, high = theme.ends(column)
    summary = sites[[column, *others]].mean()
    return summary.assign(**{low: sites[column].min(), high: sites[column].max()}).reset_index()


def _read(
    layers: pd.DataFrame, source: str, columns: list[str], optional: Sequence[str] = ()
) -> pd.DataFrame:
    ends = theme.ends(*columns, *optional)
    layers = checked(layers, source, ["layer", *columns], optional=["head", *optional, *ends])
    layers = layers.reindex(columns=layers.columns.union(["hook_point"], sort=False))
    layers["hook_point"] = layers["hook_point"].astype(object).fillna(_HOOK_POINTS[0])
    layers = layers.dropna(subset="layer").sort_values("layer", kind="stable")
    if layers.empty:
        raise KappaLensError(f"Column 'layer' is empty. Pass the frame from {source}.")
    require_unique(layers, ["layer", "hook_point", "head"], "To compare studies, use overlay().")
    return layers


def _draw(layers: pd.DataFrame, plots: dict[Unit, list[_Series]]) -> go.Figure:
    """A line plot for each unit, then a heat map for each series that has values by head."""
    whole, heads = layers[layers["head"].isna()], layers[layers["head"].notna()]
    lines = plots if len(whole) else {}
    maps = [
        (unit, series)
        for unit, group in plots.items()
        for series in group
        if len(heads) and (series is group[0] or heads[series.column].notna().any())
    ]
    count = len(lines) + len(maps)
    titles = [""] * len(lines) + [f"{series.name}, by head" for _, series in maps]
    figure = theme.panels([300 if count == 1 else 220] * count, titles, gap=85 if maps else 65)

    hook_points = whole.groupby("hook_point", sort=False)
    order = list(dict.fromkeys([*_HOOK_POINTS, *whole["hook_point"]]))
    for row, (unit, group) in enumerate(lines.items(), 1):
        for hook_point, rows in hook_points:
            for index, series in enumerate(group):
                if index and rows[series.column].isna().all():
                    continue
                style = 0
                if len(hook_points) > 1:
                    # Colour now tells hook points apart, so dashes and markers tell the series.
                    colour = theme.OTHERS[order.index(hook_point) % len(theme.OTHERS)]
                    name = f"{series.name}, {literal(hook_point)}"
                    series, style = _Series(series.column, name, colour), index
                figure.add_traces(_line(rows, series, unit, style), rows=row, cols=1)
        figure.update_yaxes(unit.axis(), row=row)
    for row, (unit, series) in enumerate(maps, len(lines) + 1):
        bar = theme.colour_bar(unit) | theme.beside(figure, row)
        figure.add_trace(_head_map(heads, series, unit).update(colorbar=bar), row=row, col=1)
        ticks = theme.whole_ticks(heads["head"])
        figure.update_yaxes(title="Head", autorange="reversed", showgrid=False, row=row, **ticks)
    figure.update_xaxes(title="Layer", **theme.whole_ticks(layers["layer"]))
    return _one_legend_entry_each(figure.update_layout(showlegend=bool(lines)))


def _line(rows: pd.DataFrame, series: _Series, unit: Unit, style: int) -> list[go.Scatter]:
    """With its band, where the rows have one."""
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
    return [line, *theme.error_band(line, *(rows[end] for end in theme.ends(series.column)))]


def _head_map(heads: pd.DataFrame, series: _Series, unit: Unit) -> go.Heatmap:
    grid = heads.groupby(["head", "layer"])[series.column].mean().unstack()
    grid = with_gaps(grid, index=True, columns=True)
    return go.Heatmap(
        x=grid.columns.tolist(),
        y=grid.index.tolist(),
        z=grid.to_numpy().tolist(),
        name=series.name,
        colorscale=theme.SEQUENTIAL,
        hovertemplate=f"Layer %{{x}}, head %{{y}}: {unit.value('z')}<extra></extra>",
    )


def _band(edges: pd.DataFrame, name: str, colour: str, unit: Unit) -> go.Scatter:
    layer, low, high = (edges[column].tolist() for column in edges)
    return go.Scatter(
        x=layer + layer[::-1],
        y=low + high[::-1],
        name=name,
        mode="lines",
        fill="toself",
        fillcolor=colour,
        opacity=0.35,
        # The outline keeps a band visible when it is thinner than a pixel.
        line={"color": colour, "width": 1.5},
        zorder=-1,
        hoveron="points",
        hovertemplate=f"{name}<br>Layer %{{x}}: {unit.value('y')}<extra></extra>",
    )


def _one_legend_entry_each(figure: go.Figure) -> go.Figure:
    seen: set[str] = set()
    for trace in figure.select_traces(lambda trace: trace.type == "scatter" and trace.name):
        trace.update(legendgroup=trace.name, showlegend=trace.name not in seen)
        seen.add(trace.name)
    return figure


def _lines_first(figure: go.Figure) -> go.Figure:
    """So that each line has the same place in `figure.data`, with or without bands."""
    figure.data = sorted(figure.data, key=lambda trace: trace.name is None)
    return figure
