"""`kappa-lens run`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from kappa_lens.cli.flags import DEMO_MODEL, CacheFlag, ModelFlags, PromptFlags, ReadingFlags
from kappa_lens.utils.memory import DEFAULT_MEMORY, Budget


def run(
    data: str = "demo",
    *,
    model: str = DEMO_MODEL,
    out: Path = Path("kappa-results"),
    limit: int | None = None,
    seed: int = 0,
    recipe: str | None = None,
    protocol: str | None = None,
    label_free: Annotated[bool, Parameter(negative=())] = False,
    mlp: Annotated[bool, Parameter(negative=())] = False,
    portable: Annotated[bool, Parameter(show_default=False)] = True,
    folds: int | None = None,
    seeds: int | None = None,
    baselines: str = "all",
    extras: str | None = None,
    controls: Annotated[bool, Parameter(show_default=False)] = True,
    memory: float = DEFAULT_MEMORY,
    cache: CacheFlag = True,
    loading: ModelFlags = ModelFlags(),
    prompt: PromptFlags = PromptFlags(),
    reading: ReadingFlags = ReadingFlags(),
) -> None:
    """Measure the gap, close it with KAPPA, and write a report. With no flags, run the demo.

    Args:
        data: A file, a folder, a benchmark's name, hf:NAME[:CONFIG], demo or general.
        model: A Hugging Face model's name, or a folder.
        out: Where report.html, the result files and the edits go.
        limit: Keep this many questions, sampled in proportion to the splits.
        seed: Seeds the sample, any splits that the source lacks, and the intervals.
        recipe: default, or paper for the published probes, layer rule and strengths.
        protocol: paper, for its recipe with its option symbols and orders; paper:authors also
            follows its authors' prompt, layers and edited positions.
        label_free: Also fit an edit without the answer key, and save that one. The questions
            then need no answers.
        mlp: Also fit a non-linear knowledge probe, and its edit.
        portable: Also fit the option probe, the general reader and portable KAPPA (the default).
        folds: Test every question, by cross-validation with this many folds.
        seeds: Also repeat the study over this many new splits, and report the spread.
        extras: all, or a list of few_shot, true_false, label_curve, held_out_categories and
            loreft, which are slower.
        baselines: all, none, or a list such as caa,dola,cyclic,pride,recalibration.
        controls: Run the controls and measure side effects, as is the default.
        memory: GiB for activations, beyond which they go to disk.
    """
    from kappa_lens.edits.baselines import BASELINES
    from kappa_lens.report.folder import check_writable
    from kappa_lens.study.config import Plan

    Budget(memory)
    check_writable(out := out.expanduser())
    reading = replace(reading, allow_unanswered=reading.allow_unanswered or label_free)
    questions = reading.load(data, limit=limit, seed=seed)
    listed = [name.strip() for name in baselines.split(",")]
    settings: dict[str, Any] = {
        "recipe": recipe,
        "protocol": protocol,
        "prompt_format": prompt.format(questions, seed),
        "label_free": label_free,
        "mlp": mlp,
        "portable": portable,
        "baselines": {"all": list(BASELINES), "none": []}.get(baselines, listed),
        "controls": controls,
        "extras": [name.strip() for name in extras.split(",")] if extras else [],
        "folds": folds,
        "seeds": seeds,
        "seed": seed,
    }
    Plan.of(questions, **settings)  # so that bad input stops before the model loads
    loaded = loading.load(model)

    from kappa_lens.study.run import run_study

    study = run_study(loaded, questions, **settings, cache=cache, memory=memory)
    try:  # files first, since a closed pipe stops printing; the table even if writing fails
        study.write_report(out)
    finally:
        print(study)
    print(f"\nReport: {out / 'report.html'}")
