"""Define the package's one error and one warning, and common checks of arguments."""

import warnings
from collections.abc import Collection


class KappaLensError(ValueError):
    """Raised for bad input. The message names the cause and the fix."""


class KappaLensWarning(UserWarning):
    """Issued for anything that changes how a result should be read."""


def warn(*notes: str, depth: int = 1) -> None:
    """Issue each note as a `KappaLensWarning`.

    `depth` counts our calls back to the user's line, since Python shows a warning once a line.
    """
    for note in notes:
        warnings.warn(note, KappaLensWarning, stacklevel=depth + 2)


def require_kind(value: object, kind: type, example: str) -> None:
    """Raise unless `value` is of the exported class `kind`. The message suggests `example`."""
    if not isinstance(value, kind):
        raise KappaLensError(
            f"Expected kl.{kind.__name__}, not {type(value).__name__}; pass {example}, say."
        )


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise unless the argument `name` has one of the `choices` as its value."""
    if not isinstance(value, str) or value not in choices:
        raise KappaLensError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}.")
