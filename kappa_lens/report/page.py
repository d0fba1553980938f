"""Render the HTML report, and its short form for notebooks."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jinja2
import pandas as pd

from kappa_lens import figures
from kappa_lens.figures.export import drawing_script, figure_data
from kappa_lens.figures.theme import DARK
from kappa_lens.report import formats
from kappa_lens.report.advice import advice, applying_code
from kappa_lens.report.captions import Captions
from kappa_lens.report.main_methods import main_methods
from kappa_lens.report.saved_edits import (
    edit_to_use,
    empty_edits,
    own_edit,
    unmade_edits,
    without_unmade_edits,
)

# Each point is an SVG node: beyond this many a page is slow and the plot is a blot.
_MAX_PROMPTS = 1500
_OPENING_HEIGHT = 290  # pixels, which leave room for the edit to use on the first screen

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("kappa_lens.report"),
    autoescape=True,
    undefined=jinja2.ChainableUndefined,
    finalize=lambda value: formats.UNKNOWN if value is None else value,
    trim_blocks=True,
    lstrip_blocks=True,
)
for _name in ("percent", "number", "points", "gain", "interval", "spread", "duration", "settings"):
    _TEMPLATES.filters[_name] = getattr(formats, _name)
_TEMPLATES.filters["settings_by_fold"] = formats.settings_by_fold


def render_page(
    results: dict[str, Any],
    captions: Captions,
    coordinates: pd.DataFrame | None,
    doubt: pd.DataFrame | None = None,
) -> str:
    """Render the whole report as one HTML document that needs no network."""
    results = without_unmade_edits(formats.plain(results))
    if coordinates is not None and len(coordinates) and own_edit(results) in empty_edits(results):
        coordinates = coordinates[coordinates["stage"] == "before"]
    plots = _result_plots(results) | _coordinate_plots(coordinates)
    if doubt is not None and results.get("doubt"):
        plots["doubt"] = figures.doubt(doubt)
    stages = coordinates["stage"] if coordinates is not None and len(coordinates) else []
    sampled = any(count > _MAX_PROMPTS for count in Counter(stages).values())
    return _TEMPLATES.get_template("page.html").render(
        results=results,
        captions=captions,
        code=applying_code(results),
        sample_size=_MAX_PROMPTS if sampled else None,
        **_about_the_edits(results, captions),
        **_drawing(plots),
    )


def render_reproduction(results: dict[str, Any], tables: dict[str, pd.DataFrame]) -> str:
    """Render the claims, then a figure and a table for each experiment."""
    plots = {name: figures.experiment(name, table) for name, table in tables.items()}
    return _TEMPLATES.get_template("reproduction.html").render(
        results=formats.plain(results),
        tables={name: formats.plain(table.to_dict("records")) for name, table in tables.items()},
        **_drawing(plots),
    )


def render_summary(results: dict[str, Any], captions: Captions) -> str:
    """Render the verdict, main methods and warnings as a fragment in its notebook's colours."""
    results = formats.plain(results)
    return _TEMPLATES.get_template("summary.html").render(
        results=results, methods=main_methods(results), **_about_the_edits(results, captions)
    )


def _about_the_edits(results: dict[str, Any], captions: Captions) -> dict[str, Any]:
    return {
        "edit": own_edit(results),
        "edit_title": captions.methods[own_edit(results)].heading,
        "to_use": edit_to_use(results),
        "empty": empty_edits(results),
        "unmade": unmade_edits(results),
        "advice": advice(results, captions),
    }


def _drawing(plots: dict[str, Any]) -> dict[str, Any]:
    """Return what a page needs to draw its figures."""
    return {
        "plots": {name: figure_data(figure) for name, figure in plots.items()},
        "drawing_script": drawing_script() if plots else "",
        "dark_colours": DARK,
    }


def _result_plots(results: dict[str, Any]) -> dict[str, Any]:
    layers, methods, sweep = (pd.DataFrame(results.get(k)) for k in ("layers", "methods", "sweep"))
    base: dict = next((m for m in results.get("methods") or [] if m["name"] == "base"), {})
    if len(methods):
        methods = methods[~methods["name"].isin(unmade_edits(results))]
    flat = {"model_accuracy": base.get("accuracy"), "chance": results.get("chance")}
    layers = layers.assign(**{name: value for name, value in flat.items() if name not in layers})
    wanted: list[tuple[Callable[[pd.DataFrame], Any], pd.DataFrame, list[str]]] = [
        (figures.accuracy, layers, ["knowledge_accuracy"]),
        (figures.gap, layers, ["agr", "kld"]),
        (figures.geometry, layers, ["mean_angle", "cka"]),
        (figures.methods, methods, ["gain", "gain_low", "gain_high"]),
        (figures.label_curve, pd.DataFrame(results.get("label_curve")), ["accuracy"]),
    ]
    edits = sweep.reindex(columns=["method", "n_layers", "alpha", "beta"]).dropna()
    edits = edits[edits["method"].astype(str).str.fullmatch(r"kappa-\d+")].drop_duplicates()
    if len(edits):
        wanted.append((figures.layer_sweep, sweep, ["first_layer"]))
    # With one strength for each number of layers, the heat maps would add nothing.
    if edits["n_layers"].duplicated().any():
        wanted.append((figures.strength_sweep, sweep, ["accuracy"]))
    plots = {
        draw.__name__: draw(frame)
        for draw, frame, columns in wanted
        if set(columns) <= set(frame) and frame[columns].notna().any(axis=None)
    }
    if "accuracy" in plots:
        plots["accuracy"].update_layout(height=_OPENING_HEIGHT)
    return plots


def _coordinate_plots(coordinates: pd.DataFrame | None) -> dict[str, Any]:
    """Draw a figure a stage, so that the page can stack them on a phone."""
    if coordinates is None or coordinates.empty:
        return {}
    # One seed picks the same prompts in both stages.
    return {
        stage: figures.coordinates(rows.sample(min(len(rows), _MAX_PROMPTS), random_state=0))
        for stage, rows in coordinates.groupby("stage", observed=True)
    }
