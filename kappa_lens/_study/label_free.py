"""Guess the answer key from the activations, so that KAPPA can do without the real one."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from kappa_lens._activations import Activations, only_layers, question_rows
from kappa_lens._engine.engine import Engine
from kappa_lens._errors import KappaLensError
from kappa_lens._maths.consistency import Marker, Rotations, fit_marker, true_shift
from kappa_lens._maths.options import accuracy
from kappa_lens._probes import fit_layers
from kappa_lens._questions.question import Question
from kappa_lens._resources import processes
from kappa_lens._study.wording import bag_of_words

_FEWEST, _MOST = 10, 500  # training questions of one option count that the search uses
_SHUFFLED = 30
_ENOUGH = 100


def guess_answers(engine: Engine, rows: Activations, seed: int) -> tuple[Activations, list[str]]:
    """The training and validation rows with guesses for their answers, and notes on those."""
    questions, notes = question_rows(rows), []
    by_count = defaultdict(list)  # each rotated question's first row
    for question in questions:
        if question.stop - question.start == rows.n_options[question.start]:
            by_count[question.stop - question.start].append(question.start)
    guesses: dict[int, int] = {}  # by a question's first row
    layers: list[int] = []
    for k, firsts in sorted(by_count.items(), key=lambda item: -len(item[1])):
        train = [row for row in firsts if rows.splits[row] == "train"]
        if len(train) < (_FEWEST if layers else 4):
            continue
        sample = random.Random(seed).sample(train, min(len(train), _MOST))
        markers = [fit_marker(_rotations(rows, sample, k, n), seed) for n in range(rows.n_layers)]
        layer = processes.gathered(max(range(len(markers)), key=lambda n: markers[n].fit))[0]
        shift = _shift(engine, rows, sample, layer, markers[layer], seed)
        options = (markers[layer].options(_rotations(rows, firsts, k, layer)) + shift) % k
        guesses |= zip(firsts, options.tolist(), strict=True)
        layers.append(layer)
        if k == 2:
            notes.append(
                "With two options, consistency cannot tell the right one from the wrong one, so "
                "the label-free probe takes the side that the model leans to."
            )
    if not layers:
        raise KappaLensError(
            "A label-free study needs at least 4 training questions with equally many options "
            "that can be rotated; add questions (a few hundred work well)."
        )
    if (size := sum(rows.splits[question.start] == "train" for question in questions)) < _ENOUGH:
        notes.append(
            f"The label-free search had only {size} training questions. Below {_ENOUGH} it "
            "can settle on an irrelevant property of the options; add questions."
        )
    if rest := [question.start for question in questions if question.start not in guesses]:
        guesses |= _extended(_with_answers(rows, guesses), layers[0], rest)
        notes.append(
            f"{len(rest)} questions are not rotated or have a rare number of options, so their "
            "label-free guesses come from a probe of the others, and are weaker."
        )
    guessed = _with_answers(rows, processes.gathered(guesses)[0])
    return guessed, [*notes, *_about_wording(guessed)]


def _shift(
    engine: Engine, rows: Activations, firsts: Sequence[int], layer: int, marker: Marker, seed: int
) -> int:
    """What to add to the marker's options, which rotations fix only up to a cyclic shift."""
    k = int(rows.n_options[firsts[0]])
    found = marker.options(_rotations(rows, firsts, k, layer))
    if k == 2:
        first, second = (rows.option_logits[torch.tensor(firsts) + r] for r in (0, 1))
        leaning = (first[:, 1] - first[:, 0]) - (second[:, 1] - second[:, 0])
        return int((leaning * (2 * found - 1)).sum() < 0)
    questions, rng = [rows.prompts[row].question for row in firsts[:_SHUFFLED]], random.Random(seed)
    orders = [_unrotated_order(k, rng) for _ in questions]
    prompts = engine.prompts(list(map(_reordered, questions, orders)))
    shuffled = engine.collect(prompts, "Shuffled options", last_layer=layer).layer(layer)
    again = marker.options(shuffled.unflatten(0, (-1, k)))
    return true_shift(found[:_SHUFFLED], again, torch.tensor(orders))


def _extended(guessed: Activations, layer: int, firsts: Sequence[int]) -> dict[int, int]:
    """Guesses for questions that cannot be searched, by a probe fitted on the others'."""
    at_layer = only_layers(guessed, layer, layer + 1)
    known = at_layer.select([row for row in guessed.rows("train") if guessed.answers[row] >= 0])
    probe = fit_layers(known, known, ["knowledge"], penalties=[1.0])[0][0, 0]
    unknown = at_layer.select(firsts)
    options = probe.logits(unknown.layer(0), unknown.n_options).argmax(-1).tolist()
    return dict(zip(firsts, options, strict=True))


def _about_wording(guessed: Activations) -> Iterator[str]:
    validation = guessed.split("validation")
    chance = validation.n_options.double().reciprocal().mean().item()
    share = accuracy(bag_of_words(guessed)(validation), validation.answers)
    if share > (1 + chance) / 2:
        yield (
            f"The options' words alone predict {share:.0%} of the label-free guesses, so that "
            "probe may follow a kind of option, such as 'unknown', and not the right one."
        )


def _rotations(activations: Activations, firsts: Sequence[int], k: int, layer: int) -> Rotations:
    rows = [first + rotation for first in firsts for rotation in range(k)]
    return activations.select(rows).layer(layer).unflatten(0, (-1, k))


def _unrotated_order(k: int, rng: random.Random) -> list[int]:
    while True:
        order = rng.sample(range(k), k)
        if order != [(order[0] + place) % k for place in range(k)]:
            return order


def _reordered(question: Question, order: Sequence[int]) -> Question:
    answer = None if question.answer is None else order.index(question.answer)
    return replace(question, options=[question.options[i] for i in order], answer=answer)


def _with_answers(activations: Activations, answers: dict[int, int]) -> Activations:
    prompts = [
        replace(
            prompt, question=replace(prompt.question, answer=answers.get(row - prompt.rotation))
        )
        for row, prompt in enumerate(activations.prompts)
    ]
    slots = torch.tensor([-1 if prompt.answer is None else prompt.answer for prompt in prompts])
    return replace(activations, prompts=prompts, answers=slots)
