"""What a method is, ours or a user's: it proposes edits to the model, or new logits."""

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
from kappa_lens.edits.hooks.places import Placing
from kappa_lens.edits.steering import Counts as Counts
from kappa_lens.edits.steering import Place as Place
from kappa_lens.edits.steering import Residual as Residual
from kappa_lens.edits.steering import State as State
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.probes import Probes
from kappa_lens.utils.adapters import Hook


class Edit(ABC):
    """An edit to the residual stream. A subclass needs only `layers` and `shift`.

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
        """What to add after `layer`. `state` carries values to later layers of the same pass."""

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
        """(name, function) pairs that edit the prompt's last real token, once.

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
        placing = Placing(None if mask is None else torch.as_tensor(mask), at, start)
        counts = None if n_options is None else torch.as_tensor(n_options).reshape(-1).cpu()
        return EditHooks(self, self.origin, placing, counts, log)


@dataclass(frozen=True)
class Training:
    """What a method may learn from. It never holds a test question.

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
    """New option logits from what was collected, with no change to the model.

    `score` is given activations whose answers are hidden.
    """

    score: Callable[[Activations], Float[Tensor, "prompt option"]]
    settings: Mapping[str, Any] = field(default_factory=dict)


Candidate = Edit | Rescoring


class Method(Protocol):
    """Returns the settings worth trying. The study tunes on validation and scores one on test."""

    def __call__(self, training: Training, /) -> Sequence[Candidate]: ...
