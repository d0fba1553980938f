"""Draw accuracy against the number of labels, and against the share of prompts answered."""

import math
from itertools import pairwise

import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.figures.frames import FrameOrStudy, checked_copy, frame_of
from kappa_lens.maths.detection import COVERAGES, accuracy_by_coverage

_PROBES = {
    "knowledge_probe": ("Knowledge probe", theme.KNOWLEDGE),
    "option_probe": ("Option probe", theme.OPTION),
    "mlp_probe": ("MLP probe", theme.CEILING),
}
_SIGNALS = {
    "doubt": ("By the probe's doubt", theme.KNOWLEDGE, "solid"),
    "uncertainty": ("By the model's uncertainty", theme.MODEL, "dash"),
}


def label_curve(frame: FrameOrStudy) -> go.Figure:
    """Plot each probe's accuracy by its number of training questions, for each kind of model."""
    ends = theme.interval_columns("accuracy")
    source = 'a study\'s results["label_curve"]'
    frame = frame_of(frame, "label_curve")
    frame = checked_copy(frame, source, ["questions", "accuracy"], ["probe", "model"], ends)
    unit = theme.share_unit("Accuracy")
    figure = theme.subplots([280])
    for (probe, model), rows in frame.groupby(["probe", "model"], sort=False):
        name, colour = _PROBES.get(probe, (theme.escape(probe), theme.NEUTRAL))
        is_trained = model == "trained"
        if not is_trained:
            name += f", {theme.escape(model)} model"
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
        figure.add_trace(line)
        figure.add_traces(theme.error_band(line, rows["accuracy_low"], rows["accuracy_high"]))
    counts = sorted(frame["questions"].dropna().unique())
    # A count too near the next one gets no tick, since their labels would overlap.
    ticks = [count for count, following in pairwise([*counts, math.inf]) if following > 1.4 * count]
    figure.update_xaxes(title="Labelled questions", type="log", tickvals=ticks)
    return figure.update_yaxes(unit.axis()).update_layout(showlegend=True)


def doubt(frame: FrameOrStudy) -> go.Figure:
    """Plot the model's accuracy on the prompts that each signal trusts most."""
    frame = frame_of(frame, "doubt")
    frame = checked_copy(frame, "measure_doubt or a study's .doubt", [*_SIGNALS, "correct"])
    figure = theme.subplots([280])
    for signal, (name, colour, dash) in _SIGNALS.items():
        known = frame.dropna(subset=[signal, "correct"])
        if len(known):
            figure.add_scatter(
                x=COVERAGES.tolist(),
                y=accuracy_by_coverage(known[signal], 1 - known["correct"]).tolist(),
                name=name,
                mode="lines",
                line={"color": colour, "dash": dash},
                hovertemplate=name + "<br>Answering %{x:.0%}: %{y:.1%} right<extra></extra>",
            )
    figure.update_xaxes(**theme.share_unit("Prompts answered").axis())
    return figure.update_yaxes(**theme.share_unit("Accuracy on those").axis())
