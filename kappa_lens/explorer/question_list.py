"""List a study's test prompts, with what each edit did to them."""

from collections.abc import Iterable, Sequence
from typing import Any

from kappa_lens.data.prompts import Prompt
from kappa_lens.study.result import Study

# By whether the model was right before the edit, and after.
_OUTCOMES = {(False, True): "fixed", (True, False): "broken", (False, False): "still wrong"}
_SHOWN_LETTERS = 90


def list_prompts(
    study: Study, prompts: Iterable[Prompt], methods: Sequence[str]
) -> list[dict[str, Any]]:
    """Make an entry for each prompt, which the page can filter."""
    table = study.predictions[["id", "rotation", "base", *methods]].to_numpy().tolist()
    choices = {(id_, rotation): chosen for id_, rotation, *chosen in table}
    entries = []
    for prompt in prompts:
        question = prompt.question
        outcomes = {}
        if question.answer is not None:
            before, *after = choices[question.id, prompt.rotation]
            for method, choice in zip(methods, after, strict=True):
                rightness = before == question.answer, choice == question.answer
                outcomes[method] = _OUTCOMES.get(rightness)
        entries.append(
            {
                "text": " ".join(question.text.split())[:_SHOWN_LETTERS],
                "id": str(question.id),
                "rotation": prompt.rotation,
                "category": None if question.category is None else str(question.category),
                "outcomes": outcomes,
            }
        )
    return entries
