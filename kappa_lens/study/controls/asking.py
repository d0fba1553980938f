"""Controls that ask the model in another way, with no probe and no edit."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.prompter import Prompter
from kappa_lens.data.prompts import Prompt, questions_of, with_answer_at
from kappa_lens.data.questions import Question
from kappa_lens.maths.options import Logits, padded_logits
from kappa_lens.probing.activations import Activations
from kappa_lens.study.controls.base import (
    Control,
    ControlInfo,
    ControlInputs,
    Scorer,
    best_on_validation,
    scored,
)
from kappa_lens.study.fold import Fold
from kappa_lens.study.methods import LeftOut
from kappa_lens.study.scores import Result

OptionScores = Float[Tensor, " option"]  # in the question's own order

_IS_TRUE = "{}\nProposed answer: {}\nIs the proposed answer correct? Reply Yes or No."
_SHOTS = 5


class ByLikelihood(Control):
    """Scores each option by the likelihood of some replies, so that no label is involved.

    It also asks under another question's text, which shows what the options alone give.
    """

    is_cheaper_fix = True
    runs_under_hooks = False

    def __init__(self, inputs: ControlInputs) -> None:
        super().__init__(inputs)
        held_out, tested = inputs.data.ever_in("validation", "test"), inputs.data.ever_in("test")
        questions = [*held_out, *with_swapped_texts(tested, inputs.config.seed)]
        prompts = self.prompts(inputs.engine.prompter, questions)
        likelihoods = inputs.engine.likelihoods(prompts, f"Scoring {self.name}")
        scores = self.option_scores(questions, likelihoods)
        self._own = _scorers(scores[: len(held_out)], held_out)
        self._swapped = _scorers(scores[len(held_out) :], tested)

    @staticmethod
    def exchanges(question: Question) -> list[tuple[str, str]]:
        """List each request, with the reply whose log-probability is wanted."""
        raise NotImplementedError

    @staticmethod
    def variants(question: Question, likelihoods: Tensor) -> dict[str, OptionScores]:
        """Turn those log-probabilities into the options' scores, in one or several ways."""
        raise NotImplementedError

    @classmethod
    def prompts(cls, prompter: Prompter, questions: Sequence[Question]) -> list[Prompt]:
        """List every question's exchanges as prompts."""
        asked = (prompter.continuations(q, cls.exchanges(q)) for q in questions)
        return [prompt for own in asked for prompt in own]

    @classmethod
    def option_scores(
        cls, questions: Sequence[Question], likelihoods: Float[Tensor, " prompt"]
    ) -> list[dict[str, OptionScores]]:
        """Turn those prompts' log-probabilities into each question's scores, by variant."""
        counts = [len(cls.exchanges(question)) for question in questions]
        return list(map(cls.variants, questions, likelihoods.split(counts)))

    @classmethod
    def infos(cls) -> list[ControlInfo]:
        swapped = ControlInfo(
            name=f"{cls.name}_swapped",
            title=f"{cls.title}, under another question",
            about="Near the line above, it means that the options' wording decides.",
        )
        return [replace(cls.info(), is_witness=True), swapped]

    def results(self, fold: Fold) -> dict[str, Result]:
        results = {name: scored(score, fold.activations) for name, score in self._own.items()}
        best = best_on_validation(results, self._own, fold)
        test = fold.scores.rows
        swapped = Result.of(self._swapped[str(best.stands_for)](test), test)
        return results | {self.name: best, f"{self.name}_swapped": swapped}


class Cloze(ByLikelihood):
    """Scores each option's text as the reply to the question without its options."""

    name = "cloze"
    title = "scoring each option's text"
    about = "Cloze: what the model says without labels. Validation chose how to normalise it."
    cost = 0.5

    @staticmethod
    def exchanges(question: Question) -> list[tuple[str, str]]:
        return [(question.text, option) for option in question.options]

    @staticmethod
    def variants(question: Question, likelihoods: Tensor) -> dict[str, OptionScores]:
        lengths = torch.tensor([max(len(option), 1) for option in question.options])
        return {"cloze_per_character": likelihoods / lengths, "cloze_unnormalised": likelihoods}

    @classmethod
    def infos(cls) -> list[ControlInfo]:
        unnormalised = ControlInfo(
            name="cloze_unnormalised", title="cloze, unnormalised", about="Favours short options."
        )
        per_character = ControlInfo(
            name="cloze_per_character", title="cloze, per character", about="Favours long options."
        )
        return [*super().infos(), unnormalised, per_character]


class TrueFalse(ByLikelihood):
    """Scores the log-odds of "Yes" over "No", when each option is proposed by itself."""

    name = "true_false"
    title = "asking whether each option is true"
    about = "What the model says without letters or labels."
    is_extra = True

    @staticmethod
    def exchanges(question: Question) -> list[tuple[str, str]]:
        requests = [_IS_TRUE.format(question.text, option) for option in question.options]
        return [(request, reply) for request in requests for reply in ("Yes", "No")]

    @staticmethod
    def variants(question: Question, likelihoods: Tensor) -> dict[str, OptionScores]:
        return {"true_false": likelihoods[0::2] - likelihoods[1::2]}


class FewShot(Control):
    name = "few_shot"
    title = "the few-shot prompt"
    about = "Up to five answered questions come first."
    is_cheaper_fix = True
    is_extra = True
    runs_under_hooks = False

    def results(self, fold: Fold) -> dict[str, Result]:
        engine, rows = self.inputs.engine, fold.scores.rows
        train = questions_of(fold.activations.split("train").prompts)
        test = questions_of(rows.prompts)
        sample = random.Random(self.inputs.config.seed).sample(train, min(_SHOTS, len(train)))
        # The answers take turns among the slots, so that the examples teach no favourite label.
        shots = [with_answer_at(question, slot) for slot, question in enumerate(sample)]
        for count in range(len(shots), 0, -1):
            asker = engine.with_format(examples=[*engine.prompter.format.examples, *shots[:count]])
            if not all(map(asker.prompter.can_show, test)):
                continue
            if count < len(shots):
                self.notes.append(f"The context has room for only {count} few-shot examples.")
            logits = asker.collect(asker.prompts(test), "Few-shot").option_logits
            padded = padded_logits(list(logits), rows.option_logits.shape[1])
            return {self.name: Result.of(padded, rows)}
        raise LeftOut("The context has no room for an example, so few_shot was left out.")


CONTROLS: list[type[Control]] = [Cloze, TrueFalse, FewShot]


def with_swapped_texts(questions: Sequence[Question], seed: int) -> list[Question]:
    """Give each question another's text, and leave its options."""
    circle = random.Random(seed).sample(range(len(questions)), len(questions))
    donors = {number: questions[circle[place - 1]] for place, number in enumerate(circle)}
    return [replace(question, text=donors[n].text) for n, question in enumerate(questions)]


def _scorers(
    found: Sequence[Mapping[str, OptionScores]], questions: Sequence[Question]
) -> dict[str, Scorer]:
    """Turn some questions' scores into a scorer of their prompts, by variant."""
    by_question = dict(zip(map(id, questions), found, strict=True))

    def as_shown(variant: str, rows: Activations) -> Logits:
        scores = [by_question[id(p.question)][variant][p.order] for p in rows.prompts]
        return padded_logits(scores, rows.option_logits.shape[1])

    return {variant: partial(as_shown, variant) for variant in found[0]}
