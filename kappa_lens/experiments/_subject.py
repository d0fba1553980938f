"""What a user hands to an experiment: a bench, and the folds that all experiments share."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd

from kappa_lens.data.origin import count_seen
from kappa_lens.data.prompts import PromptFormat, questions_of
from kappa_lens.data.questions import Question
from kappa_lens.edits.base import Edit, Method
from kappa_lens.edits.kappa import Kappa, KappaSweep, fit_kappa
from kappa_lens.engine import Engine, Model, model_fingerprint
from kappa_lens.maths.options import Logits
from kappa_lens.probing.probes import RECIPES, best_temperature
from kappa_lens.study.config import LAYER_COUNTS, Plan
from kappa_lens.study.runner import Fold, StudyRunner
from kappa_lens.study.scores import Guess, Scores
from kappa_lens.utils.errors import KappaLensError, warn
from kappa_lens.utils.memory import spare_memory

Row = dict[str, Any]

_TUNED_ALPHAS = (1, 2, 5, 10, 20, 30)


class Subject:
    """One model on one question set, collected once for all the experiments that it is given to.

    `protocol` is `run_study`'s, but both recipes are always fitted. `memory` is in GiB, by default
    half of what is free. `portable=False` saves some, and rules out the experiment of that name.
    """

    def __init__(
        self,
        model: Any,
        questions: Iterable[Question],
        *,
        protocol: str | None = None,
        prompt_format: PromptFormat | None = None,
        portable: bool = True,
        seed: int = 0,
        cache: bool = True,
        memory: float | None = None,
        progress: bool = True,
    ) -> None:
        shown: dict[str, Any] = {"protocol": protocol, "prompt_format": prompt_format}
        plan = Plan.of(questions, baselines=("caa", "dola"), portable=portable, seed=seed, **shown)
        memory = spare_memory() if memory is None else memory
        resources: dict[str, Any] = {"cache": cache, "memory": memory, "progress": progress}
        engine = Engine(model, plan.prompt_format, options=portable, **resources)
        self._bench, self._fingerprint = (
            StudyRunner(engine, plan, repeated=True),
            engine.fingerprint,
        )
        self._labels = {"model": engine.model.description["model"], "data": plan.name}
        self._test_prompts = self._bench.part(plan.splits[0], "test")
        self._folds: dict[str, Fold] = {}

    def __repr__(self) -> str:
        return "<Subject: {model} on {data}>".format(**self._labels)

    def _fold(self, recipe: str) -> Fold:
        if recipe not in self._folds:
            methods: dict[str, Method] = {f"kappa-{n}": KappaSweep(n) for n in LAYER_COUNTS}
            if recipe == "paper":
                for count in LAYER_COUNTS:
                    methods[f"kappa-{count}-tuned"] = KappaSweep(count, alphas=_TUNED_ALPHAS)
                methods |= self._bench.baselines
            self._bench.collect()
            (splits,) = self._bench.plan.splits
            self._folds[recipe] = self._bench.fold(recipe, splits, methods, portable=False)
        return self._folds[recipe]

    def _kappa(self, recipe: str, count: int = 6) -> Kappa:
        kappa = self._fold(recipe).edits[f"kappa-{count}"]
        assert isinstance(kappa, Kappa)
        return kappa

    @cached_property
    def _fitted(self) -> dict[str, Kappa]:
        """Each recipe's six-layer edit, and one that carries the best knowledge probe.

        With these, edits can be scored here without the training questions.
        """
        probes = self._fold("default").probes
        origin = {**probes.origin, "temperature": best_temperature(probes)}
        reader = replace(fit_kappa(probes), origin=origin)
        return {recipe: self._kappa(recipe) for recipe in RECIPES} | {"knowledge": reader}

    def _score(self, logits: Mapping[Any, Logits]) -> Scores:
        """Those on the test rows, beside the model's and the default recipe's knowledge probe's."""
        (reader,), origin = self._fitted["knowledge"].readers, self._fitted["knowledge"].origin
        test = self._bench.engine.collect(self._test_prompts, "Testing", keep=True)
        knowledge = reader.knowledge.logits(test.layer(reader.layer), test.n_options)
        every = {"base": test.option_logits, "knowledge": knowledge, **logits}
        n_seen = count_seen(questions_of(test.prompts), [origin])
        seed, temperature = self._bench.plan.seed, origin.get("temperature", 1.0)
        return Scores(test, every, seed, "knowledge", n_seen, temperature=temperature)

    def _steer(self, edits: Mapping[Any, Edit]) -> Scores:
        engine = self._bench.engine
        outcomes = engine.steer(self._test_prompts, list(edits.values()), "Testing", keep=True)
        scores = self._score({n: o.option_logits for n, o in zip(edits, outcomes, strict=True)})
        if overflowed := list(filter(scores.overflows, edits)):
            warn(f"The model overflowed under {len(overflowed)} edits, so they have no score.")
        return scores


Subjects = Subject | Iterable[Subject]


def measures(scores: Scores, name: Hashable) -> Row:
    """Accuracy and AGR, their gains over the unedited model, and KLD."""
    closeness = scores.closeness(name)
    row = {"accuracy": scores.accuracy(name)} | scores.gain(name).columns()
    row |= {"agr": closeness["agr"]} | scores.agreement_gain(name).columns("agr_gain")
    return row | {"kld": closeness["kld"]}


def safeguards(scores: Scores, name: Hashable) -> Row:
    """What a claim of a gain must also pass."""
    return scores.gain(name, Guess.SLOT).columns("slot_lead") | {"seen_share": scores.seen_share}


def unchanged(subjects: Subjects) -> list[Subject]:
    found = list(subjects) if isinstance(subjects, Iterable) else [subjects]
    if not found or not all(isinstance(subject, Subject) for subject in found):
        raise KappaLensError("Pass kl.experiments.Subject(model, questions), or a list of them.")
    for subject in found:
        model = subject._bench.engine.model
        now = model_fingerprint(Model(model.raw))
        if not model.has_same_hooks() or now != subject._fingerprint:
            raise KappaLensError(
                "The model's weights or hooks have changed since this Subject was made; make a "
                "new one."
            )
    return found


def tabulate(subjects: Subjects, rows: Callable[[Subject], Iterable[Row]]) -> pd.DataFrame:
    return pd.DataFrame([each._labels | row for each in unchanged(subjects) for row in rows(each)])
