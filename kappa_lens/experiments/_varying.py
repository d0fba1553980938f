"""Vary one thing at a time. These curves describe the test split; nothing is chosen from them."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pandas as pd

from kappa_lens.edits.kappa import RECIPES
from kappa_lens.experiments._subject import Row, Subject, Subjects, measures, safeguards, tabulate
from kappa_lens.study.diagnostics import check_overflow
from kappa_lens.study.methods import KNOWLEDGE_PROBE, LAYER_COUNTS, UNEDITED, kappa_method
from kappa_lens.utils.errors import warn

_STRENGTHS = {"alpha": (0, 1, 2, 5, 10, 20), "beta": (0, 2, 4, 6)}
_SHARES = (0.1, 0.25, 0.5, 0.75, 1.0)
_STARTS = 5


def strength(subjects: Subjects) -> pd.DataFrame:
    """Vary α at β = 0, and β at α = 1, on each recipe's six layers.

    `agr_step` is the paired change in AGR from the value before, and `agr_rise` from the first.
    """
    return tabulate(subjects, strength_rows)


def strength_rows(subject: Subject) -> Iterator[Row]:
    edits = {}
    for recipe, (parameter, values) in product(RECIPES, _STRENGTHS.items()):
        for value in values:
            strengths: Row = {"alpha": 1.0, "beta": 0.0, parameter: value}
            edits[recipe, parameter, value] = replace(subject._kappa(recipe), **strengths)
    scores = subject._steer(edits)
    for recipe, (parameter, values) in product(RECIPES, _STRENGTHS.items()):
        curve = [(recipe, parameter, value) for value in values]
        for before, point in pairwise([curve[0], *curve]):
            yield (
                dict(zip(("recipe", "parameter", "value"), point, strict=True))
                | measures(scores, point)
                | scores.agreement_gain(point, before).columns("agr_step")
                | scores.agreement_gain(point, curve[0]).columns("agr_rise")
            )


def layers(subjects: Subjects) -> pd.DataFrame:
    """Edit one, three and six layers from five depths, at each recipe's strengths for so many."""
    return tabulate(subjects, layers_rows)


def layers_rows(subject: Subject) -> Iterator[Row]:
    depth, edits = subject._runner.engine.model.n_layers, {}
    for recipe, count in product(RECIPES, [count for count in LAYER_COUNTS if count <= depth]):
        probes, tuned = subject._fold(recipe).probes, subject._kappa(recipe, count)
        starts = np.linspace(depth // 4, depth - count, _STARTS).round().clip(max=depth - count)
        for first in np.unique(starts).astype(int).tolist():
            edits[recipe, count, first] = subject._runner.recipes[recipe].fit(
                probes, range(first, first + count), tuned.alpha, tuned.beta
            )
    scores = subject._steer(edits)
    for key, edit in edits.items():
        row = dict(zip(("recipe", "n_layers", "first_layer"), key, strict=True))
        yield row | {"alpha": edit.alpha, "beta": edit.beta} | measures(scores, key)


def data_efficiency(subjects: Subjects) -> pd.DataFrame:
    """Fit and tune six-layer KAPPA again on nested shares of the training questions.

    The validation split stays whole, and AGR compares with the probe from all the questions.
    """
    return tabulate(subjects, data_efficiency_rows)


def data_efficiency_rows(subject: Subject) -> Iterator[Row]:
    runner, splits = subject._runner, subject._splits
    methods = [UNEDITED, KNOWLEDGE_PROBE, kappa_method(6)]
    train = [question for question, split in enumerate(splits) if split == "train"]
    random.Random(runner.config.seed).shuffle(train)
    for share, recipe in product(_SHARES, RECIPES):
        fold = subject._fold(recipe)
        if unused := set(train[max(2, round(share * len(train))) :]):
            fewer = ["unused" if q in unused else split for q, split in enumerate(splits)]
            fold = runner.fold(fewer, recipe=recipe, methods=methods)
        scores = subject._score({"kappa-6": fold.tested["kappa-6"].logits})
        warn(*check_overflow(scores, ["kappa-6"]))
        row = {"recipe": recipe, "share": share, "train_questions": len(train) - len(unused)}
        row["knowledge_accuracy"] = fold.tested[KNOWLEDGE_PROBE.name].accuracy
        yield row | measures(scores, "kappa-6") | safeguards(scores, "kappa-6")
