"""What the commands that use a saved edit share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kappa_lens.data.questions import Question
from kappa_lens.data.sampling import sample_questions
from kappa_lens.utils.errors import KappaLensError

if TYPE_CHECKING:
    from kappa_lens.edits.base import Edit


def load_edit(path: str) -> "Edit":
    from kappa_lens.edits import portable

    if not (edit := portable.load_edit(path)).layers:
        raise KappaLensError(
            f"{path} makes no edit, because none helped on validation in its study, or with "
            "--folds in the first fold. The study's report says which file to use, if any."
        )
    return edit


def model_of(edit: "Edit") -> str:
    """Name the model that an edit was fitted on, for a command that was given none."""
    name = edit.origin.get("model", "")
    if not name or (name.startswith(".") and not Path(name).is_dir()):
        raise KappaLensError(
            f"This edit does not say where its model {name} lies; name the folder with --model."
        )
    return name


def held_out(
    questions: Sequence[Question], edit: "Edit", limit: int | None, seed: int
) -> list[Question]:
    """Sample the test questions that the edit was not fitted on."""
    from kappa_lens.data.origin import select_split

    if limit is not None and limit < 1:
        raise KappaLensError(f"The limit is {limit}; give a whole number, 1 or more.")
    test = select_split(questions, "test", [edit.origin])
    return sample_questions(test, limit or len(test), seed)
