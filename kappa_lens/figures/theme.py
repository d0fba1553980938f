"""Define the look that all figures share. It is set on each one, never in plotly's defaults."""

import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

# Okabe and Ito's colour-blind-safe colours, each with one meaning.
KNOWLEDGE = "#0072B2"
PREDICTION = "#E69F00"
LENS = "#CC79A7"
KAPPA = "#009E73"
WRONG = "#D55E00"
CEILING = "#56B4E9"
MODEL = "#222222"
NEUTRAL = "#8A8A8A"
CHANCE = "#D0D0D0"
OPTION = "#332288"
GRID = "#ECECEC"
# Paul Tol's muted colours, for things without a fixed one: studies, options, hook points.
PALETTE = ("#332288", "#44AA99", "#999933", "#882255", "#88CCEE", "#AA4499", "#117733", "#CC6677")
SEQUENTIAL = ((0, "#F6F4FC"), (1, "#7263CF"))
# Grey in the middle, so that zero differs from the white of a cell that was not measured.
DIVERGING = ((0, PREDICTION), (0.5, GRID), (1, KNOWLEDGE))
# What each colour becomes on a dark page. Those that are not listed show well on both.
DARK = {
    "white": "#16181D",
    MODEL: "#E6E8EB",
    GRID: "#2E323A",
    CHANCE: "#4A4F59",
    KNOWLEDGE: "#3D9FE0",
    OPTION: "#A99BFF",
    PALETTE[3]: "#D9669F",
    PALETTE[6]: "#4DB86E",
    SEQUENTIAL[0][1]: "#23213A",
}
DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
ROUNDING = 1e-5  # logits; nothing smaller is drawn as an effect
ZERO_LINE = {"zeroline": True, "zerolinecolor": NEUTRAL}

_AXIS_TITLE = {"standoff": 8, "font": {"size": 13}}
_AXIS = {"gridcolor": GRID, "zeroline": False, "automargin": True, "title": _AXIS_TITLE}
# Above the plot a legend can wrap, and does not narrow the plot on a small screen.
_TOP_LEFT = {"x": 0, "xref": "container", "y": 1, "yref": "container", "yanchor": "top"}
_TEMPLATE = {
    "layout": {
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": MODEL},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "colorway": PALETTE,
        "margin": {"l": 55, "r": 15, "t": 30, "b": 45},
        "xaxis": {**_AXIS, "showline": True, "linecolor": NEUTRAL, "ticks": "outside"},
        "yaxis": _AXIS,
        "legend": {"orientation": "h", "tracegroupgap": 0, "font": {"size": 12}, **_TOP_LEFT},
        "hoverlabel": {"bgcolor": "white", "font": {"color": MODEL}, "align": "left"},
    },
    "data": {"heatmap": [{"hoverongaps": False, "xgap": 1, "ygap": 1}]},
}


@dataclass(frozen=True)
class Unit:
    """A quantity's title and number formats. Only labels are scaled, never the traces' values.

    Attributes:
        hover: The d3 format in hover text.
        ticks: The d3 format on an axis.
        limit: The largest possible value, if the axis should run from zero to it.
    """

    title: str
    hover: str
    ticks: str = ""
    suffix: str = ""
    limit: float | None = None

    def axis(self) -> dict[str, Any]:
        """Return the settings for an axis in this unit."""
        span = [-0.03 * self.limit, 1.03 * self.limit] if self.limit else None
        return {"title": self.title, "tickformat": self.ticks, "range": span}

    def value(self, variable: str) -> str:
        """Return the piece of a hover template that shows `variable`, such as "y"."""
        return f"%{{{variable}:{self.hover}}}{self.suffix}"


def nth_colour(index: int) -> str:
    """Return a colour of the palette, which repeats once it runs out."""
    return PALETTE[index % len(PALETTE)]


def share_unit(title: str) -> Unit:
    """Return the unit for a share from 0 to 1, which is shown in percent."""
    return Unit(f"{title} (%)", ".1%", ticks=".0%", limit=1)


def subplots(
    heights: Sequence[int], titles: Sequence[str] = (), *, gap: int = 85, **grid: Any
) -> go.Figure:
    """Make an empty figure with one row of plots for each height, in pixels."""
    # The least height is what an axis or colour bar title needs.
    height = max(sum(heights) + gap * (len(heights) - 1), 170)
    figure = make_subplots(
        rows=len(heights),
        row_heights=list(heights),
        subplot_titles=list(titles),
        vertical_spacing=gap / height,
        **grid,
    )
    figure.layout.template = _TEMPLATE
    if titles and titles[0]:
        # plotly keeps no room for a plot's title, so a legend above would run into it.
        figure.update_layout(legend={"y": 0, "yanchor": "bottom"})
    figure.update_annotations(font_size=13, yshift=3)
    return figure.update_layout(height=height + 110)


def add_title(figure: go.Figure, text: object, width: int = 100) -> None:
    """Put a user's text above the figure, in up to three lines of `width` characters."""
    lines = textwrap.wrap(str(text), width, max_lines=3, placeholder=" …")
    title = {
        "text": "<br>".join(map(escape, lines)),
        "font": {"size": 14},
        "x": 0.01,
        "y": 1,
        "yanchor": "top",
        "pad": {"t": 20 if len(lines) > 1 else 6},
    }
    room = 19 * len(lines)
    figure.update_layout(title=title, margin_t=36 + room, height=figure.layout.height + room)


def integer_ticks(values: Sequence[float]) -> dict[str, Any]:
    """Return axis settings for layers or heads, where plotly might otherwise tick at halves."""
    return {"dtick": 1} if max(values, default=0) - min(values, default=0) <= 12 else {}


def colour_bar(unit: Unit) -> dict[str, Any]:
    title = {"text": unit.title, "side": "right", "font": {"size": 13}}
    return {"title": title, "tickformat": unit.ticks, "thickness": 12, "outlinewidth": 0}


def beside_row(figure: go.Figure, row: int) -> dict[str, Any]:
    """Return the settings that put a colour bar beside one row of plots."""
    bottom, top = figure.get_subplot(row, 1).yaxis.domain
    return {"y": (top + bottom) / 2, "len": top - bottom, "ypad": 0}


def symmetric_limit(values: pd.Series) -> float:
    """Return the end of a colour scale that is centred on zero."""
    largest = values.abs().max()
    return largest if largest > ROUNDING else 1


def flat_line(x: Sequence[float], y: float, name: str, colour: str, dash: str) -> go.Scatter:
    """Draw a reference accuracy as a trace, which unlike a shape has a legend entry and hover."""
    points = sorted(set(x))
    if len(points) == 1:
        points = [points[0] - 0.5, points[0] + 0.5]
    return go.Scatter(
        x=points,
        y=[y] * len(points),
        name=name,
        legendgroup=name,
        mode="lines",
        line={"color": colour, "dash": dash, "width": 1.5},
        hovertemplate=name + ": %{y:.1%}<extra></extra>",
    )


def interval_columns(*columns: str) -> list[str]:
    """Name the columns that hold these columns' intervals."""
    return [f"{column}_{end}" for column in columns for end in ("low", "high")]


def error_band(line: go.Scatter, low: Any, high: Any) -> list[go.Scatter]:
    """Draw shading around a line, which hides with it. Unknown ends give an empty list."""
    edges = pd.DataFrame({"x": line.x, "low": np.asarray(low), "high": np.asarray(high)}).dropna()
    if edges.empty:
        return []
    x = edges["x"].tolist()
    shading = go.Scatter(
        x=x + x[::-1],
        y=edges["low"].tolist() + edges["high"].tolist()[::-1],
        legendgroup=line.legendgroup,
        showlegend=False,
        mode="lines",
        fill="toself",
        fillcolor=line.line.color,
        opacity=0.15,
        line={"width": 0},
        hoverinfo="skip",
        zorder=-1,
    )
    return [shading]


def error_bars(rows: pd.DataFrame, column: str) -> dict[str, Any]:
    """Return the settings that draw a column's intervals as thin bars."""
    above = rows[f"{column}_high"] - rows[column]
    below = rows[column] - rows[f"{column}_low"]
    return {"array": above.tolist(), "arrayminus": below.tolist(), "width": 0, "thickness": 1}


def escape(value: object, width: int | None = None) -> str:
    """Keep plotly from reading a user's text as HTML, LaTeX or a template. Cut it to `width`."""
    text = " ".join(str(value).split())
    if width and len(text) > width:
        text = text[: width - 1] + "…"
    return html.escape(text, quote=False).replace("$", "&#36;").replace("{", "&#123;")


def hover_text(value: object) -> str:
    """Escape a user's text, and wrap it to fit a hover box."""
    return "<br>".join(map(escape, textwrap.wrap(str(value), 50, max_lines=8)))
