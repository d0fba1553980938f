"""Run the experiments over several models and sets, and write them to one folder."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd

from kappa_lens import __version__
from kappa_lens.analysis.generation import Judge
from kappa_lens.data.prompts import PromptFormat
from kappa_lens.data.questions import QuestionSet
from kappa_lens.edits.kappa import PAPER, Kappa
from kappa_lens.engine import checkpoint_digest
from kappa_lens.experiments import _describing, _generalising, _portable, _varying
from kappa_lens.experiments._claims import check_claims
from kappa_lens.experiments._paper import FREE_FORM, KINDS, PUBLISHED
from kappa_lens.experiments._parts import Parts, part_key
from kappa_lens.experiments._subject import Row, Subject
from kappa_lens.report.files import as_csv, as_json
from kappa_lens.report.folder import write_files
from kappa_lens.report.page import render_reproduction
from kappa_lens.study.diagnostics import check_folds
from kappa_lens.utils import processes
from kappa_lens.utils.errors import KappaLensError, warn
from kappa_lens.utils.memory import GIB
from kappa_lens.utils.progress import only_bar
from kappa_lens.utils.text import public_name, say, without_folders

REPRODUCTION_FORMAT = 1
_ON_ONE_SET: dict[str, Callable[[Subject], Iterable[Row]]] = {
    "main": _describing.main_rows,
    "portable": _portable.portable_rows,
    "gap": _describing.gap_rows,
    "geometry": _describing.geometry_rows,
    "correlation": _describing.correlation_rows,
    "strength": _varying.strength_rows,
    "layers": _varying.layers_rows,
    "data_efficiency": _varying.data_efficiency_rows,
    "formats": _generalising.formats_rows,
}
_ACROSS_SETS = {"gap": _describing.with_kinds, "correlation": _describing.with_correlation}


@dataclass(kw_only=True)
class Reproduction:
    """One run of `kappa-lens reproduce`, whose flags these are.

    Attributes:
        is_everything: Whether `experiments` is the whole list because the user named none. The
            costly ones are then left out where they add little.
    """

    out: Path
    experiments: Sequence[str]
    is_everything: bool
    dtype: str
    revision: str | None
    protocol: str | None
    prompt_format: PromptFormat
    seed: int
    judge: Judge | None
    generated: int
    max_new_tokens: int
    cache: bool
    memory: float
    failures: list[str] = field(default_factory=list)
    _bar: Any = None
    _warnings: list[Row] = field(default_factory=list)
    _rows: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Report a failure, at once and in the report, and go on with the rest."""
        try:
            yield
        except Exception as error:
            if processes.count() > 1:  # the others may be elsewhere by now, so none can go on
                raise
            kind = "" if isinstance(error, KappaLensError) else f"{type(error).__name__}: "
            warn(failure := f"{what} failed: {kind}{error}")
            self.failures.append(without_folders(failure))

    def run(self, models: Mapping[str, Callable[[], Any]], sets: Sequence[QuestionSet]) -> None:
        """Run every model on every set. `models` has a function that loads each."""
        # Fitting is a part too.
        n_parts = sum(1 + len(self._wanted(questions, questions is sets[0])) for questions in sets)
        hidden = processes.rank() > 0
        with only_bar(total=len(models) * n_parts, unit="part", disable=hidden) as self._bar:
            names = list(map(public_name, models))
            for number, (source, load) in enumerate(models.items()):
                # Two runs' checkpoints may have folders of one name.
                name = names[number] + f" ({number + 1})" * (names.count(names[number]) > 1)
                self._run_model(name, checkpoint_digest(source, self.revision), load, sets)

    def _wanted(self, questions: QuestionSet, is_first: bool) -> list[str]:
        """List the experiments for one set. One that the user named runs on every set."""
        if not self.is_everything:
            return list(self.experiments)
        unwanted = [] if is_first else ["formats"]  # it collects everything three more times
        if questions.name in KINDS and questions.name not in FREE_FORM:
            unwanted.append("generation")
        return [name for name in self.experiments if name not in unwanted]

    @contextmanager
    def _part(self, what: str, labels: Row) -> Iterator[None]:
        self._bar.set_description(f"{labels['data']}: {what}")
        try:
            yield
        finally:
            self._bar.update()

    def _run_model(
        self, name: str, weights: str, load: Callable[[], Any], sets: Sequence[QuestionSet]
    ) -> None:
        """Run one model on every set. It is loaded only if some part is missing."""
        model = cache(load)
        common = name, weights, self.dtype, self.protocol, self.prompt_format, self.seed

        held: dict[str, Subject] = {}

        def subject(questions: QuestionSet) -> Subject:
            if questions.name not in held:
                held[questions.name] = Subject(
                    model(),
                    questions,
                    protocol=self.protocol,
                    prompt_format=self.prompt_format,
                    portable="portable" in self.experiments,
                    seed=self.seed,
                    cache=self.cache,
                    memory=max(self.memory - _memory_of(held), 0),
                )
            return held[questions.name]

        done: list[tuple[QuestionSet, Parts]] = []
        sources: dict[str, dict[str, Kappa]] = {}
        for questions in sets:
            parts = Parts(self.out, part_key(*common, questions.name, list(questions)))
            labels, load_set = {"model": name, "data": questions.name}, partial(subject, questions)
            with self.attempt(f"{name} on {questions.name}"):
                wanted = self._wanted(questions, questions is sets[0])
                sources[questions.name] = self._run_set(labels, load_set, parts, wanted)
                done.append((questions, parts))
            self._hold_for_transfer(held, questions.name)
        if "transfer" not in self.experiments:
            return

        def transfer(target: Subject) -> Iterable[Row]:
            target._fitted = sources[target._labels["data"]]  # so that a resumed run fits nothing
            return _generalising.transfer_rows(target, sources)

        version = part_key([parts.key for _, parts in done])
        for questions, parts in done:
            labels, load_set = {"model": name, "data": questions.name}, partial(subject, questions)
            self._add("transfer", f"-{version}", transfer, labels, load_set, parts)
            held.pop(questions.name, None)

    def _hold_for_transfer(self, held: dict[str, Subject], name: str) -> None:
        """Keep a subject's test batches, if that leaves half the memory for the next set."""
        if name in held:
            runner = held[name]._runner
            runner.engine.forget(runner.prompts_in(held[name]._splits, "validation"))
            fits = _memory_of(held) <= self.memory / 2
            if not all(processes.all_gather(fits and "transfer" in self.experiments)):
                del held[name]

    def _run_set(
        self, labels: Row, subject: Callable[[], Subject], parts: Parts, wanted: Sequence[str]
    ) -> dict[str, Kappa]:
        with self._part("fitting", labels):
            edits = parts.edits(lambda: subject()._fitted)
            warnings = parts.rows("warnings", lambda: _warnings_of(subject()))
        self._warnings += [labels | row for row in warnings]
        for experiment, rows in _ON_ONE_SET.items():
            if experiment in wanted:
                self._add(experiment, "", rows, labels, subject, parts)
        if "generation" in wanted:
            settings: Row = {"limit": self.generated, "max_new_tokens": self.max_new_tokens}
            rows = partial(_generalising.generation_rows, judge=self.judge, **settings)
            # A user's judge may have changed since the last run, so its scores are not reused.
            version = part_key(settings, self.judge and time.time_ns())
            self._add("generation", f"-{version}", rows, labels, subject, parts)
        return edits

    def _add(
        self,
        experiment: str,
        version: str,
        rows: Callable[[Subject], Iterable[Row]],
        labels: Row,
        subject: Callable[[], Subject],
        parts: Parts,
    ) -> None:
        what = "{} for {model} on {data}".format(experiment, **labels)
        with self._part(experiment, labels), self.attempt(what):
            found = parts.rows(experiment + version, lambda: rows(subject()))
            self._rows[experiment] += [labels | row for row in found]

    def write(self) -> list[Row]:
        """Write the report, results.json and one CSV an experiment. Returns the claims."""
        tables = {
            name: _ACROSS_SETS.get(name, pd.DataFrame)(pd.DataFrame(self._rows[name]))
            for name in self.experiments
            if self._rows[name]
        }
        if not tables:
            raise KappaLensError("No experiment gave a result, so nothing was written.")
        claims = check_claims(tables)
        results = {"kind": "reproduction", "format": REPRODUCTION_FORMAT, "version": __version__}
        results |= {"seed": self.seed, "dtype": self.dtype, "protocol": self.protocol}
        results |= {"revision": self.revision}
        results |= {"experiments": list(tables), "claims": claims, "published": PUBLISHED}
        results |= {"failures": self.failures, "warnings": self._warnings}
        files = {"report.html": render_reproduction(results, tables)}
        files["results.json"] = as_json(results)
        files |= {f"{name}.csv": as_csv(table) for name, table in tables.items()}
        if kept := write_files(self.out, files):
            say(f"The earlier results are kept in {kept}.")
        return claims


def _memory_of(held: Mapping[str, Subject]) -> float:
    """Return the GiB of their budgets that are in use."""
    gc.collect()  # what has been dropped may linger in cycles
    budgets = [subject._runner.engine.budget for subject in held.values()]
    return sum(budget.total - budget.room for budget in budgets) / GIB


def _warnings_of(subject: Subject) -> Iterator[Row]:
    runner, fold = subject._runner, subject._fold(PAPER.name)
    for warning in (*runner.data.source_warnings, *check_folds(runner, [fold], fold.scores)):
        yield {"warning": warning}
