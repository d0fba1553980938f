"""`Subject`: a model and a question set, with the fitted studies that all experiments share."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd

from kappa_lens.data.origin import count_seen
from kappa_lens.data.prompts import PromptFormat, questions_of
from kappa_lens.data.questions import Question
from kappa_lens.edits.base import Edit
from kappa_lens.edits.kappa import DEFAULT, PAPER, RECIPES, Kappa, fit_kappa
from kappa_lens.engine import Model, model_fingerprint
from kappa_lens.maths.options import Logits
from kappa_lens.probing.probes import best_temperature
from kappa_lens.study.catalogue import methods_for
from kappa_lens.study.config import StudyConfig
from kappa_lens.study.fold import Fold
from kappa_lens.study.methods import LAYER_COUNTS, Role, kappa_method
from kappa_lens.study.run import check_study
from kappa_lens.study.runner import StudyRunner, engine_for
from kappa_lens.study.scores import BASE, COMMONEST_SLOT, Scores
from kappa_lens.utils.errors import KappaLensError, warn
from kappa_lens.utils.memory import spare_memory

Row = dict[str, Any]

PAPER_BASELINES = ("caa", "dola")
_TUNED_ALPHAS = (1, 2, 5, 10, 20, 30)
_TUNED_KAPPAS = [
    replace(kappa_method(count, _TUNED_ALPHAS), name=f"kappa-{count}-tuned")
    for count in LAYER_COUNTS
]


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
        config = StudyConfig(
            protocol=protocol,
            prompt_format=prompt_format,
            portable=portable,
            baselines=PAPER_BASELINES,
            seed=seed,
            cache=cache,
            memory=spare_memory() if memory is None else memory,
        )
        data = check_study(questions, config)
        engine = engine_for(model, config, data, fwd_hooks=(), progress=progress)
        self._runner = StudyRunner(engine, config, data, methods_for(config, data), repeated=True)
        self._fingerprint = engine.fingerprint
        self._labels = {"model": engine.model.description["model"], "data": data.name}
        (self._splits,) = data.folds
        self._test_prompts = self._runner.prompts_in(self._splits, "test")
        self._folds: dict[str, Fold] = {}

    def __repr__(self) -> str:
        return "<Subject: {model} on {data}>".format(**self._labels)

    def _fold(self, recipe: str) -> Fold:
        """Run a study of the paper's edit in that recipe, once. The paper's has its baselines."""
        if recipe not in self._folds:
            usual = [method for method in self._runner.methods if method.setting is None]
            methods = [method for method in usual if method.role is not Role.BASELINE]
            if recipe == PAPER.name:
                methods += _TUNED_KAPPAS
                methods += [method for method in usual if method.name in PAPER_BASELINES]
            self._runner.collect()
            self._folds[recipe] = self._runner.fold(self._splits, recipe=recipe, methods=methods)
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
        probes = self._fold(DEFAULT.name).probes
        origin = {**probes.origin, "temperature": best_temperature(probes)}
        reader = replace(fit_kappa(probes, layers=probes.best_layer), origin=origin)
        return {recipe: self._kappa(recipe) for recipe in RECIPES} | {"knowledge": reader}

    def _score(self, logits: Mapping[Any, Logits | None]) -> Scores:
        """Score logits on the test rows, beside the model's and the default knowledge probe's."""
        given = {name: own for name, own in logits.items() if own is not None}
        carrier = self._fitted["knowledge"]
        (reader,) = carrier.readers
        test = self._runner.engine.collect(self._test_prompts, "Testing", keep=True)
        knowledge = reader.knowledge.logits(test.layer(reader.layer), test.n_options)
        return Scores.of(
            test,
            {BASE: test.option_logits, "knowledge": knowledge, **given},
            self._runner.config.seed,
            reference="knowledge",
            temperature=carrier.origin["temperature"],
            n_seen=count_seen(questions_of(test.prompts), [carrier.origin]),
        )

    def _steer(self, edits: Mapping[Any, Edit]) -> Scores:
        """Score edits on the test rows."""
        engine = self._runner.engine
        outcomes = engine.steer(self._test_prompts, list(edits.values()), "Testing", keep=True)
        scores = self._score({n: o.option_logits for n, o in zip(edits, outcomes, strict=True)})
        if overflowed := list(filter(scores.overflows, edits)):
            warn(f"The model overflowed under {len(overflowed)} edits, so they have no score.")
        return scores


Subjects = Subject | Iterable[Subject]


def measures(scores: Scores, name: Hashable) -> Row:
    """Give a method's accuracy and AGR, their gains over the unedited model, and its KLD."""
    closeness = scores.closeness(name)
    return {
        "accuracy": scores.accuracy(name),
        **scores.gain(name).columns(),
        "agr": closeness["agr"],
        **scores.agreement_gain(name).columns("agr_gain"),
        "kld": closeness["kld"],
    }


def safeguards(scores: Scores, name: Hashable) -> Row:
    """Give what a claim of a gain must also pass."""
    slot_lead = scores.gain(name, COMMONEST_SLOT).columns("slot_lead")
    return slot_lead | {"seen_share": scores.seen_share}


def checked_subjects(subjects: Subjects) -> list[Subject]:
    """List the subjects, once it is clear that their models have not changed."""
    found = list(subjects) if isinstance(subjects, Iterable) else [subjects]
    if not found or not all(isinstance(subject, Subject) for subject in found):
        raise KappaLensError("Pass kl.experiments.Subject(model, questions), or a list of them.")
    for subject in found:
        model = subject._runner.engine.model
        now = model_fingerprint(Model(model.raw))
        if not model.has_same_hooks() or now != subject._fingerprint:
            raise KappaLensError(
                "The model's weights or hooks have changed since this Subject was made; make a "
                "new one."
            )
    return found


def tabulate(subjects: Subjects, rows: Callable[[Subject], Iterable[Row]]) -> pd.DataFrame:
    """Put each subject's `rows` in one table, under its model's and its set's names."""
    found = checked_subjects(subjects)
    return pd.DataFrame([subject._labels | row for subject in found for row in rows(subject)])
