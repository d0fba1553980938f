"""The causal sweeps: ablation, patching between rotations, and interchange."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import _theme as theme
from kappa_lens.figures._frames import checked, require_unique, shown, with_gaps
from kappa_lens.utils.errors import require_choice

_MARGINS = {
    "knowledge": "Knowledge probe's margin",
    "model": "Model's margin",
    "gap": "Gap: knowledge − model",
    "edit": "The edit's effect on the model's margin",
}
_COMPONENTS = {"attention": "Attention", "mlp": "MLP"}
_READERS = {"knowledge": "Knowledge probe", "model": "Model"}
_ROLES = {
    "question": "Question",
    "labels": "Labels",
    "options": "Options, by slot",
    "options_by_text": "Options, by text",
    "ending": "Ending",
    "last": "Last token",
}
_SUBSPACES = {"knowledge": theme.KNOWLEDGE, "prediction": theme.PREDICTION, "jacobian": theme.KAPPA}
_CHANGE = theme.Unit("Change (logits)", "")
_SHIFT = "Shift to the donor's<br>answer (logits)"


def ablation(frame: pd.DataFrame, *, column: str | None = None) -> go.Figure:
    """What ablating each component does to each margin, or only to `column`.

    Heads are a heat map, with a dot where the interval excludes zero. Whole layers are lines.
    """
    if column is not None:
        require_choice("column", column, _MARGINS)
    usual = [name for name in _MARGINS if name != "edit" or name in getattr(frame, "columns", ())]
    columns = [column] if column else usual
    optional = ["head", *theme.ends(*columns)]
    frame = checked(frame, "kl.ablate()", ["layer", *columns], ["component"], optional)
    require_unique(frame, ["layer", "component", "head"], "Draw one kind of ablation at a time.")
    heads, whole = frame[frame["head"].notna()], frame[frame["head"].isna()]
    panels = [(name, rows) for name in columns for rows in (whole, heads) if len(rows)]
    head_height = max(16 * (int(heads["head"].max()) + 1), 140) if len(heads) else 0
    heights = [head_height if rows is heads else 170 for _, rows in panels]
    figure = theme.panels(heights, [_MARGINS[name] for name, _ in panels], gap=65)
    for row, (name, rows) in enumerate(panels, 1):
        if rows is heads:
            _add_heads(figure, row, rows, name)
            continue
        for index, (component, points) in enumerate(rows.groupby("component")):
            label = _COMPONENTS.get(component, theme.literal(component))
            line = _line(points, name, label, theme.OTHERS[index % len(theme.OTHERS)])
            figure.add_trace(line.update(showlegend=row == 1), row=row, col=1)
        figure.update_yaxes(title=_CHANGE.title, row=row, **theme.ZERO_LINE)
    return _by_layer(figure, frame, len(panels))


def patching(frame: pd.DataFrame) -> go.Figure:
    """How far the probe and the model follow each role's tokens to the other rotation's answer."""
    optional = [*theme.ends(*_READERS), *(f"{reader}_whole" for reader in _READERS)]
    frame = checked(frame, "kl.patch_rotations()", ["layer", *_READERS], ["role"], optional)
    require_unique(frame, ["layer", "role"], "Draw one sweep at a time.")
    figure = theme.panels([220] * len(_READERS), list(_READERS.values()), gap=65)
    order = list(dict.fromkeys([*_ROLES, *frame["role"]]))
    for row, reader in enumerate(_READERS, 1):
        for role, points in frame.groupby("role", sort=False):
            colour = theme.OTHERS[(order.index(role) - 1) % len(theme.OTHERS)]
            line = _line(points, reader, _ROLES.get(role, theme.literal(role)), colour)
            figure.add_trace(line.update(showlegend=row == 1), row=row, col=1)
        _add_whole(figure, row, frame, f"{reader}_whole")
    figure.update_yaxes(title=_SHIFT, **theme.ZERO_LINE)
    return _by_layer(figure, frame, len(_READERS))


def interchange(frame: pd.DataFrame) -> go.Figure:
    """How far the model follows a swap in each subspace, and a random one of the same norm."""
    optional = ["random", "model_whole", *theme.ends("model", "random")]
    frame = checked(frame, "kl.interchange()", ["layer", "model"], ["subspace"], optional)
    require_unique(frame, ["layer", "subspace"], "Draw one sweep at a time.")
    figure = theme.panels([300])
    for subspace, points in frame.groupby("subspace", sort=False):
        name, colour = (
            theme.literal(str(subspace).capitalize()),
            _SUBSPACES.get(subspace, theme.NEUTRAL),
        )
        figure.add_trace(_line(points, "model", name, colour))
        control = _line(points, "random", f"{name}: random control", colour)
        figure.add_trace(control.update(line={"dash": "dot", "width": 1}, marker_size=3))
    _add_whole(figure, 1, frame, "model_whole")
    figure.update_yaxes(title=_SHIFT, **theme.ZERO_LINE)
    return _by_layer(figure, frame, 1)


def _estimate(row: dict[str, Any], column: str) -> str:
    value, low, high = (shown(row[name], "+.3f") for name in (column, *theme.ends(column)))
    return f"{value} logits ({low} to {high})"


def _line(rows: pd.DataFrame, column: str, name: str, colour: str) -> go.Scatter:
    rows = rows.sort_values("layer")
    above, below = rows[f"{column}_high"] - rows[column], rows[column] - rows[f"{column}_low"]
    return go.Scatter(
        x=rows["layer"].tolist(),
        y=rows[column].tolist(),
        error_y={"array": above.tolist(), "arrayminus": below.tolist(), "width": 0, "thickness": 1},
        hovertext=[_estimate(row, column) for row in rows.to_dict("records")],
        name=name,
        legendgroup=name,
        mode="lines+markers",
        line={"color": colour},
        marker={"size": 5},
        hovertemplate=f"{name}, layer %{{x}}<br>%{{hovertext}}<extra></extra>",
    )


def _add_heads(figure: go.Figure, row: int, heads: pd.DataFrame, column: str) -> None:
    heads = heads.assign(hover=[_estimate(head, column) for head in heads.to_dict("records")])
    values, hover = (
        with_gaps(heads.pivot(index="head", columns="layer", values=name), index=True, columns=True)
        for name in (column, "hover")
    )
    heat_map = go.Heatmap(
        x=values.columns.tolist(),
        y=values.index.tolist(),
        z=values.to_numpy().tolist(),
        hovertext=hover.astype(object).fillna("").to_numpy().tolist(),
        name=_MARGINS[column],
        colorscale=theme.DIVERGING,
        zmin=-(reach := theme.reach(heads[column])),
        zmax=reach,
        colorbar=theme.colour_bar(_CHANGE) | theme.beside(figure, row),
        hovertemplate="Layer %{x}, head %{y}<br>%{hovertext}<extra></extra>",
    )
    excludes_zero = (heads[f"{column}_low"] > 0) | (heads[f"{column}_high"] < 0)
    clear = heads[excludes_zero & (heads[column].abs() > theme.ROUNDING)]
    dots = go.Scatter(
        x=clear["layer"].tolist(),
        y=clear["head"].tolist(),
        name="The 95% interval excludes zero",
        legendgroup="clear",
        showlegend=all(trace.legendgroup != "clear" for trace in figure.data),
        mode="markers",
        marker={"color": theme.MODEL, "size": 3},
        hoverinfo="skip",
    )
    figure.add_traces([heat_map, dots], rows=row, cols=1)
    top_down = [values.index.max() + 0.5, values.index.min() - 0.5]
    ticks = theme.whole_ticks(heads["head"])
    figure.update_yaxes(title="Head", range=top_down, showgrid=False, row=row, **ticks)
    figure.update_xaxes(showgrid=False, row=row)


def _add_whole(figure: go.Figure, row: int, frame: pd.DataFrame, column: str) -> None:
    if frame[column].notna().any():
        name = "Rotating the whole prompt"
        line = theme.flat_line(frame["layer"], frame[column].mean(), name, theme.MODEL, "dash")
        line.update(hovertemplate=name + ": %{y:+.3f} logits<extra></extra>", showlegend=row == 1)
        figure.add_trace(line.update(legendgroup=name), row=row, col=1)


def _by_layer(figure: go.Figure, frame: pd.DataFrame, last_row: int) -> go.Figure:
    span = [frame["layer"].min() - 0.5, frame["layer"].max() + 0.5]
    figure.update_xaxes(range=span, **theme.whole_ticks(frame["layer"]))
    return figure.update_xaxes(title="Layer", row=last_row).update_layout(showlegend=True)
