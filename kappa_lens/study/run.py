"""From a model and questions to a `Study`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kappa_lens.data.prompts import PromptFormat
from kappa_lens.data.questions import Question
from kappa_lens.data.splits import describe_plan
from kappa_lens.edits.base import Method
from kappa_lens.engine import Engine
from kappa_lens.study.config import Plan
from kappa_lens.study.controls.robustness import Robustness, measure_robustness
from kappa_lens.study.controls.run import run_controls
from kappa_lens.study.result import Study
from kappa_lens.study.runner import StudyRunner
from kappa_lens.study.seeds import repeat
from kappa_lens.study.summary import summarise
from kappa_lens.utils import processes
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.memory import DEFAULT_MEMORY
from kappa_lens.utils.progress import progress_bar
from kappa_lens.utils.text import say


def run_study(
    model: Any,
    questions: Iterable[Question],
    *,
    recipe: str | None = None,
    protocol: str | None = None,
    prompt_format: PromptFormat | None = None,
    label_free: bool = False,
    mlp: bool = False,
    portable: bool = True,
    baselines: Sequence[str] = ("caa", "dola", "cyclic", "pride", "recalibration"),
    methods: Mapping[str, Method] | None = None,
    controls: bool = True,
    extras: Sequence[str] = (),
    folds: int | None = None,
    seeds: int | Sequence[int] | None = None,
    first_layers: Sequence[int] | None = None,
    alphas: Sequence[float] | None = None,
    betas: Sequence[float] | None = None,
    fwd_hooks: Sequence[Hook] = (),
    seed: int = 0,
    cache: bool = True,
    memory: float = DEFAULT_MEMORY,
    progress: bool = True,
) -> Study:
    """Measure the gap, tune KAPPA and its rivals on validation, and score them once on test.

    Args:
        model: A `HookedTransformer` or `TransformerBridge`.
        questions: Their own splits are kept, and missing ones are made.
        recipe: "default", or "paper" for the published probes, layer rule and strengths.
        protocol: "paper", for its recipe with its option symbols and orders; "paper:authors" also
            follows its authors' prompt, layers and edited positions for the model and the set.
        prompt_format: How a question is shown.
        label_free: Also fit an edit without the answer key, which becomes `study.kappa`. The
            questions then need no answers.
        mlp: Also fit a non-linear knowledge probe, and its edit.
        portable: Also fit the option probe, the general reader and portable KAPPA. They take room
            for more activations an option, and once a model, a pass over the general set.
        baselines: The rivals to run, by name.
        methods: Your own, by name. Each is given an object with `train` and `validation`
            activations, `probes` and `seed`, and returns a list of `Edit` or `Rescoring`.
        controls: Run the controls, the geometry's bands, and the edits on other prompts and text.
        extras: "all", or any of "few_shot", "true_false", "label_curve", "held_out_categories"
            and "loreft", which are slower.
        folds: Test every question, by cross-validation with this many folds.
        seeds: Also repeat the study over this many new splits, or over those of these seeds, and
            report the spread.
        first_layers: Where an edit may start, in place of the recipe's choice. A run of layers
            is cut short at the last one.
        alphas: The values of α to try, in place of the recipe's.
        betas: Likewise for β.
        fwd_hooks: Your hooks, which apply throughout, as do those already on the model.
        seed: Seeds the splits, the controls and the intervals.
        cache: Reuse and store what the model computes.
        memory: GiB for activations, beyond which they go to disk.
        progress: Show progress bars.
    """
    plan = Plan.of(
        questions,
        recipe=recipe,
        protocol=protocol,
        prompt_format=prompt_format,
        label_free=label_free,
        mlp=mlp,
        portable=portable,
        baselines=baselines,
        methods=methods,
        controls=controls,
        extras=extras,
        folds=folds,
        seeds=seeds,
        seed=seed,
        first_layers=first_layers,
        alphas=alphas,
        betas=betas,
    )
    engine = Engine(
        model,
        plan.prompt_format,
        options=plan.reads_options,
        fwd_hooks=fwd_hooks,
        cache=cache,
        memory=memory,
        progress=progress,
    )
    bench = StudyRunner(engine, plan)
    engine, plan = bench.engine, bench.plan  # whose format the protocol may have chosen
    if progress and not folds and processes.rank() == 0:
        say(f"This study {describe_plan(plan.questions)}.")

    bench.collect()
    finished = []
    for splits in progress_bar(plan.splits, "Folds", unit="fold", disable=not (progress and folds)):
        finished.append(bench.fold(plan.recipe, splits))  # fit, tune, test
    with bench.timed("controls"):
        by_fold = run_controls(engine, plan, finished) if plan.has_controls else []
        robustness = (
            measure_robustness(engine, plan, finished[0]) if plan.controls else Robustness()
        )
    return summarise(bench, finished, by_fold, robustness, repeat(bench))  # judge
