"""Define an edit, and the methods that propose edits or new logits to a study."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.edits.hooks.attaching import as_pairs, attached
from kappa_lens.edits.hooks.edit_hooks import EditHooks, Log
from kappa_lens.edits.hooks.placement import Placement
from kappa_lens.edits.option_lists.scorer import OptionScorer
from kappa_lens.edits.option_lists.transcript import FoundQuestion
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.probes import Probes
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.errors import KappaLensError

Residual = Float[Tensor, "prompt position d_model"]
Counts = Int[Tensor, " prompt"]
State = dict[str, Tensor]


class Edit(ABC):
    """An edit to the residual stream. A subclass needs only `layers` and `shift`.

    Every edit has a reader, a writer and a place. By default `shift` both reads and writes, and
    the place is the prompt's last `span` tokens. Portable KAPPA overrides the other methods: it
    reads each option (`option_scorer`), acts only on some questions (`screen`), and may write to
    the labels' logits (`label_logits`).

    Attributes:
        layers: Those after which `shift` is added.
        reads: Earlier layers that `shift` sees without changing them.
        span: How many of the prompt's last tokens are edited.
        settings: What reports show.
        origin: The model that it was fitted on. A study fills it in.
    """

    layers: Sequence[int]
    reads: Sequence[int] = ()
    span: int = 1
    settings: Mapping[str, Any] = MappingProxyType({})
    origin: Mapping[str, Any] = MappingProxyType({})
    _is_tokenwise = False  # whether the span's tokens may come in separate passes

    @abstractmethod
    def shift(
        self,
        layer: int,
        residual: Float[Tensor, "batch position d_model"],
        n_options: Int[Tensor, " batch"],
        state: dict[str, Tensor],
    ) -> Float[Tensor, "batch position d_model"]:
        """Return what to add after `layer`. `state` carries values to later layers of the pass."""

    @property
    def option_scorer(self) -> OptionScorer | None:
        """The reader of each option's last token, for an edit that finds the options itself."""
        return None

    def screen(self, found: FoundQuestion | str) -> FoundQuestion | str:
        """Return the question that was found in a prompt, or the reason to leave it alone."""
        return found

    def initial_state(
        self, questions: Sequence[FoundQuestion | str], scores: Float[Tensor, "prompt option"]
    ) -> State:
        """Return the `state` that `shift` starts from, given the `option_scorer`'s scores."""
        return {}

    @property
    def writes_logits(self) -> bool:
        """Whether the edit writes through `label_logits`, and leaves the residual stream alone."""
        return False

    def label_logits(
        self,
        logits: Float[Tensor, " vocabulary"],
        question: FoundQuestion,
        scores: Float[Tensor, " option"],
        *,
        cap: float,
        dtype: torch.dtype,
    ) -> tuple[Int[Tensor, "*label"], Float[Tensor, "*label"]]:
        """Return the tokens whose logits change, and their new logits.

        These must stay under the model's soft `cap`, and will be rounded to `dtype`.
        """
        return torch.zeros(0, dtype=torch.long), logits[:0]

    def visited_layers(self) -> list[int]:
        """Return the layers that `shift` reads or changes, each once and in order."""
        return sorted({*self.reads, *self.layers})

    def edited_residual(
        self, layer: int, residual: Residual, n_options: Counts, state: State, checked: bool = True
    ) -> Residual:
        """Return the residual after `layer`, with the shift added.

        Hooks and replays both call this, so that they cannot differ. If `checked`, a shift that is
        not finite is refused, which waits for a GPU.
        """
        if layer not in self.layers:
            if layer in self.reads:
                self.shift(layer, residual.clone(), n_options, state)
            return residual
        shift = self.shift(layer, residual, n_options, state)
        # A `shift` that is written like a hook would silently double the stream.
        if not isinstance(shift, Tensor) or shift is residual:
            raise KappaLensError(
                f"{type(self).__name__}.shift must return a tensor of what to add, and leave the "
                "residual as it is."
            )
        if checked and not shift.isfinite().all() and residual.isfinite().all():
            raise KappaLensError(f"{type(self).__name__}.shift gave NaN or infinite values.")
        return residual + shift.expand_as(residual)

    def hooks(
        self,
        model: Any = None,
        *,
        attention_mask: Int[Tensor, "batch position"] | None = None,
        at: int | None = None,
        start: int | None = None,
        n_options: int | Sequence[int] | Int[Tensor, " batch"] | None = None,
        log: list[dict[str, Any]] | None = None,
    ) -> list[Hook]:
        """Return (name, function) pairs that edit the prompt's last real token, once.

        Args:
            model: The TransformerLens model that they are for. Without it they serve every model
                that exists now.
            attention_mask: Marks the padding, where the model is given no mask and its padding is
                not the tokenizer's.
            at: Edit this position, counted from the start of the sequence however it is fed.
            start: Edit every position from this one on, which garbles most replies.
            n_options: One count or one a row. By default they are counted in the prompt.
            log: Portable KAPPA adds a record of what it read each time that it acts.
        """
        return as_pairs(self._edit_hooks(attention_mask, at, start, n_options, log), model)

    @contextmanager
    def applied(
        self,
        model: Any,
        *,
        attention_mask: Int[Tensor, "batch position"] | None = None,
        at: int | None = None,
        start: int | None = None,
        n_options: int | Sequence[int] | Int[Tensor, " batch"] | None = None,
        log: list[dict[str, Any]] | None = None,
    ) -> Iterator[Any]:
        """Attach `hooks()` for one `with` block. Only these are removed, whatever happens in it.

        `model` may also be a plain Hugging Face model. Compiled code runs uncompiled in the block.
        """
        with attached(self._edit_hooks(attention_mask, at, start, n_options, log), model):
            yield model

    def _edit_hooks(
        self, mask: Any, at: int | None, start: int | None, n_options: Any, log: Log | None
    ) -> EditHooks:
        if mask is not None:
            mask = torch.as_tensor(mask)
        if n_options is not None:
            n_options = torch.as_tensor(n_options).reshape(-1).cpu()
        return EditHooks(self, Placement(mask, at, start), n_options, log)


@dataclass(frozen=True)
class Place(Edit):
    """An edit that changes nothing, and so only names layers and a span for the engine to keep."""

    layers: Sequence[int]
    span: int = 1
    reads: Sequence[int] = ()
    _is_tokenwise = True

    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Residual:
        return torch.zeros_like(residual)


def require_within(edits: Sequence[Edit], depth: int) -> None:
    """Refuse edits that use a layer which a model of this depth lacks."""
    used = {layer for edit in edits for layer in edit.visited_layers()}
    if outside := used - set(range(depth)):
        raise KappaLensError(f"An edit uses layer {min(outside)}; use 0 to {depth - 1}.")


@dataclass(frozen=True)
class Training:
    """The data that a method may learn from. It never holds a test question.

    Attributes:
        train: The training rows.
        validation: The rows on which the study will choose among the method's candidates.
        probes: Both probes, fitted on those.
        seed: The study's.
    """

    train: Activations
    validation: Activations
    probes: Probes
    seed: int


@dataclass(frozen=True)
class Rescoring:
    """A candidate that computes new option logits from activations, and edits nothing.

    `score` is given activations whose answers are hidden.
    """

    score: Callable[[Activations], Float[Tensor, "prompt option"]]
    settings: Mapping[str, Any] = field(default_factory=dict)


Candidate = Edit | Rescoring


class Method(Protocol):
    """A function that proposes candidates. A study tunes on validation and tests the best."""

    def __call__(self, training: Training, /) -> Sequence[Candidate]: ...
