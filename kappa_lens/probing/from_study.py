"""Let a study stand in for its probes and activations, in folders that cannot import `Study`."""

from typing import Protocol, runtime_checkable

from kappa_lens.probing.activations import Activations
from kappa_lens.probing.probes import Probes
from kappa_lens.utils.errors import KappaLensError, require_kind


@runtime_checkable
class StudyLike(Protocol):
    """The parts of a `Study` that the analyses of probes need."""

    @property
    def probes(self) -> Probes: ...

    @property
    def activations(self) -> Activations: ...

    def by_fold(self) -> list[tuple[Probes, Activations]]: ...


def probes_of(fitted: Probes | StudyLike) -> Probes:
    """Return the probes themselves, or a study's."""
    probes = fitted.probes if isinstance(fitted, StudyLike) else fitted
    require_kind(probes, Probes, "a study, or kl.fit_probes(activations)")
    return probes


def activations_of(fitted: Probes | StudyLike, activations: Activations | None) -> Activations:
    """Return the activations that were given, or else a study's own."""
    if activations is not None:
        require_kind(activations, Activations, "kl.collect(model, questions)")
        return activations
    if not isinstance(fitted, StudyLike):
        raise KappaLensError("Only a Study brings its own activations; pass activations too.")
    return fitted.activations
