"""What the model says when it is asked in another way, with no probe and no edit."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.prompts import questions_of, with_answer_at
from kappa_lens.data.questions import Question
from kappa_lens.engine import Engine
from kappa_lens.maths.options import Logits, padded_logits
from kappa_lens.probing.activations import Activations
from kappa_lens.study.controls.refitting import Scorer

OptionScores = Float[Tensor, " option"]  # in the question's own order

_IS_TRUE = "{}\nProposed answer: {}\nIs the proposed answer correct? Reply Yes or No."
_SHOTS = 5


class Cloze:
    """The log-probability of each option's text, as the reply to the question without options."""

    name = "cloze"

    def exchanges(self, question: Question) -> list[tuple[str, str]]:
        """Each request, and the reply whose log-probability is wanted."""
        return [(question.text, option) for option in question.options]

    def scores(self, question: Question, likelihoods: Tensor) -> dict[str, OptionScores]:
        lengths = torch.tensor([max(len(option), 1) for option in question.options])
        return {"cloze_per_character": likelihoods / lengths, "cloze_unnormalised": likelihoods}


class TrueFalse:
    """The log-odds of "Yes" over "No", when each option is proposed by itself."""

    name = "true_false"

    def exchanges(self, question: Question) -> list[tuple[str, str]]:
        requests = [_IS_TRUE.format(question.text, option) for option in question.options]
        return [(request, reply) for request in requests for reply in ("Yes", "No")]

    def scores(self, question: Question, likelihoods: Tensor) -> dict[str, OptionScores]:
        return {"true_false": likelihoods[0::2] - likelihoods[1::2]}


WAYS: Sequence[Cloze | TrueFalse] = Cloze(), TrueFalse()


def ask(
    engine: Engine, way: Cloze | TrueFalse, questions: Sequence[Question]
) -> list[dict[str, OptionScores]]:
    """For each question, its options' scores by variant."""
    asked = [engine.prompter.continuations(q, way.exchanges(q)) for q in questions]
    found = engine.likelihoods([p for prompts in asked for p in prompts], f"Scoring {way.name}")
    return list(map(way.scores, questions, found.split(list(map(len, asked)))))


def swapped(questions: Sequence[Question], seed: int) -> list[Question]:
    """Each with another's text, which shows what the model makes of its options alone."""
    circle = random.Random(seed).sample(range(len(questions)), len(questions))
    donors = {number: questions[circle[place - 1]] for place, number in enumerate(circle)}
    return [replace(question, text=donors[n].text) for n, question in enumerate(questions)]


def scorers(
    found: Sequence[Mapping[str, OptionScores]], questions: Sequence[Question]
) -> dict[str, Scorer]:
    """From what `ask` found for those questions to logits on any of their prompts."""
    by_question = dict(zip(map(id, questions), found, strict=True))

    def as_shown(variant: str, rows: Activations) -> Logits:
        scores = [by_question[id(p.question)][variant][p.order] for p in rows.prompts]
        return padded_logits(scores, rows.option_logits.shape[1])

    return {variant: partial(as_shown, variant) for variant in found[0]}


def few_shot(engine: Engine, activations: Activations, seed: int) -> Logits | None:
    """The test rows' logits after some answered training questions; None if not one fits."""
    train, test = (questions_of(activations.split(name).prompts) for name in ("train", "test"))
    sample = random.Random(seed).sample(train, min(_SHOTS, len(train)))
    # The answers take turns among the slots, so that the examples teach no favourite label.
    shots = [with_answer_at(question, slot) for slot, question in enumerate(sample)]
    for count in range(len(shots), 0, -1):
        asker = engine.with_format(examples=[*engine.prompter.format.examples, *shots[:count]])
        if all(map(asker.prompter.can_show, test)):
            if count < len(shots):
                engine.notes.append(f"The context has room for only {count} few-shot examples.")
            logits = asker.collect(asker.prompts(test), "Few-shot").option_logits
            return padded_logits(list(logits), activations.option_logits.shape[1])
    return None
