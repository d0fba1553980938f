"""An engine and a plan, on which any number of folds can be fitted, tuned and tested."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.prompts import Prompt, questions_of
from kappa_lens.edits.base import Candidate, Edit, Method, Place, Rescoring, Training
from kappa_lens.edits.baselines import BASELINES, caa_layers
from kappa_lens.edits.kappa import KappaSweep
from kappa_lens.edits.loreft import train_loreft
from kappa_lens.engine import Engine, mean_jacobian
from kappa_lens.probing.activations import Activations, without_options
from kappa_lens.probing.probes import Probes, fit_probes, with_option_probe
from kappa_lens.study.authors import following_authors
from kappa_lens.study.config import LAYER_COUNTS, Plan
from kappa_lens.study.controls.random_edits import RandomEdits
from kappa_lens.study.portable.fitter import PortableFitter
from kappa_lens.study.portable.label_free import guess_answers
from kappa_lens.study.portable.option_reader import OptionReader, reading_layers
from kappa_lens.study.selection import (
    Trial,
    edits_among,
    propose,
    read_option_probe,
    read_probe,
    select,
    trials_of,
)
from kappa_lens.utils import processes
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import one_line

_EARLY_DEPTH = 0.4  # edits seldom begin sooner, so earlier keys and values are not worth keeping


@dataclass(frozen=True)
class Fold:
    """One round of fitting, tuning and testing. A plain study has one."""

    activations: Activations  # every row, with this fold's splits
    probes: Probes
    sweep: list[dict[str, Any]]  # every candidate's result on validation
    tested: dict[str, Trial]  # each method's chosen candidate, on the test rows
    random_edits: list[Trial]
    notes: list[str]
    jacobian: Float[Tensor, "layer d_model label"] | None

    @property
    def edits(self) -> dict[str, Edit]:
        """Each editing method's chosen edit. That of `base` is empty."""
        return {n: t.candidate for n, t in self.tested.items() if isinstance(t.candidate, Edit)}


class StudyRunner:
    """With `repeated`, held-out batches are kept for any edit and any number of folds. Otherwise
    validation's are kept for one sweep, which spares those prompts a second pass.
    """

    def __init__(self, engine: Engine, plan: Plan, *, repeated: bool = False) -> None:
        self.started = time.perf_counter()
        self.timings: dict[str, float] = defaultdict(float)
        self._is_timing = False
        depth, first_layers = engine.model.n_layers, plan.sweep.get("first_layers") or []
        if not all(layer in range(depth) for layer in first_layers):
            raise KappaLensError(
                f"first_layers is {first_layers}; give a list of layers from 0 to {depth - 1}."
            )
        with self.timed("prompts"):
            engine, plan = following_authors(engine, plan)
            self.engine, self.plan, self._repeated = engine, plan, repeated
            self.prompts = engine.prompts(plan.questions)
        self._question_of = [n - 1 for n in accumulate(int(p.rotation == 0) for p in self.prompts)]
        editable = range(0 if repeated else int(_EARLY_DEPTH * depth), depth)
        expected = [Place([layer], plan.placing.get("span", 1)) for layer in editable]
        if "caa" in plan.baselines:
            expected += [Place([n], engine.prompter.reply_length) for n in caa_layers(depth)]
        self.fitter = PortableFitter(engine, reading_layers(depth), plan.questions)
        engine.prepare(self.prompts, expected, self.fitter.layers if plan.reads_options else ())
        self.baselines: dict[str, Method] = {
            name: partial(BASELINES[name], engine=engine) for name in plan.baselines
        }

    def collect(self) -> None:
        """Run the prompts that some fold fits or tunes on. Test prompts wait for the edits."""
        roles = [
            "train" if "train" in uses else "validation" if "validation" in uses else "test"
            for uses in zip(*self.plan.splits, strict=True)
        ]
        with self.timed("collection"):
            train = self.part(roles, "train")
            if "caa" in self.plan.baselines:  # first, so that one pass serves both
                self.engine.after_answer(train, caa_layers(self.engine.model.n_layers))
            self.engine.collect(train)
            if validation := self.part(roles, "validation"):
                self.engine.collect(validation, "Collecting validation", keep=True)

    def fold(
        self,
        recipe: str,
        splits: Sequence[str],
        methods: Mapping[str, Method] | None = None,
        controls: bool = True,
        portable: bool = True,
    ) -> Fold:
        """`splits` has one entry a question. `methods` are by default those of the plan.

        Whatever the plan says, no random edits are tested without `controls`, and the options are
        not read without `portable`.
        """
        engine, plan, keep = self.engine, self.plan, self._repeated

        portable = portable and plan.portable
        trainings, notes = self._fit(recipe, splits, portable)
        methods, jacobian = dict(self._methods() if methods is None else methods), None
        if portable:
            with self.timed("jacobian"):
                jacobian = mean_jacobian(engine, questions_of(self.part(splits, "train")))
            methods["option_probe"] = read_option_probe
            with self.timed("portable"):
                methods |= self._portable_methods(splits)

        validation, has_loreft = self.part(splits, "validation"), "loreft" in plan.extras
        with self.timed("sweep"):
            candidates = propose(methods, trainings)
            edits = edits_among([c for proposed in candidates.values() for c in proposed])
            kept = keep or has_loreft
            outcomes = engine.steer(validation, edits, "Tuning", paired=False, keep=kept)
            chosen, sweep = select(methods, trainings, candidates, outcomes)
        if has_loreft and (trained := self._train(trainings["base"], chosen["kappa-1"])):
            chosen["loreft"], tried = self._tune_trained(trained, trainings, validation)
            sweep += tried

        with self.timed("test"):
            edits, imitate = edits_among(chosen.values()), None
            if controls and plan.has_controls:
                imitate = RandomEdits.of(chosen["kappa"], edits, plan.seed)
            prompts = self.part(splits, "test")
            outcomes = engine.steer(prompts, edits, "Testing", follow_up=imitate, keep=keep)
            activations = self._rows(splits, *splits)
            activations = activations if plan.portable else without_options(activations)
            draws = [chosen["kappa"]] * (len(outcomes) - len(edits))
            trials = trials_of(
                [*chosen.values(), *draws], activations.split("test"), iter(outcomes)
            )

        tested, probes = dict(zip(chosen, trials, strict=False)), trainings["base"].probes
        return Fold(activations, probes, sweep, tested, trials[len(chosen) :], notes, jacobian)

    def part(self, splits: Sequence[str], *names: str) -> list[Prompt]:
        """The prompts of the questions that `splits` puts in one of `names`."""
        wanted, pairs = set(names), zip(self.prompts, self._question_of, strict=True)
        return [prompt for prompt, question in pairs if splits[question] in wanted]

    def _rows(self, splits: Sequence[str], *names: str) -> Activations:
        wanted, by_prompt = set(names), [splits[question] for question in self._question_of]
        rows = self.engine.collect(self.part(splits, *wanted))
        return replace(rows, splits=[split for split in by_prompt if split in wanted])

    def _portable_methods(self, splits: Sequence[str]) -> dict[str, Method]:
        """Each has one candidate, which is fitted and weighed already."""
        fitter, methods = self.fitter, dict[str, Method]()
        with_general = not self.engine.model.user_points  # hooks may rely on the study's prompts
        if with_general and (general := fitter.general_edit):
            reader = OptionReader.of(general)
            by_tokens = {prompt.tokens: prompt for prompt in self.prompts}

            def score(rows: Activations) -> Tensor:
                return reader.scores(fitter.read([by_tokens[p.tokens] for p in rows.prompts]))

            methods["general_probe"] = lambda _: [Rescoring(score, {"layers": [reader.layer]})]
        train, validation = (
            fitter.read(self.part(splits, name)) for name in ("train", "validation")
        )
        edit = fitter.fit({self.plan.name: (train, validation)}, with_general=with_general)
        return methods | {"kappa-portable": lambda _: [edit]}

    def _tune_trained(
        self, trained: Sequence[Edit], trainings: Mapping[str, Training], prompts: Sequence[Prompt]
    ) -> tuple[Candidate, list[dict[str, Any]]]:
        """A sweep of LoReFT's own, since it can be trained only once KAPPA has chosen a layer."""
        methods: dict[str, Method] = {"loreft": lambda _: trained}
        with self.timed("sweep"):
            candidates = propose(methods, trainings)
            edits = edits_among([c for proposed in candidates.values() for c in proposed])
            keep = self._repeated
            outcomes = self.engine.steer(prompts, edits, "Tuning", paired=False, keep=keep)
            chosen, sweep = select(methods, trainings, candidates, outcomes)
        return chosen["loreft"], [row for row in sweep if row["method"] == "loreft"]

    def _train(self, training: Training, kappa: Candidate) -> Sequence[Edit]:
        """LoReFT's candidates at the layer that `kappa` edits; none without gradients."""
        with self.timed("loreft"):
            try:
                return train_loreft(training, self.engine, kappa.settings["layers"][0])
            except RuntimeError as error:  # from a hook that works in place, say
                problem = f"The model gave no gradients ({one_line(error)})"
                self.engine.notes.append(f"{problem}, so LoReFT was left out.")
                return []

    def _methods(self) -> dict[str, Method]:
        plan, sweep = self.plan, partial(KappaSweep, **self.plan.sweep)
        rivals = {**self.baselines, **plan.methods}
        label_free: dict[str, Method] = {"kappa-label-free": sweep(count=1, may_decline=True)}
        if not plan.has_labels:
            return label_free | rivals
        methods: dict[str, Method] = {f"kappa-{n}": sweep(count=n) for n in LAYER_COUNTS} | rivals
        if plan.label_free:
            methods |= {"label_free_probe": read_probe} | label_free
        if plan.mlp:
            methods |= {"mlp_probe": read_probe, "kappa-mlp": sweep(count=1)}
        return methods

    def _fit(
        self, recipe: str, splits: Sequence[str], portable: bool
    ) -> tuple[dict[str, Training], list[str]]:
        """What each method learns from, which is `base`'s unless it has an entry; and any notes."""
        plan, progress = self.plan, self.engine.progress

        def training(rows: Activations, mlp: bool = False) -> Training:
            fit = partial(fit_probes, recipe=recipe, mlp=mlp, progress=progress)
            # One process fits for all: machines that round differently might choose differently.
            with self.timed("probes"):
                probes = processes.on_first(partial(fit, without_options(rows)))
            if recipe == "paper":
                probes = replace(probes, origin={**probes.origin, **plan.placing})
            if portable and rows.has_options:
                with self.timed("option_probe"):
                    probes = processes.on_first(partial(with_option_probe, probes, rows, progress))
            return Training(rows.split("train"), rows.split("validation"), probes, plan.seed)

        with self.timed("collection"):
            rows = self._rows(splits, "train", "validation")
            rows = rows if plan.portable else without_options(rows)
        trainings, notes = {}, list[str]()
        if plan.label_free:
            with self.timed("probes"):
                read = self.fitter.read(self.part(splits, "train", "validation"))
                guessed, notes = guess_answers(self.fitter.general_edit, rows, read)
            guessed = without_options(guessed)
            trainings["label_free_probe"] = trainings["kappa-label-free"] = training(guessed)
        if plan.mlp:
            trainings["mlp_probe"] = trainings["kappa-mlp"] = training(without_options(rows), True)
        trainings["base"] = training(rows) if plan.has_labels else trainings["kappa-label-free"]
        return trainings, notes

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """A stage within another counts as the outer one."""
        before, is_outermost, self._is_timing = time.perf_counter(), not self._is_timing, True
        try:
            yield
        finally:
            if is_outermost:
                self.timings[stage] += time.perf_counter() - before
                self._is_timing = False
