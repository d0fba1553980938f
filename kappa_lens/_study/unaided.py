"""What the model says when it is asked in another way, with no probe and no edit."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens._activations import Activations
from kappa_lens._engine.engine import Engine
from kappa_lens._maths.options import Logits, padded_logits
from kappa_lens._prompts import questions_of, with_answer_at
from kappa_lens._questions.question import Question
from kappa_lens._study.refitting import Scorer

OptionScores = list[Float[Tensor, " option"]]  # for each question, in its own order

_IS_TRUE = "{}\nProposed answer: {}\nIs the proposed answer correct? Reply Yes or No."
_SHOTS = 5


def cloze(engine: Engine, questions: Sequence[Question]) -> dict[str, OptionScores]:
    """The log-probability of each option's text, as the reply to the question without options."""
    totals = _likelihoods(engine, questions, lambda q: [(q.text, o) for o in q.options], "Cloze")
    lengths = [torch.tensor([max(len(option), 1) for option in q.options]) for q in questions]
    normalised = list(map(torch.div, totals, lengths))
    return {"cloze_per_character": normalised, "cloze_unnormalised": totals}


def true_false(engine: Engine, questions: Sequence[Question]) -> dict[str, OptionScores]:
    """The log-odds of "Yes" over "No", when each option is proposed by itself."""

    def exchanges(question: Question) -> list[tuple[str, str]]:
        requests = [_IS_TRUE.format(question.text, option) for option in question.options]
        return [(request, reply) for request in requests for reply in ("Yes", "No")]

    found = _likelihoods(engine, questions, exchanges, "True or false")
    return {"true_false": [values[0::2] - values[1::2] for values in found]}


def swapped(questions: Sequence[Question], seed: int) -> list[Question]:
    """Each with another's text, which shows what the model makes of its options alone."""
    circle = random.Random(seed).sample(range(len(questions)), len(questions))
    donors = {number: questions[circle[place - 1]] for place, number in enumerate(circle)}
    return [replace(question, text=donors[n].text) for n, question in enumerate(questions)]


def scorers(found: Mapping[str, OptionScores], questions: Sequence[Question]) -> dict[str, Scorer]:
    """From the scores of those questions to logits on any of their prompts."""
    return {
        name: partial(_as_shown, dict(zip(map(id, questions), scores, strict=True)))
        for name, scores in found.items()
    }


def few_shot(engine: Engine, activations: Activations, seed: int) -> Logits | None:
    """The test rows' logits after some answered training questions; None if not one fits."""
    train, test = (questions_of(activations.split(name).prompts) for name in ("train", "test"))
    sample = random.Random(seed).sample(train, min(_SHOTS, len(train)))
    # The answers take turns among the slots, so that the examples teach no favourite label.
    shots = [with_answer_at(question, slot) for slot, question in enumerate(sample)]
    for count in range(len(shots), 0, -1):
        asker = engine.asking(examples=[*engine.prompter.format.examples, *shots[:count]])
        if all(map(asker.prompter.can_show, test)):
            if count < len(shots):
                engine.notes.append(f"The context has room for only {count} few-shot examples.")
            logits = asker.collect(asker.prompts(test), "Few-shot").option_logits
            return padded_logits(list(logits), activations.option_logits.shape[1])
    return None


def _likelihoods(
    engine: Engine,
    questions: Sequence[Question],
    exchanges: Callable[[Question], list[tuple[str, str]]],
    description: str,
) -> list[Tensor]:
    asked = [engine.prompter.continuations(q, exchanges(q)) for q in questions]
    found = engine.likelihoods([prompt for prompts in asked for prompt in prompts], description)
    return list(found.split(list(map(len, asked))))


def _as_shown(by_question: Mapping[int, Tensor], rows: Activations) -> Logits:
    scores = [by_question[id(prompt.question)][prompt.order] for prompt in rows.prompts]
    return padded_logits(scores, rows.option_logits.shape[1])
