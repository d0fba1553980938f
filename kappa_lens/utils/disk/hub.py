"""Fetch a file from the Hugging Face hub, and explain why the hub did not give something."""

import logging
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from kappa_lens.utils.errors import KappaLensError


def is_on_hub(path: str | Path) -> bool:
    return str(path).startswith("hf://")


def local_file(path: str | Path) -> Path:
    """Return where a file lies on this machine. An hf:// address is downloaded first.

    The hub's client keeps the download, and falls back on it when there is no network.
    """
    if not is_on_hub(path):
        return Path(path).expanduser()
    from huggingface_hub import errors, hf_hub_download

    address = _parsed(str(path))
    try:
        with quiet_retries():
            downloaded = hf_hub_download(
                address.id, address.path_in_repo, repo_type=address.type, revision=address.revision
            )
    except errors.RemoteEntryNotFoundError as error:
        raise KappaLensError(
            f"There is no file {path}; the repository's page on the hub lists those that it has."
        ) from error
    except Exception as error:  # connection errors differ between the client's versions
        raise hub_error(
            error,
            subject=f"The file {path}",
            repository=address.id,
            revision=address.revision,
            if_unknown=(
                f"The Hugging Face hub has no repository {address.id} that you can read; check its "
                "name, and for a private one run `hf auth login`."
            ),
        ) from error
    return Path(downloaded)


def _parsed(text: str) -> Any:
    """Split the address of a file in a repository into its parts."""
    from huggingface_hub import errors, parse_hf_uri

    with suppress(errors.HfUriError):
        address = parse_hf_uri(text)
        if address.is_repo and address.path_in_repo:
            return address
    raise KappaLensError(
        f"{text} names no file in a repository on the hub; write hf://USER/REPO/FILE, or "
        "hf://USER/REPO@REVISION/FILE."
    )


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
