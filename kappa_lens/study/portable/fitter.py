"""Fit portable KAPPA: on the general set, and on the user's questions together with it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from kappa_lens.data import general
from kappa_lens.data.origin import fitted_record
from kappa_lens.data.prompts import Prompt, PromptFormat, QuizFormat, format_record, questions_of
from kappa_lens.data.questions import Question, content_key
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.engine import Engine
from kappa_lens.study.portable.option_reader import OptionReader, OptionTokens, fit_reader
from kappa_lens.study.portable.weighing import GENERAL, weighed
from kappa_lens.utils import processes
from kappa_lens.utils.errors import KappaLensError

# Questions take these in turn, so that the reader depends on neither.
_FORMATS = (PromptFormat(), QuizFormat(instruction="Question: "))
_FEWEST = 8  # general questions in a split, without which the set is left out


@dataclass(frozen=True)
class PortableFitter:
    """Fits edits that read at one of `layers`.

    Any of the general set's questions that are also among the `users` are left out of it.
    """

    engine: Engine
    layers: Sequence[int]
    users: Iterable[Question] = ()

    def read(self, prompts: Sequence[Prompt], description: str = "Collecting") -> OptionTokens:
        """Collect the residuals at the prompts' options."""
        found = self.engine.at_options(prompts, self.layers, description)
        return OptionTokens(prompts, self.layers, found["residuals"], found["option_logits"])

    @cached_property
    def general(self) -> OptionTokens | None:
        """The set's training and validation prompts; None where the model can be shown too few."""
        theirs, shown = set(map(content_key, self.users)), list[Prompt]()
        for turn, prompt_format in enumerate(_FORMATS):
            prompter = replace(self.engine.prompter, format=prompt_format, finds_options=True)
            for question in general.general_questions()[turn :: len(_FORMATS)]:
                if question.split != "test" and content_key(question) not in theirs:
                    with suppress(KappaLensError):  # such as a passage that is too long
                        shown.append(prompter.prompt(question))
        splits = [prompt.question.split for prompt in shown]
        if min(splits.count("train"), splits.count("validation")) < _FEWEST:
            return None
        return self.read(shown, "Reading the general set")

    @cached_property
    def general_edit(self) -> PortableKappa | None:
        """The edit that has seen none of the user's answers."""
        return self.fit({}) if self.general else None

    def fit(
        self,
        sets: Mapping[str, tuple[OptionTokens, OptionTokens]],
        alphas: Sequence[float] = (),
        with_general: bool = True,
    ) -> PortableKappa:
        """Fit and weigh an edit. `sets` has the training and validation rows of each own set."""
        if with_general and (rows := self.general):
            sets = {**sets, GENERAL: (rows.split("train"), rows.split("validation"))}
        if not sets:
            raise KappaLensError(
                "The general set's prompts do not fit this model's context or tokenizer; pass "
                "questions of your own, with a prompt_format that does."
            )
        train, validation = zip(*sets.values(), strict=True)
        site, progress = self.engine.fit_site, self.engine.progress

        def fit() -> PortableKappa:
            reader = fit_reader(train, list(map(_without_negated, validation)), site, progress)
            edit = self._unweighed(reader, train, validation)
            return weighed(edit, dict(zip(sets, validation, strict=True)), alphas)

        # One process fits for all: machines that round differently might choose differently.
        return processes.on_first(fit)

    def _unweighed(
        self,
        reader: OptionReader,
        train: Sequence[OptionTokens],
        validation: Sequence[OptionTokens],
    ) -> PortableKappa:
        """Make the edit of a reader, with α = 1."""
        prompter = self.engine.prompter
        origin = {
            **self.engine.model.description,
            "prompt_format": format_record(prompter.format),
            "prepend_bos": prompter.prepend_bos,
            **fitted_record(_questions(train), _questions(validation)),
        }
        at_end, after = map(torch.clone, reader.vectors)
        return PortableKappa(
            read_layer=reader.layer,
            reader=at_end,
            next_reader=after,
            alpha=1.0,
            _locator=self.engine.locator,
            origin=origin,
        )


def _questions(sets: Sequence[OptionTokens]) -> list[Question]:
    return [question for rows in sets for question in questions_of(rows.prompts)]


def _without_negated(rows: OptionTokens) -> OptionTokens:
    """Drop the general set's negated questions, which only show where the reader fails."""
    questions = [prompt.question for prompt in rows.prompts]
    return rows.select([n for n, q in enumerate(questions) if not general.is_negated(q)])
