"""The hooks that apply an edit in a user's own calls, and how they are attached to a model."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from kappa_lens._activations import hook_name
from kappa_lens._engine.calls import current_call
from kappa_lens._engine.loan import lock_of
from kappa_lens._engine.model import Hook, describe, require_hooks
from kappa_lens._engine.plain import block_hooks, describe_plain
from kappa_lens._engine.steering import Counts, Residual, State, Steering, apply_edit, visited
from kappa_lens._errors import KappaLensError
from kappa_lens._origin import Origin, require_same_stream

Mask = Int[Tensor, "batch position"]


@dataclass
class _Progress:
    """What one thread's calls carry from layer to layer, and from token to token."""

    state: State = field(default_factory=dict)
    tokens_seen: dict[int, int] = field(default_factory=dict)  # by layer
    mask: Mask | None = None  # the one that a plain model was called with


class EditHooks:
    """Picks the positions at each of an edit's layers, and applies the edit there."""

    def __init__(
        self,
        edit: Steering,
        origin: Origin,
        n_options: Counts,
        mask: Mask | None,
        start: int | None,
        at: int | None,
    ) -> None:
        positions = [position for position in (start, at) if position is not None]
        if len(positions) + (mask is not None) > 1 or min(positions, default=0) < 0:
            raise KappaLensError(
                "at or start counts from 0 and replaces attention_mask; to generate, pad on the "
                "left and pass only at=tokens.shape[1] - 1."
            )
        if mask is not None:
            mask = torch.as_tensor(mask)
            if mask.ndim != 2 or not mask.any(-1).all():
                raise KappaLensError("attention_mask must be [batch, position], with no empty row.")
        self._edit, self._origin, self._n_options = edit, origin, n_options
        self._mask, self._layers = mask, visited(edit)
        self._start, self._stop = (
            (start, sys.maxsize) if at is None else (at + 1 - edit.span, at + 1)
        )
        self._threads: dict[int, _Progress] = defaultdict(_Progress)
        self._checked_point: Any = None

    def pairs(self) -> list[Hook]:
        return [(hook_name("resid_post", n), partial(self._apply, n)) for n in self._layers]

    def on_plain_model(self, model: Any) -> AbstractContextManager[None]:
        require_same_stream(self._origin, describe_plain(model))
        return block_hooks(model, {n: partial(self._apply, n) for n in self._layers}, self._see)

    def _see(self, mask: Mask | None) -> None:
        self._threads[threading.get_ident()].mask = mask

    def _apply(self, layer: int, residual: Residual, hook: Any = None) -> Residual:
        point = getattr(hook, "ctx", None)  # lasts, unlike the wrappers that the Bridge passes
        if layer == self._layers[0] and self._checked_point is not point:
            if (model := current_call().lens_model) is not None:
                require_same_stream(self._origin, describe(model))
            self._checked_point = point
        batch, progress = len(residual), self._threads[threading.get_ident()]
        if len(self._n_options) not in (1, batch):
            raise KappaLensError(f"n_options has {len(self._n_options)} counts for {batch} rows.")
        index = torch.arange(batch)[:, None], self._positions(layer, progress, *residual.shape[:2])
        chosen, counts = residual[index].float(), self._n_options.expand(batch)
        changed = apply_edit(self._edit, layer, chosen, counts, progress.state)
        if layer == self._layers[-1]:  # or a pass that starts late would reuse it
            progress.state.clear()
        if changed is chosen:
            return residual
        edited = residual.clone()
        edited[index] = changed.to(residual.dtype)
        return edited

    def _positions(
        self, layer: int, progress: _Progress, batch: int, length: int
    ) -> Int[Tensor, "#batch edited"]:
        if self._start is not None:
            # With a key-value cache, single tokens arrive that follow those seen so far.
            offset = progress.tokens_seen.get(layer, 0) if length == 1 else 0
            progress.tokens_seen[layer] = offset + length
            return torch.arange(length)[
                None, max(self._start - offset, 0) : max(self._stop - offset, 0)
            ]
        ends, mask = torch.tensor([[length - 1]]), self._mask
        if mask is None and getattr(progress.mask, "shape", None) == (batch, length):
            mask = progress.mask
        if mask is not None:
            if mask.shape != (batch, length):
                raise KappaLensError(
                    f"attention_mask has shape {list(mask.shape)} but the input has "
                    f"{[batch, length]}; to generate, use at= in its place."
                )
            ends = (mask.cpu().bool() * torch.arange(length)).amax(-1, keepdim=True)
        return (ends + torch.arange(1 - min(self._edit.span, length), 1)).clamp(min=0)


@contextmanager
def on_lens_model(model: Any, origin: Origin, hooks: Sequence[Any]) -> Iterator[None]:
    """For one `with` block, which leaves every other hook alone."""
    require_same_stream(origin, describe(model))
    points, handles = model.hook_dict, []
    require_hooks(points, [name for name, _ in hooks])
    try:
        with lock_of(model):
            for name, function in hooks:
                # Permanent, or some versions' `run_with_cache` would remove it halfway.
                points[name].add_hook(function, is_permanent=True)
                handles.append((points[name], points[name].fwd_hooks[-1]))
        yield
    finally:
        with lock_of(model):
            for point, handle in handles:
                handle.hook.remove()
                point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]
