"""Draw what `kl.compare` found: lines for a few studies, and heat maps for many."""

import math
from functools import partial

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.figures.by_layer.grid import by_value, column_before, one_legend_entry_each
from kappa_lens.figures.frames import checked_copy, require_unique
from kappa_lens.figures.theme import Unit, escape
from kappa_lens.utils.errors import KappaLensError, require_choice

_SOURCE = "kl.compare()"
_MOST_LINES = 5
_MOST_TICKS = 22  # as many labels as a heat map's height can hold
_POINTS = Unit("Difference (points)", "+.1%", ticks="+.0%")
_NATS = Unit("Difference (nats)", "+.3f", suffix=" nats")
_DEGREES = Unit("Angle (°)", ".1f", suffix="°")
_MEASURES = {
    "knowledge_accuracy": ("Knowledge probe's accuracy", _POINTS),
    "prediction_accuracy": ("Prediction probe's accuracy", _POINTS),
    "option_accuracy": ("Option probe's accuracy", _POINTS),
    "lens_accuracy": ("Logit lens's accuracy", _POINTS),
    "model_accuracy": ("Model's accuracy", _POINTS),
    "gap": ("Knowledge probe's lead over the model", _POINTS),
    "agr": ("Agreement, AGR", _POINTS),
    "kld": ("Divergence, KLD", _NATS),
    "knowledge_angle": ("Angle between the knowledge probes", _DEGREES),
    "prediction_angle": ("Angle between the prediction probes", _DEGREES),
}
_ANGLES = ("knowledge_angle", "prediction_angle")
_ENDS = theme.interval_columns("difference")


def comparison(
    frame: pd.DataFrame, *, measure: str | None = None, heat_map: bool | None = None
) -> go.Figure:
    """Plot each study's difference from the first, by layer, with its interval.

    By default it shows the knowledge probe's accuracy, the gap and, where the widths agree, the
    angle between the knowledge probes. `measure` picks one measure or angle. A frame from
    `compare(by=)` has a panel for each value, and by default shows that accuracy alone.

    More than five studies, such as training checkpoints, are drawn as a heat map by study and
    layer, with a dot where the interval excludes zero. `heat_map` overrides that choice.
    """
    numbers, optional = ["layer", "difference"], ["depth", "reference_layer", *_ENDS, *_ANGLES]
    frame = checked_copy(frame, _SOURCE, numbers, ["study", "measure"], optional)
    keys = ["study", "measure", "layer"]
    by = column_before(frame, "study") if frame.duplicated(keys).any() else None
    require_unique(frame, keys if by is None else [by, *keys], "Draw one comparison at a time.")

    held = [*frame["measure"].unique(), *(name for name in _ANGLES if frame[name].notna().any())]
    if measure is not None:
        require_choice("measure", measure, held)
    usual = [name for name in ("knowledge_accuracy", "gap", "knowledge_angle") if name in held]
    measures = [measure] if measure else usual or held

    if by is not None:
        if heat_map:
            raise KappaLensError(f"A heat map shows one value of {by!r}; select that value's rows.")
        figure = by_value(partial(_lines, measures=measures[:1]), frame, by)
        title, _ = _described(measures[0])
        theme.add_title(figure, f"{title}{_against(frame)}")
        return figure
    if heat_map is None:
        heat_map = frame["study"].nunique() > _MOST_LINES
    return _heat_maps(frame, measures) if heat_map else _lines(frame, measures)


def _described(measure: str) -> tuple[str, Unit]:
    return _MEASURES.get(measure, (str(measure), Unit("Difference", "+.3g")))


def _against(frame: pd.DataFrame) -> str:
    return f", against {frame['reference'].iloc[0]}" if "reference" in frame else ""


def _plots(frame: pd.DataFrame, measures: list[str], height: int) -> go.Figure:
    """Make a titled plot for each measure, by layer or, if the depths differ, by relative depth."""
    titles = [escape(_described(measure)[0] + _against(frame), 90) for measure in measures]
    figure = theme.subplots([height] * len(measures), titles, gap=75)
    if _position(frame) == "depth":
        title = "Relative depth"
        figure.update_xaxes(tickformat=".0%")
    else:
        title = "Layer"
        figure.update_xaxes(**theme.integer_ticks(frame["layer"]))
    return figure.update_xaxes(title=title, row=len(measures))


def _position(frame: pd.DataFrame) -> str:
    """Name the column for the x axis."""
    matched = frame.dropna(subset=["depth", "reference_layer"])
    return "layer" if matched["layer"].equals(matched["reference_layer"]) else "depth"


def _rows_of(frame: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Select a measure's rows. An angle stands in `difference`, and has no interval."""
    if measure not in _ANGLES:
        return frame[frame["measure"] == measure]
    rows = frame.drop_duplicates(["study", "layer"]).dropna(subset=measure)
    return rows.assign(difference=rows[measure], **dict.fromkeys(_ENDS, float("nan")))


def _lines(frame: pd.DataFrame, measures: list[str]) -> go.Figure:
    figure = _plots(frame, measures, 300 if len(measures) == 1 else 190)
    labels, position = list(frame["study"].unique()), _position(frame)
    for row, measure in enumerate(measures, 1):
        _, unit = _described(measure)
        for label, rows in _rows_of(frame, measure).groupby("study", sort=False):
            rows, name, number = rows.sort_values("layer"), escape(label, 60), labels.index(label)
            dash = theme.DASHES[number // len(theme.PALETTE) % len(theme.DASHES)]
            line = go.Scatter(
                x=rows[position].tolist(),
                y=rows["difference"].tolist(),
                customdata=rows["layer"].tolist(),
                name=name,
                legendgroup=name,
                mode="lines+markers",
                line={"color": theme.nth_colour(number), "dash": dash},
                marker={"size": 5},
                hovertemplate=f"{name}<br>Layer %{{customdata}}: {unit.value('y')}<extra></extra>",
            )
            band = theme.error_band(line, *(rows[end] for end in _ENDS))
            figure.add_traces([line, *band], rows=row, cols=1)
        figure.update_yaxes(unit.axis(), row=row, **theme.ZERO_LINE)
    return one_legend_entry_each(figure.update_layout(showlegend=True))


def _heat_maps(frame: pd.DataFrame, measures: list[str]) -> go.Figure:
    labels = list(frame["study"].unique())
    figure = _plots(frame, measures, min(max(18 * len(labels), 140), 400))
    # Models of several depths share no grid of their own, so their columns are the reference's.
    frame = frame.assign(row=frame["study"].map(labels.index), x=frame["layer"])
    if _position(frame) == "depth":
        frame["x"] = frame["reference_layer"]
        figure.update_xaxes(tickformat="")
        figure.update_xaxes(title="The first study's layer", row=len(measures))
    for row, measure in enumerate(measures, 1):
        _add_heat_map(figure, row, _rows_of(frame, measure), measure, labels)
    return one_legend_entry_each(figure.update_layout(showlegend=True))


def _add_heat_map(
    figure: go.Figure, row: int, rows: pd.DataFrame, measure: str, labels: list[object]
) -> None:
    _, unit = _described(measure)
    rows = rows.drop_duplicates(["row", "x"])
    values = rows.pivot(index="row", columns="x", values="difference").reindex(range(len(labels)))
    names = [escape(label, 30) for label in labels]
    limit = theme.symmetric_limit(rows["difference"])
    scale = {"colorscale": theme.DIVERGING, "zmin": -limit, "zmax": limit}
    if measure in _ANGLES:
        scale = {"colorscale": theme.SEQUENTIAL, "zmin": 0, "zmax": 90}
    figure.add_heatmap(
        x=values.columns.tolist(),
        y=values.index.tolist(),
        z=values.to_numpy().tolist(),
        hovertext=[[name] * values.shape[1] for name in names],
        colorbar=theme.colour_bar(unit) | theme.beside_row(figure, row),
        hovertemplate=f"%{{hovertext}}, layer %{{x}}: {unit.value('z')}<extra></extra>",
        row=row,
        col=1,
        **scale,
    )
    clear = rows[(rows["difference_low"] > 0) | (rows["difference_high"] < 0)]
    if len(clear):
        figure.add_scatter(
            x=clear["x"].tolist(),
            y=clear["row"].tolist(),
            name="The 95% interval excludes zero",
            mode="markers",
            marker={"color": theme.MODEL, "size": 3},
            hoverinfo="skip",
            row=row,
            col=1,
        )
    step = math.ceil(len(labels) / _MOST_TICKS)
    figure.update_yaxes(
        tickvals=list(range(len(labels)))[::step],
        ticktext=names[::step],
        range=[len(labels) - 0.5, -0.5],
        showgrid=False,
        row=row,
    )
    figure.update_xaxes(showgrid=False, row=row)
