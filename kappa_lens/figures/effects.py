"""Draw what an edit did to each prompt's coordinates, and to accuracy."""

import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.figures.frames import (
    FrameOrStudy,
    checked_copy,
    format_number,
    frame_of,
    stage_titles,
)

_COLOURS = {"base": theme.MODEL, "knowledge_probe": theme.KNOWLEDGE, "kappa": theme.KAPPA}
_OUTCOMES = (
    (1, "Model right", theme.KAPPA, "circle"),
    (0, "Model wrong", theme.WRONG, "x"),
    (-1, "Not scored", theme.NEUTRAL, "circle-open"),
)


def coordinates(frame: FrameOrStudy) -> go.Figure:
    """Plot both probes' logits for each prompt's right option, before and after the edit."""
    numbers = ["knowledge", "prediction", "correct"]
    frame = frame_of(frame, "coordinates")
    frame = checked_copy(frame, "a study's .coordinates", numbers, ["id", "rotation", "stage"])
    titles = stage_titles(frame)
    if "after" not in titles:
        titles = {"before": "The unedited model"}
    # Each stage has its own y range: a strong edit multiplies the prediction logits by α.
    figure = theme.subplots([300], list(titles.values()), cols=len(titles))
    for col, stage in enumerate(titles, 1):
        for value, name, colour, symbol in _OUTCOMES:
            rows = frame[(frame["stage"] == stage) & (frame["correct"].fillna(-1) == value)]
            if rows.empty:
                continue
            prompts = zip(rows["id"], rows["rotation"], strict=True)
            points = go.Scatter(
                x=rows["knowledge"].tolist(),
                y=rows["prediction"].tolist(),
                hovertext=[theme.hover_text(f"Question {id_}, rotation {r}") for id_, r in prompts],
                name=name,
                legendgroup=name,
                showlegend=all(trace.name != name for trace in figure.data),
                mode="markers",
                marker={"color": colour, "symbol": symbol, "size": 6, "opacity": 0.6},
                hovertemplate="%{hovertext}<br>Knowledge %{x:.2f}, prediction %{y:.2f}"
                f"<br>{name}<extra></extra>",
            )
            figure.add_trace(points, row=1, col=col)
    figure.update_xaxes(title="Knowledge (logits)", **theme.ZERO_LINE)
    figure.update_yaxes(title="Prediction (logits)", **theme.ZERO_LINE)
    return figure.update_layout(showlegend=True)


def methods(frame: FrameOrStudy) -> go.Figure:
    """Plot each method's gain in accuracy over the unedited model, with its 95% interval."""
    numbers = ["gain", "gain_low", "gain_high", "accuracy"]
    frame = frame_of(frame, "methods")
    frame = checked_copy(frame, "a study's .methods", numbers, ["name"])
    figure = theme.subplots([26 * len(frame)])
    for place, row in enumerate(frame.to_dict("records")):
        name = str(row["name"])
        gain = 100 * row["gain"]
        low, high = 100 * row["gain_low"], 100 * row["gain_high"]
        interval = f"{format_number(low, '+.1f')} to {format_number(high, '+.1f')}"
        hover = [
            theme.hover_text(name),
            f"Accuracy {format_number(row['accuracy'], '.1%')}",
            f"Gain {format_number(gain, '+.1f')} points ({interval})",
        ]
        colour = _COLOURS.get(name.partition("-")[0], theme.NEUTRAL)
        figure.add_scatter(
            x=[gain],
            y=[place],
            name=theme.escape(name),
            mode="markers",
            marker={"color": colour, "size": 9},
            error_x={"array": [high - gain], "arrayminus": [gain - low], "color": colour},
            hovertemplate="<br>".join(hover) + "<extra></extra>",
        )
    figure.update_xaxes(title="Gain (percentage points)", zeroline=True, zerolinecolor=theme.MODEL)
    figure.update_yaxes(
        tickvals=list(range(len(frame))),
        ticktext=[theme.escape(name, 22) for name in frame["name"]],
        range=[len(frame) - 0.5, -0.5],
    )
    return figure.update_layout(showlegend=False, margin_t=10)
