"""A study's test results as tables. Those that take `scores` cover all the folds together."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch

from kappa_lens.edits.kappa import Kappa
from kappa_lens.maths.options import centered, has_choice
from kappa_lens.probing.activations import question_rows
from kappa_lens.probing.gap import gap_by_layer
from kappa_lens.probing.geometry import geometry_by_layer
from kappa_lens.study.controls.robustness import Robustness
from kappa_lens.study.runner import Fold
from kappa_lens.study.scores import Control, Scores

Row = dict[str, Any]

_EXAMPLES_OF_A_KIND = 3
_SITE = ["layer", "hook_point"]
_COMPARISONS: dict[str, Sequence[str | Control]] = {
    "kappa": ("knowledge_probe", Control("cloze"), Control("model_plus_shortcut")),
    "kappa-label-free": ("cyclic", "pride"),
    "mlp_probe": ("knowledge_probe", Control("choices_only_mlp")),
    "kappa-mlp": ("kappa",),
    "option_probe": ("knowledge_probe", Control("choices_only_option")),
    "general_probe": ("option_probe", Control("cloze")),
    "kappa-portable": ("kappa", "option_probe", Control("cloze")),
    "loreft": ("kappa", "kappa-portable"),
}
# Each stands for another control, or is a baseline, so it is not listed again.
_UNLISTED = {"shortcut", "other_format", "other_format_blind", "cyclic"}


def methods(scores: Scores, folds: Sequence[Fold], text_kl: Mapping[str, float]) -> list[Row]:
    rows = []
    for name, trial in folds[0].tested.items():
        row = {"name": name, "accuracy": scores.accuracy(name)} | scores.closeness(name)
        row |= scores.gain(name).columns()
        for kind, questions in _changed(scores, name).items():
            row[kind] = None if pd.isna(row["accuracy"]) else len(questions)
        trials = [fold.tested[name] for fold in folds]
        shares = [len(trial.correct) / len(scores.rows) for trial in trials]
        effects = pd.DataFrame([trial.side_effects() for trial in trials], dtype=float)
        for effect, mean in effects.mul(shares, axis=0).sum(skipna=False).items():
            row[effect] = None if pd.isna(mean) else float(mean)
        rows.append(
            row | {"text_kl": text_kl.get(name), "settings": dict(trial.candidate.settings)}
        )
    return rows


def against_loreft(
    scores: Scores, edit: str, robustness: Robustness, timings: Mapping[str, float]
) -> list[Row]:
    """The accuracy, harm and time to fit of both KAPPAs and of their trained rival."""
    stages = {
        edit: ["probes"],
        "kappa-portable": ["portable"],
        "loreft": ["loreft"],
    }
    return [
        {"name": name, "accuracy": scores.accuracy(name), "text_kl": robustness.worst_kl(name)}
        | {"formats_accuracy": robustness.formats_accuracy(name)}
        | {"seconds": sum(timings.get(stage, 0) for stage in own)}
        for name, own in stages.items()
        if name in scores.logits
    ]


def controls(scores: Scores) -> dict[str, float]:
    ran = [key for key in scores.correct if isinstance(key, Control) and key.name not in _UNLISTED]
    return {f"{control.name}_accuracy": scores.accuracy(control) for control in ran}


def comparisons(scores: Scores) -> list[Row]:
    return [
        {"name": name, "over": getattr(over, "name", over)} | scores.gain(name, over).columns()
        for name, others in _COMPARISONS.items()
        for over in others
        if scores.has_answers and {name, over} <= set(scores.logits)
    ]


def _changed(scores: Scores, name: str) -> dict[str, list[slice]]:
    """The questions that are right in more of their rotations than before, and in fewer."""
    change, questions = scores.correct[name] - scores.correct["base"], question_rows(scores.rows)
    return {
        "fixed": [rows for rows in questions if change[rows].sum() > 0],
        "broken": [rows for rows in questions if change[rows].sum() < 0],
    }


def examples(scores: Scores) -> list[Row]:
    """Questions that `kappa` fixed and broke, evenly spaced, each in a rotation that changed."""
    change, found = scores.correct["kappa"] - scores.correct["base"], []
    for kind, questions in _changed(scores, "kappa").items():
        spaced = questions[:: max(1, len(questions) // _EXAMPLES_OF_A_KIND)]
        for rows in spaced[:_EXAMPLES_OF_A_KIND]:
            row = rows.start + int((change[rows] if kind == "fixed" else -change[rows]).argmax())
            question = (prompt := scores.rows.prompts[row]).question
            before, after = (
                prompt.order[scores.logits[n][row].argmax()] for n in ("base", "kappa")
            )
            shown = {"id": question.id, "text": question.text, "options": list(question.options)}
            picks = {"answer": question.answer, "base": before, "kappa": after}
            found.append({"kind": kind} | shown | picks)
    return found


def categories(scores: Scores, names: Sequence[str]) -> list[Row]:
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
    """Choices and probabilities in the question's own order, then the source's columns."""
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


def layers(folds: Sequence[Fold], seed: int, bands: bool) -> list[Row]:
    """The gap over all the folds' test rows, and the mean of their geometry."""
    frames, sizes = [], [len(fold.activations.rows("test")) for fold in folds]
    for fold, size in zip(folds, sizes, strict=True):
        test, bands_from = fold.activations.split("test"), fold.activations if bands else None
        geometry = geometry_by_layer(fold.probes, test, None, bands_from, seed, fold.jacobian)
        frames.append(geometry.set_index(_SITE) * (size / sum(sizes)))
    geometry = sum(frames[1:], frames[0]).reset_index()
    return gap(folds, seed).merge(geometry, on=_SITE).to_dict("records")


def gap(folds: Sequence[Fold], bands_seed: int | None = None) -> pd.DataFrame:
    return gap_by_layer([(f.probes, f.activations.split("test")) for f in folds], bands_seed)


def coordinates(fold: Fold, edit: str) -> pd.DataFrame:
    """The centred logit for the right option, as read and at the first edited layer."""
    # Where the study's edit declined or overflowed, the first that did not stands in.
    for trial in (fold.tested[edit], *fold.tested.values()):
        kappa = trial.candidate
        if isinstance(kappa, Kappa) and kappa.steps and has_choice(trial.logits).all():
            break
    else:
        return pd.DataFrame()
    test = fold.activations.split("test")
    before, read = test.layer(kappa.layers[0]), test.layer(kappa.readers[0].layer)
    after = before + kappa.change(before, read_from=read, n_options=test.n_options)
    knowledge, prediction = kappa.readers[0].knowledge.logits(read), kappa.steps[0].prediction
    stages = {"before": (before, fold.tested["base"]), "after": (after, trial)}
    frames, right_slots = [], test.answers.clamp(min=0)[:, None]
    for stage, (residual, result) in stages.items():
        frame = test.to_frame()[["id", "rotation"]].assign(stage=stage)
        for name, logits in (("knowledge", knowledge), ("prediction", prediction.logits(residual))):
            frame[name] = centered(logits, test.n_options).gather(1, right_slots)[:, 0].tolist()
        frame["correct"] = result.correct.bool().tolist()
        frames.append(frame[(test.answers >= 0).numpy()])
    return pd.concat(frames, ignore_index=True)
