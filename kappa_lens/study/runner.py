"""Run a study's prompts through the model, and fit, tune and test any number of folds on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.base import Place
from kappa_lens.edits.kappa import PAPER, RECIPES
from kappa_lens.engine import Engine
from kappa_lens.probing.activations import Activations, without_options
from kappa_lens.probing.kinds import OptionProbe
from kappa_lens.probing.probes import best_temperature
from kappa_lens.study.config import AUTHORS_PROTOCOL, StudyConfig, checked_layers
from kappa_lens.study.controls.random_edits import RandomEdits
from kappa_lens.study.data import Splits, StudyData
from kappa_lens.study.fold import Fold
from kappa_lens.study.methods import KAPPA, FoldData, StudyMethod
from kappa_lens.study.portable.fitter import PortableFitter
from kappa_lens.study.portable.option_reader import reading_layers
from kappa_lens.study.protocols import follow_authors
from kappa_lens.study.scores import Result, Scores
from kappa_lens.study.selection import Tuning, edits_among, results_of, tune
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.timing import Timer

_EARLY_DEPTH = 0.4  # edits seldom begin sooner, so earlier keys and values are not worth keeping


def engine_for(
    model: Any, config: StudyConfig, data: StudyData, fwd_hooks: Sequence[Hook], progress: bool
) -> Engine:
    """Make the engine that a study runs on."""
    return Engine(
        model,
        data.prompt_format,
        options=config.portable or config.label_free,
        fwd_hooks=fwd_hooks,
        cache=config.cache,
        memory=config.memory,
        progress=progress,
    )


class StudyRunner:
    """Holds a study's prompts, which are collected once for all of its folds.

    The validation batches are kept for one sweep, which spares those prompts a second pass. With
    `repeated`, all held-out batches are kept, for any edit and any number of folds.

    Attributes:
        engine: With the protocol's prompt format.
        methods: Those that a fold runs unless it is given others.
        recipes: By name. The protocol may have chosen the layers and positions of the paper's.
        notes: What the protocol changed.
    """

    def __init__(
        self,
        engine: Engine,
        config: StudyConfig,
        data: StudyData,
        methods: Sequence[StudyMethod],
        *,
        repeated: bool = False,
    ) -> None:
        self.config, self.data, self.methods = config, data, methods
        self.timer = Timer()
        self.recipes = dict(RECIPES)
        self.notes: list[str] = []
        self._repeated = repeated
        depth = engine.model.n_layers
        checked_layers(config.first_layers, depth, "first_layers")

        with self.timer.stage("prompts"):
            if config.protocol == AUTHORS_PROTOCOL:
                authors = follow_authors(engine, config, data.name, data.questions)
                engine, self.recipes[PAPER.name] = authors.engine, authors.recipe
                self.notes.append(authors.note)
            self.engine = engine
            self.prompts = engine.prompts(data.questions)
        self.fitter = PortableFitter(engine, reading_layers(depth), data.questions)
        option_layers = self.fitter.layers if config.portable or config.label_free else ()
        engine.prepare(self.prompts, self._expected_places(), option_layers)

    def _expected_places(self) -> list[Place]:
        depth = self.engine.model.n_layers
        first = 0 if self._repeated else int(_EARLY_DEPTH * depth)
        span = self.recipes[PAPER.name].span
        places = [Place([layer], span) for layer in range(first, depth)]
        for method in self.methods:
            if method.places:
                places += method.places(self.engine)
        return places

    def collect(self) -> None:
        """Run the prompts that some fold fits or tunes on. Test prompts wait for the edits."""
        earliest_use = [
            min(uses, key=["train", "validation", "test"].index)
            for uses in zip(*self.data.folds, strict=True)
        ]
        train = self.prompts_in(earliest_use, "train")
        validation = self.prompts_in(earliest_use, "validation")
        with self.timer.stage("collection"):
            for method in self.methods:
                if method.read_early:
                    method.read_early(self.engine, train)
            self.engine.collect(train)
            if validation:
                self.engine.collect(validation, "Collecting validation", keep=True)

    def fold(
        self,
        splits: Splits,
        *,
        recipe: str | None = None,
        methods: Sequence[StudyMethod] | None = None,
        random_edits: bool = False,
    ) -> Fold:
        """Fit the probes, tune each method on validation, and test its choice once.

        With `random_edits`, the test pass also tries random edits of KAPPA's size, for a control.
        """
        methods = self.methods if methods is None else methods
        with_options = any(method.probe is OptionProbe for method in methods)
        with self.timer.stage("collection"):
            rows = self._rows(splits, ["train", "validation"], with_options)
        fold_data = FoldData(
            engine=self.engine,
            config=self.config,
            data=self.data,
            recipe=self.recipes[recipe or self.config.recipe_name],
            fitter=self.fitter,
            rows=rows,
            prompts=self.prompts,
        )
        tuning = tune(fold_data, methods, self.timer, keep=self._repeated)

        with self.timer.stage("test"):
            results, draws = self._test(tuning, fold_data, splits, with_options, random_edits)
            activations = self._rows(splits, splits, with_options)
        probes = fold_data.training.probes
        test = activations.split("test")
        return Fold(
            activations=activations,
            probes=probes,
            methods=[method for method in methods if method.name in results],
            scores=Scores(test, results, self.config.seed, temperature=best_temperature(probes)),
            sweep=tuning.sweep,
            random_edits=draws,
            notes=[*fold_data.notes, *tuning.notes],
        )

    def _test(
        self,
        tuning: Tuning,
        fold_data: FoldData,
        splits: Splits,
        with_options: bool,
        random_edits: bool,
    ) -> tuple[dict[str, Result], list[Result]]:
        """Score the chosen candidates, and any random edits, in the pass that collects the rows."""
        candidates = [fold_data.chosen[name] for name in tuning.chosen]
        edits = edits_among(candidates)
        follow_up = None
        if random_edits:
            follow_up = RandomEdits.like(fold_data.chosen[KAPPA.name], edits, self.config.seed)
        prompts = self.prompts_in(splits, "test")
        outcomes = iter(
            self.engine.steer(prompts, edits, "Testing", follow_up=follow_up, keep=self._repeated)
        )
        rows = self._rows(splits, ["test"], with_options)
        tested = zip(tuning.chosen.items(), results_of(candidates, rows, outcomes), strict=True)
        results = {
            name: replace(result, validation_logits=tuned.logits)
            for (name, tuned), result in tested
        }
        return results, [Result.of(outcome.option_logits, rows) for outcome in outcomes]

    def prompts_in(self, splits: Splits, *names: str) -> list[Prompt]:
        """List the prompts of the questions that `splits` puts in one of `names`."""
        pairs = zip(self.prompts, self._by_prompt(splits), strict=True)
        wanted = set(names)
        return [prompt for prompt, split in pairs if split in wanted]

    def _by_prompt(self, splits: Splits) -> list[str]:
        """Repeat each question's split for each of its prompts."""
        remaining, by_prompt = iter(splits), list[str]()
        for prompt in self.prompts:
            by_prompt.append(next(remaining) if prompt.rotation == 0 else by_prompt[-1])
        return by_prompt

    def _rows(self, splits: Splits, names: Sequence[str], with_options: bool) -> Activations:
        """Return the activations of those splits, marked with this fold's."""
        wanted = set(names)
        rows = self.engine.collect(self.prompts_in(splits, *wanted))
        rows = replace(rows, splits=[each for each in self._by_prompt(splits) if each in wanted])
        return rows if with_options else without_options(rows)
