"""How many labelled questions a probe needs."""

import math
from itertools import pairwise

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import _theme as theme
from kappa_lens.figures._frames import checked

_PROBES = {
    "knowledge_probe": ("Knowledge probe", theme.KNOWLEDGE),
    "option_probe": ("Option probe", theme.OPTION),
    "mlp_probe": ("MLP probe", theme.CEILING),
}


def label_curve(frame: pd.DataFrame) -> go.Figure:
    """Each probe's accuracy by its number of training questions, on the model and untrained."""
    source, ends = 'a study\'s results["label_curve"]', theme.ends("accuracy")
    frame = checked(frame, source, ["questions", "accuracy"], ["probe", "model"], ends)
    figure, unit = theme.panels([280]), theme.share("Accuracy")
    for (probe, model), rows in frame.groupby(["probe", "model"], sort=False):
        name, colour = _PROBES.get(probe, (theme.literal(probe), theme.NEUTRAL))
        is_trained = model == "trained"
        name += "" if is_trained else f", {theme.literal(model)} model"
        line = go.Scatter(
            x=rows["questions"].tolist(),
            y=rows["accuracy"].tolist(),
            name=name,
            legendgroup=name,
            mode="lines+markers",
            line={"color": colour, "dash": "solid" if is_trained else "dash"},
            marker={"size": 5},
            hovertemplate=f"{name}<br>%{{x}} questions: {unit.value('y')}<extra></extra>",
        )
        figure.add_traces([line, *theme.error_band(line, *(rows[end] for end in ends))])
    counts = sorted(frame["questions"].dropna().unique())
    ticks = [count for count, following in pairwise([*counts, math.inf]) if following > 1.4 * count]
    figure.update_xaxes(title="Labelled questions", type="log", tickvals=ticks)
    return figure.update_yaxes(unit.axis()).update_layout(showlegend=True)
