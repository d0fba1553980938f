"""Draw measures by layer, as lines for whole hook points and as heat maps for heads."""

import re

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.figures.by_layer.grid import (
    by_value,
    one_legend_entry_each,
)
from kappa_lens.figures.by_layer.lines import (
    ANGLE,
    CKA,
    GAP,
    GEOMETRY,
    HOOK_POINTS,
    UNITS,
    Series,
    line_with_band,
    lines_first,
    read_layers,
)
from kappa_lens.figures.frames import (
    FrameOrStudy,
    frame_of,
    with_gaps,
)
from kappa_lens.figures.theme import Unit, escape, share_unit

_READERS = {"knowledge": theme.KNOWLEDGE, "prediction": theme.PREDICTION, "jacobian": theme.KAPPA}
_COMPARISON = re.compile(
    "(?P<probe>knowledge|prediction|jacobian)_(?P<other>.+)_(?P<measure>angle|cka)", re.DOTALL
)
_BANDS = {
    "null": ("Random subspaces", theme.NEUTRAL),
    "ceiling": ("Split-half ceiling", theme.CEILING),
}


def accuracy(frame: FrameOrStudy, *, by: str | None = None) -> go.Figure:
    """Plot the probes' and the logit lens's accuracy by layer, against the model's and chance.

    A frame from `measure_gap(by=)` has a panel for each value. In a frame of your own, `by` names
    the column that divides it.
    """
    return by_value(_accuracy, frame_of(frame, "layers"), by)


def _accuracy(frame: pd.DataFrame) -> go.Figure:
    optional = ["option_accuracy", "lens_accuracy", "model_accuracy", "chance"]
    layers = read_layers(frame, GAP, ["knowledge_accuracy"], optional)
    series = [
        Series("knowledge_accuracy", "Knowledge probe", theme.KNOWLEDGE),
        Series("option_accuracy", "Option probe", theme.OPTION),
        Series("lens_accuracy", "Logit lens", theme.LENS),
    ]
    figure = _draw(layers, {share_unit("Accuracy"): series})
    whole = layers[layers["head"].isna()]
    x = layers["layer"]
    # A weak model, its lens and chance coincide. So chance is a wide stripe under all lines, and
    # the model is sparse dashes over them.
    if whole["model_accuracy"].notna().any():
        line = theme.flat_line(x, whole["model_accuracy"].mean(), "Model", theme.MODEL, "5px,7px")
        figure.add_trace(line, row=1, col=1)
        low, high = whole["model_accuracy_low"].mean(), whole["model_accuracy_high"].mean()
        for band in theme.error_band(line, low, high):
            figure.add_trace(band.update(opacity=0.07), row=1, col=1)
    if whole["chance"].notna().any():
        line = theme.flat_line(x, whole["chance"].mean(), "Chance", theme.CHANCE, "solid")
        figure.add_trace(line.update(line_width=8, zorder=-1), row=1, col=1)
    return lines_first(figure)


def gap(frame: FrameOrStudy, *, by: str | None = None) -> go.Figure:
    """Plot how often the model agrees with each layer's knowledge probe (AGR), and their KLD.

    A divided frame has panels, as in `accuracy`.
    """
    return by_value(_gap, frame_of(frame, "layers"), by)


def _gap(frame: pd.DataFrame) -> go.Figure:
    layers = read_layers(frame, GAP, ["agr", "kld"])
    name = "Model vs knowledge probe"
    plots = {UNITS[c]: [Series(c, name, theme.KNOWLEDGE)] for c in ("agr", "kld")}
    return lines_first(_draw(layers, plots))


def geometry(frame: FrameOrStudy) -> go.Figure:
    """Plot angles and CKA between the probes' subspaces, and of each against other directions."""
    frame = frame_of(frame, "layers")
    columns = [str(column) for column in getattr(frame, "columns", ())]
    comparisons = [match for match in map(_COMPARISON.fullmatch, columns) if match]
    optional = [match[0] for match in comparisons]
    for band in _BANDS:
        optional += theme.interval_columns(f"{band}_angle", f"{band}_cka")
    layers = read_layers(frame, GEOMETRY, ["mean_angle", "cka"], optional)

    series = {
        "angle": [Series("mean_angle", "Knowledge vs prediction", theme.MODEL)],
        "cka": [Series("cka", "Knowledge vs prediction", theme.MODEL)],
    }
    others = list(dict.fromkeys(match["other"] for match in comparisons))
    broken_dashes = theme.DASHES[1:]
    for match in comparisons:
        probe, other, measure = match.groups()
        other_name = "Jacobian" if other == "jacobian" else escape(other, 40)
        name = f"{probe.capitalize()} vs {other_name}"
        dash = broken_dashes[others.index(other) % len(broken_dashes)]
        series[measure].append(Series(match[0], name, _READERS[probe], dash))

    figure = _draw(layers, {ANGLE: series["angle"], CKA: series["cka"]})
    for _, rows in layers[layers["head"].isna()].groupby("hook_point"):
        _add_reference_bands(figure, 1, rows, "angle", ANGLE)
        _add_reference_bands(figure, 2, rows, "cka", CKA)
    return lines_first(one_legend_entry_each(figure))


def _draw(layers: pd.DataFrame, plots: dict[Unit, list[Series]]) -> go.Figure:
    """Draw a line plot for each unit, and then a heat map for each series with values by head."""
    whole = layers[layers["head"].isna()]
    heads = layers[layers["head"].notna()]
    line_plots = plots if len(whole) else {}
    maps = []
    if len(heads):
        for unit, group in plots.items():
            maps += [(unit, series) for series in _with_values(group, heads)]

    count = len(line_plots) + len(maps)
    heights = [300] if count == 1 else [220] * count
    titles = [""] * len(line_plots) + [f"{series.name}, by head" for _, series in maps]
    figure = theme.subplots(heights, titles, gap=85 if maps else 65)
    for row, (unit, group) in enumerate(line_plots.items(), 1):
        _add_lines(figure, row, whole, group, unit)
    for row, (unit, series) in enumerate(maps, len(line_plots) + 1):
        bar = theme.colour_bar(unit) | theme.beside_row(figure, row)
        figure.add_trace(_head_map(heads, series, unit).update(colorbar=bar), row=row, col=1)
        ticks = theme.integer_ticks(heads["head"])
        figure.update_yaxes(title="Head", autorange="reversed", showgrid=False, row=row, **ticks)
    figure.update_xaxes(title="Layer", **theme.integer_ticks(layers["layer"]))
    return one_legend_entry_each(figure.update_layout(showlegend=bool(line_plots)))


def _with_values(group: list[Series], rows: pd.DataFrame) -> list[Series]:
    """Return the first series, which is always drawn, and any others that the rows hold."""
    first, *others = group
    return [first] + [series for series in others if rows[series.column].notna().any()]


def _add_lines(
    figure: go.Figure, row: int, layers: pd.DataFrame, group: list[Series], unit: Unit
) -> None:
    """Fill one plot with a line for each series and hook point."""
    hook_points = layers.groupby("hook_point", sort=False)
    order = list(dict.fromkeys([*HOOK_POINTS, *layers["hook_point"]]))
    for hook_point, rows in hook_points:
        for series in _with_values(group, rows):
            style = 0
            if len(hook_points) > 1:
                # Colour now tells hook points apart, so dashes and markers tell the series.
                style = group.index(series)
                name = f"{series.name}, {escape(hook_point)}"
                series = Series(series.column, name, theme.nth_colour(order.index(hook_point)))
            figure.add_traces(line_with_band(rows, series, unit, style), rows=row, cols=1)
    figure.update_yaxes(unit.axis(), row=row)


def _head_map(heads: pd.DataFrame, series: Series, unit: Unit) -> go.Heatmap:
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


def _add_reference_bands(
    figure: go.Figure, row: int, layers: pd.DataFrame, measure: str, unit: Unit
) -> None:
    """Shade what random subspaces give, and what two halves of the data give."""
    for band, (name, colour) in _BANDS.items():
        low, high = theme.interval_columns(f"{band}_{measure}")
        known = layers.dropna(subset=[low, high])
        if known.empty:
            continue
        x = known["layer"].tolist()
        shading = go.Scatter(
            x=x + x[::-1],
            y=known[low].tolist() + known[high].tolist()[::-1],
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
        figure.add_trace(shading, row=row, col=1)
