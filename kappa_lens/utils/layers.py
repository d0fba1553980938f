"""Find a model's layer along an axis that holds only some of its layers."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from kappa_lens.utils.errors import KappaLensError


def place_of(layer: Any, layers: Sequence[int], holder: str) -> int:
    """Return the index of `layer` in `layers`. `holder` says whose they are, such as "probes"."""
    if layer not in layers:
        raise KappaLensError(
            f"The {holder} have only layers {list(layers)}, and not {layer}; name one of those, "
            "or add it to kl.collect(layers=) and go on from there."
        )
    return layers.index(layer)


def chosen_layers(given: Any, depth: int | None = None) -> tuple[int, ...]:
    """Check a user's layer or layers against the model's `depth`, and sort them without repeats."""
    listed = given.tolist() if hasattr(given, "tolist") else given
    listed = list(listed) if isinstance(listed, Iterable) else [listed]
    limit = math.inf if depth is None else depth
    # A mask of True and False would pass for layers 1 and 0.
    are_whole = all(isinstance(n, Integral) and not isinstance(n, bool) for n in listed)
    if not listed or not are_whole or not all(0 <= layer < limit for layer in listed):
        up_to = "" if depth is None else f" to {depth - 1}"
        raise KappaLensError(f"layers is {given!r}; give one or more whole numbers from 0{up_to}.")
    return tuple(sorted(set(map(int, listed))))
