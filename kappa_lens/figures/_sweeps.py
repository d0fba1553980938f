"""What validation saw when it chose KAPPA's layers and strengths."""

import pandas as pd
import plotly.graph_objects as go

from kappa_lens.figures import _theme as theme
from kappa_lens.figures._frames import checked, shown
from kappa_lens.utils.errors import KappaLensError

_SOURCE = "a study's .sweep"
_ACCURACY = theme.share("Validation accuracy")
_ENDS = theme.ends("accuracy")
_INELIGIBLE = "Pushes the model off the options"


def strength_sweep(frame: pd.DataFrame) -> go.Figure:
    """Validation accuracy over α and β, at the best first layer, for each number of layers."""
    edits, _ = _read(frame, ["n_layers", "alpha", "beta"])
    best = _best(edits, ["n_layers", "alpha", "beta"])
    groups = list(best.groupby("n_layers"))
    heights = [max(34 * cells["beta"].nunique(), 50) for _, cells in groups]
    figure = theme.panels(heights, [f"{_layers(n)} edited" for n, _ in groups])
    for row, (n_layers, cells) in enumerate(groups, 1):
        # Strengths are spaced unevenly, so cells sit at whole positions and ticks name them.
        alphas, betas = sorted(set(cells["alpha"])), sorted(set(cells["beta"]))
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
        for mark in _cell_marks(cells):
            mark.showlegend = all(trace.name != mark.name for trace in figure.data)
            figure.add_trace(mark, row=row, col=1)
        figure.update_xaxes(_cell_axis("α (knowledge scale)", alphas), row=row)
        figure.update_yaxes(_cell_axis("β (logits)", betas), row=row)
    colours = {"colorscale": theme.SEQUENTIAL, "colorbar": theme.colour_bar(_ACCURACY)}
    # Left alone, plotly stretches the scale of a lone cell past 100%.
    span = {"cmin": max(best["accuracy"].min() - 0.02, 0), "cmax": best["accuracy"].max()}
    return figure.update_layout(coloraxis=colours | span, showlegend=True)


def layer_sweep(frame: pd.DataFrame) -> go.Figure:
    """The best validation accuracy by first edited layer, with a line for each number of layers.

    Where each number of layers was tried at one place only, that number is on the x axis.
    """
    edits, base = _read(frame, ["n_layers", "first_layer"])
    # Folds may each try a single place, but not the same one.
    by_place = edits.groupby(["fold", "n_layers"])["first_layer"].nunique().max() > 1
    x = "first_layer" if by_place else "n_layers"
    cells = _best(edits, ["n_layers", "first_layer"] if by_place else ["n_layers"])
    lines = [(_layers(n), rows) for n, rows in cells.groupby("n_layers")]

    figure, bands = theme.panels([280]), []
    for index, (name, rows) in enumerate(lines if by_place else [("KAPPA", cells)]):
        figure.add_scatter(
            x=rows[x].tolist(),
            y=rows["accuracy"].tolist(),
            hovertext=rows["hover"].tolist(),
            name=name,
            mode="lines+markers",
            line={"color": theme.OTHERS[index % len(theme.OTHERS)] if by_place else theme.KAPPA},
            hovertemplate="%{hovertext}<extra></extra>",
        )
        figure.data[-1].legendgroup = name
        bands += theme.error_band(figure.data[-1], *(rows[end] for end in _ENDS))
    for name, rows, symbol, colour in (
        ("Chosen", cells[cells["chosen"]], "circle-open", theme.MODEL),
        (_INELIGIBLE, cells[~cells["eligible"]], "x-thin-open", theme.MODEL),
    ):
        if len(rows):
            marker = {"symbol": symbol, "size": 13, "color": colour, "line": {"width": 2}}
            points = {"x": rows[x].tolist(), "y": rows["accuracy"].tolist()}
            figure.add_scatter(**points, name=name, mode="markers", marker=marker, hoverinfo="skip")
    if pd.notna(base):
        figure.add_trace(theme.flat_line(cells[x], base, "Model", theme.MODEL, "dash"))
    figure.add_traces(bands)
    title = "First edited layer" if by_place else "Number of edited layers"
    figure.update_xaxes(title=title, **theme.whole_ticks(cells[x]))
    return figure.update_yaxes(_ACCURACY.axis()).update_layout(showlegend=True)


def _read(sweep: pd.DataFrame, keys: list[str]) -> tuple[pd.DataFrame, float]:
    """KAPPA's rows, and the unedited model's accuracy."""
    optional = ["first_layer", "alpha", "beta", "edit_norm", "option_mass", "eligible", "chosen"]
    sweep = checked(sweep, _SOURCE, [*keys, "accuracy"], ["method"], [*optional, *_ENDS])
    sweep["fold"] = pd.factorize(sweep["fold"])[0] if "fold" in sweep else 0
    sweep["eligible"], sweep["chosen"] = sweep["eligible"] != 0, sweep["chosen"] == 1
    method = sweep["method"].astype(str)
    edits = sweep[method.str.fullmatch(r"kappa-\d+", na=False)].dropna(subset=keys)
    if edits.empty:
        raise KappaLensError("The sweep has no kappa-N rows. Run the study with KAPPA.")
    return edits, sweep.loc[method == "base", "accuracy"].mean()


def _best(edits: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """One row for each value of `keys`: each fold's best setting there, averaged over folds.

    An eligible setting beats any other, so that a score that selection would refuse is never
    shown without its mark.
    """
    edits = edits.assign(chosen=edits.groupby(["fold", *keys])["chosen"].transform("any"))
    ranked = edits.sort_values(["eligible", "accuracy"], ascending=False, kind="stable")
    cells = ranked.drop_duplicates(["fold", *keys]).groupby(keys)
    means = dict.fromkeys(["accuracy", *_ENDS], "mean")
    best = cells.agg(means | {"chosen": "any", "eligible": "all"})
    return best.assign(hover=[_hover(folds) for _, folds in cells]).reset_index()


def _hover(folds: pd.DataFrame) -> str:
    def values(column: str) -> str:
        return "/".join(shown(value, "g") for value in folds[column].unique())

    lines = [
        f"Accuracy {shown(folds['accuracy'].mean(), '.1%')}",
        f"First layer {values('first_layer')}, α {values('alpha')}, β {values('beta')}",
        f"Edit norm ÷ residual norm {shown(folds['edit_norm'].mean(), '.2f')}",
        f"Probability on the options {shown(folds['option_mass'].mean(), '.1%')}",
    ]
    if len(folds) > 1:
        chosen, refused = folds["chosen"].sum(), (~folds["eligible"]).sum()
        lines.append(f"{len(folds)} folds: chosen in {chosen}, ineligible in {refused}")
    return "<br>".join(lines)


def _cell_marks(cells: pd.DataFrame) -> list[go.Scatter]:
    """A box around each chosen cell, and a cross beside the number in each ineligible one."""
    chosen, refused = cells[cells["chosen"]], cells[~cells["eligible"]]
    # None lifts the pen between cells.
    boxes = go.Scatter(
        x=[at for x in chosen["x"] for at in (*(x + 0.48 * s for s in (-1, 1, 1, -1, -1)), None)],
        y=[at for y in chosen["y"] for at in (*(y + 0.45 * s for s in (-1, -1, 1, 1, -1)), None)],
        name="Chosen",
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
    return [m.update(legendgroup=m.name, hoverinfo="skip") for m in (boxes, crosses) if m.x]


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
