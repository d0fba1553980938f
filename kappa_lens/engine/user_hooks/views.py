"""Show a user's hooks one prompt a row, however a fast path lays the prompts out.

A hook can do anything, so every call is checked for what the fast path takes for granted. If one
fails, the pass still runs to its end, so that a hook that counts its calls stays in step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.engine.user_hooks.routing import UserHook
from kappa_lens.utils.devices import cached_on_device, is_out_of_memory

Rows = Float[Tensor, "prompt position ..."]
Tails = Float[Tensor, "prompt copy span ..."]


class NeedsPlainPass(Exception):
    """Under the user's hooks, this batch would not give the results of a plain pass."""


@dataclass(frozen=True)
class HookCall:
    """What a hook was given in a batch's first pass, and what it returned."""

    hook: UserHook
    given: Rows
    returned: Rows

    def abridged(self, span: int) -> "HookCall":
        return replace(
            self, given=_abridged(self.given, span), returned=_abridged(self.returned, span)
        )

    @property
    def nbytes(self) -> int:
        return self.given.nbytes + self.returned.nbytes


class _CheckedView:
    def __init__(self) -> None:
        # Tensors until the pass ends, since reading one waits for a GPU.
        self._checks: list[Bool[Tensor, ""] | bool] = []

    def finish(self) -> None:
        if not all(self._checks):
            raise NeedsPlainPass

    def _attempt(self, hook: UserHook, rows: Rows) -> Rows:
        """Call the hook. An error that is not the view's fault will come again in a plain pass."""
        try:
            result = hook(rows)
            self._checks.append(is_alike := result.shape == rows.shape)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._checks.append(is_alike := False)
        return result if is_alike else rows

    def _expect_equal(self, found: Rows, expected: Rows) -> None:
        """Allow each token the rounding of a product that is computed in another shape."""
        if not found.is_floating_point():
            self._checks.append((found == expected).all())
            return
        tolerance = max(1e-5, 2 * torch.finfo(found.dtype).eps)
        errors, sizes = (_norms(values.detach()) for values in (found - expected, expected))
        self._checks.append((errors <= tolerance * sizes).all())


class WholePrompts(_CheckedView):
    """The view for a first pass, in which prompts that begin alike share those tokens' work.

    The hooks must treat a shared token alike in every prompt. The prompts have one length.

    Args:
        shape: That of the model's input.
        places: Where each prompt's tokens lie in that input, once it is flattened.
        nodes: Numbers that are equal for tokens that share their work.
        span: The most tokens that will be replayed.

    Attributes:
        calls: In their order, abridged for replays.
    """

    def __init__(
        self,
        shape: torch.Size,
        places: Int[Tensor, "prompt position"],
        nodes: Int[Tensor, "prompt position"],
        span: int,
    ) -> None:
        super().__init__()
        self.calls: list[HookCall] = []
        self._shape = shape
        self._places = places
        self._span = span
        _, firsts, inverse = np.unique(nodes.flatten(), return_index=True, return_inverse=True)
        # For each of the view's tokens, and then the input's, the first in the view to share it.
        self._firsts = torch.from_numpy(firsts[inverse]).view_as(places)
        self._sources = torch.zeros(shape, dtype=torch.long)
        self._sources.view(-1)[places] = self._firsts

    def call(self, hook: UserHook, activation: Tensor) -> Tensor:
        if activation.shape[:2] != self._shape:
            self._checks.append(False)
            return activation
        rows = _take(activation, self._places)
        given = _abridged(rows, self._span)
        result = self._attempt(hook, rows)
        self._expect_equal(_take(result, self._firsts), result)
        self.calls.append(HookCall(hook, given, _abridged(result, self._span)))
        return _take(result, self._sources)


class LastTokens(_CheckedView):
    """The view for a replay, in which a row is a prompt's first token and then its replayed ones.

    The first token is there because many hooks leave it alone. Each prompt also has one row from
    the first pass, which the hook must treat as it did within the whole prompt. That fails if it
    looks at other positions, draws at random, or has changed since.

    Attributes:
        prompts: That of each row.
    """

    def __init__(
        self, calls: Sequence[HookCall], prompts: Sequence[Prompt], n_copies: int, span: int
    ) -> None:
        super().__init__()
        self.prompts = [prompt for prompt in prompts for _ in range(1 + n_copies)]
        self._waiting = {call.hook: call.abridged(span) for call in calls}
        self._n_copies = n_copies
        self._span = span

    def call(self, hook: UserHook, activation: Tensor) -> Tensor:
        if hook not in self._waiting:
            self._checks.append(False)
            return activation
        self._call_skipped(before=hook)
        tails = activation.reshape(-1, self._n_copies, self._span, *activation.shape[2:])
        return self._changed(self._waiting.pop(hook), tails).reshape(activation.shape)

    def finish(self) -> None:
        self._call_skipped(before=None)
        super().finish()

    def _call_skipped(self, before: UserHook | None) -> None:
        """Call the hooks of the blocks that the replay skips, since a later one may need them."""
        for hook in list(self._waiting):
            if hook == before:
                return
            self._changed(self._waiting.pop(hook), None)

    def _changed(self, first: HookCall, tails: Tails | None) -> Tails:
        span = self._span
        rows = torch.stack([first.given] * (1 + self._n_copies), dim=1)
        if tails is not None:
            rows[:, 1:, -span:] = tails
        result = self._attempt(first.hook, rows.flatten(0, 1)).reshape(rows.shape)
        self._expect_equal(result[:, 0, -span:], first.returned[:, -span:])
        # Nor may a change to the last tokens reach back to the first.
        self._expect_equal(
            result[:, 1:, :-span].flatten(1, 2), result[:, :-1, :-span].flatten(1, 2)
        )
        return result[:, 1:, -span:]


class Scrambled(_CheckedView):
    """The view that tries whether a hook links one prompt's last token with its others.

    Beside the real row, it shows rows in which one of the two parts is far out of its usual range.
    That also trips a hook that acts on a threshold, which the real rows may never cross.
    """

    _SCALES = (0, 100, -100)
    N_ROWS = 1 + 2 * len(_SCALES)

    def call(self, hook: UserHook, activation: Tensor) -> Tensor:
        # The same at every position, so that it does not cancel in a mean.
        noise = torch.randn(activation.shape[2:], generator=torch.Generator().manual_seed(0))
        noise = noise.to(activation.device) * activation.float().square().mean().sqrt()
        wild = torch.stack([scale * noise for scale in self._SCALES]).to(activation.dtype)
        rows = torch.cat([activation] * self.N_ROWS)
        with_wild_rest, with_wild_last = slice(1, None, 2), slice(2, None, 2)
        rows[with_wild_rest, :-1] = wild[:, None]
        rows[with_wild_last, -1] = wild
        result = self._attempt(hook, rows)
        self._expect_equal(result[with_wild_rest, -1:], result[:1, -1:])
        self._expect_equal(result[with_wild_last, :-1], result[:1, :-1])
        return result[:1]


def _take(values: Tensor, places: Int[Tensor, "row position"]) -> Tensor:
    return values.flatten(0, 1)[cached_on_device(places, values.device)]


def _abridged(rows: Rows, span: int) -> Rows:
    """Copy each row's first token and its last `span` ones."""
    return torch.cat([rows[:, :1], rows[:, max(rows.shape[1] - span, 1) :]], dim=1)


def _norms(rows: Rows) -> Float[Tensor, "prompt position"]:
    return rows[..., None].flatten(2).float().norm(dim=-1)
