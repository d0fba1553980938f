"""What else could explain a probe that beats the model, and what the model says without one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.questions import Question
from kappa_lens.edits.baselines import average_rotations
from kappa_lens.engine import Engine
from kappa_lens.maths.options import Logits, accuracy, centered, masked
from kappa_lens.maths.softmax import fit_shared
from kappa_lens.probing.activations import Activations, only_layers
from kappa_lens.probing.option_probe import option_examples
from kappa_lens.study.config import Plan
from kappa_lens.study.controls import refitting, unaided
from kappa_lens.study.controls.refitting import Scorer, at_layer
from kappa_lens.study.controls.wording import bag_of_words, longest_option
from kappa_lens.study.runner import Fold
from kappa_lens.study.scores import BLIND, SUFFIXES
from kappa_lens.utils.text import one_line

_NO_QUESTION = "Which of these is correct?"
_MIXING_PENALTY = 0.01


@dataclass
class Controls:
    """One fold's controls.

    Attributes:
        test: Each one's logits on the test rows.
        validation: Likewise, for those among which validation chooses.
        averaged: For those that draw at random, the share of draws that are right on each test row.
        stands_for: What it chose for `cloze`, `shortcut` and `other_format`.
        label_curve: Accuracy by the number of labels, if that was asked for.
    """

    fold: Fold
    test: dict[str, Logits] = field(default_factory=dict)
    validation: dict[str, Logits] = field(default_factory=dict)
    averaged: dict[str, Float[Tensor, " prompt"]] = field(default_factory=dict)
    stands_for: dict[str, str] = field(default_factory=dict)
    label_curve: list[dict[str, Any]] = field(default_factory=list)

    @property
    def layers(self) -> dict[str, int]:
        """Where each of the fold's probes reads."""
        trials = self.fold.tested
        return {p: trials[p].candidate.settings["layers"][0] for p in SUFFIXES if p in trials}

    def add(self, name: str, score: Scorer, rows: Activations | None = None) -> None:
        rows = self.fold.activations if rows is None else rows
        self.validation[name] = score(rows.split("validation"))
        self.test[name] = score(rows.split("test"))

    def choose(self, name: str, among: Iterable[str]) -> str:
        """Let `name` stand for the best on validation of those that were run."""
        answers = self.fold.activations.split("validation").answers
        ran = [control for control in among if control in self.validation]
        best = max(ran, key=lambda control: accuracy(self.validation[control], answers))
        self.validation[name], self.test[name] = self.validation[best], self.test[best]
        self.stands_for[name] = best
        return best

    def add_way(self, name: str, own: Mapping[str, Scorer], swapped: Mapping[str, Scorer]) -> None:
        """A way of asking: each variant, the best of them, and that one under swapped texts."""
        for variant, score in own.items():
            self.add(variant, score)
        score = swapped[self.choose(name, own)]
        self.test[f"{name}_swapped"] = score(self.fold.activations.split("test"))


def run_controls(engine: Engine, plan: Plan, folds: Sequence[Fold]) -> list[Controls]:
    """What cannot be run is left out, with a note on the engine."""
    every = [Controls(fold) for fold in folds]
    for controls in every:
        _refit_own(plan, controls, is_first=controls is every[0])
    refit_without_question(engine, every)
    if engine.model.user_points:
        engine.notes.append(
            "Your hooks may rely on the study's own model and prompts, so the untrained model, "
            "cloze scoring and any other way of asking were left out."
        )
    else:
        _refit_untrained(engine, plan, every)
        held_out, tested = _used_for(plan, "validation", "test"), _used_for(plan, "test")
        for way in (way for way in unaided.WAYS if way.name in ("cloze", *plan.extras)):
            own = unaided.scorers(unaided.ask(engine, way, held_out), held_out)
            swapped = unaided.ask(engine, way, unaided.swapped(tested, plan.seed))
            for controls in every:
                controls.add_way(way.name, own, unaided.scorers(swapped, tested))
        if "few_shot" in plan.extras:
            _add_few_shot(engine, every, plan.seed)
    for controls in every:
        controls.choose("shortcut", BLIND)
        controls.test["model_plus_shortcut"] = _with_model(controls, "shortcut")
        controls.add("cyclic", average_rotations)
        best = controls.choose("other_format", ("cloze", "true_false", "cyclic"))
        blind = "shortcut" if best == "cyclic" else f"{best}_swapped"
        controls.test["other_format_blind"] = controls.test[blind]
    return every


def _refit_own(plan: Plan, controls: Controls, is_first: bool) -> None:
    """The controls that need no further pass."""
    activations = controls.fold.activations
    for probe, layer in controls.layers.items():
        rows, suffix = at_layer(activations, layer), SUFFIXES[probe]
        shuffled = refitting.on_shuffled_labels(rows, probe, plan.seed)
        controls.averaged[f"shuffled_label{suffix}"] = shuffled
        if "held_out_categories" in plan.extras:
            unseen = refitting.on_other_categories(rows, probe)
            controls.test[f"held_out_categories{suffix}"] = unseen
        if "label_curve" in plan.extras and is_first:
            controls.label_curve += _curve(rows, probe, "trained", plan.seed)
    draws = [trial.correct for trial in controls.fold.random_edits]
    controls.averaged["random_edit"] = torch.stack(draws).mean(0)
    controls.add("longest_option", longest_option)
    controls.add("bag_of_words", bag_of_words(activations))


def refit_without_question(engine: Engine, every: Sequence[Controls]) -> None:
    """The choices-only control of each probe."""
    asker = engine.with_format()  # whose activations are freed with it
    prompts = [
        asker.prompter.prompt(replace(prompt.question, text=_NO_QUESTION), prompt.rotation)
        for prompt in every[0].fold.activations.prompts
    ]
    rows = asker.collect(asker.reasoned(prompts), "Choices only", last_layer=_last_layer(every))
    for controls in every:
        _refit_each("choices_only", controls, rows)


def _refit_untrained(engine: Engine, plan: Plan, every: Sequence[Controls]) -> None:
    try:
        twin = engine.untrained(plan.seed)
        prompts = twin.prompter.prompts(plan.questions)  # without the trained model's reasoning
        rows = twin.collect(prompts, "Untrained model", last_layer=_last_layer(every))
    except Exception as error:  # an architecture may refuse to be built in any way it likes
        engine.notes.append(
            f"No untrained model of this shape could be run ({one_line(error)}), so that control "
            "was left out."
        )
        return
    for controls in every:
        best_layers = _refit_each("untrained_model", controls, rows)
        if "label_curve" in plan.extras and controls is every[0]:
            for probe, layer in best_layers.items():
                controls.label_curve += _curve(at_layer(rows, layer), probe, "untrained", plan.seed)


def _last_layer(every: Sequence[Controls]) -> int:
    return max(layer for controls in every for layer in controls.layers.values())


def _refit_each(name: str, controls: Controls, rows: Activations) -> dict[str, int]:
    """Each probe on `rows`, at its best layer up to the real one's. Returns those layers."""
    rows, best_layers = replace(rows, splits=controls.fold.activations.splits), {}
    for probe, layer in controls.layers.items():
        early = only_layers(rows, 0, layer + 1)
        score, best_layers[probe] = refitting.refit(early, probe)
        controls.add(f"{name}{SUFFIXES[probe]}", score, early)
    return best_layers


def _curve(rows: Activations, probe: str, model: str, seed: int) -> list[dict[str, Any]]:
    points = refitting.on_fewer_labels(rows, probe, seed)
    return [{"probe": probe, "model": model} | point for point in points]


def _add_few_shot(engine: Engine, every: Sequence[Controls], seed: int) -> None:
    asked = (unaided.few_shot(engine, controls.fold.activations, seed) for controls in every)
    if len(shots := [logits for logits in asked if logits is not None]) < len(every):
        engine.notes.append("The context has no room for an example, so few_shot was left out.")
        return
    for controls, logits in zip(every, shots, strict=True):
        controls.test["few_shot"] = logits


def _used_for(plan: Plan, *names: str) -> list[Question]:
    """The questions that some fold puts in one of those splits."""
    uses = zip(plan.questions, *plan.splits, strict=True)
    return [question for question, *splits in uses if not set(names).isdisjoint(splits)]


def _with_model(controls: Controls, name: str) -> Logits:
    """A weighted sum of the model's logits, that control's and a bias for each slot.

    It is fitted on validation, since the control has learned the training questions by heart.
    """

    def features(rows: Activations, other: Logits) -> Tensor:
        logits = [centered(part, rows.n_options) for part in (rows.option_logits, other)]
        slots = torch.eye(other.shape[1]).expand(len(rows), -1, -1)
        return torch.cat([torch.stack(logits, -1), slots], -1)

    validation, test = map(controls.fold.activations.split, ("validation", "test"))
    examples = option_examples(features(validation, controls.validation[name]), validation)
    weights = fit_shared(examples, examples, [_MIXING_PENALTY])[0][0]
    return masked(features(test, controls.test[name]) @ weights, test.n_options)
