"""Estimate how long a study's controls will take, from its pace so far."""

from collections.abc import Sequence
from itertools import pairwise

from kappa_lens.data.prompter import shared_length
from kappa_lens.data.prompts import Prompt
from kappa_lens.study.config import HARM
from kappa_lens.study.controls.base import Control
from kappa_lens.study.harm import robustness
from kappa_lens.study.runner import StudyRunner

_FEWEST_TOKENS = 2000  # with fewer, the cache did the work, and the pace is unknown


def describe_remaining(runner: StudyRunner, controls: Sequence[type[Control]]) -> str:
    """Say what comes after the first results, and roughly how long it takes."""
    config, model, timings = runner.config, runner.engine.model, runner.timer.seconds
    if model.n_tokens_run < _FEWEST_TOKENS or not config.controls:
        return "The rest of the study follows."

    running = sum(timings.get(stage, 0) for stage in ("collection", "sweep", "test", "portable"))
    minutes = remaining_tokens(runner, controls) * running / model.n_tokens_run / 60
    more = ", and the extras and seeds more" if config.extras or config.seeds else ""
    return f"The controls will take about {_rounded(minutes)}{more}."


def remaining_tokens(runner: StudyRunner, controls: Sequence[type[Control]]) -> float:
    """Roughly count the tokens that the controls and the checks for harm will run."""
    is_hooked = bool(runner.engine.model.user_points)
    share = sum(control.cost for control in controls if control.runs_under_hooks or not is_hooked)
    tokens = share * _tokens_to_collect(runner.prompts)
    if runner.config.runs(HARM) and not is_hooked:
        tokens += robustness.expected_tokens(runner.prompts_in(runner.data.folds[0], "test"))
    return tokens


def _tokens_to_collect(prompts: Sequence[Prompt]) -> int:
    """Count the tokens, less those that a prompt shares with the one before it."""
    pairs = pairwise([(), *(prompt.tokens for prompt in prompts)])
    return sum(len(tokens) - shared_length(before, tokens) for before, tokens in pairs)


def _rounded(minutes: float) -> str:
    if minutes < 1.5:
        return "a minute"
    return f"{minutes:.0f} minutes" if minutes < 100 else f"{minutes / 60:.1f} hours"
