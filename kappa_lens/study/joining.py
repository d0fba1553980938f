"""Every fold's test rows as one set of scores, in the order of the prompts."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from kappa_lens.maths.options import Logits
from kappa_lens.probing.gap import doubt_by_prompt
from kappa_lens.probing.probes import best_temperature
from kappa_lens.study.controls.run import Controls
from kappa_lens.study.runner import Fold
from kappa_lens.study.scores import Control, Scores


def joined(folds: Sequence[Fold], controls: Sequence[Controls], seed: int) -> Scores:
    """`controls` has each fold's, or nothing where they were not run."""
    rows, order = _test_rows(folds)

    def join(parts: Iterable[Tensor]) -> Tensor:
        return torch.cat(list(parts))[order]

    logits: dict[Any, Logits] = {
        name: join(fold.tested[name].logits for fold in folds) for name in folds[0].tested
    }
    averaged = {}
    if controls:
        for name in controls[0].test:
            logits[Control(name)] = join(c.test[name] for c in controls)
        for name in controls[0].averaged:
            averaged[Control(name)] = join(c.averaged[name] for c in controls)
    temperatures = []
    for fold in folds:
        test = fold.activations.split("test")
        temperatures.append(torch.full((len(test), 1), best_temperature(fold.probes)))
    tested = folds[-1].activations.select(rows.tolist())
    return Scores(tested, logits, seed, averaged=averaged, temperature=join(temperatures))


def joined_doubt(folds: Sequence[Fold]) -> pd.DataFrame:
    doubts = [doubt_by_prompt(fold.probes, fold.activations.split("test")) for fold in folds]
    return pd.concat(doubts).iloc[_test_rows(folds)[1].tolist()].reset_index(drop=True)


def _test_rows(folds: Sequence[Fold]) -> tuple[Tensor, Tensor]:
    """In order, and where each stands among the folds' test rows, one fold after another."""
    rows, order = torch.tensor([r for fold in folds for r in fold.activations.rows("test")]).sort()
    return rows, order
