"""A study repeated over new splits of the same questions, to show how much those decide."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from kappa_lens.study import tables
from kappa_lens.study.joining import joined
from kappa_lens.study.runner import Fold, StudyRunner

Row = dict[str, Any]


@dataclass
class Repeats:
    """All are empty unless `seeds` was given.

    Attributes:
        methods: Each method's test accuracy, gain and layer under each seed.
        layers: The gap by layer under each seed.
    """

    methods: list[Row] = field(default_factory=list)
    layers: list[Row] = field(default_factory=list)

    def spread(self) -> list[Row]:
        """One row a method. A layer is None where the method has none, or never chose to edit."""
        rows, every = [], pd.DataFrame(self.methods, columns=["name", "accuracy", "layer"])
        for name, seeds in every.groupby("name", sort=False):
            row: Row = {"name": name, "seeds": len(seeds)}
            for statistic in ("mean", "std", "min", "max"):
                row[f"accuracy_{statistic}"] = float(seeds["accuracy"].agg(statistic, skipna=False))
            layers = seeds["layer"].dropna().astype(int).tolist()
            ends = {"layer_min": min(layers, default=None), "layer_max": max(layers, default=None)}
            rows.append(row | ends)
        return rows


def repeat(bench: StudyRunner) -> Repeats:
    """The activations serve again; the model runs only to try the edits."""
    plan, repeats = bench.plan, Repeats()
    for seed, all_splits in plan.repeats.items():
        with bench.timed("seeds"):
            folds = [bench.fold(plan.recipe, splits, controls=False) for splits in all_splits]
        repeats.methods += [{"seed": seed} | row for row in _methods(folds, plan.seed)]
        repeats.layers += [{"seed": seed} | row for row in tables.gap(folds).to_dict("records")]
    return repeats


def _methods(folds: Sequence[Fold], seed: int) -> list[Row]:
    scores = joined(folds, [], seed)
    return [
        {"name": name, "accuracy": scores.accuracy(name)}
        | scores.gain(name).columns()
        | {"layer": min(trial.candidate.settings.get("layers") or [], default=None)}
        for name, trial in folds[0].tested.items()
    ]
