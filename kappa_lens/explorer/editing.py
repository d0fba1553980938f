"""A study's edits, moved to any layer and strength."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.prompts import questions_of
from kappa_lens.data.questions import Question
from kappa_lens.edits.kappa import Kappa, fit_kappa, no_edit
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.engine import Engine, mean_jacobian
from kappa_lens.probing.option_probe import best_option_layer
from kappa_lens.probing.probes import option_vectors
from kappa_lens.study.portable.in_stream import moved_in_stream
from kappa_lens.study.result import Study


def chosen_edits(study: Study) -> dict[str, Kappa | PortableKappa]:
    """Those that can be refitted from the study's probes, by their method's name."""
    name = "kappa" if "kappa-1" in study.edits else "kappa-label-free"
    found = {method: study.edits.get(method) for method in ("kappa-portable", name)}
    return {name: edit for name, edit in found.items() if isinstance(edit, Kappa | PortableKappa)}


def setting_of(edit: Kappa | PortableKappa, study: Study) -> tuple[int, float]:
    """Its first layer and α, which is 0 where validation chose not to edit."""
    if isinstance(edit, PortableKappa):
        return edit.last_layer, edit.alpha
    return min(edit.layers, default=study.probes.best_layer), edit.alpha


@dataclass(frozen=True)
class Refitter:
    engine: Engine
    study: Study

    def moved(self, edit: Kappa | PortableKappa, layer: int, alpha: float) -> Kappa | PortableKappa:
        """KAPPA keeps its number of layers and its β. With α = 0 either edit is empty.

        Before the last layer the portable one writes along the Jacobian, and only
        the study's symbols, until it is `completed`.
        """
        probes = self.study.probes
        if isinstance(edit, Kappa):
            stop = min(layer + max(len(edit.layers), 1), self.engine.model.n_layers)
            moved = fit_kappa(probes, layers=range(layer, stop), alpha=alpha, beta=edit.beta)
            return replace(moved, span=edit.span) if alpha else no_edit(probes)
        if layer == edit.last_layer:
            return replace(
                edit, alpha=alpha, validation={} if alpha != edit.alpha else edit.validation
            )
        if layer < edit.read_layer:  # the option probe can read at any layer
            read_layer = best_option_layer(probes.validation, range(layer + 1))
            reader = option_vectors(probes)[read_layer]
            edit = replace(edit, read_layer=read_layer, reader=reader, next_reader=None)
        symbols = list(self.engine.prompter.format.symbols)
        edit = replace(edit, in_stream=True, layer=layer, alpha=alpha, validation={})
        return replace(edit, alphabets=[symbols], jacobian=self.jacobian[layer])

    def completed(self, edit: PortableKappa) -> PortableKappa:
        """With every alphabet of labels, as `fit_portable` would have fitted it at that layer."""
        return (
            moved_in_stream(self.engine, edit, edit.layers, self._training_questions)[0]
            if edit.layers
            else edit
        )

    @cached_property
    def jacobian(self) -> Float[Tensor, "layer d_model label"]:
        """Measured for all layers when the first is needed, unless the cache has the study's."""
        return mean_jacobian(self.engine, self._training_questions)

    @property
    def _training_questions(self) -> Sequence[Question]:
        return questions_of(self.study.activations.split("train").prompts)
