"""The package's errors and its warning."""


class KappaLensError(ValueError):
    """Bad input. The message names the cause and the fix."""


class NoAnswersError(KappaLensError):
    """A source has no answer column, which only a label-free study can do without."""


class KappaLensWarning(UserWarning):
    """Something that changes how a result should be read."""
