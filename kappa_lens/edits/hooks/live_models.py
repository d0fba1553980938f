"""Find the TransformerLens models that exist, for `edit.hooks()`, which is given none."""

import gc
import sys
import weakref
from typing import Any

from torch.nn import Module

from kappa_lens.utils.adapters import is_lens_model

_FOUND: dict[int, list[weakref.ref[Any]]] = {}  # by the number of hook points at the time


def live_models() -> list[Module]:
    """List every TransformerLens model in this process.

    A hook point does not know its owner, so memory is searched. That takes a tenth of a second or
    more, and is done again only once models have come or gone.
    """
    from transformer_lens.hook_points import HookPoint

    n_points = sys.getrefcount(HookPoint)  # each hook point refers to its class
    known = [reference() for reference in _FOUND.get(n_points, ())]
    alive = [model for model in known if model is not None]
    if alive and len(alive) == len(known):
        return alive

    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Module)}
    modules = (candidate for candidate in objects if type(candidate) in kinds)
    models = [model for model in modules if is_lens_model(model) and "blocks" in model._modules]
    _FOUND.clear()
    _FOUND[n_points] = list(map(weakref.ref, models))
    return models
