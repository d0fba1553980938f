"""Gathers the outcomes of a batch's replays, with one wait for the GPU at the end."""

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
Digest = Float[Tensor, "prompt value"]  # the logits' log-sum-exp, their maximum, then the options'


def first_outcome(logits: Logits, option_ids: OptionIds) -> Outcome:
    digest = _digest(logits, option_ids).cpu()
    return _outcome(option_ids, digest, digest, torch.zeros(len(logits), 0))


class ReplayAccumulator:
    """Run each of `calls()`, and `add` what it gives. Edits in no call keep the `first` outcome.

    Attributes:
        is_retrying: Whether the calls are now single edits, whose logits were not finite. No mask
            holds back a NaN, so it may have been that of another edit in the same call.
    """

    def __init__(self, first: Outcome, option_ids: OptionIds, n_edits: int, paired: bool) -> None:
        self.outcomes, self.is_retrying = [first] * n_edits, False
        self._first, self._option_ids, self._is_paired = first, option_ids, paired
        self._waiting: dict[int, tuple[Digest, Digest, Tensor]] = {}

    def calls(self, planned: Iterator[list[int]]) -> Iterator[list[int]]:
        """The numbers of the edits in each."""
        yield from planned
        overflowed, self.is_retrying = self._settle(), True
        yield from ([index] for index in overflowed)
        self._settle()

    def add(
        self,
        indices: Sequence[int],
        logits: Float[Tensor, "copy prompt vocabulary"],
        idle: Float[Tensor, "copy prompt vocabulary"] | None,
        norms: Sequence[Sequence[Float[Tensor, " prompt"]]],
    ) -> None:
        """`idle` are the logits of the same call without its edits, if they are `paired`."""
        for copy, index in enumerate(indices):
            digest = _digest(logits[copy], self._option_ids)
            unedited = digest if idle is None else _digest(idle[copy], self._option_ids)
            sizes = torch.stack([to_device(norm, logits.device) for norm in norms[copy]], 1)
            self._waiting[index] = digest, unedited, sizes

    def _settle(self) -> list[int]:
        """Returns the edits whose logits are not all finite."""
        waiting, self._waiting, overflowed = self._waiting, {}, []
        parts = downloaded(list(chain.from_iterable(waiting.values())))
        for place, index in enumerate(waiting):
            digest, unedited, norms = parts[3 * place : 3 * place + 3]
            outcome = _outcome(self._option_ids, digest, unedited, norms)
            if not self._is_paired:
                outcome = replace(outcome, unedited_logits=self._first.option_logits)
            self.outcomes[index] = outcome
            if not digest[:, 0].isfinite().all():
                overflowed.append(index)
        return overflowed


def _digest(logits: Logits, option_ids: OptionIds) -> Digest:
    options = logits.gather(1, to_device(option_ids.clamp(min=0), logits.device))
    total, top = logits.float().logsumexp(-1, keepdim=True), logits.amax(-1, keepdim=True)
    return torch.cat([total, top.float(), options.float()], dim=1)


def _outcome(option_ids: OptionIds, digest: Digest, unedited: Digest, norms: Tensor) -> Outcome:
    total, top, counts = digest[:, 0], digest[:, 1], (option_ids >= 0).sum(-1)
    options = masked(digest[:, 2:], counts).masked_fill(~total.isfinite()[:, None], torch.nan)
    mass = (options.logsumexp(-1) - total).exp()
    return Outcome(options, masked(unedited[:, 2:], counts), mass, options.amax(-1) >= top, norms)
