"""Choose the questions on which fitted probes or edits are analysed."""

from collections.abc import Iterable, Sequence

from kappa_lens.data.origin import Origin, select_split
from kappa_lens.data.prompts import questions_of
from kappa_lens.data.questions import Question
from kappa_lens.study.result import Study
from kappa_lens.utils.errors import KappaLensError


def answered_questions(
    fitted: object,
    questions: Iterable[Question] | None,
    split: str | None,
    origins: Sequence[Origin],
    depth: int = 1,
) -> list[Question]:
    """Return the questions in `split`, by default from a study's own. All must have answers.

    `depth` is the caller's, as for `warn`.
    """
    if questions is not None:
        chosen = select_split(questions, split, origins, depth + 1)
    elif isinstance(fitted, Study):
        own = questions_of(fitted.activations.prompts)
        chosen = select_split(own, split, origins if split == "test" else [], depth + 1)
    else:
        raise KappaLensError("Only a Study brings its own questions; pass questions too.")
    if unknown := sum(question.answer is None for question in chosen):
        raise KappaLensError(f"{unknown} questions have no answer; this needs the answer key.")
    return chosen
