"""Run a batch of prompts once, then read its activations or replay its last tokens.

Subclasses differ only in how they lay prompts out, and in how much of the pass a replay reuses.
"""

import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.base import Edit
from kappa_lens.engine.fast_paths import Repeats
from kappa_lens.engine.model import Model
from kappa_lens.engine.replay.accumulator import first_outcome
from kappa_lens.engine.replay.intervention import Intervention
from kappa_lens.engine.replay.outcome import Outcome
from kappa_lens.engine.user_hooks.views import HookCall, LastTokens, WholePrompts
from kappa_lens.maths.options import padded_ids
from kappa_lens.probing.activations import hook_name
from kappa_lens.utils.devices import downloaded, index_on_device, to_device
from kappa_lens.utils.errors import KappaLensError

Suffix = Int[Tensor, "prompt copy span"]
Layout = tuple[Int[Tensor, "batch position"], dict[str, Any]]  # tokens, and the other inputs


@dataclass(frozen=True)
class Reuse:
    """What a kept batch must hold on to, to serve some edits.

    Attributes:
        first_layer: No edit begins before this one.
        spans: How many last tokens the edits see of a layer's residuals, where it is not one.
    """

    first_layer: int
    spans: Mapping[int, int]

    @classmethod
    def by(cls, edits: Sequence[Edit]) -> "Reuse":
        acting = [edit for edit in edits if edit.layers]
        spans: dict[int, int] = {}
        for edit in acting:
            for layer in (*edit.reads, min(edit.layers)):
                spans[layer] = max(edit.span, spans.get(layer, 1))
        first_layer = min((min(edit.layers) for edit in acting), default=sys.maxsize)
        return cls(first_layer, spans)

    def covers(self, other: "Reuse") -> bool:
        wide_enough = all(span <= self.spans.get(n, 1) for n, span in other.spans.items())
        return wide_enough and self.first_layer <= other.first_layer


class Batch(ABC):
    """Prompts that go through the model together. Call `run` once, before anything else.

    Attributes:
        rows: Each prompt's number in the list that the batch was taken from.
        resumes: Whether a replay skips the blocks before its interventions.
        rounds_alike: Whether a replay is laid out, and so rounded, like the first pass.
        replayed_tokens: How many tokens a replay should hold, which a `Runner` fits to the device.
        earliest: The first position that will be replayed.
    """

    cache: dict[str, Tensor]
    outcome: Outcome
    resumes = True
    rounds_alike = False
    replayed_tokens = 512
    earliest = 0
    _trimmed_for: Reuse | None = None
    _hook_calls: Sequence[HookCall] = ()

    def __init__(
        self, model: Model, prompts: Sequence[Prompt], rows: Sequence[int], n_slots: int
    ) -> None:
        self.model = model
        self.rows = list(rows)
        self.prompts = [prompts[row] for row in rows]
        self.option_ids = padded_ids([prompt.option_ids for prompt in self.prompts], n_slots)
        self.n_options = (self.option_ids >= 0).sum(-1)
        self.lengths = torch.tensor([len(prompt.tokens) for prompt in self.prompts])

    @abstractmethod
    def _lay_out_prompts(self) -> Layout:
        """Return the model's inputs for the first pass."""

    @abstractmethod
    def _lay_out_suffixes(self, suffix: Suffix, overlap: int) -> Layout:
        """Return inputs whose suffixes take the place of each prompt's last `overlap` tokens."""

    @abstractmethod
    def _locate(self, positions: Int[Tensor, "prompt n"]) -> tuple[Tensor, Tensor]:
        """Return where each prompt's `positions` lie in a cached activation's first two axes."""

    def max_copies(self, span: int) -> int:
        """Return how many copies of each prompt's last `span` tokens one replay may hold."""
        return 1

    def run(
        self, names: Sequence[str], stop_at_layer: int | None = None
    ) -> Float[Tensor, "prompt vocabulary"]:
        """Make the first pass, cache the activations in `names`, and return the last logits.

        With `stop_at_layer`, the result means nothing, and the batch can only be read afterwards.
        """
        tokens, inputs = self._lay_out_prompts()
        _, columns = self._locate(self.lengths[:, None] - 1)
        view = self._view_for_hooks(tokens.shape, inputs.get("repeats"))
        logits, self.cache = self.model.run(
            tokens,
            unembed=columns.reshape(len(tokens), -1),
            prompts=self.prompts,
            names=names,
            route=view,
            stop_at_layer=stop_at_layer,
            **inputs,
        )
        if view and self.resumes:
            self._hook_calls = view.calls
        if stop_at_layer is None:
            logits = logits.flatten(0, 1)
            self.outcome = first_outcome(logits, self.option_ids)
        return logits

    def _view_for_hooks(self, shape: torch.Size, repeats: Repeats | None) -> WholePrompts | None:
        """Make what a user's hooks see in the first pass. A plain one they see as it is."""
        if not self.model.user_points or self.rounds_alike:
            return None
        (length,) = set(self.lengths.tolist())
        rows, columns = self._locate(torch.arange(length).expand(len(self.prompts), -1))
        places = rows * shape[1] + columns
        nodes = repeats.nodes if repeats else places
        return WholePrompts(shape, places, nodes, span=length - self.earliest)

    def read(self, name: str, positions: Int[Tensor, "prompt n"]) -> Float[Tensor, "prompt n ..."]:
        """Read a cached activation at each prompt's `positions`."""
        if self._trimmed_for:
            places = torch.arange(len(positions))[:, None]
            return index_on_device(self.cache[name], places, positions - self.lengths[:, None])
        return index_on_device(self.cache[name], *self._locate(positions)).float()

    def read_last(self, name: str, span: int = 1) -> Float[Tensor, "prompt span ..."]:
        """Read a cached activation at each prompt's last `span` tokens."""
        return self.read(name, self.lengths[:, None] + torch.arange(-span, 0))

    def read_row(self, name: str, place: int, positions: Sequence[int]) -> Float[Tensor, "n d"]:
        """Read a cached activation of the prompt at `place`, with any heads side by side."""
        rows, columns = self._locate(torch.tensor(positions).expand(len(self.prompts), -1))
        return index_on_device(self.cache[name], rows[place], columns[place]).flatten(1).float()

    def option_tokens(self, layer: int) -> Float[Tensor, "prompt option 2 d_model"]:
        """Read the residuals at each option's last token and the next. Empty slots get zeros."""
        if self._trimmed_for:
            return self.cache[f"options {layer}"]
        ends = padded_ids([prompt.option_ends for prompt in self.prompts], self.option_ids.shape[1])
        positions = ends.where(ends >= 0, ends[:, :1])[..., None] + torch.arange(2)
        positions = positions.flatten(1).minimum(self.lengths[:, None] - 1)
        read = self.read(hook_name("resid_post", layer), positions).unflatten(1, (-1, 2))
        return read * to_device(ends >= 0, read.device)[..., None, None]

    def trim(self, reuse: Reuse) -> int:
        """Drop what later edits will not need, and return the bytes that remain."""
        kept = {}
        for layer in range(self.model.n_layers):
            name = hook_name("resid_post", layer)
            kept[name] = self.read_last(name, reuse.spans.get(layer, 1))
            if self.prompts[0].option_ends:
                kept[f"options {layer}"] = self.option_tokens(layer)
        self.cache = kept
        self._trimmed_for = reuse
        widest = max(reuse.spans.values(), default=1)
        self._hook_calls = [call.abridged(widest) for call in self._hook_calls]
        for_hooks = sum(call.nbytes for call in self._hook_calls)
        return sum(tensor.nbytes for tensor in kept.values()) + for_hooks

    def serves(self, edits: Sequence[Edit]) -> bool:
        """Tell whether the batch still holds all that a replay of those edits needs."""
        return self._trimmed_for is None or self._trimmed_for.covers(Reuse.by(edits))

    def extend(
        self, tokens: Int[Tensor, "prompt copy"], layers: Sequence[int]
    ) -> Float[Tensor, "prompt copy layer d_model"]:
        """Compute the residuals at each of `tokens`, as if it were the prompt's next token."""
        names = [hook_name("resid_post", layer) for layer in layers]
        parts = []
        for suffix in tokens[..., None].split(self.max_copies(1), dim=1):
            extended, inputs = self._lay_out_suffixes(suffix, overlap=0)
            _, cache = self.model.run(
                extended, prompts=self.prompts, names=names, stop_at_layer=max(layers) + 1, **inputs
            )
            by_layer = downloaded([_at_suffix(cache[name], suffix) for name in names])
            parts.append(torch.cat(by_layer, dim=2))
        return torch.cat(parts, dim=1)

    def replay(
        self, copies: Sequence[Sequence[Intervention]], gradients: bool = False
    ) -> Float[Tensor, "copy prompt vocabulary"]:
        """Run each prompt's last tokens again, once for each list of interventions.

        The replay covers the widest span among them, and starts at the first one that changes
        something. At one hook point, a copy's interventions apply in the order of its list.
        """
        every = [intervention for own in copies for intervention in own]
        span = max(intervention.span for intervention in every)
        start = min(each.last_untouched_layer for each in every if not each.only_reads)
        suffix = torch.tensor([prompt.tokens[-span:] for prompt in self.prompts])
        suffix = suffix[:, None].expand(-1, len(copies), -1)
        tokens, inputs = self._lay_out_suffixes(suffix, overlap=span)

        hooks: dict[str, _ReplayHook] = defaultdict(lambda: _ReplayHook(suffix, tokens.shape))
        for copy, own in enumerate(copies):
            for intervention in own:
                name = intervention.hook_name
                if intervention.only_reads and intervention.layer < start:
                    intervention.function(self.read_last(name, intervention.span))
                else:
                    hooks[name].interventions.append((copy, intervention))

        if self.resumes and start >= 0:
            # That block is skipped, so its hook is applied here, to the first pass's output.
            name = hook_name("resid_post", start)
            residual = self.read_last(name, span).repeat(1, len(copies), 1)
            residual = residual.reshape(*tokens.shape, -1)
            inputs["resume"] = start, hooks.pop(name).apply(residual) if name in hooks else residual

        view = None
        if self.model.user_points and self.resumes:
            view = LastTokens(self._hook_calls, self.prompts, len(copies), span)
        width = suffix.numel() // len(tokens)
        suffix_ends = torch.arange(span - 1 - width, 0, span)
        logits, _ = self.model.run(
            tokens,
            unembed=suffix_ends.expand(len(tokens), -1),
            prompts=view.prompts if view else self.prompts,
            hooks=[(name, hook.apply) for name, hook in hooks.items()],
            route=view,
            gradients=gradients,
            **inputs,
        )
        # A hook that never applied would pass for an intervention without effect.
        if unused := [name for name, hook in hooks.items() if not hook.has_applied]:
            raise KappaLensError(
                f"On this model {min(unused)} does not hold one activation a token, so it cannot "
                "be changed; choose other components or layers."
            )
        return logits.reshape(len(self.prompts), len(copies), -1).transpose(0, 1)


class _ReplayHook:
    """Applies the interventions at one hook point, each to its own copy of the suffix."""

    def __init__(self, suffix: Suffix, input_shape: torch.Size) -> None:
        self.interventions: list[tuple[int, Intervention]] = []
        self.has_applied = False
        self._suffix = suffix
        self._input_shape = input_shape

    def apply(
        self, activation: Float[Tensor, "batch position ..."], hook: Any = None
    ) -> Float[Tensor, "batch position ..."]:
        if activation.shape[:2] != self._input_shape:
            return activation
        self.has_applied = True
        # Cloned, since a user's edit may write in place.
        tails = list(_at_suffix(activation, self._suffix).clone().unbind(1))
        for copy, intervention in self.interventions:
            tails[copy] = intervention.applied_to(tails[copy])
        changed = torch.stack(tails, dim=1).to(activation.dtype)
        changed = changed.reshape(len(activation), -1, *activation.shape[2:])
        return torch.cat([activation[:, : -changed.shape[1]], changed], dim=1)


def _at_suffix(
    activation: Float[Tensor, "batch position ..."], suffix: Suffix
) -> Float[Tensor, "prompt copy span d"]:
    """Cut the suffixes out of an activation. In every layout they end its rows."""
    width = suffix.numel() // len(activation)
    return activation[:, -width:].reshape(*suffix.shape, -1).float()
