"""What an edit is to the engine, the one way that it is applied, and what comes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.edits.option_lists.locator import Locator
from kappa_lens.edits.option_lists.transcript import Located, Transcript
from kappa_lens.utils.errors import KappaLensError

Residual = Float[Tensor, "prompt position d_model"]
Counts = Int[Tensor, " prompt"]
State = dict[str, Tensor]


class Steering(Protocol):
    """The part of `kl.Edit` that the engine uses."""

    @property
    def reads(self) -> Sequence[int]: ...
    @property
    def layers(self) -> Sequence[int]: ...
    @property
    def span(self) -> int: ...
    @property
    def _is_tokenwise(self) -> bool: ...
    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Tensor: ...


@runtime_checkable
class ReadsOptions(Steering, Protocol):
    """An edit that finds a question's options in the tokens, and scores them at `read_layer`.

    It writes to the residual stream if `in_stream`, and otherwise to the labels' logits.
    """

    @property
    def read_layer(self) -> int: ...
    @property
    def in_stream(self) -> bool: ...
    @property
    def _locator(self) -> Locator: ...
    @property
    def _vectors(self) -> Float[Tensor, "d_model 2"]:
        """An option's score is the first at its last token, plus the second at the next."""

    def _question_at(self, transcript: Transcript, position: int) -> Located | str:
        """The question that it answers after that token, or why it stands back."""

    def _first_state(
        self, questions: Sequence[Located | str], scores: Float[Tensor, "prompt option"]
    ) -> State:
        """For `shift`."""

    def _choose(
        self, logits: Tensor, question: Located, scores: Tensor, cap: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """The labels' tokens, and their new logits."""


@dataclass(frozen=True)
class Place:
    """Where an edit acts: after `layers`, at a prompt's last `span` tokens. It changes nothing."""

    layers: Sequence[int]
    span: int = 1
    reads: Sequence[int] = ()
    _is_tokenwise = True

    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Residual:
        return residual.new_zeros(residual.shape)


def visited(edit: Steering) -> list[int]:
    """The layers that an edit reads or changes, each once and in order."""
    return sorted({*edit.reads, *edit.layers})


def require_within(edits: Sequence[Steering], depth: int) -> None:
    if outside := {layer for edit in edits for layer in visited(edit)} - set(range(depth)):
        raise KappaLensError(f"An edit uses layer {min(outside)}; use 0 to {depth - 1}.")


def apply_edit(
    edit: Steering,
    layer: int,
    residual: Residual,
    n_options: Counts,
    state: State,
    checked: bool = True,
) -> Residual:
    """The residual after `layer`. Hooks and replays both come here, so that they cannot differ.

    If `checked`, a shift that is not finite is refused, which waits for a GPU.
    """
    if layer not in edit.layers:
        if layer in edit.reads:
            edit.shift(layer, residual.clone(), n_options, state)
        return residual
    shift = edit.shift(layer, residual, n_options, state)
    # A `shift` that is written like a hook would double the stream without a word.
    if not isinstance(shift, Tensor) or shift is residual:
        raise KappaLensError(
            f"{type(edit).__name__}.shift must return a tensor of what to add, and leave the "
            "residual as it is."
        )
    if checked and not shift.isfinite().all() and residual.isfinite().all():
        raise KappaLensError(f"{type(edit).__name__}.shift gave NaN or infinite values.")
    return residual + shift.expand_as(residual)
