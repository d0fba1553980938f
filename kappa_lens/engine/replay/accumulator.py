"""Gather the outcomes of a batch's replays, with one wait for the GPU at the end."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.engine.replay.outcome import Outcome
from kappa_lens.maths.options import masked
from kappa_lens.utils.devices import downloaded, to_device

Logits = Float[Tensor, "prompt vocabulary"]
OptionIds = Int[Tensor, "prompt option"]
# The log-sum-exp of all logits, their maximum, and then the options' logits.
Summary = Float[Tensor, "prompt value"]


def first_outcome(logits: Logits, option_ids: OptionIds) -> Outcome:
    """Return the outcome of a pass without an edit."""
    summary = _summarise(logits, option_ids).cpu()
    return _outcome(option_ids, summary, summary, torch.zeros(len(logits), 0))


class ReplayAccumulator:
    """Collects the outcomes of edits. Run each of `calls()`, and `add` what it gives.

    Edits that are in no call keep the `first` outcome.

    Attributes:
        is_retrying: Whether the calls are now single edits, whose logits were not finite. No mask
            holds back a NaN, so it may have been that of another edit in the same call.
    """

    def __init__(self, first: Outcome, option_ids: OptionIds, n_edits: int, paired: bool) -> None:
        self.outcomes = [first] * n_edits
        self.is_retrying = False
        self._first = first
        self._option_ids = option_ids
        self._is_paired = paired
        self._waiting: dict[int, tuple[Summary, Summary, Tensor]] = {}

    def calls(self, planned: Iterator[list[int]]) -> Iterator[list[int]]:
        """Yield the edits' numbers for each planned call, and then each that overflowed alone."""
        yield from planned
        overflowed = self._download()
        self.is_retrying = True
        yield from ([index] for index in overflowed)
        self._download()

    def add(
        self,
        index: int,
        logits: Logits,
        unedited: Logits,
        norms: Sequence[Float[Tensor, " prompt"]],
    ) -> None:
        """Take one edit's logits. Those of the same call without the edit count only if paired."""
        summary = _summarise(logits, self._option_ids)
        self._waiting[index] = (
            summary,
            _summarise(unedited, self._option_ids) if self._is_paired else summary,
            torch.stack([to_device(norm, logits.device) for norm in norms], dim=1),
        )

    def _download(self) -> list[int]:
        """Turn what is waiting into outcomes, and return the edits whose logits overflowed."""
        waiting, self._waiting = self._waiting, {}
        overflowed = []
        parts = downloaded(list(chain.from_iterable(waiting.values())))
        for place, index in enumerate(waiting):
            summary, unedited, norms = parts[3 * place : 3 * place + 3]
            outcome = _outcome(self._option_ids, summary, unedited, norms)
            if not self._is_paired:
                outcome = replace(outcome, unedited_logits=self._first.option_logits)
            self.outcomes[index] = outcome
            if not summary[:, 0].isfinite().all():
                overflowed.append(index)
        return overflowed


def _summarise(logits: Logits, option_ids: OptionIds) -> Summary:
    options = logits.gather(1, to_device(option_ids.clamp(min=0), logits.device))
    total, top = logits.float().logsumexp(-1, keepdim=True), logits.amax(-1, keepdim=True)
    return torch.cat([total, top.float(), options.float()], dim=1)


def _outcome(option_ids: OptionIds, summary: Summary, unedited: Summary, norms: Tensor) -> Outcome:
    total, top = summary[:, 0], summary[:, 1]
    counts = (option_ids >= 0).sum(-1)
    options = masked(summary[:, 2:], counts).masked_fill(~total.isfinite()[:, None], torch.nan)
    return Outcome(
        option_logits=options,
        unedited_logits=masked(unedited[:, 2:], counts),
        option_mass=(options.logsumexp(-1) - total).exp(),
        top_is_option=options.amax(-1) >= top,
        edit_norms=norms,
    )
