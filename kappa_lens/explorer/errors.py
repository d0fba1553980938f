"""Put errors on the page, since Jupyter would hide a widget's in its log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kappa_lens.utils.errors import KappaLensError


@contextmanager
def showing_errors(show: Callable[[str], None]) -> Iterator[None]:
    """Pass any error's message to `show`. Only ours end there; others need their traceback."""
    try:
        yield
    except KappaLensError as error:
        show(str(error))
    except KeyboardInterrupt:
        show("The kernel was interrupted. Move a control to try again.")
        raise
    except Exception as error:  # from a user's hook, say
        show(f"{type(error).__name__}: {error}")
        raise
