"""A study's test prompts, with what each edit did to them."""

from collections.abc import Iterable
from typing import Any

from kappa_lens.data.prompts import Prompt
from kappa_lens.study.result import Study

# By whether the model was right before the edit, and after.
_OUTCOMES = {(False, True): "fixed", (True, False): "broken", (False, False): "still wrong"}
_SHOWN_LETTERS = 90


def listing(
    study: Study, prompts: Iterable[Prompt], methods: Iterable[str]
) -> list[dict[str, Any]]:
    """One entry a prompt, for the page to filter."""
    columns = ["id", "rotation", "base", *(methods := list(methods))]
    choices = {(row[0], row[1]): row[2:] for row in study.predictions[columns].to_numpy().tolist()}
    entries = []
    for prompt in prompts:
        question = prompt.question
        before, *after = (pick == question.answer for pick in choices[question.id, prompt.rotation])
        outcomes = [_OUTCOMES.get((before, right)) for right in after]
        entries.append(
            {
                "text": " ".join(question.text.split())[:_SHOWN_LETTERS],
                "id": str(question.id),
                "rotation": prompt.rotation,
                "category": None if question.category is None else str(question.category),
                "outcomes": {}
                if question.answer is None
                else dict(zip(methods, outcomes, strict=True)),
            }
        )
    return entries
