"""Ask each method for its candidates, and choose among them on validation data alone."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.edits.base import Candidate, Edit, Method, Rescoring, Training
from kappa_lens.edits.kappa import KappaSweep, no_edit
from kappa_lens.engine import Outcome
from kappa_lens.maths.intervals import mean_bands, standard_error
from kappa_lens.maths.options import agreement, divergence, has_choice, is_right, masked
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.probes import best_temperature, read_knowledge
from kappa_lens.utils.errors import KappaLensError


@dataclass(frozen=True)
class Trial:
    """A candidate's result on some prompts. Only an edit has an `outcome`."""

    candidate: Candidate
    logits: Float[Tensor, "prompt option"]
    correct: Float[Tensor, " prompt"]
    outcome: Outcome | None

    @property
    def accuracy(self) -> float:
        return self.correct.nanmean().item()

    @property
    def size(self) -> float:
        """The edit's norm over the residual's, summed over its layers."""
        return self.outcome.edit_norms.sum(-1).mean().item() if self.outcome else 0.0

    def side_effects(self) -> dict[str, Any]:
        if self.outcome is None:
            return {"edit_norm": None, "option_mass": None}
        return {"edit_norm": self.size, "option_mass": self.outcome.option_mass.mean().item()}

    def stays_on_options(self, base: "Trial") -> bool:
        """Whether the model's real next token is still an option, about as often as before."""
        if self.outcome is None or base.outcome is None:
            return True
        if not has_choice(self.logits).all():
            return False
        top, top_before = (t.top_is_option.double().mean() for t in (self.outcome, base.outcome))
        mass, mass_before = self.outcome.option_mass.mean(), base.outcome.option_mass.mean()
        return bool(top >= top_before - 0.05 and mass >= 0.8 * mass_before)


def read_probe(training: Training) -> list[Rescoring]:
    """The method that answers with the knowledge probe itself."""
    probes = training.probes
    return [Rescoring(partial(read_knowledge, probes), {"layers": [probes.best_layer]})]


def read_option_probe(training: Training) -> list[Rescoring]:
    probes = training.probes
    return [Rescoring(probes.read_options, {"layers": [probes.option_layer]})]


def propose(
    methods: Mapping[str, Method], trainings: Mapping[str, Training]
) -> dict[str, list[Candidate]]:
    """Each method's candidates, after those of the unedited model and the probe."""
    usual = trainings["base"]
    proposed: dict[str, list[Candidate]] = {"base": [no_edit(usual.probes)]}
    for name, method in {"knowledge_probe": read_probe, **methods}.items():
        found = method(training := trainings.get(name, usual))
        is_list = isinstance(found, Sequence) and len(found) > 0
        if not is_list or not all(isinstance(candidate, Candidate) for candidate in found):
            raise KappaLensError(
                f"The method {name!r} must return a list of kl.Edit or kl.Rescoring."
            )
        for edit in edits_among(found):
            if not edit.origin:
                object.__setattr__(edit, "origin", training.probes.origin)  # it may be frozen
        proposed[name] = list(found)
    return proposed


def edits_among(candidates: Iterable[Candidate]) -> list[Edit]:
    return [candidate for candidate in candidates if isinstance(candidate, Edit)]


def trials_of(
    candidates: Iterable[Candidate], rows: Activations, outcomes: Iterator[Outcome]
) -> list[Trial]:
    """Each edit among the candidates takes the next outcome."""
    trials = []
    for candidate in candidates:
        if isinstance(candidate, Rescoring):
            outcome, logits = None, _rescored(candidate, rows)
        else:
            logits = (outcome := next(outcomes)).option_logits
        trials.append(Trial(candidate, logits, is_right(logits, rows.answers), outcome))
    return trials


def select(
    methods: Mapping[str, Method],
    trainings: Mapping[str, Training],
    candidates: Mapping[str, list[Candidate]],
    outcomes: Iterable[Outcome],
) -> tuple[dict[str, Candidate], list[dict[str, Any]]]:
    """Each method's chosen candidate, and a row for every setting that was tried.

    `kappa` chooses among no edit and all the KAPPA edits that share the usual probes.
    """
    usual, remaining = trainings["base"], iter(outcomes)
    trials = {
        name: trials_of(proposed, trainings.get(name, usual).validation, remaining)
        for name, proposed in candidates.items()
    }
    (base,), (probe,) = trials["base"], trials["knowledge_probe"]
    kappas = [base]
    for name, method in methods.items():
        if isinstance(method, KappaSweep) and trainings.get(name, usual) is usual:
            kappas += trials[name]
    pools = {"base": [base], "knowledge_probe": [probe], "kappa": kappas} | trials
    best = {name: choose(pool, base, usual.validation.clusters) for name, pool in pools.items()}
    calibrated = probe.logits / best_temperature(usual.probes)
    probes = read_probe, read_option_probe
    tuned = [name for name in methods if methods[name] not in probes and name != "general_probe"]
    listed = [(name, trial) for name in ("base", *tuned) for trial in trials[name]]
    sweep = [
        {"method": name}
        | _flat_settings(trial.candidate.settings)
        | {"accuracy": trial.accuracy, "agr": agreement(trial.logits, probe.logits)}
        | {"kld": divergence(trial.logits, calibrated)}
        | trial.side_effects()
        | {"eligible": trial.stays_on_options(base), "chosen": trial is best[name]}
        for name, trial in listed
    ]
    correct = torch.stack([trial.correct for _, trial in listed], 1).numpy()
    bands = mean_bands(correct, usual.validation.clusters, usual.seed)
    for row, low, high in zip(sweep, *bands, strict=True):
        row |= {"accuracy_low": float(low), "accuracy_high": float(high)}
    return {name: trial.candidate for name, trial in best.items()}, sweep


def _flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(settings)
    if layers := flat.pop("layers", None):
        return {"n_layers": len(layers), "first_layer": min(layers)} | flat
    return flat


def _rescored(candidate: Rescoring, rows: Activations) -> Float[Tensor, "prompt option"]:
    unkeyed = [replace(p, question=replace(p.question, answer=None)) for p in rows.prompts]
    blind = replace(rows, answers=torch.full_like(rows.answers, -1), prompts=unkeyed)
    logits = torch.as_tensor(candidate.score(blind)).detach().float().cpu()
    if logits.shape != rows.option_logits.shape:
        raise KappaLensError(
            f"A method scored with shape {list(logits.shape)}; return one logit a prompt and "
            f"option, {list(rows.option_logits.shape)}."
        )
    logits = masked(logits, rows.n_options)
    if not has_choice(logits).all():
        raise KappaLensError("A method scored NaN or infinity; return finite logits.")
    return logits


def choose_weight(trials: Sequence[Trial], clusters: Sequence[int]) -> Trial:
    """Of a portable edit, whose first trial is no edit. It stays unless one is clearly better.

    Within noise of the best, α is the nearest to 1, which counts reader and model alike. The
    smallest that does as well here would be too weak for other prompts.
    """
    unedited = trials[0]
    helpful = [
        trial
        for trial in trials
        if trial.stays_on_options(unedited) and not _within_noise(unedited, trial, clusters)
    ]
    if not helpful:
        return unedited
    best = max(helpful, key=lambda trial: trial.accuracy)
    return min(
        (trial for trial in helpful if _within_noise(trial, best, clusters)),
        key=lambda trial: (abs(math.log(trial.candidate.settings["alpha"])), -trial.accuracy),
    )


def _within_noise(trial: Trial, best: Trial, clusters: Sequence[int]) -> bool:
    shortfall = best.correct - trial.correct
    return shortfall.mean().item() <= standard_error(shortfall.numpy(), clusters)


def choose(trials: Sequence[Trial], base: Trial, clusters: Sequence[int]) -> Trial:
    """The smallest edit within one standard error of the best that stays on the options.

    If none stays on them, the smallest of all.
    """
    eligible = [trial for trial in trials if trial.stays_on_options(base)]
    if not eligible:
        return min(trials, key=lambda trial: trial.size if trial.size >= 0 else math.inf)  # NaN
    best = max(eligible, key=lambda trial: (trial.accuracy, -trial.size))
    as_good = (trial for trial in eligible if _within_noise(trial, best, clusters))
    return min(as_good, key=lambda trial: (trial.size, -trial.accuracy))
