"""Fetch a file from the Hugging Face hub, and explain why the hub did not give something."""

import logging
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from kappa_lens.utils.errors import KappaLensError


def quiet_retries() -> AbstractContextManager[Any]:
    """Keep the client from logging each new try. Our one error says how they ended."""
    return patch.object(logging.getLogger("huggingface_hub.utils._http"), "disabled", True)


def hub_error(
    error: Exception, *, subject: str, repository: str, revision: str | None, if_unknown: str
) -> KappaLensError:
    """Explain why the hub did not give `subject`, such as "The model 'gpt2'".

    `if_unknown` is the message for a repository that does not exist, or is private.
    """
    from huggingface_hub import errors

    # Where it has no copy to fall back on, the client wraps the error that it met.
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if isinstance(cause, errors.GatedRepoError) or status == 403:
        return KappaLensError(
            f"{subject} is gated; accept its terms on huggingface.co, then run "
            "`hf auth login` with a token that may read gated models."
        )
    if isinstance(cause, errors.RevisionNotFoundError):
        return KappaLensError(
            f"{repository} has no revision {revision!r}; name one of the branches, tags or "
            "commits that its page on the hub lists."
        )
    if isinstance(cause, errors.HFValidationError) or status in (400, 401, 404):
        return KappaLensError(if_unknown)
    if status:
        return KappaLensError(f"The model hub answered {status}; try again later.")
    return KappaLensError(
        f"{subject} is not downloaded and the Hugging Face hub cannot be reached; "
        "check the network, or name a local copy."
    )
