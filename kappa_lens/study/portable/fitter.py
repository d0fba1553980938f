"""Fits portable KAPPA: on the general set, and on the user's questions together with it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from kappa_lens.data import general
from kappa_lens.data.origin import record_of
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
    """Reads at one of `layers`. Of the general set it leaves out the `users` own questions."""

    engine: Engine
    layers: Sequence[int]
    users: Iterable[Question] = ()

    def read(self, prompts: Sequence[Prompt], description: str = "Collecting") -> OptionTokens:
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
        """`sets` has the training and validation rows of each of the user's sets, by name."""
        if with_general and (rows := self.general):
            sets = {**sets, GENERAL: (rows.split("train"), rows.split("validation"))}
        if not sets:
            raise KappaLensError(
                "The general set's prompts do not fit this model's context or tokenizer; pass "
                "questions of your own, with a prompt_format that does."
            )
        train, validation = zip(*sets.values(), strict=True)
        device, progress = self.engine.model.device, self.engine.progress

        def fit() -> PortableKappa:
            reader = fit_reader(train, list(map(_without_negated, validation)), device, progress)
            edit = self._unweighed(reader, train, validation)
            return weighed(edit, dict(zip(sets, validation, strict=True)), alphas)

        # One process fits for all: machines that round differently might choose differently.
        return processes.on_first(fit)

    def _unweighed(self, reader: OptionReader, *splits: Sequence[OptionTokens]) -> PortableKappa:
        prompter = self.engine.prompter
        used = ([q for rows in split for q in questions_of(rows.prompts)] for split in splits)
        shown: dict[str, Any] = {"prompt_format": format_record(prompter.format)}
        shown["prepend_bos"] = prompter.prepend_bos
        at_end, after = map(torch.clone, reader.vectors)
        return PortableKappa(
            read_layer=reader.layer,
            reader=at_end,
            next_reader=after,
            alpha=1.0,
            _locator=self.engine.locator,
            origin=self.engine.model.description | shown | record_of(*used),
        )


def _without_negated(rows: OptionTokens) -> OptionTokens:
    """The general set's are there to show where the reader fails, and not to choose it."""
    questions = [prompt.question for prompt in rows.prompts]
    return rows.select([n for n, q in enumerate(questions) if not general.is_negated(q)])
