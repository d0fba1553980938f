"""Try each method's candidates on validation, and choose one for each. No test row is seen."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kappa_lens.data.origin import Origin
from kappa_lens.edits.base import Candidate, Edit, Rescoring, Training
from kappa_lens.engine import Outcome
from kappa_lens.maths.intervals import mean_bands, standard_error
from kappa_lens.maths.options import Logits, has_choice, masked
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.probes import best_temperature
from kappa_lens.study.methods import KNOWLEDGE_PROBE, FoldData, LeftOut, Role, StudyMethod
from kappa_lens.study.saving.stored_edits import attributes_of, from_attributes
from kappa_lens.study.scores import BASE, Result, Scores
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.timing import Timer

# An edit is eligible if the next token is an option nearly as often as before, and the options
# keep most of their probability.
_MOST_LOST_TOP_TOKENS = 0.05
_LEAST_KEPT_MASS = 0.8


@dataclass(frozen=True)
class Tuning:
    """What validation found.

    Attributes:
        chosen: Each method's best result on validation, with its candidate.
        sweep: A row for every setting that was tried.
        notes: Which methods were left out, and why.
    """

    chosen: dict[str, Result]
    sweep: list[dict[str, Any]]
    notes: list[str]


def tune(fold: FoldData, methods: Sequence[StudyMethod], timer: Timer, keep: bool) -> Tuning:
    """Try all the methods' edits in one pass, and then those of any that wait for the others.

    With `keep`, the engine keeps the validation batches for later edits.
    """
    with timer.stage("probes"):
        trainings = {method.name: method.training(fold) for method in methods}
    validation = fold.training.validation
    first = [method for method in methods if not method.waits]
    waiting = [method for method in methods if method.waits]

    tried: dict[str, list[Result]] = {}
    chosen: dict[str, Result] = {}
    notes: list[str] = []
    for group in (first, waiting):
        candidates, left_out = _propose(fold, group, timer)
        notes += left_out
        with timer.stage("sweep"):
            edits = edits_among(each for own in candidates.values() for each in own)
            is_needed_again = keep or (group is first and bool(waiting))
            outcomes = iter(
                fold.engine.steer(
                    validation.prompts, edits, "Tuning", paired=False, keep=is_needed_again
                )
            )
            for name, own in candidates.items():
                tried[name] = results_of(own, trainings[name].validation, outcomes)
            for method in group:
                if pool := _pool_of(method, tried, trainings):
                    best = choose(pool, tried[BASE][0], validation.clusters)
                    assert best.candidate is not None
                    chosen[method.name], fold.chosen[method.name] = best, best.candidate

    with timer.stage("sweep"):
        sweep = _sweep_rows(fold.training, methods, tried, chosen)
    in_order = {method.name: chosen[method.name] for method in methods if method.name in chosen}
    return Tuning(in_order, sweep, notes)


def _propose(
    fold: FoldData, methods: Sequence[StudyMethod], timer: Timer
) -> tuple[dict[str, list[Candidate]], list[str]]:
    """Ask each method for its candidates. Also return why any was left out."""
    candidates, notes = {}, []
    for method in methods:
        if method.propose is None:
            continue
        try:
            with timer.stage(method.stage):
                proposed = method.propose(fold)
        except LeftOut as reason:
            notes.append(str(reason))
            continue
        origin = method.training(fold).probes.origin
        candidates[method.name] = [_with_origin(candidate, origin) for candidate in proposed]
    return candidates, notes


def _with_origin(candidate: Candidate, origin: Origin) -> Candidate:
    """Return the candidate. An edit that has no origin is copied, and the copy gets this one."""
    if not isinstance(candidate, Edit) or candidate.origin:
        return candidate
    return from_attributes(type(candidate), attributes_of(candidate) | {"origin": origin})


def _pool_of(
    method: StudyMethod, tried: Mapping[str, list[Result]], trainings: Mapping[str, Training]
) -> list[Result]:
    """List the results among which a method chooses."""
    names = [name for name in method.pool or [method.name] if name in tried]
    alike = [name for name in names if trainings[name] is trainings[method.name]]
    return [result for name in alike for result in tried[name]]


def edits_among(candidates: Iterable[Candidate]) -> list[Edit]:
    return [candidate for candidate in candidates if isinstance(candidate, Edit)]


def results_of(
    candidates: Iterable[Candidate], rows: Activations, outcomes: Iterator[Outcome]
) -> list[Result]:
    """Score the candidates on `rows`. Each edit among them takes the next of `outcomes`."""
    results = []
    for candidate in candidates:
        if isinstance(candidate, Rescoring):
            outcome = None
            logits = _rescored(candidate, rows)
        else:
            outcome = next(outcomes)
            logits = outcome.option_logits
        results.append(Result.of(logits, rows, candidate=candidate, outcome=outcome))
    return results


def _rescored(candidate: Rescoring, rows: Activations) -> Logits:
    """Call a rescoring on rows whose answers are hidden, and check what it returns."""
    prompts = [replace(p, question=replace(p.question, answer=None)) for p in rows.prompts]
    blind = replace(rows, answers=torch.full_like(rows.answers, -1), prompts=prompts)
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


def choose(results: Sequence[Result], base: Result, clusters: Sequence[int]) -> Result:
    """Choose the smallest eligible edit that is within one standard error of the best.

    If none is eligible, choose the smallest of all.
    """
    eligible = [result for result in results if is_eligible(result, base)]
    if not eligible:
        return min(results, key=lambda result: math.inf if math.isnan(result.size) else result.size)
    best = max(eligible, key=lambda result: (result.accuracy, -result.size))
    as_good = [result for result in eligible if _within_noise(result, best, clusters)]
    return min(as_good, key=lambda result: (result.size, -result.accuracy))


def choose_weight(results: Sequence[Result], clusters: Sequence[int]) -> Result:
    """Choose a portable edit's α. The first result is no edit, which stays unless clearly beaten.

    Within noise of the best, α is the nearest to 1, which counts reader and model alike. The
    smallest that does as well here would be too weak for other prompts.
    """
    unedited = results[0]
    helpful = [
        result
        for result in results
        if is_eligible(result, unedited) and not _within_noise(unedited, result, clusters)
    ]
    if not helpful:
        return unedited
    best = max(helpful, key=lambda result: result.accuracy)
    as_good = [result for result in helpful if _within_noise(result, best, clusters)]
    return min(as_good, key=lambda each: (abs(math.log(each.settings["alpha"])), -each.accuracy))


def is_eligible(result: Result, base: Result) -> bool:
    """Say whether the model's real next token is still an option, about as often as before."""
    edited, unedited = result.outcome, base.outcome
    if edited is None or unedited is None:
        return True
    if not has_choice(edited.option_logits).all():
        return False
    on_top, on_top_before = (each.top_is_option.double().mean() for each in (edited, unedited))
    keeps_top = on_top >= on_top_before - _MOST_LOST_TOP_TOKENS
    keeps_mass = edited.option_mass.mean() >= _LEAST_KEPT_MASS * unedited.option_mass.mean()
    return bool(keeps_top and keeps_mass)


def _within_noise(result: Result, best: Result, clusters: Sequence[int]) -> bool:
    shortfall = best.correct - result.correct
    return shortfall.mean().item() <= standard_error(shortfall.numpy(), clusters)


def _sweep_rows(
    training: Training,
    methods: Sequence[StudyMethod],
    tried: Mapping[str, list[Result]],
    chosen: Mapping[str, Result],
) -> list[dict[str, Any]]:
    """Describe every setting that was tried. A probe has no settings to choose among."""
    names = [method.name for method in methods if method.role is not Role.PROBE]
    listed = {(name, n): result for name in names for n, result in enumerate(tried.get(name, []))}
    reference: dict[Any, Result] = {KNOWLEDGE_PROBE.name: chosen[KNOWLEDGE_PROBE.name]}
    rows, temperature = training.validation, best_temperature(training.probes)
    scores = Scores(rows, listed | reference, training.seed, temperature=temperature)
    correct = torch.stack([result.correct for result in listed.values()], 1).numpy()
    lows, highs = mean_bands(correct, rows.clusters, training.seed)

    sweep = []
    for ((name, number), result), low, high in zip(listed.items(), lows, highs, strict=True):
        sweep.append(
            {
                "method": name,
                **_flat_settings(result.settings),
                "accuracy": result.accuracy,
                **scores.closeness((name, number)),
                **result.side_effects(),
                "eligible": is_eligible(result, tried[BASE][0]),
                "chosen": result is chosen[name],
                "accuracy_low": float(low),
                "accuracy_high": float(high),
            }
        )
    return sweep


def _flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(settings)
    if layers := flat.pop("layers", None):
        return {"n_layers": len(layers), "first_layer": min(layers)} | flat
    return flat
