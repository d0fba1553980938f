"""The pieces of sentences that the verdicts share."""

from typing import NamedTuple

from kappa_lens.report.captions import capitalised
from kappa_lens.study.catalogue import title_of
from kappa_lens.study.scores import Scores

NEGLIGIBLE = 0.05  # "no" needs an interval that rules out this much


class Answer(NamedTuple):
    """One verdict: "yes", "partly", "no", "unclear", "not checked" or "pending", and its reason."""

    answer: str
    reason: str

    def doubted(self, doubt: str) -> "Answer":
        """Turn a "yes" or a "partly" into "unclear", and say why."""
        if self.answer not in ("yes", "partly"):
            return self
        return Answer("unclear", f"{self.reason} {doubt}")


def subject(name: str) -> str:
    """Return a method's title, to begin a sentence."""
    return capitalised(title_of(name))


def no_better(scores: Scores, guess: str) -> str:
    return f"not clearly better than {title_of(guess)}, {scores.accuracy(guess):.1%}"


def above_guessing(scores: Scores, name: str, answer: Answer) -> Answer:
    """Doubt an answer about a method that does not clearly beat guessing."""
    if guess := scores.unbeaten_guess(name):
        return answer.doubted(f"But {title_of(name)} is {no_better(scores, guess)}.")
    return answer


def no_edit(edit: str) -> str:
    return f"{subject(edit)} makes no edit, because no setting clearly helped on validation."


def overflowed(edit: str) -> str:
    return f"Under {title_of(edit)} the model overflowed, so it has no score."
