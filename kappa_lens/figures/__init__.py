"""Draw DataFrames as plotly figures. Showing and saving them is left to the caller."""

from kappa_lens.figures.by_layer.differences import comparison
from kappa_lens.figures.by_layer.measures import accuracy, gap, geometry
from kappa_lens.figures.by_layer.overlays import overlay
from kappa_lens.figures.causes import ablation, interchange, patching
from kappa_lens.figures.curves import doubt, label_curve
from kappa_lens.figures.effects import coordinates, methods
from kappa_lens.figures.experiments import experiment
from kappa_lens.figures.export import save
from kappa_lens.figures.paper import for_paper, panel
from kappa_lens.figures.readouts import attribution, trace
from kappa_lens.figures.sweeps import layer_sweep, strength_sweep
from kappa_lens.figures.token_views import reply, tokens

__all__ = [
    "ablation",
    "accuracy",
    "attribution",
    "comparison",
    "coordinates",
    "doubt",
    "experiment",
    "for_paper",
    "gap",
    "geometry",
    "interchange",
    "label_curve",
    "layer_sweep",
    "methods",
    "overlay",
    "panel",
    "patching",
    "reply",
    "save",
    "strength_sweep",
    "tokens",
    "trace",
]
