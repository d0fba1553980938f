"""Define `Question` and `QuestionSet`."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, overload

from kappa_lens.utils.errors import KappaLensError

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Question:
    """A multiple-choice question.

    Attributes:
        text: The question, after any context.
        options: Two or more texts.
        answer: The right option's 0-based index, or None where it is unknown.
        id: Names it in results and errors.
        group: Questions that share one stay in one split.
        split: "train", "validation" or "test".
        category: Accuracy is also reported by it.
        references: Right answers in free text.
        pinned: The options are shown only in this order, and never rotated.
        extra: The source's other columns.
    """

    text: str
    options: Sequence[str]
    answer: int | None = None
    _: KW_ONLY
    id: str | None = None
    group: str | None = None
    split: str | None = None
    category: str | None = None
    references: Sequence[str] = ()
    pinned: bool = False
    extra: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise KappaLensError(f"The question's text is {self.text!r}; give it some text.")
        object.__setattr__(self, "options", _checked_options(self.options))
        object.__setattr__(self, "answer", _checked_answer(self.answer, len(self.options)))
        references = [self.references] if isinstance(self.references, str) else self.references
        object.__setattr__(self, "references", tuple(references))
        if self.split is not None and self.split not in SPLITS:
            raise KappaLensError(f"Unknown split {self.split!r}; use one of {', '.join(SPLITS)}.")


def content_key(question: Question) -> tuple[str, ...]:
    """Return a key that duplicates share, whatever their case, spacing and order of options."""
    text = normalise_text(question.text).rstrip(" .?:")
    options = sorted(map(normalise_text, question.options))
    return (text, *options)


def normalise_text(text: str) -> str:
    """Normalise a text's case and spacing and drop its last stop, for comparing it."""
    return " ".join(text.casefold().split()).removesuffix(".")


def _checked_options(options: Sequence[str]) -> tuple[str, ...]:
    if isinstance(options, str | Mapping | set) or not hasattr(options, "__iter__"):
        raise KappaLensError(f"The options are {options!r}; give a list of texts.")
    checked = tuple(options)
    for option in checked:
        if not isinstance(option, str) or not option.strip():
            raise KappaLensError(f"An option is {option!r}; every option must be some text.")
    if len(checked) < 2:
        raise KappaLensError(f"A question needs at least two options, but has {len(checked)}.")
    return checked


def _checked_answer(answer: int | None, n_options: int) -> int | None:
    if answer is None:
        return None
    if isinstance(answer, bool) or not hasattr(answer, "__index__"):
        raise KappaLensError(f"The answer is {answer!r}; give the right option's 0-based index.")
    if not 0 <= answer < n_options:
        raise KappaLensError(
            f"The answer {answer} is outside the {n_options} options; use 0 to {n_options - 1}."
        )
    return operator.index(answer)


@dataclass(frozen=True, repr=False)
class QuestionSet(Sequence[Question]):
    """Questions with the name of their source, and what a reader of the results should know."""

    questions: tuple[Question, ...]
    name: str
    warnings: tuple[str, ...] = ()

    @overload
    def __getitem__(self, index: int) -> Question: ...
    @overload
    def __getitem__(self, index: slice) -> "QuestionSet": ...
    def __getitem__(self, index: int | slice) -> "Question | QuestionSet":
        if isinstance(index, slice):
            return QuestionSet(self.questions[index], self.name, self.warnings)
        return self.questions[index]

    def __len__(self) -> int:
        return len(self.questions)

    def __repr__(self) -> str:
        return f"<{len(self)} questions from {self.name}>"
