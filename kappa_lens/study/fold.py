"""One round of fitting, tuning and testing, and how several of them are joined."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kappa_lens.edits.base import Edit
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.gap import doubt_by_prompt
from kappa_lens.probing.kinds import Probe
from kappa_lens.probing.probes import Probes
from kappa_lens.study.methods import StudyMethod
from kappa_lens.study.scores import Result, Scores


@dataclass(frozen=True)
class Fold:
    """A finished fold. A study without `folds` has one.

    Attributes:
        activations: Every row, with this fold's splits.
        probes: Those that the study's edit was made from.
        methods: Those that were tested.
        scores: Their chosen candidates' results on the test rows, and later the controls'.
        sweep: Every candidate's result on validation.
        random_edits: The results of random edits of KAPPA's size, if the controls need them.
        notes: Its warnings.
    """

    activations: Activations
    probes: Probes
    methods: Sequence[StudyMethod]
    scores: Scores
    sweep: list[dict[str, Any]]
    random_edits: Sequence[Result]
    notes: Sequence[str]

    @property
    def tested(self) -> dict[str, Result]:
        """Each method's result, without the controls'."""
        return {method.name: self.scores.results[method.name] for method in self.methods}

    @property
    def edits(self) -> dict[str, Edit]:
        """Each editing method's chosen edit. That of the unedited model is empty."""
        candidates = {name: result.candidate for name, result in self.tested.items()}
        return {name: edit for name, edit in candidates.items() if isinstance(edit, Edit)}

    @property
    def probe_layers(self) -> dict[type[Probe], int]:
        """The layer that validation chose for each kind of probe."""
        return {
            method.probe: self.tested[method.name].settings["layers"][0]
            for method in self.methods
            if method.probe
        }


def joined(folds: Sequence[Fold]) -> Scores:
    """Put every fold's test rows in one set of scores, in the order of the prompts."""
    rows, order = _test_rows(folds)

    def join(parts: Iterable[Any]) -> Tensor:
        return torch.cat(list(parts))[order]

    every = [fold.scores for fold in folds]
    tested = folds[-1].activations.select(rows.tolist())
    results = {}
    for name, first in every[0].results.items():
        if not all(name in scores.results for scores in every):
            continue
        if first.logits is None:
            results[name] = Result(join(scores.correct[name] for scores in every))
        else:  # scored anew, so that an overflow in one fold leaves the method with no score
            results[name] = Result.of(join(scores.logits[name] for scores in every), tested)
    temperatures = join(torch.ones(len(scores.rows), 1) * scores.temperature for scores in every)
    return Scores(tested, results, every[0].seed, temperature=temperatures)


def joined_doubt(folds: Sequence[Fold]) -> pd.DataFrame:
    """Measure the doubt in every fold's test rows, in the same order."""
    _, order = _test_rows(folds)
    doubts = [doubt_by_prompt(fold.probes, fold.scores.rows) for fold in folds]
    return pd.concat(doubts).iloc[order.tolist()].reset_index(drop=True)


def _test_rows(folds: Sequence[Fold]) -> tuple[Tensor, Tensor]:
    """Return the test rows in order, and the place of each among the folds' rows end to end."""
    fold_by_fold = [row for fold in folds for row in fold.activations.rows("test")]
    rows, order = torch.tensor(fold_by_fold).sort()
    return rows, order
