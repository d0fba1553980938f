"""Other people's text, made fit for a message or a terminal."""

import os
import re
import sys
from pathlib import Path

from tqdm import tqdm


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def printable(text: str) -> str:
    """Text that can neither drive the terminal nor fail in its encoding."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(line: str) -> None:
    """Beside a command's output, not in it."""
    tqdm.write(printable(line), file=sys.stderr)  # above any progress bar


def public_name(model: str) -> str:
    """A model's name for files that people pass on, which says nothing of where its folder lies."""
    path = Path(model).expanduser()
    if not (path.is_absolute() or ".." in path.parts):
        return model
    path = Path(os.path.abspath(path))
    if len(path.parts) > 3 and path.parent.name == "snapshots":  # in the hub's own cache
        return path.parts[-3].removeprefix("models--").replace("--", "/")
    return f"./{path.name}"


def without_folders(message: str) -> str:
    """With each absolute path cut to its last part."""
    return re.sub(r"(?<![\w.:/])(?:[A-Z]:\\|~?/)(?:[^\s'\"/\\]+[/\\])+", "./", message)
