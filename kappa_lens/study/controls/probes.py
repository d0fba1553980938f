"""Controls that fit each probe again: without the question, untrained, or on other labels."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.splits import category_groups
from kappa_lens.edits.base import Rescoring
from kappa_lens.maths.intervals import share_interval
from kappa_lens.maths.options import is_right
from kappa_lens.probing.activations import Activations, only_layers, question_rows
from kappa_lens.probing.kinds import PROBES, Probe
from kappa_lens.study.controls.base import Control, ControlInfo, ControlInputs, scored
from kappa_lens.study.data import StudyData
from kappa_lens.study.fold import Fold
from kappa_lens.study.methods import LeftOut
from kappa_lens.study.scores import Result
from kappa_lens.utils.text import one_line

LABEL_CURVE = "label_curve"
_NO_QUESTION = "Which of these is correct?"
_FEWEST_LABELS = 8
_LABEL_DRAWS = 3


class ProbeControl(Control):
    """A control with one row for each probe. `{probe}` in its texts is that probe's title."""

    @classmethod
    def name_for(cls, kind: type[Probe]) -> str:
        return cls.name + kind.control_suffix

    @classmethod
    def infos(cls) -> list[ControlInfo]:
        return [
            replace(
                cls.info(),
                name=cls.name_for(kind),
                title=cls.title.format(probe=kind.title),
                about=cls.about.format(probe=kind.title),
            )
            for kind in PROBES
        ]

    def results(self, fold: Fold) -> dict[str, Result]:
        layers = fold.probe_layers.items()
        return {self.name_for(kind): self.result(fold, kind, layer) for kind, layer in layers}

    def result(self, fold: Fold, kind: type[Probe], layer: int) -> Result:
        """Score one kind of probe. The real one reads at `layer`."""
        raise NotImplementedError


class OtherActivations(ProbeControl):
    """Fits on other activations of the same prompts, at its best layer up to the real probe's."""

    rows: Activations

    def result(self, fold: Fold, kind: type[Probe], layer: int) -> Result:
        rows = replace(only_layers(self.rows, 0, layer + 1), splits=fold.activations.splits)
        probe = _refit(kind, rows)
        reading = Rescoring(probe.read, {"layers": [probe.best_layer]})
        return scored(probe.read, rows, candidate=reading)


class ChoicesOnly(OtherActivations):
    name = "choices_only"
    title = "{probe} without the question"
    about = "Near {probe}, it means that the options give the answer away."
    is_blind = True
    cost = 0.5

    def __init__(self, inputs: ControlInputs) -> None:
        super().__init__(inputs)
        engine = inputs.engine.with_format()  # a copy, whose activations are freed with it
        prompts = [
            engine.prompter.prompt(replace(prompt.question, text=_NO_QUESTION), prompt.rotation)
            for prompt in inputs.folds[0].activations.prompts
        ]
        prompts = list(engine.reasoned(prompts))
        self.rows = engine.collect(prompts, "Choices only", last_layer=_last_layer(inputs))


class UntrainedModel(OtherActivations):
    name = "untrained_model"
    title = "{probe} on an untrained model"
    about = "Near {probe}, it means that the labels teach the task."
    runs_under_hooks = False
    cost = 0.8

    def __init__(self, inputs: ControlInputs) -> None:
        super().__init__(inputs)
        try:
            engine = inputs.engine.untrained(inputs.config.seed)
            prompts = engine.prompter.prompts(inputs.data.questions)  # without any reasoning
            self.rows = engine.collect(prompts, "Untrained model", last_layer=_last_layer(inputs))
        except Exception as error:  # an architecture may refuse to be built in any way it likes
            raise LeftOut(
                f"No untrained model of this shape could be run ({one_line(error)}), so that "
                "control was left out."
            ) from error


class ShuffledLabels(ProbeControl):
    name = "shuffled_label"
    title = "{probe} on shuffled answers"
    about = "Should be within about ten points of chance."

    def result(self, fold: Fold, kind: type[Probe], layer: int) -> Result:
        rows = at_layer(fold.activations, layer)
        return Result(on_shuffled_labels(rows, kind, self.inputs.config.seed))


class HeldOutCategories(ProbeControl):
    name = "held_out_categories"
    title = "{probe} on categories that it never saw"
    about = "Near {probe}, it means that the probe reads something general."
    is_extra = True

    @classmethod
    def problem_with(cls, data: StudyData) -> str | None:
        groups = category_groups(data.questions)
        for splits in data.folds:
            for wanted in ("train", "validation"):
                pairs = zip(groups, splits, strict=True)
                if len({group for group, split in pairs if split == wanted}) < 2:
                    return (
                        "held_out_categories needs two or more categories among the training and "
                        "among the validation questions; name their column with --column "
                        "category=NAME."
                    )
        return None

    def result(self, fold: Fold, kind: type[Probe], layer: int) -> Result:
        """Read each test row with a probe that was fitted and tuned without its category."""
        rows = at_layer(fold.activations, layer)
        groups = torch.tensor(category_groups([prompt.question for prompt in rows.prompts]))
        test, test_groups = rows.split("test"), groups[rows.rows("test")]
        logits = torch.zeros_like(test.option_logits)
        for group in test_groups.unique():
            probe = _refit(kind, rows.select((groups != group).tolist()))
            own = test_groups == group
            logits[own] = probe.read(test.select(own.tolist()))
        return Result.of(logits, test)


CONTROLS: list[type[Control]] = [ChoicesOnly, ShuffledLabels, UntrainedModel, HeldOutCategories]


def at_layer(activations: Activations, layer: int) -> Activations:
    """Keep one layer, which becomes layer 0."""
    return only_layers(activations, layer, layer + 1)


def _refit(kind: type[Probe], rows: Activations) -> Probe:
    return kind.fit(rows.split("train"), rows.split("validation"))


def _last_layer(inputs: ControlInputs) -> int:
    return max(layer for fold in inputs.folds for layer in fold.probe_layers.values())


def on_shuffled_labels(rows: Activations, kind: type[Probe], seed: int) -> Float[Tensor, " prompt"]:
    """Return, for each test row, the share of shuffles whose probe answers it rightly."""
    generator, test = torch.Generator().manual_seed(seed), rows.split("test")
    right = []
    for _ in range(kind.n_shuffles):
        probe = _refit(kind, _shuffled(rows, generator))
        right.append(is_right(probe.read(test), test.answers))
    return torch.stack(right).mean(0)


def _shuffled(activations: Activations, generator: torch.Generator) -> Activations:
    """Swap the answers among rows with the same split and number of options."""
    answers = activations.answers.clone()
    for split in ("train", "validation"):
        rows = torch.tensor(activations.rows(split))
        for count in activations.n_options[rows].unique():
            alike = rows[activations.n_options[rows] == count]
            answers[alike] = answers[alike[torch.randperm(len(alike), generator=generator)]]
    return replace(activations, answers=answers)


def measure_label_curve(inputs: ControlInputs) -> tuple[list[dict[str, Any]], list[str]]:
    """Score the first fold's probes by their number of labels, also on the untrained model.

    Also return any warnings.
    """
    fold, seed = inputs.folds[0], inputs.config.seed
    curves = [(kind, "trained", fold.activations, n) for kind, n in fold.probe_layers.items()]
    notes = []
    if UntrainedModel.name in fold.scores.results:
        try:
            untrained = UntrainedModel(inputs).rows
        except LeftOut as reason:
            notes.append(f"In the label curve: {reason}")
        else:
            for kind in fold.probe_layers:
                (layer,) = fold.scores.results[UntrainedModel.name_for(kind)].settings["layers"]
                curves.append((kind, "untrained", untrained, layer))
    points = [
        {"probe": kind.name, "model": model} | point
        for kind, model, rows, layer in curves
        for point in _on_fewer_labels(at_layer(rows, layer), kind, seed)
    ]
    return points, notes


def _on_fewer_labels(rows: Activations, kind: type[Probe], seed: int) -> Iterator[dict[str, Any]]:
    """Yield test accuracy from 8, 16, 32, … training questions, as the mean of a few draws."""
    train = [own for own in question_rows(rows) if rows.splits[own.start] == "train"]
    validation, test = rows.rows("validation"), rows.split("test")
    doublings = [_FEWEST_LABELS * 2**n for n in range(len(train).bit_length())]
    for count in [*(count for count in doublings if count < len(train)), len(train)]:
        right = []
        for draw in range(_LABEL_DRAWS if count < len(train) else 1):
            sample = sorted(random.Random(seed + draw).sample(range(len(train)), count))
            kept = [row for n in sample for row in range(train[n].start, train[n].stop)]
            probe = _refit(kind, rows.select([*kept, *validation]))
            right.append(is_right(probe.read(test), test.answers))
        found = share_interval(torch.stack(right).mean(0).numpy(), test.clusters, seed)
        yield {"questions": count} | found.columns("accuracy")
