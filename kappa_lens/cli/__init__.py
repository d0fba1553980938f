"""The `kappa-lens` command. Nothing here imports torch until a model is needed."""

import os
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from io import StringIO

from cyclopts import App

from kappa_lens import __version__
from kappa_lens.cli.cache import cache
from kappa_lens.cli.generate import generate
from kappa_lens.cli.harness import harness
from kappa_lens.cli.questions import questions
from kappa_lens.cli.reproduce import reproduce
from kappa_lens.cli.run import run
from kappa_lens.utils import processes
from kappa_lens.utils.errors import KappaLensError, KappaLensWarning
from kappa_lens.utils.text import say

app = App(
    name="kappa-lens",
    help="Measure and close the gap between what a language model knows and what it answers.",
    version=__version__,
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(run)
app.command(questions)
app.command(reproduce)
app.command(generate)
app.command(harness)
app.command(cache)


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    echo = processes.rank() > 0  # it would only repeat what the first process says
    with warnings.catch_warnings(), redirect_stdout(StringIO()) if echo else nullcontext():
        warnings.simplefilter("ignore" if echo else "default", KappaLensWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            app(arguments)
        except KappaLensError as error:
            say(f"error: {error}")
            return 1
    return 0
