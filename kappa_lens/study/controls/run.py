"""Run the controls on a study's finished folds."""

from collections.abc import Sequence
from dataclasses import replace

from kappa_lens.study.controls import asking, combined, probes, random_edits, wording
from kappa_lens.study.controls.base import Control, ControlInfo, ControlInputs
from kappa_lens.study.fold import Fold
from kappa_lens.study.methods import LeftOut
from kappa_lens.study.scores import Result

CONTROLS: list[type[Control]] = [
    *probes.CONTROLS,
    *asking.CONTROLS,
    *random_edits.CONTROLS,
    *wording.CONTROLS,
]
CONTROL_INFOS: list[ControlInfo] = [
    *(info for control in CONTROLS for info in control.infos()),
    *combined.INFOS,
]

_UNDER_HOOKS = (
    "Your hooks may rely on the study's own model and prompts, so the untrained model, cloze "
    "scoring and any other way of asking were left out."
)


def run_controls(
    controls: Sequence[type[Control]], inputs: ControlInputs
) -> tuple[list[Fold], list[str]]:
    """Return the folds with the controls' results among their scores, and any warnings."""
    folds, notes = list(inputs.folds), []
    for kind in controls:
        if inputs.engine.model.user_points and not kind.runs_under_hooks:
            notes.append(_UNDER_HOOKS)
            continue
        try:
            control = kind(inputs)
            folds = [_with_results(fold, control.results(fold)) for fold in folds]
        except LeftOut as reason:
            notes.append(str(reason))
            continue
        notes += control.notes
        del control  # and its activations, before the next collects its own
    folds = [_with_results(fold, combined.combine(fold, CONTROL_INFOS)) for fold in folds]
    return folds, notes


def _with_results(fold: Fold, results: dict[str, Result]) -> Fold:
    return replace(fold, scores=fold.scores.with_results(results))
