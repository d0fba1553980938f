"""Repeat a study over new splits of the same questions, to show how much the splits decide."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd

from kappa_lens.study.fold import Fold, joined
from kappa_lens.study.runner import StudyRunner
from kappa_lens.study.tables import Row, gap


@dataclass
class SeedResults:
    """What the repeats found. The lists are empty unless `seeds` was given.

    Attributes:
        methods: Each method's test accuracy, gain and layer under each seed.
        layers: The gap by layer under each seed.
        notes: The repeats' warnings.
    """

    methods: list[Row] = field(default_factory=list)
    layers: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def spread(self) -> list[Row]:
        """Sum up each method that ran under every seed. Its layers are None if it used none."""
        every = pd.DataFrame(self.methods, columns=["seed", "name", "accuracy", "layer"])
        rows = []
        for name, seeds in every.groupby("name", sort=False):
            if len(seeds) < every["seed"].nunique():
                continue
            row: Row = {"name": name, "seeds": len(seeds)}
            for statistic in ("mean", "std", "min", "max"):
                row[f"accuracy_{statistic}"] = float(seeds["accuracy"].agg(statistic, skipna=False))
            layers = seeds["layer"].dropna().astype(int).tolist()
            row["layer_min"] = min(layers, default=None)
            row["layer_max"] = max(layers, default=None)
            rows.append(row)
        return rows


def repeat(runner: StudyRunner) -> SeedResults:
    """Fit, tune and test again under each further seed. The model runs only to try the edits."""
    repeats = SeedResults()
    for seed, new_folds in runner.data.repeats.items():
        with runner.timer.stage("seeds"):
            folds = [runner.fold(splits) for splits in new_folds]
        repeats.methods += [{"seed": seed} | row for row in _methods(folds)]
        repeats.layers += [{"seed": seed} | row for row in gap(folds).to_dict("records")]
        repeats.notes += [f"Under seed {seed}: {note}" for fold in folds for note in fold.notes]
    return repeats


def _methods(folds: Sequence[Fold]) -> list[Row]:
    scores, tested = joined(folds), folds[0].tested
    return [
        {
            "name": name,
            "accuracy": scores.accuracy(name),
            **scores.gain(name).columns(),
            "layer": min(tested[name].settings.get("layers") or [], default=None),
        }
        for name in scores.among(tested)
    ]
