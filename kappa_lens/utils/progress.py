"""Progress bars, of which a long command can show just one."""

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
        _only_bar.get().set_postfix_str(f"{self.desc} {self.n}/{self.total}" if msg is None else "")


def progress_bar(*arguments: Any, **settings: Any) -> Any:
    """It takes `tqdm`'s arguments."""
    if _only_bar.get() is None:
        return tqdm.auto.tqdm(*arguments, **settings)
    return _Postfix(*arguments, **settings, file=io.StringIO(), leave=False)


@contextmanager
def only_bar(**settings: Any) -> Iterator[Any]:
    """Within it, every `progress_bar` shows on this one."""
    with tqdm.auto.tqdm(**settings) as bar:
        earlier = _only_bar.set(bar)
        try:
            yield bar
        finally:
            _only_bar.reset(earlier)
