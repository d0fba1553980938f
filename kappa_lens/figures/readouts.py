"""Draw which components write the probes' logits, and what those say on one question."""

from itertools import product
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.figures.frames import (
    checked_copy,
    format_number,
    require_unique,
    stage_titles,
    with_gaps,
)
from kappa_lens.utils.errors import KappaLensError

_WRITERS = {"attention": "Attention", "mlp": "MLP", "edit": "Edit"}
_READERS = {
    "knowledge": "Knowledge probe",
    "option": "Option probe",
    "prediction": "Prediction probe",
    "lens": "Logit lens",
}


class _HeatMap(NamedTuple):
    """One plot of the attribution figure, with the columns that place a row on x and y."""

    title: str
    rows: pd.DataFrame
    x: str
    y: str

    @property
    def height(self) -> int:
        cell_height = 16 if self.y == "head" else 30
        height = self.rows[self.y].nunique() * cell_height + 10
        return max(height, 100) if self.x == "layer" else height


def attribution(frame: pd.DataFrame) -> go.Figure:
    """Plot what each component adds to an option's knowledge logit less its prediction logit."""
    numbers = ["layer", "knowledge", "prediction", "gap"]
    frame = checked_copy(frame, "kl.attribute_gap()", numbers, ["component"], ["head"])
    require_unique(frame, ["layer", "component", "head"], "Average over prompts first.")
    frame["name"] = [_WRITERS.get(c, theme.escape(c).capitalize()) for c in frame["component"]]
    frame["hover"] = [_describe(row) for row in frame.to_dict("records")]
    in_a_layer = frame["layer"].notna()
    is_head = frame["head"].notna()
    maps = [
        _HeatMap("By layer", frame[in_a_layer & ~is_head], x="layer", y="name"),
        _HeatMap("Attention, split by head", frame[in_a_layer & is_head], x="layer", y="head"),
        _HeatMap("Outside the layers", frame[~in_a_layer].assign(strip=""), x="name", y="strip"),
    ]
    maps = [part for part in maps if len(part.rows)]
    figure = theme.subplots([part.height for part in maps], [part.title for part in maps])
    for row, part in enumerate(maps, 1):
        _add_heat_map(figure, row, part)
    figure.update_xaxes(showgrid=False)
    figure.update_yaxes(autorange="reversed", showgrid=False, ticks="")
    # A large bias or a strong edit would wash out the model's own components.
    components = frame[in_a_layer & ~is_head & (frame["component"] != "edit")]
    return figure.update_layout(coloraxis=_colour_axis(components["gap"], figure, 1))


def _add_heat_map(figure: go.Figure, row: int, part: _HeatMap) -> None:
    title, rows, x, y = part
    gaps = _grid(rows, x, y, "gap")
    hover = _grid(rows, x, y, "hover")
    heat_map = go.Heatmap(
        x=gaps.columns.tolist(),
        y=gaps.index.tolist(),
        z=gaps.to_numpy().tolist(),
        hovertext=hover.astype(object).fillna("").to_numpy().tolist(),
        name=title,
        coloraxis="coloraxis2" if y == "head" else "coloraxis",
        texttemplate="%{z:+.2f}" if x == "name" else None,
        hovertemplate="%{hovertext}<extra></extra>",
    )
    figure.add_trace(heat_map, row=row, col=1)
    if x == "layer":
        figure.update_xaxes(title="Layer", row=row, **theme.integer_ticks(rows[x]))
    if y == "head":
        figure.update_yaxes(title="Head", row=row, **theme.integer_ticks(rows[y]))
        figure.update_layout(coloraxis2=_colour_axis(rows["gap"], figure, row))


def _grid(rows: pd.DataFrame, x: str, y: str, column: str) -> pd.DataFrame:
    grid = rows.pivot(index=y, columns=x, values=column)
    if y == "name":  # in the frame's order, which `pivot` has sorted away
        grid = grid.loc[rows[y].unique()]
    return with_gaps(grid, index=y == "head", columns=x == "layer")


def _colour_axis(gaps: pd.Series, figure: go.Figure, row: int) -> dict[str, Any]:
    bar = theme.colour_bar(theme.Unit("Gap (logits)", "")) | theme.beside_row(figure, row)
    limit = theme.symmetric_limit(gaps)
    return {"colorscale": theme.DIVERGING, "cmin": -limit, "cmax": limit, "colorbar": bar}


def trace(frame: pd.DataFrame) -> go.Figure:
    """Plot one question's option probabilities by layer and reader, before and after the edit."""
    numbers = ["layer", "probability", "is_answer"]
    labels = ["stage", "reader", "option", "text"]
    frame = checked_copy(frame, "kl.trace_question()", numbers, labels, ["is_edited"])
    require_unique(frame, ["stage", "reader", "layer", "option"], "Pass one question's rows.")
    titles = stage_titles(frame)
    readers = [reader for reader in _READERS if reader in set(frame["reader"].dropna())]
    if not readers:
        raise KappaLensError("Column 'reader' must hold 'knowledge', 'prediction' or 'lens'.")
    figure = theme.subplots(
        [160] * len(readers),
        list(titles.values()),
        gap=25,
        cols=len(titles),
        shared_xaxes=True,
        shared_yaxes=True,
    )
    for index, (option, rows) in enumerate(frame.groupby("option", sort=False)):
        right = bool((rows["is_answer"] == 1).any())
        texts = rows["text"].dropna()
        label = f"{option}: {texts.iloc[0]}" if len(texts) else str(option)
        name = theme.escape(label, 36) + (" (right)" if right else "")
        colour = theme.nth_colour(index)
        rows = rows[rows["reader"].isin(readers)].sort_values("layer")
        for count, ((stage, reader), curve) in enumerate(rows.groupby(["stage", "reader"])):
            line = go.Scatter(
                x=curve["layer"].tolist(),
                y=curve["probability"].tolist(),
                name=name,
                legendgroup=str(index),
                showlegend=count == 0,
                mode="lines+markers",
                line={"color": colour, "width": 3.5 if right else 1.5},
                marker={"size": 6 if right else 3},
                hovertemplate=f"{theme.hover_text(label)}<br>{_READERS[reader]}, "
                "layer %{x}: %{y:.1%}<extra></extra>",
            )
            figure.add_trace(line, row=readers.index(reader) + 1, col=list(titles).index(stage) + 1)
    figure.update_yaxes(theme.share_unit("").axis() | {"title": None})
    for row, reader in enumerate(readers, 1):
        figure.update_yaxes(title=f"{_READERS[reader]}<br>probability (%)", row=row, col=1)
    figure.update_xaxes(**theme.integer_ticks(frame["layer"].dropna()))
    edited_layers = frame.loc[frame["is_edited"] == 1, "layer"].unique()
    for row, layer in product(range(1, len(readers) + 1), edited_layers):
        figure.add_vrect(
            layer - 0.5,
            layer + 0.5,
            row=row,
            col=len(titles),
            fillcolor=theme.KAPPA,
            opacity=0.18,
            line_width=0,
            layer="below",
            name="Edited layer",
            showlegend=not figure.layout.shapes,
        )
    if "question" in frame:
        theme.add_title(figure, frame["question"].iloc[0])
    return figure.update_xaxes(title="Layer", row=len(readers)).update_layout(showlegend=True)


def _describe(row: dict[str, Any]) -> str:
    """Write the hover text for one component."""
    name = row["name"]
    if pd.notna(row["head"]):
        name += f" {row['head']:g}"
    if pd.notna(row["layer"]):
        name += f", layer {row['layer']:g}"
    gap = format_number(row["gap"], "+.3f")
    knowledge = format_number(row["knowledge"], "+.3f")
    prediction = format_number(row["prediction"], "+.3f")
    return f"{name}<br>Gap {gap} logits<br>Knowledge {knowledge}, prediction {prediction}"
