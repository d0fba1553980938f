"""The probes' logits up close: who writes them, and what they say on one question."""

from itertools import product
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import _theme as theme
from kappa_lens.figures._frames import checked, require_unique, shown, stages, with_gaps
from kappa_lens.utils.errors import KappaLensError

_WRITERS = {"attention": "Attention", "mlp": "MLP", "edit": "Edit"}
_READERS = {
    "knowledge": "Knowledge probe",
    "option": "Option probe",
    "prediction": "Prediction probe",
    "lens": "Logit lens",
}


def attribution(frame: pd.DataFrame) -> go.Figure:
    """What each component adds to an option's knowledge logit less its prediction logit."""
    numbers = ["layer", "knowledge", "prediction", "gap"]
    frame = checked(frame, "kl.attribute_gap()", numbers, ["component"], ["head"])
    require_unique(frame, ["layer", "component", "head"], "Average over prompts first.")
    frame["name"] = [_WRITERS.get(c, theme.literal(c).capitalize()) for c in frame["component"]]
    frame["hover"] = [_describe(row) for row in frame.to_dict("records")]
    layered, is_head = frame["layer"].notna(), frame["head"].notna()
    # Title, rows, and the columns that place a row on x and y.
    parts = [
        ("By layer", frame[layered & ~is_head], "layer", "name"),
        ("Attention, split by head", frame[layered & is_head], "layer", "head"),
        ("Outside the layers", frame[~layered].assign(strip=""), "name", "strip"),
    ]
    parts = [part for part in parts if len(part[1])]
    heights = [
        max(rows[y].nunique() * (16 if y == "head" else 30) + 10, 100 if x == "layer" else 0)
        for _, rows, x, y in parts
    ]
    figure = theme.panels(heights, [title for title, *_ in parts])
    for row, (title, rows, x, y) in enumerate(parts, 1):
        gaps, hover = (_grid(rows, x, y, column) for column in ("gap", "hover"))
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
            figure.update_xaxes(title="Layer", row=row, **theme.whole_ticks(rows[x]))
        if y == "head":
            figure.update_yaxes(title="Head", row=row, **theme.whole_ticks(rows[y]))
            figure.update_layout(coloraxis2=_colours(rows["gap"], theme.beside(figure, row)))
    # A large bias or a strong edit would wash out the model's own components.
    components = frame[layered & ~is_head & (frame["component"] != "edit")]
    figure.update_xaxes(showgrid=False).update_yaxes(autorange="reversed", showgrid=False, ticks="")
    return figure.update_layout(coloraxis=_colours(components["gap"], theme.beside(figure, 1)))


def _grid(rows: pd.DataFrame, x: str, y: str, column: str) -> pd.DataFrame:
    grid = rows.pivot(index=y, columns=x, values=column)
    grid = grid.loc[rows[y].unique()] if y == "name" else grid
    return with_gaps(grid, index=y == "head", columns=x == "layer")


def _colours(gaps: pd.Series, place: dict[str, Any]) -> dict[str, Any]:
    bar, reach = theme.colour_bar(theme.Unit("Gap (logits)", "")) | place, theme.reach(gaps)
    return {"colorscale": theme.DIVERGING, "cmin": -reach, "cmax": reach, "colorbar": bar}


def trace(frame: pd.DataFrame) -> go.Figure:
    """One question's option probabilities by layer, for each reader, before and after the edit."""
    numbers, labels = ["layer", "probability", "is_answer"], ["stage", "reader", "option", "text"]
    frame = checked(frame, "kl.trace_question()", numbers, labels, ["is_edited"])
    require_unique(frame, ["stage", "reader", "layer", "option"], "Pass one question's rows.")
    titles = stages(frame)
    readers = [reader for reader in _READERS if reader in set(frame["reader"].dropna())]
    if not readers:
        raise KappaLensError("Column 'reader' must hold 'knowledge', 'prediction' or 'lens'.")
    heights, grid = [160] * len(readers), {"shared_xaxes": True, "shared_yaxes": True}
    figure = theme.panels(heights, list(titles.values()), gap=25, cols=len(titles), **grid)
    for index, (option, rows) in enumerate(frame.groupby("option", sort=False)):
        right = bool((rows["is_answer"] == 1).any())
        label = ": ".join(map(str, [option, *rows["text"].dropna()[:1]]))
        name = theme.literal(label, 36) + (" (right)" if right else "")
        colour = theme.OTHERS[index % len(theme.OTHERS)]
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
                hovertemplate=f"{theme.wrapped(label)}<br>{_READERS[reader]}, "
                "layer %{x}: %{y:.1%}<extra></extra>",
            )
            figure.add_trace(line, row=readers.index(reader) + 1, col=list(titles).index(stage) + 1)
    figure.update_yaxes(theme.share("").axis() | {"title": None})
    for row, reader in enumerate(readers, 1):
        figure.update_yaxes(title=f"{_READERS[reader]}<br>probability (%)", row=row, col=1)
    figure.update_xaxes(**theme.whole_ticks(frame["layer"].dropna()))
    if len(edited := frame.loc[frame["is_edited"] == 1, "layer"]):
        shading = {"fillcolor": theme.KAPPA, "opacity": 0.18, "line_width": 0, "layer": "below"}
        for row, layer in product(range(1, len(readers) + 1), edited.unique()):
            key = {"name": "Edited layer", "showlegend": not figure.layout.shapes}
            figure.add_vrect(layer - 0.5, layer + 0.5, row=row, col=len(titles), **shading, **key)
    if "question" in frame:
        theme.add_title(figure, frame["question"].iloc[0])
    return figure.update_xaxes(title="Layer", row=len(readers)).update_layout(showlegend=True)


def _describe(row: dict) -> str:
    name = row["name"] + ("" if pd.isna(row["head"]) else f" {row['head']:g}")
    place = "" if pd.isna(row["layer"]) else f", layer {row['layer']:g}"
    gap, knowledge, prediction = (shown(row[k], "+.3f") for k in ("gap", "knowledge", "prediction"))
    return f"{name}{place}<br>Gap {gap} logits<br>Knowledge {knowledge}, prediction {prediction}"
