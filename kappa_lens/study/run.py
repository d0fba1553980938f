"""`run_study`: from a model and questions to a `Study`. Start reading here."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from kappa_lens.data.questions import Question
from kappa_lens.data.splits import describe_plan
from kappa_lens.probing.probes import require_recipe
from kappa_lens.study import catalogue
from kappa_lens.study.config import BANDS, HARM, StudyConfig
from kappa_lens.study.controls.base import ControlInputs
from kappa_lens.study.controls.probes import LABEL_CURVE, measure_label_curve
from kappa_lens.study.controls.random_edits import RandomEditControl
from kappa_lens.study.controls.run import run_controls
from kappa_lens.study.data import StudyData
from kappa_lens.study.harm.robustness import Robustness, measure_robustness
from kappa_lens.study.remaining import describe_remaining
from kappa_lens.study.result import Study
from kappa_lens.study.runner import StudyRunner, engine_for
from kappa_lens.study.seeds import repeat
from kappa_lens.study.summary import Findings, summarise
from kappa_lens.study.tables import Row, measure_layers
from kappa_lens.utils import processes
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.errors import KappaLensError, warn
from kappa_lens.utils.progress import progress_bar
from kappa_lens.utils.text import say


def run_study(
    model: Any,
    questions: Iterable[Question],
    *,
    fwd_hooks: Sequence[Hook] = (),
    first_results: Callable[[Study], object] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Study:
    """Measure the gap, tune KAPPA and its rivals on validation, and score them once on test.

    Args:
        model: A `HookedTransformer` or `TransformerBridge`.
        questions: Their own splits are kept, and missing ones are made.
        fwd_hooks: Your hooks, which apply throughout, as do those already on the model.
        first_results: Called with the study as it stands before the controls run, in which their
            verdicts are "pending". `print` will do, or a function that writes its report.
        progress: Show progress bars.
        **settings: Any fields of `kl.StudyConfig`, such as `folds=5` or `baselines=["caa"]`.
    """
    if not (first_results is None or callable(first_results)):
        raise KappaLensError("first_results must be a function of a study, such as print.")
    config = StudyConfig(**settings)
    data = check_study(questions, config)
    controls = catalogue.controls_for(config, data)
    engine = engine_for(model, config, data, fwd_hooks, progress)
    runner = StudyRunner(engine, config, data, catalogue.methods_for(config, data))
    if progress and not config.folds and processes.rank() == 0:
        say(f"This study {describe_plan(data.questions)}.")

    runner.collect()
    folds, is_quiet = [], not (progress and config.folds)
    for splits in progress_bar(data.folds, "Folds", unit="fold", disable=is_quiet):
        folds.append(runner.fold(splits, random_edits=RandomEditControl in controls))

    if config.controls or config.seeds:
        if first_results:
            with runner.timer.stage("measures"):
                layers = measure_layers(None, folds, config.seed, bands=False)
            first_results(summarise(runner, Findings(folds, layers, is_pending=True)))
        if progress and processes.rank() == 0:
            say(describe_remaining(runner, controls))

    notes, label_curve, robustness = list[str](), list[Row](), Robustness()
    with runner.timer.stage("controls"):
        if controls:
            folds, notes = run_controls(controls, ControlInputs(runner.engine, config, data, folds))
        if LABEL_CURVE in catalogue.extras_for(config, data):
            inputs = ControlInputs(runner.engine, config, data, folds)
            label_curve, left_out = measure_label_curve(inputs)
            notes += left_out
        if config.runs(HARM):
            robustness = measure_robustness(runner.engine, config, folds[0])
    with runner.timer.stage("measures"):
        bands = bool(controls) and config.runs(BANDS)
        layers = measure_layers(runner.engine, folds, config.seed, bands)
    repeats = repeat(runner)
    notes += repeats.notes

    study = summarise(runner, Findings(folds, layers, label_curve, robustness, repeats, notes))
    # The source's own were given when it was read.
    warn(*study.warnings[len(data.source_warnings) :])
    return study


def check_study(questions: Iterable[Question], config: StudyConfig) -> StudyData:
    """Check all that needs no model, so that bad input stops early, and split the questions."""
    require_recipe(config.recipe_name)
    data = StudyData.of(questions, config)
    catalogue.methods_for(config, data)
    catalogue.controls_for(config, data)
    return data


def _signature_with_settings() -> inspect.Signature:
    """List the settings among `run_study`'s arguments, for `help` and a notebook's completion."""
    signature = inspect.signature(run_study)
    *own, _ = signature.parameters.values()
    settings = inspect.signature(StudyConfig).parameters.values()
    return signature.replace(parameters=[*own, *settings])


run_study.__signature__ = _signature_with_settings()  # type: ignore[attr-defined]
