"""Gather what a study's stages found into a `Study`. Nothing here runs the model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kappa_lens import __version__
from kappa_lens.data.questions import SPLITS
from kappa_lens.probing.gap import compare_signals
from kappa_lens.probing.kinds import Probe
from kappa_lens.study import diagnostics, tables
from kappa_lens.study.controls.combined import OTHER_FORMAT
from kappa_lens.study.fold import Fold, joined, joined_doubt
from kappa_lens.study.harm.robustness import Robustness
from kappa_lens.study.methods import GENERAL_PROBE, LOREFT, PORTABLE_KAPPA, Role, study_edit
from kappa_lens.study.result import RESULTS_FORMAT, Study
from kappa_lens.study.runner import StudyRunner
from kappa_lens.study.scores import BASE, CHANCE, COMMONEST_SLOT, Scores
from kappa_lens.study.seeds import SeedResults
from kappa_lens.study.tables import Row
from kappa_lens.study.verdict.answers import probe_to_judge, verdict
from kappa_lens.study.verdict.case import Case
from kappa_lens.study.verdict.decomposition import GapDecomposition


@dataclass(frozen=True)
class Findings:
    """What the stages returned.

    Attributes:
        notes: The controls' and the repeats' warnings.
        is_pending: Whether those stages are still to come.
    """

    folds: Sequence[Fold]
    layers: list[Row]
    label_curve: list[Row] = field(default_factory=list)
    robustness: Robustness = field(default_factory=Robustness)
    repeats: SeedResults = field(default_factory=SeedResults)
    notes: Sequence[str] = ()
    is_pending: bool = False


def summarise(runner: StudyRunner, found: Findings) -> Study:
    """Make the tables and the verdict, over the test rows of all the folds."""
    folds, first, robustness = found.folds, found.folds[0], found.robustness
    with runner.timer.stage("measures"):
        scores, doubt = joined(folds), joined_doubt(folds)
    edit, names = study_edit(runner.config).name, scores.among(first.tested)
    case = replace(
        _case(folds, scores, edit),
        skipped=runner.config.skip,
        is_pending=found.is_pending and runner.config.controls,
    )
    parts = _decomposition(folds, scores, case.probe)
    trained = []
    if LOREFT.name in names:
        trained = tables.against_loreft(scores, first, edit, robustness, runner.timer.seconds)

    results = {
        **_what_was_run(runner, folds),
        "pending": found.is_pending,
        "warnings": _warnings(runner, found, scores, case),
        "verdict": verdict(scores, case, robustness, parts),
        "knew": parts.record() if parts else None,
        **_what_was_asked(runner, scores),
        "knowledge_layer": first.probes.best_layer,
        "methods": tables.methods(scores, names, folds, robustness.text_kl),
        "lead": _lead_over_baselines(scores, case),
        "controls": tables.controls(scores),
        "label_curve": found.label_curve,
        "seeds": found.repeats.methods,
        "seed_layers": found.repeats.layers,
        "spread": found.repeats.spread(),
        "comparisons": tables.comparisons(scores, first.methods),
        "loreft": trained,
        "formats": robustness.formats,
        "texts": robustness.texts,
        "harm": robustness.harm,
        "doubt": compare_signals(doubt, scores.rows.clusters, runner.config.seed),
        "categories": tables.categories(scores, names),
        "examples": tables.examples(scores),
        "layers": found.layers,
        "sweep": tables.sweep(folds),
        "timings": dict(runner.timer.seconds),
        "seconds": runner.timer.total,
    }
    return Study(
        results=results,
        predictions=tables.predictions(scores, names),
        coordinates=tables.coordinates(first, edit),
        doubt=doubt,
        probes=first.probes,
        edits={name: first.edits[name] for name in scores.among(first.edits) if name != BASE},
        activations=first.activations,
        general=runner.fitter.general_edit if GENERAL_PROBE.name in names else None,
        later_folds=[(fold.probes, fold.activations.rows("test")) for fold in folds[1:]],
    )


def _what_was_run(runner: StudyRunner, folds: Sequence[Fold]) -> dict[str, Any]:
    config, origin = runner.config, folds[0].activations.origin
    return {
        "kind": "results",
        "format": RESULTS_FORMAT,
        "version": __version__,
        "model": origin["model"],
        "data": runner.data.name,
        "seed": config.seed,
        "recipe": config.recipe_name,
        "label_free": bool(config.label_free),
        "edit": study_edit(config).name,
        "dtype": origin["dtype"],
        "device": str(runner.engine.model.device),
        "origin": dict(origin),
        "folds": len(folds) if len(folds) > 1 else None,
    }


def _what_was_asked(runner: StudyRunner, scores: Scores) -> dict[str, Any]:
    questions = runner.data.questions
    ids = {split: [q.id for q in questions if q.split == split] for split in SPLITS}
    counts = {split: len(own) for split, own in ids.items()}
    counts["test"] = scores.n_questions  # over all the folds
    return {
        "questions": counts,
        "splits": ids,
        "test_prompts": len(scores.rows),
        "test_clusters": len(set(scores.rows.clusters)),
        "chance": scores.accuracy(CHANCE),
        "commonest_slot": scores.accuracy(COMMONEST_SLOT),
        "prompt": scores.rows.prompts[0].text,
    }


def _warnings(runner: StudyRunner, found: Findings, scores: Scores, case: Case) -> list[str]:
    notes = [
        *diagnostics.check_folds(runner, found.folds, scores, may_fold=len(found.folds) == 1),
        *diagnostics.check_saved_edits(found.folds, [case.edit, PORTABLE_KAPPA.name]),
        *diagnostics.check_side_effects(case, found.robustness.text_kl.get(case.edit, 0)),
        *found.notes,
        *runner.engine.notes,
    ]
    if runner.engine.model.user_points:
        notes.append("Your hooks were active, so every number describes the hooked model.")
        if PORTABLE_KAPPA.name in case.edited:
            notes.append(diagnostics.ONLY_OWN)
    return [*runner.data.source_warnings, *dict.fromkeys(notes)]


def _case(folds: Sequence[Fold], scores: Scores, edit: str) -> Case:
    first = folds[0]
    baselines = [method.name for method in first.methods if method.role is Role.BASELINE]
    edited = {name for fold in folds for name, chosen in fold.edits.items() if chosen.layers}
    probe = probe_to_judge(first)
    return Case(
        probe=probe,
        edit=edit,
        edited=edited,
        rivals=[name for name in baselines if not scores.overflows(name)],
        layer=first.probe_layers[probe] if len(folds) == 1 else None,
        n_folds=len(folds),
        empty_in_first_fold={name for name in edited if not first.edits[name].layers},
    )


def _decomposition(
    folds: Sequence[Fold], scores: Scores, probe: type[Probe]
) -> GapDecomposition | None:
    if OTHER_FORMAT.name not in scores.results or not scores.has_answers:
        return None
    formats = Counter(str(fold.scores.results[OTHER_FORMAT.name].stands_for) for fold in folds)
    ((commonest, _),) = formats.most_common(1)
    return GapDecomposition(scores, probe, commonest)


def _lead_over_baselines(scores: Scores, case: Case) -> Row | None:
    if not (case.rivals and scores.has_answers):
        return None
    best = scores.best(case.rivals)
    return {"baseline": best} | scores.gain(case.edit, best).columns()
