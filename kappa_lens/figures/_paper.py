"""Any of the figures at the size of a paper's column, and one panel of a figure."""

import html
import math
import re
import textwrap
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from kappa_lens.figures._theme import literal
from kappa_lens.utils.errors import KappaLensError

FOR_PAPER = "for paper"  # in `layout.meta`

# Pixels, at 96 an inch: the 3.25 and 6.75 inches of ICML, and type of 8.25 and 7.5 points.
_WIDTHS = {1: 312, 2: 648}
_TYPE, _SMALL_TYPE = 11, 10
_LINE, _LEGEND_LINE = 13, 19
_LETTER = 0.56  # of the type's size, on average
_TICKS, _AXIS_TITLE, _COLOUR_BAR = 20, 18, 62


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
        """Of its y axis's ticks and title."""
        names = self.y.get("ticktext") or [v for t in self.traces for v in _words(t.get("y", ()))]
        ticks = max((_width(name, _SMALL_TYPE) for name in names), default=28)
        return ticks + 10 + _LINE * _lines(_title_of(self.y)) + 6 * bool(_title_of(self.y))


def panel(figure: go.Figure, number: int) -> go.Figure:
    """One plot of a figure that has several, counted from 0 in reading order."""
    layout, rows = _taken_apart(figure)
    panels = [(part, row) for row in rows for part in row]
    if not isinstance(number, int) or not -len(panels) <= number < len(panels):
        raise KappaLensError(f"There is no panel {number!r}; use 0 to {len(panels) - 1}.")
    part, row = panels[number]
    # Plots in a grid leave the titles of their axes to those at its edges.
    part.x.setdefault("title", rows[-1][row.index(part) % len(rows[-1])].x.get("title"))
    part.y["title"] = part.y.get("title") if _title_of(part.y) else row[0].y.get("title")
    for axis in (part.x, part.y):
        axis.pop("matches", None)
        axis.update(domain=[0, 1], showticklabels=True)
    alone = _put_together(layout | {"height": 410}, [part], 13)
    return for_paper(alone, columns=_columns_of(figure)) if _columns_of(figure) else alone


def for_paper(figure: go.Figure, *, columns: int = 1) -> go.Figure:
    """A copy that is 3.25 or 6.75 inches wide, with type of 7.5 to 8.25 points at that size.

    In two columns, a stack of two or three line plots becomes a row.
    """
    if columns not in _WIDTHS:
        raise KappaLensError(f"columns is {columns!r}; give 1 or 2.")
    layout, rows = _taken_apart(figure)
    width, panels = _WIDTHS[columns], [part for row in rows for part in row]
    if columns == 2 and len(panels) == len(rows) <= 3 and not any(p.is_map for p in panels):
        rows = [panels]
        for part in panels:
            part.x["title"] = panels[-1].x.get("title")
    heading = _rewrapped(_title_of(layout), width, _TYPE)
    legend_lines = _legend_lines(panels, width) if layout.get("showlegend", True) else 0
    top = 4 + _LINE * _lines(heading) + _LEGEND_LINE * legend_lines
    height = _place(rows, width, top, plot_height=140 if columns == 1 else 160)
    for part in panels:
        _restyle(part)
    legend_top = 1 - _LINE * _lines(heading) / height
    layout |= {"width": width, "height": height, "meta": FOR_PAPER, "font": {"size": _SMALL_TYPE}}
    # Each plot has its room, which plotly must not adjust.
    layout["margin"] = dict.fromkeys("lrtb", 0) | {"autoexpand": False}
    layout["legend"] = {"font": {"size": _SMALL_TYPE}, "y": legend_top, "yanchor": "top"}
    layout["legend"] |= {"bgcolor": "rgba(0, 0, 0, 0)", "traceorder": "normal"}
    place = {"x": 0.01, "y": 1 - _TYPE / height, "yanchor": "auto", "pad": {"t": 0}}
    layout["title"] = {"text": heading, "font": {"size": _TYPE}} | place
    return _put_together(layout, panels, _TYPE)


def _columns_of(figure: go.Figure) -> int:
    widths = {width: columns for columns, width in _WIDTHS.items()}
    return widths.get(figure.layout.width, 0) if figure.layout.meta == FOR_PAPER else 0


def _taken_apart(figure: go.Figure) -> tuple[dict[str, Any], list[list[_Panel]]]:
    """What is left of the layout, and the rows of panels."""
    if not isinstance(figure, go.Figure):
        raise KappaLensError("Expected a figure, such as kl.figures.accuracy(study.layers).")
    whole = figure.to_dict()
    layout, traces = whole["layout"], whole["data"]
    shapes, notes = layout.pop("shapes", []), layout.pop("annotations", [])
    rows: dict[float, list[_Panel]] = {}
    for key in sorted((key for key in layout if key.startswith("xaxis")), key=_number) or ["xaxis"]:
        suffix = key.removeprefix("xaxis")
        x, y = (layout.pop(f"{letter}axis{suffix}", {}) for letter in "xy")
        (left, right), top = x.setdefault("domain", [0, 1]), y.setdefault("domain", [0, 1])[1]
        above = [n for n in notes if _is_at(n, (left + right) / 2, top)]
        notes = [note for note in notes if note not in above]
        own = [trace for trace in traces if trace.get("xaxis", "x") == f"x{suffix}"]
        marks = [shape for shape in shapes if shape.get("xref", "x").split()[0] == f"x{suffix}"]
        rows.setdefault(top, []).append(_Panel(own, marks, x, y, above[0]["text"] if above else ""))
    return layout | {"annotations": notes}, list(rows.values())


def _is_at(note: dict[str, Any], x: float, y: float) -> bool:
    """Which is how plotly marks a plot's title."""
    return (
        note.get("xref") == "paper"
        and math.dist([note.get(axis, 0) for axis in "xy"], (x, y)) < 1e-3
    )


def _put_together(layout: dict[str, Any], panels: list[_Panel], type_size: int) -> go.Figure:
    traces, shapes, notes = [], [], layout["annotations"]
    in_legend, placed_bars = set(), set()
    for number, part in enumerate(panels, 1):
        suffix = str(number) if number > 1 else ""
        layout[f"xaxis{suffix}"] = part.x | {"anchor": f"y{suffix}"}
        layout[f"yaxis{suffix}"] = part.y | {"anchor": f"x{suffix}"}
        (left, right), (bottom, top) = part.x["domain"], part.y["domain"]
        for trace in part.traces:
            traces.append(trace | {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"})
            if trace["type"] == "heatmap" and trace.get("coloraxis") not in placed_bars:
                placed_bars.add(trace.get("coloraxis", ""))
                scale: Any = layout[trace["coloraxis"]] if "coloraxis" in trace else traces[-1]
                bar = {"y": (top + bottom) / 2, "len": top - bottom, "lenmode": "fraction"}
                bar |= {"yanchor": "middle", "x": right, "xpad": 5, "ypad": 0}
                scale["colorbar"] = scale.get("colorbar", {}) | bar
                scale["colorbar"].setdefault("title", {})["font"] = {"size": type_size}
        shapes += [_renumbered(shape, suffix) for shape in part.shapes]
        if part.title:
            place = {"x": (left + right) / 2, "y": top, "xref": "paper", "yref": "paper"}
            style = {"xanchor": "center", "yanchor": "bottom", "font": {"size": type_size}}
            notes.append({"text": part.title, "showarrow": False} | place | style)
    # A series has its entry in the legend from whichever panel is now its first.
    for item in (*traces, *shapes):
        if item.get("name") and item.get("type") != "heatmap":
            item["showlegend"] = item["name"] not in in_legend
            in_legend.add(item["name"])
    return go.Figure({"data": traces, "layout": layout | {"shapes": shapes}})


def _renumbered(shape: dict[str, Any], suffix: str) -> dict[str, Any]:
    refs = [ref for ref in ("xref", "yref") if ref in shape]
    return shape | {ref: re.sub(r"^([xy])\d*", rf"\g<1>{suffix}", shape[ref]) for ref in refs}


def _place(rows: list[list[_Panel]], width: int, top: float, plot_height: int) -> int:
    """Gives each panel its domain, and returns the figure's height."""
    boxes, right_margin = [], _COLOUR_BAR if any(p.is_map for r in rows for p in r) else 8
    least_height = plot_height * (0.75 if len(rows) > 2 else 1)
    for row in rows:
        for part in row:
            part.y["title"] = {"text": _rewrapped(_title_of(part.y), least_height + 10, _TYPE)}
    margins = [
        max(_left_room(row[column]) for row in rows if column < len(row))
        for column in range(max(map(len, rows)))
    ]
    plot_width = (width - right_margin - sum(margins)) / len(margins)
    for row in rows:
        for part in row:
            part.title = _rewrapped(part.title, plot_width + 20, _TYPE)
        top += 6 + max(_LINE * _lines(part.title) + 4 * bool(part.title) for part in row)
        names = max(len(part.y.get("ticktext", ())) for part in row)
        tall = max(13 * names, least_height)
        for column, part in enumerate(row):
            boxes.append((part, sum(margins[: column + 1]) + column * plot_width, top, tall))
        top += tall + max(map(_room_below, row))
    height = math.ceil(top)
    for part, left, upper, tall in boxes:
        part.x["domain"] = [left / width, (left + plot_width) / width]
        part.y["domain"] = [1 - (upper + tall) / height, 1 - upper / height]
    return height


def _left_room(part: _Panel) -> float:
    return part.label_width + 4 if part.y.get("showticklabels", True) else 10


def _room_below(part: _Panel) -> float:
    if not part.x.get("showticklabels", True):
        return 6
    names = [name for trace in part.traces for name in _words(trace.get("x", ()))]
    slanted = max((_width(name, _SMALL_TYPE) for name in names), default=0) * (len(set(names)) > 3)
    return _TICKS + 0.6 * slanted + _AXIS_TITLE * bool(_title_of(part.x))


def _restyle(part: _Panel) -> None:
    for axis in (part.x, part.y):
        axis["title"] = {"text": _title_of(axis), "font": {"size": _TYPE}, "standoff": 4}
        axis |= {"automargin": False, "ticklen": 3}
    if part.x.get("dtick") == 1:
        part.x["tickangle"] = 0
    for trace in part.traces:
        if trace.get("mode") == "lines+markers":
            trace["marker"] = trace.get("marker", {}) | {"size": 3}
            trace["line"] = {"width": 1.5} | trace.get("line", {})
        if "textfont" in trace:
            trace["textfont"]["size"] = _SMALL_TYPE


def _legend_lines(panels: list[_Panel], width: int) -> int:
    """plotly sets a legend in one line if it fits, and else in columns as wide as the widest."""
    items = (item for part in panels for item in (*part.traces, *part.shapes))
    names = {i["name"] for i in items if i.get("name") and i.get("type") != "heatmap"}
    if not (widths := [_width(name, _SMALL_TYPE) + 45 for name in names]):
        return 0
    return 1 if sum(widths) < width else math.ceil(len(widths) / max(width // max(widths), 1))


def _rewrapped(text: str, room: float, size: int) -> str:
    plain, letters = html.unescape(text.replace("<br>", " ")), int(room / (_LETTER * size))
    return (
        text if len(plain) <= letters else "<br>".join(map(literal, textwrap.wrap(plain, letters)))
    )


def _title_of(owner: dict[str, Any]) -> str:
    return (owner.get("title") or {}).get("text") or ""


def _words(values: Any) -> list[str]:
    return [value for value in values if isinstance(value, str)] if isinstance(values, list) else []


def _width(text: str, size: int) -> float:
    return _LETTER * size * len(html.unescape(text))


def _lines(text: str) -> int:
    return text.count("<br>") + 1 if text else 0


def _number(key: str) -> int:
    return int(key.removeprefix("xaxis") or 1)
