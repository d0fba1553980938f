"""What declining the most doubtful prompts does to accuracy."""

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import _theme as theme
from kappa_lens.figures._frames import checked
from kappa_lens.maths.detection import COVERAGES, accuracy_by_coverage

_SIGNALS = {
    "doubt": ("By the probe's doubt", theme.KNOWLEDGE, "solid"),
    "uncertainty": ("By the model's uncertainty", theme.MODEL, "dash"),
}


def doubt(frame: pd.DataFrame) -> go.Figure:
    """The model's accuracy on the prompts that each signal trusts most."""
    frame = checked(frame, "measure_doubt or a study's .doubt", [*_SIGNALS, "correct"])
    figure = theme.panels([280])
    for signal, (name, colour, dash) in _SIGNALS.items():
        if len(known := frame.dropna(subset=[signal, "correct"])):
            figure.add_scatter(
                x=COVERAGES.tolist(),
                y=accuracy_by_coverage(known[signal], 1 - known["correct"]).tolist(),
                name=name,
                mode="lines",
                line={"color": colour, "dash": dash},
                hovertemplate=name + "<br>Answering %{x:.0%}: %{y:.1%} right<extra></extra>",
            )
    figure.update_xaxes(**theme.share("Prompts answered").axis())
    return figure.update_yaxes(**theme.share("Accuracy on those").axis())
