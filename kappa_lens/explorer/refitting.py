"""Refit a study's edits at any layer and strength."""

from abc import ABC, abstractmethod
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
from kappa_lens.probing.probes import option_probe
from kappa_lens.study.portable.in_stream import moved_in_stream
from kappa_lens.study.result import Study


@dataclass(frozen=True)
class Refitter(ABC):
    """Moves one of a study's edits. With α = 0 the result is empty."""

    engine: Engine
    study: Study

    @property
    @abstractmethod
    def setting(self) -> tuple[int, float]:
        """The study's own layer and α, which is 0 where validation chose not to edit."""

    @abstractmethod
    def preview(self, layer: int, alpha: float) -> Kappa | PortableKappa:
        """Return an edit that is good for the explorer's own prompts, fast enough for a slider."""

    def export(self, layer: int, alpha: float) -> Kappa | PortableKappa:
        """Return the edit that a user may take away."""
        return self.preview(layer, alpha)

    def lacks_jacobian(self, layer: int) -> bool:
        """Say whether a preview at this layer must first measure the Jacobian, which is slow."""
        return False


@dataclass(frozen=True)
class KappaRefitter(Refitter):
    """Moves the paper's edit, which keeps its number of layers and its β."""

    edit: Kappa

    @property
    def setting(self) -> tuple[int, float]:
        return min(self.edit.layers, default=self.study.probes.best_layer), self.edit.alpha

    def preview(self, layer: int, alpha: float) -> Kappa:
        edit, probes = self.edit, self.study.probes
        if not alpha:
            return no_edit(probes)
        stop = min(layer + max(len(edit.layers), 1), self.engine.model.n_layers)
        moved = fit_kappa(probes, layers=range(layer, stop), alpha=alpha, beta=edit.beta)
        return replace(moved, span=edit.span)


@dataclass(frozen=True)
class PortableRefitter(Refitter):
    """Moves the portable edit. Before the last layer it writes along the Jacobian."""

    edit: PortableKappa

    @property
    def setting(self) -> tuple[int, float]:
        return self.edit.last_layer, self.edit.alpha

    def preview(self, layer: int, alpha: float) -> PortableKappa:
        """Return an edit that, along the Jacobian, can write only the study's own symbols."""
        edit, probes = self.edit, self.study.probes
        if (layer, alpha) == self.setting:
            return edit
        edit = replace(edit, alpha=alpha, validation={})
        if layer == edit.last_layer:
            return edit
        if layer < edit.read_layer:  # the option probe can read at any layer
            probe = option_probe(probes)
            (read_layer,) = probe.best_site(last_layer=layer)
            reader = probe.weights[read_layer]
            edit = replace(edit, read_layer=read_layer, reader=reader, next_reader=None)
        return replace(
            edit,
            in_stream=True,
            layer=layer,
            alphabets=[list(self.engine.prompter.format.symbols)],
            jacobian=self._jacobian[layer],
        )

    def export(self, layer: int, alpha: float) -> PortableKappa:
        """Return an edit that writes every alphabet of labels, as one from `fit_portable` does."""
        edit = self.preview(layer, alpha)
        if not (edit.in_stream and edit.layers):
            return edit
        return moved_in_stream(self.engine, edit, edit.layers, self._training_questions)[0]

    def lacks_jacobian(self, layer: int) -> bool:
        is_measured = "_jacobian" in vars(self)  # where `cached_property` keeps it
        return layer != self.edit.last_layer and not is_measured

    @cached_property
    def _jacobian(self) -> Float[Tensor, "layer d_model label"]:
        """The Jacobian at all layers, which is measured unless the cache has the study's."""
        return mean_jacobian(self.engine, self._training_questions)

    @property
    def _training_questions(self) -> Sequence[Question]:
        return questions_of(self.study.activations.split("train").prompts)


def refitters_for(engine: Engine, study: Study) -> dict[str, Refitter]:
    """Make a refitter for each edit that the study's probes allow, under its method's name."""
    # "kappa-1" needs the answer key. Questions without one give only the label-free edit.
    has_answer_key = "kappa-1" in study.edits
    kappa_name = "kappa" if has_answer_key else "kappa-label-free"
    portable, kappa = study.edits.get("kappa-portable"), study.edits.get(kappa_name)

    refitters: dict[str, Refitter] = {}
    if isinstance(portable, PortableKappa):
        refitters["kappa-portable"] = PortableRefitter(engine, study, portable)
    if isinstance(kappa, Kappa):
        refitters[kappa_name] = KappaRefitter(engine, study, kappa)
    return refitters
