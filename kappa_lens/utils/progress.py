"""Show progress bars, or fold them all into one.

tqdm nests bars by moving the cursor, which fills the log of a long job with escape codes.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tqdm
import tqdm.auto

_only_bar: ContextVar[Any] = ContextVar("only_bar", default=None)


class _Postfix(tqdm.tqdm):
    """A bar that shows as a few words at the end of the only one."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        is_closing = msg is not None
        _only_bar.get().set_postfix_str("" if is_closing else f"{self.desc} {self.n}/{self.total}")


def progress_bar(*arguments: Any, **settings: Any) -> Any:
    """Make a bar from `tqdm`'s arguments. Inside `only_bar`, it shows on that one."""
    if _only_bar.get() is None:
        return tqdm.auto.tqdm(*arguments, **settings)
    return _Postfix(*arguments, **settings, file=io.StringIO(), leave=False)


@contextmanager
def only_bar(**settings: Any) -> Iterator[Any]:
    """Show one bar, with every `progress_bar` inside the block as a note at its end."""
    with tqdm.auto.tqdm(**settings) as bar:
        earlier = _only_bar.set(bar)
        try:
            yield bar
        finally:
            _only_bar.reset(earlier)
