"""One round of fitting, tuning and testing. A plain study has one; cross-validation, several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from kappa_lens.activations import Activations
from kappa_lens.collection import FollowUp
from kappa_lens.errors import KappaLensError
from kappa_lens.maths.options import agreement, divergence
from kappa_lens.methods.edit import Edit
from kappa_lens.methods.kappa import Kappa, KappaSweep
from kappa_lens.methods.method import Candidate, Method, Rescoring, Training
from kappa_lens.models.batch import Outcome, Steering
from kappa_lens.probes import Probes, fit_probes
from kappa_lens.resources import processes
from kappa_lens.study.random_edits import Imitations
from kappa_lens.study.selection import Trial, choose
from kappa_lens.study.stopwatch import Stopwatch


class Steer(Protocol):
    """`Collector.steer`: all that a fold needs of the model."""

    def __call__(
        self,
        rows: Sequence[int],
        edits: Sequence[Steering],
        description: str,
        follow_up: FollowUp | None = None,
    ) -> tuple[Activations, list[Outcome]]: ...


@dataclass(frozen=True)
class Fold:
    activations: Activations  # every row, with this fold's splits
    probes: Probes
    sweep: list[dict[str, Any]]
    tested: dict[str, Trial]
    random_edits: list[Trial]


def run_fold(
    activations: Activations,
    steer: Steer,
    methods: Mapping[str, Method],
    *,
    recipe: str,
    seed: int,
    random_edits: bool,
    stopwatch: Stopwatch,
    progress: bool,
) -> Fold:
    """`activations` must hold the training and validation rows; the test rows are run here."""
    with stopwatch("probes"):
        # One process fits for all, since machines that round differently might choose differently.
        fit = partial(fit_probes, recipe=recipe, progress=progress)
        (probes,) = processes.shared([activations], fit)
    with stopwatch("sweep"):
        training = Training(
            activations.split("train"), activations.split("validation"), probes, seed
        )
        chosen, sweep = _tune(training, methods, steer, activations.rows("validation"))
    with stopwatch("test"):
        edits = {name: edit for name, edit in chosen.items() if isinstance(edit, Edit)}
        imitate = Imitations(list(edits).index("kappa"), edits["kappa"].layers, seed)
        follow_up = imitate if random_edits else None
        rows = activations.rows("test")
        table, outcomes = steer(rows, list(edits.values()), "Testing", follow_up)
        activations = replace(table, splits=activations.splits)
        test, by_name = activations.split("test"), dict(zip(edits, outcomes, strict=False))
        tested = {name: Trial.of(own, test, by_name.get(name)) for name, own in chosen.items()}
        random = [Trial.of(edits["kappa"], test, outcome) for outcome in outcomes[len(edits) :]]
    return Fold(activations, probes, sweep, tested, random)


def _tune(
    training: Training, methods: Mapping[str, Method], steer: Steer, rows: Sequence[int]
) -> tuple[dict[str, Candidate], list[dict[str, Any]]]:
    candidates = {name: _candidates(name, method, training) for name, method in methods.items()}
    no_edit = Kappa([], [], 0.0, 0.0, training.probes.origin)
    candidates = {"base": [no_edit], **candidates}
    edits = [c for own in candidates.values() for c in own if isinstance(c, Edit)]
    outcomes = iter(steer(rows, edits, "Tuning")[1])
    validation = training.validation
    trials = {
        name: [
            Trial.of(c, validation, next(outcomes) if isinstance(c, Edit) else None) for c in own
        ]
        for name, own in candidates.items()
    }
    (base,) = trials["base"]
    best = {name: choose(own, base, validation.clusters) for name, own in trials.items()}
    kappas = [t for name, m in methods.items() if isinstance(m, KappaSweep) for t in trials[name]]
    probe = Rescoring(training.probes._read, {"layers": [training.probes.best_layer]})
    knowledge = probe.score(validation)
    sweep = [
        {"method": name}
        | _flat_settings(trial.candidate.settings)
        | {"accuracy": trial.accuracy, "agr": agreement(trial.logits, knowledge)}
        | {"kld": divergence(trial.logits, knowledge)}
        | trial.side_effects()
        | {"eligible": trial.stays_on_options(base), "chosen": trial is best[name]}
        for name, own in trials.items()
        for trial in own
    ]
    kappa = choose([base, *kappas], base, validation.clusters).candidate
    leading: dict[str, Candidate] = {"base": no_edit, "knowledge_probe": probe, "kappa": kappa}
    return leading | {name: trial.candidate for name, trial in best.items()}, sweep


def _candidates(name: str, method: Method, training: Training) -> list[Candidate]:
    candidates = method(training)
    if (
        not isinstance(candidates, Sequence)
        or not candidates
        or not all(isinstance(c, Candidate) for c in candidates)
    ):
        raise KappaLensError(f"The method {name!r} must return a list of kl.Edit or kl.Rescoring.")
    for edit in (c for c in candidates if isinstance(c, Edit) and not c.origin):
        object.__setattr__(edit, "origin", training.probes.origin)  # their class may be frozen
    return list(candidates)


def _flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(settings)
    if layers := flat.pop("layers", None):
        return {"n_layers": len(layers), "first_layer": min(layers)} | flat
    return flat
