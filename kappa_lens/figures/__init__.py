"""Figures: a DataFrame in, a plotly Figure out. Showing and saving are left to the caller."""

from kappa_lens.figures._causes import ablation, interchange, patching
from kappa_lens.figures._doubt import doubt
from kappa_lens.figures._effects import coordinates, methods
from kappa_lens.figures._experiments import experiment
from kappa_lens.figures._export import save
from kappa_lens.figures._labels import label_curve
from kappa_lens.figures._layers import accuracy, gap, geometry, overlay
from kappa_lens.figures._paper import for_paper, panel
from kappa_lens.figures._readouts import attribution, trace
from kappa_lens.figures._sweeps import layer_sweep, strength_sweep
from kappa_lens.figures._tokens import reply, tokens

__all__ = [
    "ablation",
    "accuracy",
    "attribution",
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
