"""Controls that are made from the others: the best of a kind, and the model plus the shortcut."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.edits.baselines import average_rotations
from kappa_lens.maths.options import Logits, centered, masked
from kappa_lens.maths.softmax import fit_shared
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.fitting import option_examples
from kappa_lens.study.controls.base import ControlInfo, best_on_validation, scored
from kappa_lens.study.fold import Fold
from kappa_lens.study.methods import Role
from kappa_lens.study.scores import Result

SHORTCUT = ControlInfo(name="shortcut", title="the options alone", role=Role.HELPER)
MODEL_PLUS_SHORTCUT = ControlInfo(
    name="model_plus_shortcut",
    title="the model's logits combined with the options alone",
    about="The options alone are the best control that never sees the question.",
    is_cheaper_fix=True,
)
OTHER_FORMAT = ControlInfo(name="other_format", title="another way of asking", role=Role.HELPER)
OTHER_FORMAT_BLIND = ControlInfo(
    name="other_format_blind", title="that way without the question", role=Role.HELPER
)
INFOS: list[ControlInfo] = [SHORTCUT, MODEL_PLUS_SHORTCUT, OTHER_FORMAT, OTHER_FORMAT_BLIND]

CYCLIC = "cyclic"  # a baseline, and also a way of asking that needs no labels
_MIXING_PENALTY = 0.01


def combine(fold: Fold, controls: Sequence[ControlInfo]) -> dict[str, Result]:
    """Make the combined controls of a fold, from those of `controls` that it has."""
    results = {**fold.scores.results, CYCLIC: scored(average_rotations, fold.activations)}
    blind = [info.name for info in controls if info.is_blind]
    shortcut = best_on_validation(results, blind, fold)
    witnesses = [info.name for info in controls if info.is_witness]
    other_format = best_on_validation(results, [*witnesses, CYCLIC], fold)
    if other_format.stands_for == CYCLIC:
        without_question = shortcut
    else:
        without_question = results[f"{other_format.stands_for}_swapped"]
    return {
        SHORTCUT.name: shortcut,
        MODEL_PLUS_SHORTCUT.name: with_model(shortcut, fold),
        OTHER_FORMAT.name: other_format,
        OTHER_FORMAT_BLIND.name: replace(without_question, stands_for=None),
    }


def with_model(control: Result, fold: Fold) -> Result:
    """Score a weighted sum of the model's logits, a control's, and a bias for each slot.

    It is fitted on validation, since the control has learned the training questions by heart.
    """

    def features(rows: Activations, other: Logits | None) -> Float[Tensor, "prompt option feature"]:
        assert other is not None
        logits = [centered(part, rows.n_options) for part in (rows.option_logits, other)]
        slots = torch.eye(other.shape[1]).expand(len(rows), -1, -1)
        return torch.cat([torch.stack(logits, -1), slots], -1)

    validation, test = fold.activations.split("validation"), fold.scores.rows
    examples = option_examples(features(validation, control.validation_logits), validation)
    (weights,), _, _ = fit_shared(examples, examples, [_MIXING_PENALTY])
    return Result.of(masked(features(test, control.logits) @ weights, test.n_options), test)
