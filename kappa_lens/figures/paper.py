"""Resize any figure to a paper's column, and take one panel out of a figure."""

import html
import math
import re
import textwrap
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from kappa_lens.figures.theme import escape
from kappa_lens.utils.errors import KappaLensError

FOR_PAPER = "for paper"  # in `layout.meta`

# Pixels, at 96 an inch: the 3.25 and 6.75 inches of ICML, and type of 8.25 and 7.5 points.
_WIDTHS = {1: 312, 2: 648}
_FONT_SIZE = 11
_SMALL_FONT_SIZE = 10
_LINE_HEIGHT = 13
_LEGEND_LINE_HEIGHT = 19
_TICKS_HEIGHT = 20
_AXIS_TITLE_HEIGHT = 18
_COLOUR_BAR_WIDTH = 62
_LETTER_WIDTH = 0.56  # of the font's size, on average


@dataclass
class _Panel:
    """One plot, with its traces, shapes and axes as plotly's dicts."""

    traces: list[dict[str, Any]]
    shapes: list[dict[str, Any]]
    x: dict[str, Any]
    y: dict[str, Any]
    title: str

    @property
    def is_map(self) -> bool:
        return any(trace["type"] == "heatmap" for trace in self.traces)

    @property
    def label_width(self) -> float:
        """The width of the y axis's ticks and title."""
        names = self.y.get("ticktext") or self.categories("y")
        width = max((_text_width(name, _SMALL_FONT_SIZE) for name in names), default=28) + 10
        title = _title_of(self.y)
        if title:
            width += _LINE_HEIGHT * _count_lines(title) + 6
        return width

    def categories(self, axis: str) -> list[str]:
        """Return the traces' values on the axis "x" or "y" that are text."""
        return [name for trace in self.traces for name in _text_values(trace.get(axis, ()))]


def panel(figure: go.Figure, number: int) -> go.Figure:
    """Return one plot of a figure that has several, counted from 0 in reading order."""
    layout, rows = _split_into_panels(figure)
    panels = [(part, row) for row in rows for part in row]
    if not isinstance(number, int) or not -len(panels) <= number < len(panels):
        raise KappaLensError(f"There is no panel {number!r}; use 0 to {len(panels) - 1}.")
    part, row = panels[number]
    # Plots in a grid leave the titles of their axes to those at its edges.
    bottom_row = rows[-1]
    below = bottom_row[row.index(part) % len(bottom_row)]
    part.x.setdefault("title", below.x.get("title"))
    if not _title_of(part.y):
        part.y["title"] = row[0].y.get("title")
    for axis in (part.x, part.y):
        axis.pop("matches", None)
        axis.update(domain=[0, 1], showticklabels=True)
    alone = _assemble(layout | {"height": 410}, [part], 13)
    columns = _columns_of(figure)
    return for_paper(alone, columns=columns) if columns else alone


def for_paper(figure: go.Figure, *, columns: int = 1) -> go.Figure:
    """Copy a figure at 3.25 or 6.75 inches wide, with type of 7.5 to 8.25 points at that size.

    In two columns, a stack of two or three line plots becomes a row.
    """
    if columns not in _WIDTHS:
        raise KappaLensError(f"columns is {columns!r}; give 1 or 2.")
    layout, rows = _split_into_panels(figure)
    width = _WIDTHS[columns]
    panels = [part for row in rows for part in row]
    is_short_stack = len(panels) == len(rows) <= 3
    if columns == 2 and is_short_stack and not any(part.is_map for part in panels):
        rows = [panels]
        for part in panels:
            part.x["title"] = panels[-1].x.get("title")
    heading = _rewrapped(_title_of(layout), width, _FONT_SIZE)
    legend_lines = _legend_lines(panels, width) if layout.get("showlegend", True) else 0
    top = 4 + _LINE_HEIGHT * _count_lines(heading) + _LEGEND_LINE_HEIGHT * legend_lines
    height = _place(rows, width, top, plot_height=140 if columns == 1 else 160)
    for part in panels:
        _restyle(part)

    layout.update(width=width, height=height, meta=FOR_PAPER, font={"size": _SMALL_FONT_SIZE})
    # Each plot has its room, which plotly must not adjust.
    layout["margin"] = {"l": 0, "r": 0, "t": 0, "b": 0, "autoexpand": False}
    layout["legend"] = {
        "font": {"size": _SMALL_FONT_SIZE},
        "y": 1 - _LINE_HEIGHT * _count_lines(heading) / height,
        "yanchor": "top",
        "bgcolor": "rgba(0, 0, 0, 0)",
        "traceorder": "normal",
    }
    layout["title"] = {
        "text": heading,
        "font": {"size": _FONT_SIZE},
        "x": 0.01,
        "y": 1 - _FONT_SIZE / height,
        "yanchor": "auto",
        "pad": {"t": 0},
    }
    return _assemble(layout, panels, _FONT_SIZE)


def _columns_of(figure: go.Figure) -> int:
    """Return the `columns` that `for_paper` made this figure for, or 0 if it did not."""
    if figure.layout.meta != FOR_PAPER:
        return 0
    columns_by_width = {width: columns for columns, width in _WIDTHS.items()}
    return columns_by_width.get(figure.layout.width, 0)


def _split_into_panels(figure: go.Figure) -> tuple[dict[str, Any], list[list[_Panel]]]:
    """Take a figure apart, and return what is left of its layout, and its rows of panels."""
    if not isinstance(figure, go.Figure):
        raise KappaLensError("Expected a figure, such as kl.figures.accuracy(study.layers).")
    whole = figure.to_dict()
    layout = whole["layout"]
    shapes = layout.pop("shapes", [])
    notes = layout.pop("annotations", [])
    x_axes = sorted((key for key in layout if key.startswith("xaxis")), key=_axis_number)

    rows: dict[float, list[_Panel]] = {}  # by their top edge
    for key in x_axes or ["xaxis"]:
        suffix = key.removeprefix("xaxis")
        x = layout.pop(f"xaxis{suffix}", {})
        y = layout.pop(f"yaxis{suffix}", {})
        left, right = x.setdefault("domain", [0, 1])
        _, top = y.setdefault("domain", [0, 1])
        titles = [note for note in notes if _is_title_at(note, (left + right) / 2, top)]
        notes = [note for note in notes if note not in titles]
        part = _Panel(
            traces=[trace for trace in whole["data"] if trace.get("xaxis", "x") == f"x{suffix}"],
            shapes=[shape for shape in shapes if shape.get("xref", "x").split()[0] == f"x{suffix}"],
            x=x,
            y=y,
            title=titles[0]["text"] if titles else "",
        )
        rows.setdefault(top, []).append(part)
    return layout | {"annotations": notes}, list(rows.values())


def _is_title_at(note: dict[str, Any], x: float, y: float) -> bool:
    """Say whether an annotation lies at this point, which is all that marks a plot's title."""
    place = (note.get("x", 0), note.get("y", 0))
    return note.get("xref") == "paper" and math.dist(place, (x, y)) < 1e-3


def _assemble(layout: dict[str, Any], panels: list[_Panel], font_size: int) -> go.Figure:
    """Make a figure of these panels, each in the domain that its axes give."""
    traces, shapes = [], []
    placed_scales = set()  # several heat maps may share one colour axis
    for number, part in enumerate(panels, 1):
        suffix = str(number) if number > 1 else ""
        layout[f"xaxis{suffix}"] = part.x | {"anchor": f"y{suffix}"}
        layout[f"yaxis{suffix}"] = part.y | {"anchor": f"x{suffix}"}
        for original in part.traces:
            trace = original | {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}
            traces.append(trace)
            if trace["type"] != "heatmap":
                continue
            if "coloraxis" not in trace:
                _place_colour_bar(trace, part, font_size)
            elif trace["coloraxis"] not in placed_scales:
                placed_scales.add(trace["coloraxis"])
                _place_colour_bar(layout[trace["coloraxis"]], part, font_size)
        shapes += [_renumbered(shape, suffix) for shape in part.shapes]
        if part.title:
            layout["annotations"].append(_title_annotation(part, font_size))

    # A series has its entry in the legend from whichever panel is now its first.
    in_legend = set()
    for item in filter(_belongs_in_legend, traces + shapes):
        item["showlegend"] = item["name"] not in in_legend
        in_legend.add(item["name"])
    return go.Figure({"data": traces, "layout": layout | {"shapes": shapes}})


def _belongs_in_legend(item: dict[str, Any]) -> bool:
    return bool(item.get("name")) and item.get("type") != "heatmap"


def _place_colour_bar(scale: dict[str, Any], part: _Panel, font_size: int) -> None:
    """Put the colour bar of a heat map or a colour axis at a panel's right edge."""
    _, right = part.x["domain"]
    bottom, top = part.y["domain"]
    bar = scale.setdefault("colorbar", {})
    bar.update(x=right, xpad=5, y=(top + bottom) / 2, ypad=0, yanchor="middle")
    bar.update(len=top - bottom, lenmode="fraction")
    bar.setdefault("title", {})["font"] = {"size": font_size}


def _title_annotation(part: _Panel, font_size: int) -> dict[str, Any]:
    left, right = part.x["domain"]
    _, top = part.y["domain"]
    return {
        "text": part.title,
        "font": {"size": font_size},
        "showarrow": False,
        "x": (left + right) / 2,
        "xref": "paper",
        "xanchor": "center",
        "y": top,
        "yref": "paper",
        "yanchor": "bottom",
    }


def _renumbered(shape: dict[str, Any], suffix: str) -> dict[str, Any]:
    """Return a shape that refers to the axes with this suffix."""
    refs = [ref for ref in ("xref", "yref") if ref in shape]
    return shape | {ref: re.sub(r"^([xy])\d*", rf"\g<1>{suffix}", shape[ref]) for ref in refs}


def _place(rows: list[list[_Panel]], width: int, top: float, plot_height: int) -> int:
    """Give each panel its domain, and return the figure's height."""
    has_map = any(part.is_map for row in rows for part in row)
    right_margin = _COLOUR_BAR_WIDTH if has_map else 8
    least_height = plot_height * (0.75 if len(rows) > 2 else 1)
    for row in rows:
        for part in row:
            part.y["title"] = {"text": _rewrapped(_title_of(part.y), least_height + 10, _FONT_SIZE)}
    margins = [
        max(_left_room(row[column]) for row in rows if column < len(row))
        for column in range(max(map(len, rows)))
    ]
    plot_width = (width - right_margin - sum(margins)) / len(margins)

    boxes = []  # in pixels, since the figure's height is not known yet
    for row in rows:
        for part in row:
            part.title = _rewrapped(part.title, plot_width + 20, _FONT_SIZE)
        title_lines = max(_count_lines(part.title) for part in row)
        top += 6
        if title_lines:
            top += _LINE_HEIGHT * title_lines + 4
        n_names = max(len(part.y.get("ticktext", ())) for part in row)
        row_height = max(_LINE_HEIGHT * n_names, least_height)
        for column, part in enumerate(row):
            left = sum(margins[: column + 1]) + column * plot_width
            boxes.append((part, left, top, row_height))
        top += row_height + max(map(_room_below, row))

    height = math.ceil(top)
    for part, left, upper, row_height in boxes:
        part.x["domain"] = [left / width, (left + plot_width) / width]
        part.y["domain"] = [1 - (upper + row_height) / height, 1 - upper / height]
    return height


def _left_room(part: _Panel) -> float:
    return part.label_width + 4 if part.y.get("showticklabels", True) else 10


def _room_below(part: _Panel) -> float:
    if not part.x.get("showticklabels", True):
        return 6
    room: float = _TICKS_HEIGHT
    names = set(part.categories("x"))
    if len(names) > 3:  # plotly then slants them
        room += 0.6 * max(_text_width(name, _SMALL_FONT_SIZE) for name in names)
    if _title_of(part.x):
        room += _AXIS_TITLE_HEIGHT
    return room


def _restyle(part: _Panel) -> None:
    """Shrink a panel's type, ticks, lines and markers."""
    for axis in (part.x, part.y):
        axis["title"] = {"text": _title_of(axis), "font": {"size": _FONT_SIZE}, "standoff": 4}
        axis |= {"automargin": False, "ticklen": 3}
    if part.x.get("dtick") == 1:
        part.x["tickangle"] = 0
    for trace in part.traces:
        if trace.get("mode") == "lines+markers":
            trace["marker"] = trace.get("marker", {}) | {"size": 3}
            trace["line"] = {"width": 1.5} | trace.get("line", {})
        if "textfont" in trace:
            trace["textfont"]["size"] = _SMALL_FONT_SIZE


def _legend_lines(panels: list[_Panel], width: int) -> int:
    """Estimate the legend's number of lines.

    plotly sets a legend in one line if it fits, and otherwise in columns as wide as the widest.
    """
    items = [item for part in panels for item in part.traces + part.shapes]
    names = {item["name"] for item in items if _belongs_in_legend(item)}
    widths = [_text_width(name, _SMALL_FONT_SIZE) + 45 for name in names]
    if not widths:
        return 0
    if sum(widths) < width:
        return 1
    n_columns = max(width // max(widths), 1)
    return math.ceil(len(widths) / n_columns)


def _rewrapped(text: str, room: float, size: int) -> str:
    """Break escaped text into lines of at most `room` pixels, unless it fits in one."""
    plain = html.unescape(text.replace("<br>", " "))
    letters = int(room / (_LETTER_WIDTH * size))
    if len(plain) <= letters:
        return text
    return "<br>".join(map(escape, textwrap.wrap(plain, letters)))


def _title_of(owner: dict[str, Any]) -> str:
    return (owner.get("title") or {}).get("text") or ""


def _text_values(values: Any) -> list[str]:
    return [value for value in values if isinstance(value, str)] if isinstance(values, list) else []


def _text_width(text: str, size: int) -> float:
    return _LETTER_WIDTH * size * len(html.unescape(text))


def _count_lines(text: str) -> int:
    return text.count("<br>") + 1 if text else 0


def _axis_number(key: str) -> int:
    return int(key.removeprefix("xaxis") or 1)
