"""Keep an engine and the refitters up to date with a model that the user may change."""

from collections.abc import Sequence
from typing import Any

from kappa_lens.analysis.closeup import engine_for
from kappa_lens.explorer.refitting import refitters_for
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.weights import weights_stamp


class LiveEngine:
    """An `engine` and its `refitters`, which `renew` replaces once they are out of date."""

    def __init__(self, model: Any, study: Study, fwd_hooks: Sequence[Hook]) -> None:
        self._model = model
        self._study = study
        self._start(fwd_hooks)
        # The user's own list is kept, so that hooks which are added to it later count.
        is_list = isinstance(fwd_hooks, list)
        self._fwd_hooks = fwd_hooks if is_list else self.engine.model.fwd_hooks
        self._weights = weights_stamp(self.engine.model.modules)

    def renew(self) -> None:
        """Start a new engine if the model's weights or the user's hooks have changed."""
        model = self.engine.model
        weights = weights_stamp(model.modules)
        has_same_hooks = model.has_same_hooks() and model.fwd_hooks == self._fwd_hooks
        if weights != self._weights or not has_same_hooks:
            self._start(self._fwd_hooks)
            self._weights = weights

    def _start(self, fwd_hooks: Sequence[Hook]) -> None:
        self.engine = engine_for(self._model, self._study.probes, fwd_hooks)
        self.refitters = refitters_for(self.engine, self._study)
