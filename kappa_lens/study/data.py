"""A study's questions and their splits, checked before any model is loaded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kappa_lens.data.checks import describe_questions
from kappa_lens.data.prompts import PromptFormat, shown_as_examples
from kappa_lens.data.questions import Question
from kappa_lens.data.splits import (
    assign_splits,
    cross_validation,
    require_enough,
    resplit,
    with_ids,
    without_leaks,
)
from kappa_lens.study.config import StudyConfig
from kappa_lens.study.protocols import protocol_format
from kappa_lens.utils.errors import KappaLensError

Splits = Sequence[str]  # each question's split, in one fold


@dataclass(frozen=True)
class StudyData:
    """The questions of a study, and how each fold splits them.

    Attributes:
        name: The source's.
        questions: With the first fold's splits.
        prompt_format: The user's, with the protocol's symbols and orders.
        folds: The splits of each fold. A study without `folds` has one.
        repeats: The same under each further seed.
        has_labels: Whether every question that is fitted or tuned on has an answer.
        source_warnings: What was noticed when the source was read.
        notes: Which questions were left out, and why.
    """

    name: str
    questions: Sequence[Question] = field(repr=False)
    prompt_format: PromptFormat
    folds: Sequence[Splits] = field(repr=False)
    repeats: Mapping[int, Sequence[Splits]] = field(repr=False)
    has_labels: bool
    source_warnings: Sequence[str]
    notes: Sequence[str]

    @classmethod
    def of(cls, source: Iterable[Question], config: StudyConfig) -> "StudyData":
        """Check the questions, split them, and leave out those whose answers would leak."""
        name = getattr(source, "name", "questions")
        prompt_format = protocol_format(config.protocol, name, config.prompt_format)
        questions, notes = _without_examples(with_ids(source), prompt_format)
        _check_questions(questions, prompt_format, config)

        if config.folds is None:
            questions = assign_splits(questions, config.seed)
            require_enough(_splits_of(questions))
            questions, leaks = without_leaks(questions)
            notes += leaks
            folds = [_splits_of(questions)]
        else:
            folds = _cross_validation(questions, config.folds, config.seed)

        has_labels = _has_labels(questions, folds)
        repeats = {
            seed: _new_folds(questions, folds, config.folds, seed) for seed in config.further_seeds
        }
        if has_labels and not all(_has_labels(questions, other) for other in repeats.values()):
            raise KappaLensError(
                "New splits would fit on test questions that have no answer; add their answers, "
                "leave them out, or drop --seeds."
            )
        first_fold = zip(questions, folds[0], strict=True)
        return cls(
            name=name,
            questions=[replace(question, split=split) for question, split in first_fold],
            prompt_format=prompt_format,
            folds=folds,
            repeats=repeats,
            has_labels=has_labels,
            source_warnings=getattr(source, "warnings", ()),
            notes=notes,
        )

    def ever_in(self, *splits: str) -> list[Question]:
        """List the questions that some fold puts in one of those splits."""
        uses = zip(self.questions, *self.folds, strict=True)
        return [question for question, *own in uses if not set(splits).isdisjoint(own)]


def _splits_of(questions: Sequence[Question]) -> list[str]:
    return [str(question.split) for question in questions]


def _cross_validation(questions: Sequence[Question], n_folds: int, seed: int) -> list[list[str]]:
    folds = cross_validation(questions, n_folds, seed)
    for splits in folds:
        require_enough(splits)
    return folds


def _new_folds(
    questions: Sequence[Question], like: Sequence[Splits], n_folds: int | None, seed: int
) -> list[list[str]]:
    """Make new splits of the same sizes, even where the source has its own."""
    if n_folds is not None:
        return _cross_validation(questions, n_folds, seed)
    splits = resplit(questions, like[0], seed)
    require_enough(splits)
    return [splits]


def _has_labels(questions: Sequence[Question], folds: Sequence[Splits]) -> bool:
    uses = zip(questions, *folds, strict=True)
    return all(question.answer is not None or set(own) == {"test"} for question, *own in uses)


def _without_examples(
    questions: list[Question], prompt_format: PromptFormat
) -> tuple[list[Question], list[str]]:
    shown = shown_as_examples(prompt_format, questions)
    if not shown:
        return questions, []
    note = (
        f"The prompt's examples give away the answer to {describe_questions(shown)}, so those are "
        "left out."
    )
    return with_ids(question for question in questions if question not in shown), [note]


def _check_questions(
    questions: Sequence[Question], prompt_format: PromptFormat, config: StudyConfig
) -> None:
    unanswered = [question.id for question in questions if question.answer is None]
    if unanswered and config.mlp:
        raise KappaLensError(
            "The MLP probe needs every question's answer; add them, or drop --mlp."
        )
    if unanswered and not config.label_free:
        raise KappaLensError(
            f"{len(unanswered)} questions have no answer (the first is {unanswered[0]}); a study "
            "needs the answer key, so add it, leave them out, or use --label-free."
        )
    widest = max(questions, key=lambda question: len(question.options))
    prompt_format.render(widest.text, widest.options)  # fails if there are too few symbols
