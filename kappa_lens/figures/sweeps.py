"""Draw the validation scores from which KAPPA's layers and strengths were chosen."""

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import theme
from kappa_lens.figures.frames import FrameOrStudy, checked_copy, format_number, frame_of
from kappa_lens.utils.errors import KappaLensError

_SOURCE = "a study's .sweep"
_ACCURACY = theme.share_unit("Validation accuracy")
_ENDS = theme.interval_columns("accuracy")
_MARKS = ("eligible", "chosen_overall")
_INELIGIBLE = "Pushes the model off the options"


def strength_sweep(frame: FrameOrStudy) -> go.Figure:
    """Plot validation accuracy over α and β, at the best first layer, for each number of layers.

    A box marks the setting that the study chose, and its cell shows that setting's own accuracy.
    """
    edits, _ = _read(frame, ["n_layers", "alpha", "beta"])
    best = _best(edits, ["n_layers", "alpha", "beta"], chosen_first=True)
    groups = list(best.groupby("n_layers"))
    heights = [max(34 * cells["beta"].nunique(), 50) for _, cells in groups]
    figure = theme.subplots(heights, [f"{_layers(n)} edited" for n, _ in groups])
    for row, (n_layers, cells) in enumerate(groups, 1):
        # Strengths are spaced unevenly, so cells sit at whole positions and ticks name them.
        alphas = sorted(set(cells["alpha"]))
        betas = sorted(set(cells["beta"]))
        cells = cells.assign(x=cells["alpha"].map(alphas.index), y=cells["beta"].map(betas.index))
        grid = cells.pivot(index="y", columns="x")
        heat_map = go.Heatmap(
            z=grid["accuracy"].to_numpy().tolist(),
            hovertext=grid["hover"].fillna("").to_numpy().tolist(),
            text=grid["accuracy"].map(_cell_label).to_numpy().tolist(),
            name=_layers(n_layers),
            coloraxis="coloraxis",
            texttemplate="%{text}",
            textfont={"size": 12},
            hovertemplate="%{hovertext}<extra></extra>",
        )
        figure.add_trace(heat_map, row=row, col=1)
        for mark in _cell_marks(cells, _chosen_name(edits)):
            mark.showlegend = all(trace.name != mark.name for trace in figure.data)
            figure.add_trace(mark, row=row, col=1)
        figure.update_xaxes(_cell_axis("α (knowledge scale)", alphas), row=row)
        figure.update_yaxes(_cell_axis("β (logits)", betas), row=row)
    colours = {"colorscale": theme.SEQUENTIAL, "colorbar": theme.colour_bar(_ACCURACY)}
    # Left alone, plotly stretches the scale of a lone cell past 100%.
    span = {"cmin": max(best["accuracy"].min() - 0.02, 0), "cmax": best["accuracy"].max()}
    return figure.update_layout(coloraxis=colours | span, showlegend=True)


def layer_sweep(frame: FrameOrStudy) -> go.Figure:
    """Plot the best validation accuracy by first edited layer, for each number of layers.

    Where each number of layers was tried at one place only, that number is on the x axis.
    A ring marks the setting that the study chose. It lies under the line where a smaller edit was
    preferred to the best.
    """
    edits, base = _read(frame, ["n_layers", "first_layer"])
    # Folds may each try a single place, but not the same one.
    by_place = edits.groupby(["fold", "n_layers"])["first_layer"].nunique().max() > 1
    if by_place:
        x, title = "first_layer", "First edited layer"
        cells = _best(edits, ["n_layers", "first_layer"])
        lines = [
            (_layers(n_layers), rows, theme.nth_colour(index))
            for index, (n_layers, rows) in enumerate(cells.groupby("n_layers"))
        ]
    else:
        x, title = "n_layers", "Number of edited layers"
        cells = _best(edits, ["n_layers"])
        lines = [("KAPPA", cells, theme.KAPPA)]

    figure = theme.subplots([280])
    bands = []
    for name, rows, colour in lines:
        line = go.Scatter(
            x=rows[x].tolist(),
            y=rows["accuracy"].tolist(),
            hovertext=rows["hover"].tolist(),
            name=name,
            legendgroup=name,
            mode="lines+markers",
            line={"color": colour},
            hovertemplate="%{hovertext}<extra></extra>",
        )
        figure.add_trace(line)
        bands += theme.error_band(line, rows["accuracy_low"], rows["accuracy_high"])
    if (chosen := edits[edits["chosen"]]).size:
        labels = [_setting(row) for row in chosen.to_dict("records")]
        ring = _marks(chosen, x, _chosen_name(edits), "circle-open")
        figure.add_trace(ring.update(hovertext=labels, hoverinfo="text"))
    if (refused := cells[~cells["eligible"]]).size:
        figure.add_trace(_marks(refused, x, _INELIGIBLE, "x-thin-open"))
    if pd.notna(base):
        figure.add_trace(theme.flat_line(cells[x], base, "Model", theme.MODEL, "dash"))
    figure.add_traces(bands)
    figure.update_xaxes(title=title, **theme.integer_ticks(cells[x]))
    return figure.update_yaxes(_ACCURACY.axis()).update_layout(showlegend=True)


def _marks(rows: pd.DataFrame, x: str, name: str, symbol: str) -> go.Scatter:
    return go.Scatter(
        x=rows[x].tolist(),
        y=rows["accuracy"].tolist(),
        name=name,
        mode="markers",
        marker={"symbol": symbol, "size": 13, "color": theme.MODEL, "line": {"width": 2}},
        hoverinfo="skip",
    )


def _chosen_name(edits: pd.DataFrame) -> str:
    return "Chosen in a fold" if edits["fold"].nunique() > 1 else "Chosen"


def _setting(row: dict[str, float]) -> str:
    alpha, beta = format_number(row["alpha"], "g"), format_number(row["beta"], "g")
    return (
        f"Chosen: {_layers(row['n_layers'])} from layer {row['first_layer']:g}, α {alpha}, β {beta}"
        f"<br>Accuracy {format_number(row['accuracy'], '.1%')}"
    )


def _read(given: FrameOrStudy, keys: list[str]) -> tuple[pd.DataFrame, float]:
    """Check a sweep, and return KAPPA's rows and the unedited model's accuracy."""
    optional = ["first_layer", "alpha", "beta", "edit_norm", "option_mass", *_MARKS, *_ENDS]
    sweep = checked_copy(
        frame_of(given, "sweep"), _SOURCE, [*keys, "accuracy"], ["method"], optional
    )
    sweep["fold"] = pd.factorize(sweep["fold"])[0] if "fold" in sweep else 0
    # A row that does not say is eligible, and not chosen.
    sweep["eligible"] = sweep["eligible"] != 0
    # The sweep's own `chosen` is the best for each number of layers, even where none was used.
    sweep["chosen"] = sweep["chosen_overall"] == 1
    method = sweep["method"].astype(str)
    edits = sweep[method.str.fullmatch(r"kappa-\d+", na=False)].dropna(subset=keys)
    if edits.empty:
        raise KappaLensError("The sweep has no kappa-N rows. Run the study with KAPPA.")
    return edits, sweep.loc[method == "base", "accuracy"].mean()


def _best(edits: pd.DataFrame, keys: list[str], chosen_first: bool = False) -> pd.DataFrame:
    """Keep each fold's best setting for each value of `keys`, and average it over the folds.

    An eligible setting beats any other, so that a score that selection would refuse is never
    shown without its mark. With `chosen_first`, the chosen setting beats them all.
    """
    order = ["chosen", "eligible", "accuracy"] if chosen_first else ["eligible", "accuracy"]
    ranked = edits.sort_values(order, ascending=False, kind="stable")
    cells = ranked.drop_duplicates(["fold", *keys]).groupby(keys)
    means = dict.fromkeys(["accuracy", *_ENDS], "mean")
    best = cells.agg(means | {"chosen": "any", "eligible": "all"})
    return best.assign(hover=[_hover(folds) for _, folds in cells]).reset_index()


def _hover(folds: pd.DataFrame) -> str:
    def values(column: str) -> str:
        return "/".join(format_number(value, "g") for value in folds[column].unique())

    lines = [
        f"Accuracy {format_number(folds['accuracy'].mean(), '.1%')}",
        f"First layer {values('first_layer')}, α {values('alpha')}, β {values('beta')}",
        f"Edit norm ÷ residual norm {format_number(folds['edit_norm'].mean(), '.2f')}",
        f"Probability on the options {format_number(folds['option_mass'].mean(), '.1%')}",
    ]
    if len(folds) > 1:
        chosen, refused = folds["chosen"].sum(), (~folds["eligible"]).sum()
        lines.append(f"{len(folds)} folds: chosen in {chosen}, ineligible in {refused}")
    return "<br>".join(lines)


def _cell_marks(cells: pd.DataFrame, chosen_name: str) -> list[go.Scatter]:
    """Draw a box around each chosen cell, and a cross beside the number in each ineligible one."""
    chosen = cells[cells["chosen"]]
    refused = cells[~cells["eligible"]]
    outline_x: list[float | None] = []
    outline_y: list[float | None] = []
    for x, y in zip(chosen["x"], chosen["y"], strict=True):
        left, right = x - 0.48, x + 0.48
        bottom, top = y - 0.45, y + 0.45
        # None lifts the pen between cells.
        outline_x += [left, right, right, left, left, None]
        outline_y += [bottom, bottom, top, top, bottom, None]
    boxes = go.Scatter(
        x=outline_x,
        y=outline_y,
        name=chosen_name,
        mode="lines",
        line={"color": theme.MODEL, "width": 3},
    )
    crosses = go.Scatter(
        x=(refused["x"] + 0.33).tolist(),
        y=refused["y"].tolist(),
        name=_INELIGIBLE,
        mode="markers",
        marker={"symbol": "x", "size": 9, "color": theme.MODEL},
    )
    marks = [mark for mark in (boxes, crosses) if mark.x]
    return [mark.update(legendgroup=mark.name, hoverinfo="skip") for mark in marks]


def _cell_axis(title: str, values: list[float]) -> dict[str, object]:
    return {
        "title": title,
        "tickvals": list(range(len(values))),
        "ticktext": [f"{value:g}" for value in values],
        "range": [-0.5, len(values) - 0.5],
        "showgrid": False,
    }


def _cell_label(accuracy: float) -> str:
    return "" if pd.isna(accuracy) else f"{100 * accuracy:.0f}"


def _layers(count: float) -> str:
    return f"{count:g} layer{'' if count == 1 else 's'}"
