"""What a method is, ours or a user's: it proposes edits to the model, or new logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens._activations import Activations
from kappa_lens._engine.hooks import EditHooks, on_lens_model
from kappa_lens._engine.model import Hook
from kappa_lens._engine.plain import is_plain
from kappa_lens._probes import Probes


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
        *,
        attention_mask: Int[Tensor, "batch position"] | None = None,
        at: int | None = None,
        start: int | None = None,
        n_options: int | Sequence[int] | Int[Tensor, " batch"] | None = None,
    ) -> list[Hook]:
        """(name, function) pairs that edit the end of the input.

        `attention_mask` finds each row's own last token in a padded batch. To generate, pass
        instead `at=tokens.shape[1] - 1`, which edits the answer's token and leaves the rest of the
        reply alone. `start` edits every position from there on, which garbles most replies.
        `n_options` is one count or one a row, by default the commonest in training.
        """
        counts = self._counts(n_options)
        return EditHooks(self, self.origin, counts, attention_mask, start, at).pairs()

    @contextmanager
    def applied(
        self,
        model: Any,
        *,
        attention_mask: Int[Tensor, "batch position"] | None = None,
        at: int | None = None,
        start: int | None = None,
        n_options: int | Sequence[int] | Int[Tensor, " batch"] | None = None,
    ) -> Iterator[Any]:
        """Attach `hooks()` for one `with` block. Only these are removed, whatever happens in it.

        `model` may also be a plain Hugging Face model, whose calls bring their own masks.
        """
        if is_plain(model):
            plain = EditHooks(self, self.origin, self._counts(n_options), attention_mask, start, at)
            attached = plain.on_plain_model(model)
        else:
            # A subclass's `hooks` may know nothing of `at`.
            hooks = self.hooks if at is None else partial(self.hooks, at=at)
            pairs = hooks(attention_mask=attention_mask, start=start, n_options=n_options)
            attached = on_lens_model(model, self.origin, pairs)
        with attached:
            yield model

    def _counts(self, n_options: int | Sequence[int] | Tensor | None) -> Int[Tensor, " batch"]:
        default = self.origin.get("n_options", 2)
        return torch.as_tensor(default if n_options is None else n_options).reshape(-1).cpu()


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
