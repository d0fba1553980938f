"""The candidates for portable KAPPA."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens._edits import Training
from kappa_lens._engine.engine import Engine
from kappa_lens._engine.jacobian import mean_jacobian, shortened
from kappa_lens._locating.lists import ALPHABETS
from kappa_lens._option_probe import best_option_layer
from kappa_lens._portable import PortableKappa
from kappa_lens._probes import option_vectors
from kappa_lens._prompts import questions_of
from kappa_lens._questions.question import Question

ALPHAS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
LIMIT = 0.49  # under half of the residual's norm, whatever the rounding
_DEPTH = 0.75
_MOST_DIGITS = 9  # most tokenizers begin 10 with the token of 1


@dataclass(frozen=True)
class PortableSweep:
    """The method `kappa-portable`: no edit, then each strength at each layer.

    `jacobian` is that of the prompts' own symbols.
    """

    engine: Engine
    jacobian: Float[Tensor, "layer d_model label"]
    layers: Sequence[int] | None = None
    alphas: Sequence[float] = ALPHAS

    def __call__(self, training: Training) -> list[PortableKappa]:
        probes, questions = training.probes, questions_of(training.train.prompts)
        return self.candidates(option_vectors(probes), probes.validation, questions, probes.origin)

    def candidates(
        self,
        readers: Float[Tensor, "layer d_model"],
        validation: pd.DataFrame,
        questions: Sequence[Question],
        origin: Mapping[str, Any],
    ) -> list[PortableKappa]:
        engine, depth = self.engine, len(readers)
        layers = sorted(set(self.layers or _default_layers(best_option_layer(validation), depth)))
        _, *others = alphabets = _alphabets(engine, questions)
        parts = [
            self.jacobian[layers],
            *(mean_jacobian(engine, questions, a, layers) for a in others),
        ]
        edits = []
        for layer, jacobian in zip(layers, torch.cat(parts, dim=-1), strict=True):
            read_layer = best_option_layer(validation, range(layer + 1))
            edit = PortableKappa(
                read_layer=read_layer,
                reader=readers[read_layer],
                layer=layer,
                alphabets=alphabets,
                jacobian=jacobian,
                alpha=0.0,
                limit=LIMIT,
                _locator=engine.locator,
                origin=origin,
            )
            edits += [replace(edit, alpha=float(alpha)) for alpha in self.alphas]
        return [replace(edits[0], alpha=0.0), *edits]


def _default_layers(best_read: int, depth: int) -> list[int]:
    """The last of the first three quarters; also a later one, if the options are best read there.

    Earlier layers steer the fitted prompt as well, but carry over less to other prompts.
    """
    usual = max(int(_DEPTH * depth) - 1, 0)
    return [usual, max(usual, min(best_read, depth - 2))]


def _alphabets(engine: Engine, questions: Iterable[Question]) -> list[list[str]]:
    """The prompts' own symbols, then letters and digits where the tokenizer can tell them apart."""
    upper, lower, numbers = ALPHABETS
    symbols, longest = tuple(engine.prompter.format.symbols), max(questions, key=_length)
    if engine.model.user_points:  # a user's hooks may rely on the usual prompts
        return [list(symbols)]
    usual = [
        alphabet
        for alphabet in (upper, lower, numbers[:_MOST_DIGITS])
        if symbols[: len(alphabet)] != alphabet
        and engine.asking(symbols=alphabet).prompter.can_show(shortened(longest, len(alphabet)))
    ]
    return list(map(list, [symbols, *usual]))


def _length(question: Question) -> int:
    return len(question.text) + sum(map(len, question.options))
