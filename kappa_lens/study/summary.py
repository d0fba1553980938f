"""From finished folds and controls to a `Study`. Nothing here runs the model."""

import time
from collections import Counter
from collections.abc import Sequence

from kappa_lens import __version__
from kappa_lens.data.questions import SPLITS
from kappa_lens.probing.gap import compare_signals
from kappa_lens.study import diagnostics, tables
from kappa_lens.study.controls.robustness import Robustness
from kappa_lens.study.controls.run import Controls
from kappa_lens.study.joining import joined, joined_doubt
from kappa_lens.study.result import RESULTS_FORMAT, Study
from kappa_lens.study.runner import Fold, StudyRunner
from kappa_lens.study.scores import Guess
from kappa_lens.study.seeds import Repeats
from kappa_lens.study.verdict.answers import Case, probe_to_judge, verdict
from kappa_lens.study.verdict.decomposition import GapDecomposition
from kappa_lens.utils.errors import warn


def summarise(
    bench: StudyRunner,
    folds: Sequence[Fold],
    controls: Sequence[Controls],
    robustness: Robustness,
    repeats: Repeats,
) -> Study:
    """`controls` has each fold's, or nothing where they were not run."""
    plan, first, folded = bench.plan, folds[0], len(folds) > 1
    with bench.timed("measures"):
        scores, doubt = joined(folds, controls, plan.seed), joined_doubt(folds)
        by_layer = tables.layers(folds, plan.seed, bands=bool(controls))
    names, test, origin = list(first.tested), scores.rows, first.activations.origin
    notes = [
        *diagnostics.about_folds(plan, folds, scores, may_fold=not folded),
        *diagnostics.about_side_effects(robustness.text_kl.get(plan.edit, 0)),
    ]
    notes += [note for note in dict.fromkeys(bench.engine.notes) if note not in notes]
    if bench.engine.model.user_points:
        notes.append("Your hooks were active, so every number describes the hooked model.")
        notes += [diagnostics.ONLY_OWN] if plan.portable else []
    counts = {**Counter(question.split for question in plan.questions), "test": scores.n_questions}
    rivals = [name for name in plan.rivals if not scores.overflows(name)]
    rival = scores.best(rivals) if rivals and scores.has_answers else None
    edited = {name for fold in folds for name, edit in fold.edits.items() if edit.layers}
    layer = None if folded else first.probes.best_layer
    case = Case(probe_to_judge(first, plan.seed), plan.edit, edited, rivals, layer)
    account = None
    if controls and scores.has_answers:
        formats = Counter(c.stands_for["other_format"] for c in controls)
        account = GapDecomposition(scores, case.probe, formats.most_common(1)[0][0])
    trained = []
    if "loreft" in plan.extras and "loreft" in names:
        trained = tables.against_loreft(scores, plan.edit, robustness, bench.timings)
    results = {
        "kind": "results",
        "format": RESULTS_FORMAT,
        "version": __version__,
        "model": origin["model"],
        "data": plan.name,
        "seed": plan.seed,
        "recipe": plan.recipe,
        "label_free": bool(plan.label_free),
        "edit": plan.edit,
        "dtype": origin["dtype"],
        "device": str(bench.engine.model.device),
        "origin": dict(origin),
        "folds": len(folds) if folded else None,
        "warnings": [*plan.source_warnings, *notes],
        "verdict": verdict(scores, case, robustness, account),
        "knew": account and account.record(),
        "questions": {split: counts[split] for split in SPLITS},
        "splits": {name: [q.id for q in plan.questions if q.split == name] for name in SPLITS},
        "test_prompts": len(test),
        "test_clusters": len(set(test.clusters)),
        "chance": scores.accuracy(Guess.CHANCE),
        "commonest_slot": scores.accuracy(Guess.SLOT),
        "prompt": test.prompts[0].text,
        "knowledge_layer": first.probes.best_layer,
        "methods": tables.methods(scores, folds, robustness.text_kl),
        "lead": rival and {"baseline": rival} | scores.gain(plan.edit, rival).columns(),
        "controls": tables.controls(scores),
        "label_curve": controls[0].label_curve if controls else [],
        "seeds": repeats.methods,
        "seed_layers": repeats.layers,
        "spread": repeats.spread(),
        "comparisons": tables.comparisons(scores),
        "loreft": trained,
        "formats": robustness.formats,
        "texts": robustness.texts,
        "harm": robustness.harm,
        "doubt": compare_signals(doubt, test.clusters, plan.seed),
        "categories": tables.categories(scores, names),
        "examples": tables.examples(scores),
        "layers": by_layer,
        "sweep": [{"fold": i} | row for i, fold in enumerate(folds) for row in fold.sweep],
        "timings": dict(bench.timings),
        "seconds": time.perf_counter() - bench.started,
    }
    warn(*notes, depth=2)
    general = bench.fitter.general_edit if "general_probe" in names else None
    edits = {name: edit for name, edit in first.edits.items() if name != "base"}
    frames = tables.predictions(scores, names), tables.coordinates(first, plan.edit), doubt
    return Study(results, *frames, first.probes, edits, first.activations, general)
