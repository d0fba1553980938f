"""Other people's text, made fit for a message or a terminal."""

import re
import sys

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
