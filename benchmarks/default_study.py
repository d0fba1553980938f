"""The speed table's rows on a default study, and where its time goes."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

from measuring import Row, ratio, timed

import kappa_lens as kl
from kappa_lens.engine.batches.runner import Runner
from kappa_lens.probing.fit_site import FitSite


def rows(model: Any, questions: Sequence[kl.Question]) -> Iterator[Row]:
    """The cache must be on, and hold nothing of these questions."""
    _, general = timed(partial(kl.fit_portable, model, progress=False))
    collect = partial(kl.collect, model, questions, options=True, cache=False, progress=False)
    _, collecting = timed(collect)
    against = "One collection of its prompts"
    yield "The general reader's time, once a model", against, ratio(general, collecting), ""

    with tempfile.TemporaryDirectory() as folder:
        written = []

        def write(study: kl.Study) -> None:
            study.write_report(folder)
            written.append(time.perf_counter())

        started = time.perf_counter()
        spent, seconds = timed(partial(_profiled, model, questions, first_results=write))
    spent["All else"] = seconds - spent.total()
    shares = ", ".join(f"{name} {part / collecting:.2f}" for name, part in spent.most_common())
    notes = f"{len(questions)} questions in {seconds:.0f} s. {shares}"
    yield "A default study's time", against, ratio(seconds, collecting), notes
    yield "The time to its first report", against, ratio(written[0] - started, collecting), ""

    for name, settings in (("A repeat", {}), ("A repeat with no controls", {"controls": False})):
        study, again = timed(partial(kl.run_study, model, questions, progress=False, **settings))
        stages = study.results["timings"].items()
        notes = ", ".join(f"{stage} {spent:.0f} s" for stage, spent in stages if spent >= 1)
        yield f"{name}: its time", "The first study", f"{again / seconds:.3f}×", notes


def _profiled(model: Any, questions: Sequence[kl.Question], **settings: Any) -> Counter[str]:
    """Run a study, and return the seconds in each kind of pass, and in fitting probes."""
    spent: Any = Counter()
    fill, fit = Runner.fill, FitSite.fit

    def timed_fill(runner: Runner, rows: Any, readouts: Any, description: str, **more: Any) -> None:
        spent[description] += timed(partial(fill, runner, rows, readouts, description, **more))[1]

    def timed_fit(*arguments: Any, **more: Any) -> Any:
        result, seconds = timed(partial(fit, *arguments, **more))
        spent["Fitting"] += seconds
        return result

    with patch.object(Runner, "fill", timed_fill), patch.object(FitSite, "fit", timed_fit):
        kl.run_study(model, questions, progress=False, **settings)
    return spent
