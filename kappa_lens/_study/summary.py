"""From finished folds and controls to a `Study`. Nothing here runs the model."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd
import torch

from kappa_lens import __version__
from kappa_lens._errors import warn
from kappa_lens._maths.options import Logits
from kappa_lens._measures import compare_signals, doubt_by_prompt
from kappa_lens._origin import count_seen
from kappa_lens._prompts import questions_of
from kappa_lens._questions.question import SPLITS
from kappa_lens._study import cautions, tables
from kappa_lens._study.bench import Bench, Fold
from kappa_lens._study.elsewhere import Elsewhere
from kappa_lens._study.result import RESULTS_FORMAT, Study
from kappa_lens._study.scores import Guess, Scores
from kappa_lens._study.verdict import verdict


def summarise(
    bench: Bench,
    folds: Sequence[Fold],
    controls: Sequence[Mapping[str, Logits]],
    elsewhere: Elsewhere,
) -> Study:
    """`controls` has each fold's logits by control, or nothing where they were not run."""
    plan, first, folded = bench.plan, folds[0], len(folds) > 1
    with bench.timed("measures"):
        scores, doubt = joined(folds, controls, plan.seed)
        by_layer = tables.layers(scores, folds, bands=bool(controls))
    names, test, origin = list(first.tested), scores.rows, first.activations.origin
    notes = [
        *cautions.about_folds(plan, folds, scores, may_fold=not folded),
        *cautions.about_side_effects(elsewhere.text_kl.get(plan.edit, 0)),
    ]
    if bench.engine.model.user_points:
        notes.append("Your hooks were active, so every number describes the hooked model.")
    counts = {**Counter(question.split for question in plan.questions), "test": scores.n_questions}
    rivals = [name for name in plan.rivals if not scores.overflows(name)]
    rival = scores.best(rivals) if rivals and scores.has_answers else None
    is_edited = any(fold.edits[plan.edit].layers for fold in folds)
    layer = None if folded else first.probes.best_layer
    control_names = [*controls[0], *scores.averaged] if controls else []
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
        "verdict": verdict(scores, plan.edit, is_edited, rivals, layer, elsewhere),
        "questions": {split: counts[split] for split in SPLITS},
        "splits": {name: [q.id for q in plan.questions if q.split == name] for name in SPLITS},
        "test_prompts": len(test),
        "test_clusters": len(set(test.clusters)),
        "chance": scores.accuracy(Guess.CHANCE),
        "commonest_slot": scores.accuracy(Guess.SLOT),
        "prompt": test.prompts[0].text,
        "knowledge_layer": first.probes.best_layer,
        "methods": tables.methods(scores, folds, elsewhere.text_kl),
        "lead": rival and {"baseline": rival} | scores.gain(plan.edit, rival).columns(),
        "controls": {f"{name}_accuracy": scores.accuracy(name) for name in control_names},
        "comparisons": tables.comparisons(scores),
        "formats": elsewhere.formats,
        "texts": elsewhere.texts,
        "doubt": compare_signals(doubt, test.clusters, plan.seed),
        "categories": tables.categories(scores, names),
        "examples": tables.examples(scores),
        "layers": by_layer,
        "sweep": [{"fold": i} | row for i, fold in enumerate(folds) for row in fold.sweep],
        "timings": dict(bench.timings),
        "seconds": time.perf_counter() - bench.started,
    }
    warn(*notes, depth=2)
    edits = {name: edit for name, edit in first.edits.items() if name != "base"}
    frames = tables.predictions(scores, names), tables.coordinates(first, plan.edit), doubt
    return Study(results, *frames, first.probes, edits, first.activations)


def joined(
    folds: Sequence[Fold], controls: Sequence[Mapping[str, Logits]], seed: int
) -> tuple[Scores, pd.DataFrame]:
    """The scores and the doubt of every fold's test rows, in the order of the prompts."""
    rows, order = torch.tensor([r for fold in folds for r in fold.activations.rows("test")]).sort()
    logits = {n: torch.cat([f.tested[n].logits for f in folds])[order] for n in folds[0].tested}
    averaged = {}
    if controls:
        logits |= {name: torch.cat([c[name] for c in controls])[order] for name in controls[0]}
        draws = [torch.stack([t.correct for t in fold.random_edits]).mean(0) for fold in folds]
        averaged["random_edit"] = torch.cat(draws)[order]
    n_seen, doubts = 0, []
    for fold in folds:
        test = fold.activations.split("test")
        n_seen += count_seen(questions_of(test.prompts), [fold.probes.origin])
        doubts.append(doubt_by_prompt(fold.probes, test))
    tested = folds[-1].activations.select(rows.tolist())
    doubt = pd.concat(doubts).iloc[order.tolist()].reset_index(drop=True)
    return Scores(tested, logits, seed, n_seen=n_seen, averaged=averaged), doubt
