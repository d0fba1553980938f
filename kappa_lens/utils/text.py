"""Make text from outside fit for a message, a terminal or a shared file."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

_SEPARATOR = r"[/\\]+"  # `repr` doubles a backslash
_PATH_START = rf"(?<![\w.:/])(?:[A-Z]:{_SEPARATOR}|\.\.{_SEPARATOR}|~?/)"


def one_line(error: Exception) -> str:
    """Shorten an error's message to one line."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def printable(text: str) -> str:
    """Escape control characters, and any that the terminal's encoding lacks."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(line: str) -> None:
    """Print a line to stderr, above any progress bar."""
    tqdm.write(printable(line), file=sys.stderr)


def public_name(model: str) -> str:
    """Name a model for files that people pass on, without saying where its folder lies."""
    path = Path(os.path.expanduser(model))
    if not (path.is_absolute() or ".." in path.parts):
        return model
    path = Path(os.path.abspath(path))
    # The hub's own cache keeps a model in models--ORG--NAME/snapshots/COMMIT.
    repository = path.parent.parent.name
    if path.parent.name == "snapshots" and repository.startswith("models--"):
        return repository.removeprefix("models--").replace("--", "/")
    return f"./{path.name}"


def without_folders(message: str) -> str:
    """Cut each path in a message that lies outside the working folder to its last part."""
    # A space may end a path or be part of it, and only the disk can tell which.
    for folder in sorted(_folders_named_in(message), key=len, reverse=True):
        if " " in folder:
            message = message.replace(folder, "./")
    return re.sub(rf"{_PATH_START}(?:[^\s'\"/\\]+{_SEPARATOR})+", "./", message)


def _folders_named_in(message: str) -> Iterator[str]:
    for start in re.finditer(_PATH_START, message):
        rest = message[start.start() :]
        for separator in re.finditer(_SEPARATOR, rest):
            folder = rest[: separator.end()]
            if not os.path.isdir(os.path.expanduser(folder)):
                break
            yield folder
