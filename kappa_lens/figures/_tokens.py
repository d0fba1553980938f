"""One prompt's tokens as the probes read them, and the tokens that come next."""

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import _theme as theme
from kappa_lens.figures._frames import checked, require_unique, stages
from kappa_lens.utils.errors import KappaLensError, require_choice

_LETTERS_A_LINE = 84


def tokens(
    frame: pd.DataFrame, *, layer: int | None = None, reader: str = "knowledge"
) -> go.Figure:
    """The prompt, with each token coloured by what `reader` reads there, by default at its best.

    A probe of the last token gives the colour of the option that it favours, as deep as it is
    sure. The option probe gives blue for a score above the options' mean, and orange below.
    Tokens that the probe was not fitted on are paler.
    """
    numbers, labels = ["layer", "position", "strength"], ["token", "reader", "option"]
    frame = checked(frame, "kl.trace_tokens()", numbers, labels, ["is_read", "is_best_layer"])
    require_choice("reader", reader, frame["reader"].unique().tolist())
    frame = frame[frame["reader"] == reader]
    if layer is None:
        layer = frame.sort_values(["is_best_layer", "layer"], na_position="first")["layer"].iloc[-1]
    if (rows := frame[frame["layer"] == layer].sort_values("position")).empty:
        raise KappaLensError(f"There is no layer {layer}; use 0 to {frame['layer'].max():g}.")
    require_unique(rows, ["position"], "Pass one prompt's rows.")
    rows = rows.join(_typeset(rows["token"]))
    rows["depth"] = rows["strength"].abs().fillna(0) * rows["is_read"].map({0: 0.25}).fillna(0.6)
    if reader == "option":
        rows["option"] = ["Right" if value > 0 else "Wrong" for value in rows["strength"]]
        colours = {"Right": theme.KNOWLEDGE, "Wrong": theme.PREDICTION}
    else:
        options = sorted(frame["option"].dropna().unique())
        colours = {name: theme.OTHERS[n % len(theme.OTHERS)] for n, name in enumerate(options)}
    figure = theme.panels([22 * (int(rows["line"].max()) + 1)])
    for option, own in rows.groupby("option"):
        figure.add_bar(
            orientation="h",
            base=own["start"].tolist(),
            x=own["shown"].str.len().tolist(),
            y=own["line"].tolist(),
            name=theme.literal(option),
            marker={"color": colours[option], "opacity": own["depth"].tolist()},
            customdata=own[["position", "strength"]].to_numpy().tolist(),
            hovertemplate="Token %{customdata[0]}: %{customdata[1]:.2f}",
            showlegend=False,
        )
        key = {"color": colours[option], "symbol": "square", "size": 11, "opacity": 0.6}
        figure.add_scatter(x=[None], y=[None], name=theme.literal(option), marker=key)
    figure.add_scatter(
        x=(rows["start"] + rows["shown"].str.len() / 2).tolist(),
        y=rows["line"].tolist(),
        text=rows["shown"].map(theme.literal).tolist(),
        mode="text",
        textfont={"family": "monospace", "size": 13},
        hoverinfo="skip",
        showlegend=False,
    )
    figure.update_traces(mode="markers", selector=lambda trace: trace.x == (None,))
    figure.update_xaxes(visible=False, range=[0, _LETTERS_A_LINE])
    figure.update_yaxes(visible=False, range=[rows["line"].max() + 0.5, -0.5])
    margins = {"l": 10, "r": 10, "b": 5}
    size = {"width": 680, "height": figure.layout.height - 75}  # the width of so many letters
    return figure.update_layout(barmode="overlay", bargap=0.1, margin=margins, **size)


def _typeset(texts: pd.Series) -> pd.DataFrame:
    """Each token's `shown` text, its `line`, and its `start` in letters."""
    placed, line, start = [], 0, 0
    for text in map(str, texts):
        shown = text.replace("\n", "↵")[:_LETTERS_A_LINE] or " "
        if start + len(shown) > _LETTERS_A_LINE:
            line, start = line + 1, 0
        placed.append((shown, line, start))
        line, start = (line + 1, 0) if "\n" in text else (line, start + len(shown))
    return pd.DataFrame(placed, texts.index, ["shown", "line", "start"])


def reply(frame: pd.DataFrame) -> go.Figure:
    """The likeliest next tokens, under the reply that the model then writes."""
    frame = checked(frame, "kl.trace_reply()", ["probability"], ["stage", "token", "reply"])
    by_stage, titles = frame.groupby("stage"), stages(frame)
    replies = {stage: theme.literal(rows["reply"].iloc[0], 36) for stage, rows in by_stage}
    heads = [f"{title}: “{replies[stage]}”" for stage, title in titles.items()]
    figure = theme.panels([26 * by_stage.size().max()], heads, cols=len(titles))
    for column, stage in enumerate(titles, 1):
        rows = by_stage.get_group(stage)
        bars = go.Bar(
            orientation="h",
            x=rows["probability"].tolist(),
            y=list(range(len(rows))),
            marker_color=theme.KAPPA if stage == "after" else theme.NEUTRAL,
            hovertemplate="%{x:.1%}<extra></extra>",
        )
        names = [theme.literal(repr(token), 16) for token in rows["token"]]
        figure.add_trace(bars, row=1, col=column)
        figure.update_yaxes(tickvals=bars.y, ticktext=names, autorange="reversed", col=column)
    return figure.update_xaxes(theme.share("Probability").axis()).update_layout(showlegend=False)
