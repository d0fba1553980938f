"""Make portable KAPPA write to the residual stream, along the model's Jacobian."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from kappa_lens.data.questions import Question
from kappa_lens.edits.option_lists.lists import ALPHABETS
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.engine import Engine, mean_jacobian, shortened

ALPHAS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
_MOST_DIGITS = 9  # most tokenizers begin 10 with the token of 1


def moved_in_stream(
    engine: Engine, edit: PortableKappa, layers: Sequence[int], questions: Sequence[Question]
) -> list[PortableKappa]:
    """Make the edit write after each of `layers`, along the mean Jacobian of `questions`."""
    alphabets = _alphabets(engine, questions)
    parts = [mean_jacobian(engine, questions, labels, layers) for labels in alphabets]
    in_stream = replace(edit, in_stream=True, model_weight=1.0, alphabets=alphabets, validation={})
    return [
        replace(in_stream, layer=layer, jacobian=jacobian)
        for layer, jacobian in zip(layers, torch.cat(parts, dim=-1), strict=True)
    ]


def _alphabets(engine: Engine, questions: Iterable[Question]) -> list[list[str]]:
    """List the prompts' symbols, then letters and digits if the tokenizer can tell them apart."""
    upper, lower, numbers = ALPHABETS
    symbols, longest = tuple(engine.prompter.format.symbols), max(questions, key=_length)
    if engine.model.user_points:  # a user's hooks may rely on the usual prompts
        return [list(symbols)]
    usual = [
        alphabet
        for alphabet in (upper, lower, numbers[:_MOST_DIGITS])
        if symbols[: len(alphabet)] != alphabet
        and engine.with_format(symbols=alphabet).prompter.can_show(
            shortened(longest, len(alphabet))
        )
    ]
    return list(map(list, [symbols, *usual]))


def _length(question: Question) -> int:
    return len(question.text) + sum(map(len, question.options))
