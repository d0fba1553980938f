"""One model on one question set: the collection that all experiments share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd
import psutil
from jaxtyping import Float
from torch import Tensor

from kappa_lens.activations import Activations
from kappa_lens.errors import KappaLensError
from kappa_lens.maths.intervals import accuracy_lead
from kappa_lens.maths.options import divergence
from kappa_lens.methods.edit import Edit
from kappa_lens.methods.kappa import Kappa, KappaSweep, fit_kappa
from kappa_lens.methods.method import Method
from kappa_lens.models.identity import model_fingerprint
from kappa_lens.models.model import Model
from kappa_lens.prompts import PromptFormat
from kappa_lens.questions.question import Question
from kappa_lens.recipes import RECIPES
from kappa_lens.resources import processes
from kappa_lens.resources.budget import GIB, Budget
from kappa_lens.study import cautions
from kappa_lens.study.bench import Bench
from kappa_lens.study.fold import Fold, Team
from kappa_lens.study.plan import LAYER_COUNTS, protocol_format

Logits = Float[Tensor, "prompt option"]
Row = dict[str, Any]

_TUNED_ALPHAS = (1, 2, 5, 10, 20, 30)


class Subject:
    """Nothing runs until an experiment asks, and then only once.

    `protocol="paper"` shows the questions with the paper's symbols and option orders. Both
    recipes are always fitted. `memory` is in GiB, by default half of what is free.
    """

    def __init__(
        self,
        model: Any,
        questions: Iterable[Question],
        *,
        protocol: str | None = None,
        prompt_format: PromptFormat | None = None,
        seed: int = 0,
        cache: bool = True,
        memory: float | None = None,
        progress: bool = True,
    ) -> None:
        wrapped = Model(model)
        self._bench = Bench(
            wrapped,
            questions,
            protocol_format(protocol, questions, prompt_format),
            ("caa", "dola"),
            folds=None,
            seed=seed,
            progress=progress,
            budget=Budget(spare_memory() if memory is None else memory),
            cache=cache,
            repeated=True,
        )
        self._labels = {"model": wrapped.describe()["model"], "data": self._bench.data_name}
        self._folds: dict[str, Fold] = {}
        self._fingerprint = self._bench.cache.model_digest

    def __repr__(self) -> str:
        return "<Subject: {model} on {data}>".format(**self._labels)

    def _fold(self, recipe: str) -> Fold:
        if recipe not in self._folds:
            methods: dict[str, Method] = {f"kappa-{n}": KappaSweep(n) for n in LAYER_COUNTS}
            if recipe == "paper":
                methods |= {
                    f"kappa-{n}-tuned": KappaSweep(n, alphas=_TUNED_ALPHAS) for n in LAYER_COUNTS
                }
                methods |= self._bench.baselines
            self._folds[recipe] = self._bench.run(
                [Team(methods)], recipe, self._bench.row_splits[0]
            )
        return self._folds[recipe]

    def _kappa(self, recipe: str, count: int = 6) -> Kappa:
        kappa = self._fold(recipe).tested[f"kappa-{count}"].candidate
        assert isinstance(kappa, Kappa)
        return kappa

    @cached_property
    def _fitted(self) -> dict[str, Kappa]:
        """Each recipe's six-layer edit, and one that carries the best knowledge probe.

        With these, edits can be scored here without the training questions.
        """
        reader = fit_kappa(self._fold("default").probes)
        return {recipe: self._kappa(recipe) for recipe in RECIPES} | {"knowledge": reader}

    @cached_property
    def _test(self) -> Activations:
        if not self._folds:
            self._steer([])
        return self._bench.collector.table.split("test")

    @cached_property
    def _knowledge(self) -> Logits:
        (reader,) = self._fitted["knowledge"].readers
        return reader.knowledge.logits(self._test.layer(reader.layer), self._test.n_options)

    def _steer(self, edits: Sequence[Edit]) -> list[Logits]:
        rows = self._bench.collector.table.rows("test")
        table, outcomes = self._bench.steer(rows, edits, "Testing")
        self._test = table.split("test")
        return [outcome.option_logits for outcome in outcomes]

    def _score(self, logits: Logits) -> Row:
        """Accuracy and AGR on the test split, and their gains over the unedited model."""
        picks, base = logits.argmax(-1), self._test.option_logits
        return (
            {"accuracy": (picks == self._test.answers).double().mean().item()}
            | self._lead("gain", logits, base)
            | {"agr": (picks == self._knowledge.argmax(-1)).double().mean().item()}
            | self._lead("agr_gain", logits, base, by_agreement=True)
            | {"kld": divergence(logits, self._knowledge)}
        )

    def _lead(self, name: str, logits: Logits, over: Logits, by_agreement: bool = False) -> Row:
        wanted = self._knowledge.argmax(-1) if by_agreement else self._test.answers
        lead = accuracy_lead(logits, over, wanted, self._test.clusters, self._bench.seed)
        return lead.columns(name)

    def _reformatted(self, memory: float, **changes: Any) -> "Subject":
        bench = self._bench
        return Subject(
            bench.model.raw,
            bench.questions,
            prompt_format=replace(bench.prompter.format, **changes),
            seed=bench.seed,
            cache=bench.cache.enabled,
            memory=memory,
            progress=bench.progress,
        )

    def _finish_fitting(self) -> None:
        """Free what only fitting and tuning need."""
        collector = self._bench.collector
        collector.runner.forget(collector.table.rows("validation"))

    @property
    def _held(self) -> float:
        """The GiB of its budget that are in use."""
        return (self._bench.budget.total - self._bench.budget.room) / GIB

    def _cautions(self) -> list[str]:
        bench, paper = self._bench, self._fold("paper")
        return [
            *bench.source_warnings,
            *cautions.about_questions(bench.questions),
            *cautions.about_test(self._test, bench.prompter.format.symbols),
            *cautions.about_precision(self._test),
            *cautions.about_layers(paper.probes, LAYER_COUNTS),
            *paper.activations.warnings,
        ]


Subjects = Subject | Iterable[Subject]


def listed(subjects: Subjects) -> list[Subject]:
    found = list(subjects) if isinstance(subjects, Iterable) else [subjects]
    if not found or not all(isinstance(subject, Subject) for subject in found):
        raise KappaLensError("Pass kl.experiments.Subject(model, questions), or a list of them.")
    if any(model_fingerprint(Model(s._bench.model.raw)) != s._fingerprint for s in found):
        raise KappaLensError(
            "The model's weights or hooks have changed since this Subject was made; make a new one."
        )
    return found


def tabulate(subjects: Subjects, rows: Callable[[Subject], Iterable[Row]]) -> pd.DataFrame:
    return pd.DataFrame([s._labels | row for s in listed(subjects) for row in rows(s)])


def spare_memory() -> float:
    """Half of the free memory, in GiB: experiments return to the same prompts many times."""
    return psutil.virtual_memory().available / GIB / 2 / processes.count()
