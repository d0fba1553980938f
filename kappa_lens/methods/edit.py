"""An edit to the residual stream, and its TransformerLens hooks."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import MappingProxyType
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.errors import KappaLensError, KappaLensWarning
from kappa_lens.models.model import Model, hook_name, running_model
from kappa_lens.models.plain import block_hooks, describe_plain, is_plain


class Edit(ABC):
    """Subclass it with `layers` and `shift`, and the rest comes with it.

    `reads` are earlier layers that `shift` sees without changing them. `span` is how many of the
    prompt's last tokens are edited, `settings` is what reports show, and `origin` describes the
    model that it was fitted on.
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
        memory: dict[str, Tensor],
    ) -> Float[Tensor, "batch position d_model"]:
        """What to add after `layer`. `memory` carries values to later layers of the same pass."""

    def hooks(
        self,
        *,
        attention_mask: Int[Tensor, "batch position"] | None = None,
        start: int | None = None,
        n_options: int | Sequence[int] | Int[Tensor, " batch"] | None = None,
    ) -> list[tuple[str, Callable[..., Tensor]]]:
        """(name, function) pairs that edit the end of the input.

        `attention_mask` finds each row's own last token in a padded batch. `start` instead edits
        every position from there on, which generation needs. `n_options` is one count or one a
        row, by default the commonest in training.
        """
        if start is not None and (attention_mask is not None or start < 0):
            raise KappaLensError(
                "start counts from 0 and replaces attention_mask; to generate, pad on the left and "
                "pass only start=tokens.shape[1] - 1."
            )
        if attention_mask is not None:
            attention_mask = torch.as_tensor(attention_mask)
            if attention_mask.ndim != 2 or not attention_mask.any(-1).all():
                raise KappaLensError("attention_mask must be [batch, position], with no empty row.")
        counts, memory = self._counts(n_options), dict[str, Tensor]()
        return [
            (
                hook_name("resid_post", layer),
                _Hook(self, layer, counts, memory, attention_mask, start),
            )
            for layer in (*self.reads, *self.layers)
        ]

    @contextmanager
    def applied(
        self,
        model: Any,
        *,
        attention_mask: Int[Tensor, "batch position"] | None = None,
        start: int | None = None,
        n_options: int | Sequence[int] | Int[Tensor, " batch"] | None = None,
    ) -> Iterator[Any]:
        """Attach `hooks()` for one `with` block. Only these are removed, whatever happens in it.

        `model` may also be a plain Hugging Face model, whose calls bring their own masks.
        """
        hooks = self.hooks(attention_mask=attention_mask, start=start, n_options=n_options)
        require_compatible(self.origin, model)
        with (_on_plain_model if is_plain(model) else _on_lens_model)(model, hooks):
            yield model

    def _counts(self, n_options: int | Sequence[int] | Tensor | None) -> Int[Tensor, " batch"]:
        default = self.origin.get("n_options", 2)
        return torch.as_tensor(default if n_options is None else n_options).reshape(-1).cpu()


@contextmanager
def _on_lens_model(model: Any, hooks: Sequence[tuple[str, Any]]) -> Iterator[None]:
    points, handles = model.hook_dict, []
    try:
        for name, function in hooks:
            points[name].add_hook(function)
            handles.append((points[name], points[name].fwd_hooks[-1]))
        yield
    finally:
        for point, handle in handles:
            handle.hook.remove()
            point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


def _on_plain_model(model: Any, hooks: Sequence[tuple[str, Any]]) -> AbstractContextManager[None]:
    def see_mask(mask: Tensor | None) -> None:
        for _, hook in hooks:
            hook.call_mask = mask

    return block_hooks(model, {hook.layer: hook for _, hook in hooks}, see_mask)


def require_compatible(origin: Mapping[str, Any], model: Any) -> None:
    """Probes and edits hold only in the residual stream that they were fitted on."""
    model = model.raw if isinstance(model, Model) else model
    here = describe_plain(model) if is_plain(model) else Model(model).describe()
    if "model" not in origin:
        return
    for key, what in (("d_model", "width"), ("n_layers", "depth")):
        if origin[key] != here[key]:
            raise KappaLensError(
                f"This was fitted on {origin['model']}, of {what} {origin[key]}, but the model has "
                f"{what} {here[key]}; fit it again on this model."
            )
    if origin["centered_weights"] != here["centered_weights"]:
        raise KappaLensError(
            "This was fitted under other weight processing, which changes the residual stream; "
            f"load the model with center_writing_weights={origin['centered_weights']}, or refit."
        )
    names = [str(d["model"]).rstrip("/").rpartition("/")[2].casefold() for d in (origin, here)]
    if names[0] != names[1]:
        message = f"This was fitted on {origin['model']}, but is applied to {here['model']}."
        warnings.warn(message, KappaLensWarning, stacklevel=2)


class _Hook:
    """Picks the positions at one layer, and adds the edit's shift there."""

    def __init__(
        self,
        edit: Edit,
        layer: int,
        counts: Int[Tensor, " batch"],
        memory: dict[str, Tensor],
        mask: Int[Tensor, "batch position"] | None,
        start: int | None,
    ) -> None:
        self.edit, self.layer, self.counts, self.memory = edit, layer, counts, memory
        self.mask, self.start = mask, start
        self.call_mask: Tensor | None = None
        self.seen = 0
        self.checked: Any = None

    def __repr__(self) -> str:
        return f"<{type(self.edit).__name__} hook at layer {self.layer}>"

    def __call__(
        self, residual: Float[Tensor, "batch position d_model"], hook: Any = None
    ) -> Float[Tensor, "batch position d_model"]:
        point = getattr(hook, "ctx", None)  # lasts, unlike the wrappers that the Bridge passes
        if self.layer == min((*self.edit.reads, *self.edit.layers)) and self.checked is not point:
            if model := running_model():
                require_compatible(self.edit.origin, model)
            self.checked = point
        batch = len(residual)
        if len(self.counts) not in (1, batch):
            raise KappaLensError(f"n_options has {len(self.counts)} counts for {batch} rows.")
        index = torch.arange(batch)[:, None], self._positions(*residual.shape[:2])
        chosen = residual[index].float()
        shift = self.edit.shift(self.layer, chosen, self.counts.expand(batch), self.memory)
        if self.layer in self.edit.reads:
            return residual
        edited = residual.clone()
        edited[index] = (chosen + shift).to(residual.dtype)
        return edited

    def _positions(self, batch: int, length: int) -> Int[Tensor, "#batch edited"]:
        if self.start is not None:
            # With a key-value cache, single tokens arrive that follow those seen so far.
            offset = self.seen if length == 1 else 0
            self.seen = offset + length
            return torch.arange(length)[None, max(self.start - offset, 0) :]
        ends = torch.tensor([[length - 1]])
        mask = self.mask
        if mask is None and getattr(self.call_mask, "shape", None) == (batch, length):
            mask = self.call_mask
        if mask is not None:
            if mask.shape != (batch, length):
                raise KappaLensError(
                    f"attention_mask has shape {list(mask.shape)} but the input has "
                    f"{[batch, length]}; to generate, use start= in its place."
                )
            ends = (mask.cpu().bool() * torch.arange(length)).amax(-1, keepdim=True)
        return (ends + torch.arange(1 - min(self.edit.span, length), 1)).clamp(min=0)
