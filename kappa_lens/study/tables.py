"""Lay a study's test results out as tables. Those that take `scores` cover all the folds."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch

from kappa_lens.data.prompts import questions_of
from kappa_lens.edits.base import Edit
from kappa_lens.edits.kappa import Kappa
from kappa_lens.engine import Engine, mean_jacobian
from kappa_lens.maths.options import centered, has_choice
from kappa_lens.probing.activations import question_rows
from kappa_lens.probing.gap import gap_by_layer
from kappa_lens.probing.geometry import geometry_by_layer
from kappa_lens.study.controls.run import CONTROL_INFOS
from kappa_lens.study.fold import Fold
from kappa_lens.study.harm.robustness import Robustness
from kappa_lens.study.methods import KAPPA, Role, StudyMethod
from kappa_lens.study.scores import BASE, Scores

Row = dict[str, Any]

_EXAMPLES_OF_A_KIND = 3
_SITE = ["layer", "hook_point"]


def methods(
    scores: Scores, names: Sequence[str], folds: Sequence[Fold], text_kl: Mapping[str, float]
) -> list[Row]:
    """Give each method's accuracy, gain and side effects.

    `settings` and `text_kl` are the first fold's, whose edits are saved. With several folds,
    `fold_settings` has each one's.
    """
    rows = []
    for name in names:
        row = {"name": name, "accuracy": scores.accuracy(name)} | scores.closeness(name)
        row |= scores.gain(name).columns()
        for kind, questions in _changed(scores, name).items():
            row[kind] = None if pd.isna(row["accuracy"]) else len(questions)
        row |= _mean_side_effects([fold.scores for fold in folds], name)
        row["text_kl"] = text_kl.get(name)
        row["settings"] = dict(folds[0].tested[name].settings)
        if len(folds) > 1:
            tested = [fold.tested[name] for fold in folds]
            row["fold_settings"] = [dict(result.settings) for result in tested]
        rows.append(row)
    return rows


def sweep(folds: Sequence[Fold]) -> list[Row]:
    """List every setting that was tried, and mark the one that became `kappa` in each fold.

    A row's `chosen` says only that it is its own method's best, such as the best on three layers.
    """
    rows = []
    for number, fold in enumerate(folds):
        kappa = fold.edits[KAPPA.name]
        found = next((row for row in fold.sweep if _describes(row, kappa)), None)
        rows += [{"fold": number, **row, "chosen_overall": row is found} for row in fold.sweep]
    return rows


def _describes(row: Row, kappa: Edit) -> bool:
    """Say whether a row of the sweep has the settings of the paper's edit, as it was chosen."""
    if not kappa.layers or row["method"] not in KAPPA.pool:
        return False
    wanted = {
        "n_layers": len(kappa.layers),
        "first_layer": min(kappa.layers),
        "alpha": kappa.settings["alpha"],
        "beta": kappa.settings["beta"],
    }
    return wanted.items() <= row.items()


def _mean_side_effects(folds: Sequence[Scores], name: str) -> dict[str, float | None]:
    effects = pd.DataFrame([fold.results[name].side_effects() for fold in folds], dtype=float)
    sizes = pd.Series([len(fold.rows) for fold in folds])
    means = effects.mul(sizes / sizes.sum(), axis=0).sum(skipna=False)
    return {effect: None if pd.isna(mean) else float(mean) for effect, mean in means.items()}


def against_loreft(
    scores: Scores, fold: Fold, edit: str, robustness: Robustness, timings: Mapping[str, float]
) -> list[Row]:
    """Give the accuracy, harm and time to fit of both KAPPAs and of their trained rival."""
    return [
        {
            "name": method.name,
            "accuracy": scores.accuracy(method.name),
            "text_kl": robustness.worst_kl(method.name),
            "formats_accuracy": robustness.formats_accuracy(method.name),
            "seconds": timings.get(method.stage, 0),
        }
        for method in fold.methods
        if method.name == edit or method.is_checked_for_harm
    ]


def controls(scores: Scores) -> dict[str, float]:
    """Give each control's accuracy."""
    listed = scores.among(info.name for info in CONTROL_INFOS if info.role is Role.CONTROL)
    return {f"{name}_accuracy": scores.accuracy(name) for name in listed}


def comparisons(scores: Scores, tested: Sequence[StudyMethod]) -> list[Row]:
    """Give each method's paired lead over those that it is compared with."""
    return [
        {"name": method.name, "over": over} | scores.gain(method.name, over).columns()
        for method in tested
        for over in scores.among(method.compared_with)
        if scores.has_answers and method.name in scores.results
    ]


def _changed(scores: Scores, name: str) -> dict[str, list[slice]]:
    """List the questions that are right in more of their rotations than before, and in fewer."""
    change = scores.correct[name] - scores.correct[BASE]
    questions = question_rows(scores.rows)
    return {
        "fixed": [rows for rows in questions if change[rows].sum() > 0],
        "broken": [rows for rows in questions if change[rows].sum() < 0],
    }


def examples(scores: Scores) -> list[Row]:
    """Pick some questions that KAPPA fixed and broke, each in a rotation that changed."""
    change, found = scores.correct[KAPPA.name] - scores.correct[BASE], []
    for kind, questions in _changed(scores, KAPPA.name).items():
        spaced = questions[:: max(1, len(questions) // _EXAMPLES_OF_A_KIND)]
        sign = 1 if kind == "fixed" else -1
        for rows in spaced[:_EXAMPLES_OF_A_KIND]:
            row = rows.start + int((sign * change[rows]).argmax())
            prompt = scores.rows.prompts[row]
            question = prompt.question
            found.append(
                {
                    "kind": kind,
                    "id": question.id,
                    "text": question.text,
                    "options": list(question.options),
                    "answer": question.answer,
                    "base": prompt.order[scores.logits[BASE][row].argmax()],
                    "kappa": prompt.order[scores.logits[KAPPA.name][row].argmax()],
                }
            )
    return found


def categories(scores: Scores, names: Sequence[str]) -> list[Row]:
    """Give each method's accuracy in each of the source's categories."""
    prompts = scores.rows.prompts
    labels = pd.Series([prompt.question.category for prompt in prompts], dtype=object)
    if labels.isna().all():
        return []
    frame = pd.DataFrame({name: scores.correct[name].numpy() for name in names})
    firsts = pd.Series([prompt.rotation == 0 for prompt in prompts])
    return [
        {"category": category, "questions": int(firsts[rows.index].sum())}
        | {"accuracy": rows.mean().to_dict()}
        for category, rows in frame.groupby(labels.fillna("(none)").astype(str))
    ]


def predictions(scores: Scores, names: Sequence[str]) -> pd.DataFrame:
    """Give choices and probabilities in the question's own order, then the source's columns."""
    prompts = scores.rows.prompts
    questions = [prompt.question for prompt in prompts]
    columns: dict[str, Any] = {
        "id": [question.id for question in questions],
        "rotation": [prompt.rotation for prompt in prompts],
        "text": [question.text for question in questions],
        "answer": _indices([question.answer for question in questions]),
    }
    for name in names:
        slots, made = scores.logits[name].argmax(-1), has_choice(scores.logits[name])
        choices = zip(prompts, slots.tolist(), made.tolist(), strict=True)
        columns[name] = _indices([p.order[slot] if chose else None for p, slot, chose in choices])
    for name in names:
        columns[f"{name}_probabilities"] = [
            shown[torch.tensor(prompt.order).argsort()].tolist()
            for shown, prompt in zip(scores.logits[name].softmax(-1), prompts, strict=True)
        ]
    columns["options"] = [list(question.options) for question in questions]
    for name in ("group", "category"):
        columns[name] = [getattr(question, name) for question in questions]
    extra = pd.DataFrame([dict(question.extra) for question in questions])
    for name in [name for name in extra if name in columns]:
        free = f"source_{name}"
        while free in extra:
            free = f"source_{free}"
        extra = extra.rename(columns={name: free})
    return pd.concat([pd.DataFrame(columns), extra], axis=1)


def _indices(values: Sequence[int | None]) -> pd.Series:
    return pd.Series(values, dtype=object if None in values else "int64")


def measure_layers(
    engine: Engine | None, folds: Sequence[Fold], seed: int, bands: bool
) -> list[Row]:
    """Measure the gap over all the folds' test rows, and the mean of their geometry.

    Without an engine, that leaves out the Jacobian.
    """
    n_tested, weighted = sum(len(fold.scores.rows) for fold in folds), []
    for fold in folds:
        jacobian = None
        if engine and fold.activations.has_options:  # it shows where the portable edit would write
            jacobian = mean_jacobian(engine, questions_of(fold.activations.split("train").prompts))
        geometry = geometry_by_layer(
            fold.probes,
            fold.scores.rows,
            jacobian=jacobian,
            bands_from=fold.activations if bands else None,
            seed=seed,
        )
        weighted.append(geometry.set_index(_SITE) * (len(fold.scores.rows) / n_tested))
    mean = sum(weighted[1:], weighted[0]).reset_index()
    return gap(folds, seed).merge(mean, on=_SITE).to_dict("records")


def gap(folds: Sequence[Fold], bands_seed: int | None = None) -> pd.DataFrame:
    return gap_by_layer([(fold.probes, fold.scores.rows) for fold in folds], bands_seed)


def coordinates(fold: Fold, edit: str) -> pd.DataFrame:
    """Give both probes' centred logit for the right option, before and after the paper's edit.

    Where that edit is empty or overflowed there is no "after", and both read the knowledge layer.
    """
    test, kappa = fold.scores.rows, fold.edits[edit]
    assert isinstance(kappa, Kappa)
    if kappa.steps and not fold.scores.overflows(edit):
        reader, step = kappa.readers[0], kappa.steps[0]
        before, read = test.layer(step.layer), test.layer(reader.layer)
        after = before + kappa.change(before, read_from=read, n_options=test.n_options)
        knowledge, prediction = reader.knowledge, step.prediction
        stages = [("before", before, BASE), ("after", after, edit)]
    else:
        layer = fold.probes.best_layer
        read = test.layer(layer)
        knowledge, prediction = fold.probes.knowledge[layer], fold.probes.prediction[layer]
        stages = [("before", read, BASE)]

    def for_right_option(logits: torch.Tensor) -> list[float]:
        right_slots = test.answers.clamp(min=0)[:, None]
        return centered(logits, test.n_options).gather(1, right_slots)[:, 0].tolist()

    frames = []
    for stage, residuals, method in stages:
        frame = test.to_frame()[["id", "rotation"]].assign(stage=stage)
        frame["knowledge"] = for_right_option(knowledge.logits(read))
        frame["prediction"] = for_right_option(prediction.logits(residuals))
        frame["correct"] = fold.scores.correct[method].bool().tolist()
        frames.append(frame[(test.answers >= 0).numpy()])
    return pd.concat(frames, ignore_index=True)
