"""Draw one prompt's tokens as the probes read them, and the tokens that come next."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.figures.frames import checked_copy, require_unique, stage_titles
from kappa_lens.utils.errors import KappaLensError, require_choice

_LINE_LENGTH = 84


def tokens(
    frame: pd.DataFrame, *, layer: int | None = None, reader: str = "knowledge"
) -> go.Figure:
    """Show the prompt, with each token coloured by what `reader` reads there.

    By default `layer` is the reader's best. A probe of the last token gives the colour of the
    option that it favours, as deep as it is sure. The option probe gives blue for a score above
    the options' mean, and orange below. Tokens that the probe was not fitted on are paler.
    """
    numbers = ["layer", "position", "strength"]
    labels = ["token", "reader", "option"]
    frame = checked_copy(frame, "kl.trace_tokens()", numbers, labels, ["is_read", "is_best_layer"])
    require_choice("reader", reader, frame["reader"].unique().tolist())
    frame = frame[frame["reader"] == reader]
    if layer is None:
        layer = frame.sort_values(["is_best_layer", "layer"], na_position="first")["layer"].iloc[-1]
    rows = frame[frame["layer"] == layer].sort_values("position")
    if rows.empty:
        known = ", ".join(f"{number:g}" for number in frame["layer"].unique())
        raise KappaLensError(f"There is no layer {layer}; use one of {known}.")
    require_unique(rows, ["position"], "Pass one prompt's rows.")
    rows = rows.join(_typeset(rows["token"]))
    full_opacity = np.where(rows["is_read"] == 0, 0.25, 0.6)
    rows["opacity"] = rows["strength"].abs().fillna(0) * full_opacity
    if reader == "option":
        rows["option"] = ["Right" if value > 0 else "Wrong" for value in rows["strength"]]
        colours = {"Right": theme.KNOWLEDGE, "Wrong": theme.PREDICTION}
    else:
        options = sorted(frame["option"].dropna().unique())
        colours = {name: theme.nth_colour(n) for n, name in enumerate(options)}
    figure = theme.subplots([22 * (int(rows["line"].max()) + 1)])
    for option, own in rows.groupby("option"):
        figure.add_bar(
            orientation="h",
            base=own["start"].tolist(),
            x=own["shown"].str.len().tolist(),
            y=own["line"].tolist(),
            name=theme.escape(option),
            marker={"color": colours[option], "opacity": own["opacity"].tolist()},
            customdata=own[["position", "strength"]].to_numpy().tolist(),
            hovertemplate="Token %{customdata[0]}: %{customdata[1]:.2f}",
            showlegend=False,
        )
        key = {"color": colours[option], "symbol": "square", "size": 11, "opacity": 0.6}
        # The legend's entry is a trace of its own, since the bars differ in opacity.
        figure.add_scatter(
            x=[None], y=[None], name=theme.escape(option), mode="markers", marker=key
        )
    figure.add_scatter(
        x=(rows["start"] + rows["shown"].str.len() / 2).tolist(),
        y=rows["line"].tolist(),
        text=rows["shown"].map(theme.escape).tolist(),
        mode="text",
        textfont={"family": "monospace", "size": 13},
        hoverinfo="skip",
        showlegend=False,
    )
    figure.update_xaxes(visible=False, range=[0, _LINE_LENGTH])
    figure.update_yaxes(visible=False, range=[rows["line"].max() + 0.5, -0.5])
    return figure.update_layout(
        barmode="overlay",
        bargap=0.1,
        margin={"l": 10, "r": 10, "b": 5},
        width=680,  # which holds one line of letters
        height=figure.layout.height - 75,
    )


def _typeset(texts: pd.Series) -> pd.DataFrame:
    """Lay tokens out, and return each one's `shown` text, `line` and `start` in letters."""
    placed = []
    line = start = 0
    for text in map(str, texts):
        shown = text.replace("\n", "↵")[:_LINE_LENGTH] or " "
        if start + len(shown) > _LINE_LENGTH:
            line, start = line + 1, 0
        placed.append((shown, line, start))
        start += len(shown)
        if "\n" in text:
            line, start = line + 1, 0
    return pd.DataFrame(placed, texts.index, ["shown", "line", "start"])


def reply(frame: pd.DataFrame) -> go.Figure:
    """Plot the likeliest next tokens, under the reply that the model then writes."""
    frame = checked_copy(frame, "kl.trace_reply()", ["probability"], ["stage", "token", "reply"])
    titles = stage_titles(frame)
    by_stage = frame.groupby("stage")
    replies = {stage: theme.escape(rows["reply"].iloc[0], 36) for stage, rows in by_stage}
    headings = [f"{title}: “{replies[stage]}”" for stage, title in titles.items()]
    figure = theme.subplots([26 * by_stage.size().max()], headings, cols=len(titles))
    for column, stage in enumerate(titles, 1):
        rows = by_stage.get_group(stage)
        bars = go.Bar(
            orientation="h",
            x=rows["probability"].tolist(),
            y=list(range(len(rows))),
            marker_color=theme.KAPPA if stage == "after" else theme.NEUTRAL,
            hovertemplate="%{x:.1%}<extra></extra>",
        )
        names = [theme.escape(repr(token), 16) for token in rows["token"]]
        figure.add_trace(bars, row=1, col=column)
        figure.update_yaxes(tickvals=bars.y, ticktext=names, autorange="reversed", col=column)
    return figure.update_xaxes(theme.share_unit("Probability").axis()).update_layout(
        showlegend=False
    )
