"""The paper's experiments. Each takes one `Subject` or several, and returns a DataFrame.

`kl.figures.experiment(name, frame)` draws it.
"""

from kappa_lens.experiments._describing import correlation, gap, geometry, main
from kappa_lens.experiments._generalising import formats, generation, transfer
from kappa_lens.experiments._portable import portable
from kappa_lens.experiments._subject import Subject
from kappa_lens.experiments._varying import data_efficiency, layers, strength

__all__ = [
    "Subject",
    "correlation",
    "data_efficiency",
    "formats",
    "gap",
    "generation",
    "geometry",
    "layers",
    "main",
    "portable",
    "strength",
    "transfer",
]
