"""`kappa-lens reproduce`."""

import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from kappa_lens.cli.flags import (
    DEMO_MODEL,
    CacheFlag,
    GenerationFlags,
    ModelFlags,
    PromptFlags,
    ReadingFlags,
)
from kappa_lens.data.loaders.benchmarks import BENCHMARKS
from kappa_lens.study.config import StudyConfig
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.memory import spare_memory

Several = Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)]


def reproduce(
    *,
    model: Several = (DEMO_MODEL,),
    data: Several = tuple(BENCHMARKS),
    out: Path = Path("kappa-reproduction"),
    limit: int | None = None,
    seed: int = 0,
    protocol: str | None = None,
    experiments: str = "all",
    generated: int = 100,
    memory: float | None = None,
    cache: CacheFlag = True,
    generation: GenerationFlags = GenerationFlags(),
    loading: ModelFlags = ModelFlags(),
    prompt: PromptFlags = PromptFlags(),
    reading: ReadingFlags = ReadingFlags(),
) -> None:
    """Rerun the paper's experiments and check its claims. Repeat the command to resume it.

    Args:
        model: A model's name or folder; repeat it for several. By default the demo's.
        data: A question set; repeat it for several. By default all eleven benchmarks.
        out: Where the report and one CSV an experiment go.
        limit: Keep this many questions of each set, sampled in proportion to the splits.
        seed: Seeds the samples, the splits and the intervals.
        protocol: paper, for its option symbols and orders; paper:authors also follows its
            authors' prompt, layers and edited positions. Both recipes always run.
        experiments: all, or some of main,portable,gap,geometry,correlation,strength,layers,
            data_efficiency,transfer,formats,generation. One that you name runs on every set.
        generated: How many test questions of a set get free answers.
        memory: GiB for activations, beyond which they go to disk. By default half of what is free.
    """
    from kappa_lens.report.folder import EXPERIMENTS, check_writable

    chosen = EXPERIMENTS if experiments == "all" else [e.strip() for e in experiments.split(",")]
    if unknown := sorted(set(chosen) - set(EXPERIMENTS)):
        raise KappaLensError(
            f"Unknown experiment {unknown[0]!r}; use any of {', '.join(EXPERIMENTS)}."
        )
    if generated < 1:
        raise KappaLensError(f"--generated is {generated}; give 1 or more.")
    memory = spare_memory() if memory is None else memory
    prompt_format = prompt.format()
    config = StudyConfig(protocol=protocol, prompt_format=prompt_format, seed=seed, memory=memory)
    out = out.expanduser()
    check_writable(out, ["report.html", "results.json", *(f"{name}.csv" for name in chosen)])
    judge = generation.load_judge()

    from kappa_lens.experiments._reproduction import Reproduction
    from kappa_lens.study.run import check_study

    run = Reproduction(
        out=out,
        experiments=chosen,
        is_everything=experiments == "all",
        dtype=loading.dtype,
        revision=loading.revision,
        protocol=protocol,
        prompt_format=prompt_format,
        seed=seed,
        judge=judge,
        generated=generated,
        max_new_tokens=generation.max_new_tokens,
        cache=cache,
        memory=memory,
    )
    sets: dict[str, Any] = {}
    for source in dict.fromkeys(data):
        with run.attempt(source):
            questions = reading.load(source, limit=limit, seed=seed)
            check_study(questions, config)
            if sets.setdefault(questions.name, questions) is not questions:
                raise KappaLensError(f"Two sets are named {questions.name}; rename one file.")
    run.run({name: partial(loading.load, name) for name in model}, list(sets.values()))
    _print_claims(run.write())
    print(f"\nReport: {out / 'report.html'}")
    if run.failures:
        raise KappaLensError(
            f"{len(run.failures)} parts failed (see the report); repeat the command to retry them."
        )


def _print_claims(claims: Sequence[dict[str, Any]]) -> None:
    for model in dict.fromkeys(row["model"] for row in claims):
        print(f"\n{model}, with the paper's recipe")
        for row in (row for row in claims if row["model"] == model):
            print(
                textwrap.fill(f"{row['verdict']:25}{row['claim']}", 80, subsequent_indent=" " * 25)
            )
