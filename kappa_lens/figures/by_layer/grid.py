"""Draw a frame that is divided by a column, such as the category, as a grid of small plots."""

import math
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.utils.errors import KappaLensError

_MOST_PANELS = 100
_TITLE_WIDTH = 20  # letters; a longer line would run into the next panel's
_AXIS_SETTINGS = ("tickformat", "range", "zeroline", "zerolinecolor")


def dividing_column(frame: Any, by: str | None) -> str | None:
    """Return `by`, or else the column that `measure_gap(by=)` divided this frame by, if any."""
    columns = list(getattr(frame, "columns", ()))
    if by is not None:
        if by not in columns:
            raise KappaLensError(
                f"The frame has no column {by!r}. Pass the one from kl.measure_gap(…, by={by!r})."
            )
        return by
    return column_before(frame, "layer") if "questions" in columns else None


def column_before(frame: pd.DataFrame, name: str) -> str | None:
    """Return the column that stands before `name`, which is where `by=` puts its own."""
    columns = list(frame.columns)
    return columns[columns.index(name) - 1] if name in columns[1:] else None


def divided(frame: pd.DataFrame, column: str) -> dict[Any, pd.DataFrame]:
    """Return each value's rows, without that column."""
    parts = frame.groupby(column, sort=False, dropna=False, observed=True)
    if len(parts) > _MOST_PANELS:
        raise KappaLensError(
            f"{column!r} has {len(parts)} values, which are too many to draw; select the rows of "
            f"at most {_MOST_PANELS}."
        )
    return {value: rows.drop(columns=column) for value, rows in parts}


def by_value(
    draw: Callable[[pd.DataFrame], go.Figure], frame: pd.DataFrame, by: str | None
) -> go.Figure:
    """Draw the whole frame, or a panel for each value of its dividing column."""
    column = dividing_column(frame, by)
    if column is None or frame.empty:
        return draw(frame)
    parts = divided(frame, column)
    return as_grid([(panel_title(value, rows), draw(rows)) for value, rows in parts.items()])


def panel_title(value: Any, rows: pd.DataFrame) -> str:
    """Name a value's panel, with its number of questions where the rows give it."""
    title = theme.escape(value, 24)
    return f"{title} (n = {rows['questions'].iloc[0]})" if "questions" in rows else title


def as_grid(figures: list[tuple[str, go.Figure]]) -> go.Figure:
    """Set like figures side by side under their titles, on shared axes and with one legend.

    Where each figure is a stack of plots, the grid has a block of rows for each of those.
    """
    if any(trace.type == "heatmap" for _, figure in figures for trace in figure.data):
        raise KappaLensError("Heads are drawn for one value at a time; select that value's rows.")
    _, first = figures[0]
    n_plots = len(list(first.select_yaxes()))
    n_columns = min(len(figures), 3 if len(figures) <= 9 and len(figures) != 4 else 4)
    n_rows = math.ceil(len(figures) / n_columns)
    places = [divmod(number, n_columns) for number in range(len(figures))]
    cells: list[list[Mapping[str, Any] | None]] = [
        [{} if (row, column) in places else None for column in range(n_columns)]
        for row in range(n_rows)
    ]
    grid = theme.subplots(
        [150] * n_rows * n_plots,
        [title for title, _ in figures] * n_plots,
        gap=80,
        cols=n_columns,
        specs=cells * n_plots,
        horizontal_spacing=0.03,
    )

    for plot in range(n_plots):
        top_row = plot * n_rows + 1
        shared_y = grid.get_subplot(top_row, 1).xaxis.anchor
        for (row, column), (_, figure) in zip(places, figures, strict=True):
            cell = {"row": top_row + row, "col": column + 1}
            source = figure.get_subplot(plot + 1, 1)
            traces = [trace for trace in figure.data if (trace.yaxis or "y") == source.xaxis.anchor]
            grid.add_traces(traces, rows=cell["row"], cols=cell["col"])
            is_lowest = (row + 1, column) not in places
            _copy_axis(source.xaxis, grid.get_subplot(**cell).xaxis, "x", is_lowest)
            _copy_axis(source.yaxis, grid.get_subplot(**cell).yaxis, shared_y, column == 0)
            grid.update_yaxes(showticklabels=column == 0, **cell)
    grid.update_annotations(font_size=12)
    return one_legend_entry_each(grid.update_layout(showlegend=True))


def _copy_axis(source: Any, target: Any, shared: str, has_title: bool) -> None:
    target.update({name: source[name] for name in _AXIS_SETTINGS}, matches=shared)
    if has_title:
        lines = textwrap.wrap(source.title.text or "", _TITLE_WIDTH)
        target.update(title_text="<br>".join(lines), title_font_size=12)


def one_legend_entry_each(figure: go.Figure) -> go.Figure:
    """List a series once in the legend, however many plots it is in."""
    seen: set[str] = set()
    for trace in figure.select_traces(lambda trace: trace.type == "scatter" and trace.name):
        trace.update(legendgroup=trace.legendgroup or trace.name, showlegend=trace.name not in seen)
        seen.add(trace.name)
    return figure
