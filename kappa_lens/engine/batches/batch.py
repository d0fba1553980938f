"""A batch that has been through the model, and what can then be asked of it.

Subclasses differ only in how they lay prompts out and how much of the pass they reuse.
"""

import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.steering import Place, ReadsOptions, State, Steering, apply_edit, visited
from kappa_lens.engine.model import Model
from kappa_lens.engine.replay.accumulator import ReplayAccumulator, first_outcome
from kappa_lens.engine.replay.outcome import FollowUp, Outcome
from kappa_lens.engine.replay.reading import Reading
from kappa_lens.maths.options import padded_ids
from kappa_lens.probing.activations import hook_name
from kappa_lens.utils.devices import downloaded, index_on_device, to_device
from kappa_lens.utils.errors import KappaLensError

Suffix = Int[Tensor, "prompt copy span"]
Tail = Float[Tensor, "prompt copy span d"]  # heads lie side by side
Change = tuple[str, Callable[[Tail], Tail]]  # a hook point, and its new values from the old
CopyLogits = Float[Tensor, "copy prompt vocabulary"]
Layout = tuple[Int[Tensor, "batch position"], dict[str, Any]]  # tokens, and the other inputs


@dataclass(frozen=True)
class Reuse:
    """The edits that a batch must serve: none begins before `first_layer`, and they see one token
    of a layer's residuals, or as many as `spans` says.
    """

    first_layer: int
    spans: Mapping[int, int]

    @classmethod
    def by(cls, edits: Sequence[Steering]) -> "Reuse":
        acting = sorted((edit for edit in edits if edit.layers), key=lambda edit: edit.span)
        spans = {n: edit.span for edit in acting for n in (*edit.reads, min(edit.layers))}
        return cls(min((min(edit.layers) for edit in acting), default=sys.maxsize), spans)

    def covers(self, other: "Reuse") -> bool:
        wide_enough = all(span <= self.spans.get(n, 1) for n, span in other.spans.items())
        return wide_enough and self.first_layer <= other.first_layer


@dataclass(frozen=True)
class Rerun:
    """Copies of each prompt's last `span` tokens, to be run again with `changes` in their order.

    It may start from the output of layer `after`, so no change may lie earlier; −1 is none.
    `finish` then changes the logits.
    """

    copies: int
    span: int
    after: int
    changes: Sequence[Change] = ()
    finish: Callable[[CopyLogits], CopyLogits] | None = None


class Batch(ABC):
    """Construct it with the prompts, then call `run` once."""

    cache: dict[str, Tensor]
    outcome: Outcome
    resumes = True  # whether a replay skips the blocks before its edits
    rounds_alike = False  # whether a replay is laid out, and so rounded, like the first pass
    replayed_tokens = 512  # a call's worth, which a `Runner` fits to the device
    _trimmed_for: Reuse | None = None

    def __init__(self, model: Model, prompts: Sequence[Prompt], n_slots: int) -> None:
        self.model, self.prompts = model, prompts
        self.option_ids = padded_ids([prompt.option_ids for prompt in prompts], n_slots)
        self.n_options = (self.option_ids >= 0).sum(-1)
        self.lengths = torch.tensor([len(prompt.tokens) for prompt in prompts])

    @abstractmethod
    def _lay_out_prompts(self) -> Layout: ...

    @abstractmethod
    def _lay_out_suffixes(self, suffix: Suffix, overlap: int) -> Layout:
        """Tokens that end in the suffixes, each in place of its prompt's last `overlap` tokens."""

    @abstractmethod
    def _locate(self, positions: Int[Tensor, "prompt n"]) -> tuple[Tensor, Tensor]:
        """Where those positions of each prompt lie in a cached activation's first two axes."""

    def copies(self, span: int) -> int:
        """How many suffixes a prompt may have in one call."""
        return 1

    def run(
        self, names: Sequence[str], stop_at_layer: int | None = None
    ) -> Float[Tensor, "prompt vocabulary"]:
        """With `stop_at_layer`, the result means nothing, and only `read` is usable afterwards."""
        tokens, inputs = self._lay_out_prompts()
        last = self._locate(self.lengths[:, None] - 1)[1].reshape(len(tokens), -1)
        logits, self.cache = self.model.run(
            tokens, last, prompts=self.prompts, names=names, stop_at_layer=stop_at_layer, **inputs
        )
        if stop_at_layer is None:
            logits = logits.flatten(0, 1)
            self.outcome = first_outcome(logits, self.option_ids)
        return logits

    def read(self, name: str, positions: Int[Tensor, "prompt n"]) -> Float[Tensor, "prompt n ..."]:
        if self._trimmed_for:
            from_end = positions - self.lengths[:, None]
            return index_on_device(
                self.cache[name], torch.arange(len(positions))[:, None], from_end
            )
        return index_on_device(self.cache[name], *self._locate(positions)).float()

    def read_row(self, name: str, row: int, positions: Sequence[int]) -> Float[Tensor, "n d"]:
        """Of one prompt, with any heads side by side."""
        rows, columns = self._locate(torch.tensor(positions).expand(len(self.prompts), -1))
        return index_on_device(self.cache[name], rows[row], columns[row]).flatten(1).float()

    def _last_residuals(self, layer: int, span: int) -> Float[Tensor, "prompt span d_model"]:
        positions = self.lengths[:, None] + torch.arange(-span, 0)
        return self.read(hook_name("resid_post", layer), positions)

    def option_tokens(self, layer: int) -> Float[Tensor, "prompt option 2 d_model"]:
        """The residuals at each option's last token and at the next; zero past the last option."""
        if self._trimmed_for:
            return self.cache[f"options {layer}"]
        ends = padded_ids([prompt.option_ends for prompt in self.prompts], self.option_ids.shape[1])
        positions = ends.where(ends >= 0, ends[:, :1])[..., None] + torch.arange(2)
        positions = positions.flatten(1).minimum(self.lengths[:, None] - 1)
        read = self.read(hook_name("resid_post", layer), positions).unflatten(1, (-1, 2))
        return read * to_device(ends >= 0, read.device)[..., None, None]

    def reading(self, edit: Steering) -> Reading | None:
        """What the edit's own hooks would find and read in these prompts, if it reads options."""
        if not isinstance(edit, ReadsOptions):
            return None
        return Reading.of(edit, self.model, self.prompts, self.option_tokens(edit.read_layer))

    def trim(self, reuse: Reuse) -> int:
        """Drop what those edits will not need, and return the bytes that remain."""
        kept = {}
        for layer in range(self.model.n_layers):
            span = reuse.spans.get(layer, 1)
            kept[hook_name("resid_post", layer)] = self._last_residuals(layer, span)
            if self.prompts[0].option_ends:
                kept[f"options {layer}"] = self.option_tokens(layer)
        self.cache, self._trimmed_for = kept, reuse
        return sum(tensor.nbytes for tensor in self.cache.values())

    def serves(self, edits: Sequence[Steering]) -> bool:
        return self._trimmed_for is None or self._trimmed_for.covers(Reuse.by(edits))

    def extend(
        self, tokens: Int[Tensor, "prompt copy"], layers: Sequence[int]
    ) -> Float[Tensor, "prompt copy layer d_model"]:
        """The residuals at each of `tokens`, were it the prompt's next token."""
        names = [hook_name("resid_post", layer) for layer in layers]
        parts = []
        for suffix in tokens[..., None].split(self.copies(1), dim=1):
            extended, inputs = self._lay_out_suffixes(suffix, overlap=0)
            inputs |= {"prompts": self.prompts, "names": names, "stop_at_layer": max(layers) + 1}
            _, seen = self.model.run(extended, torch.full((len(extended), 1), -1), **inputs)
            parts.append(torch.cat(downloaded([_tail(seen[n], suffix) for n in names]), dim=2))
        return torch.cat(parts, dim=1)

    def steer(
        self, edits: Sequence[Steering], follow_up: FollowUp | None = None, paired: bool = False
    ) -> dict[str, Tensor]:
        """The edits' outcomes, stacked. `Engine.steer` describes the arguments."""
        outcomes, paired = list[Outcome](), paired and not self.rounds_alike
        while edits:
            accumulator = ReplayAccumulator(self.outcome, self.option_ids, len(edits), paired)
            for indices in accumulator.calls(self._calls(edits)):
                together = [edits[index] for index in indices]
                rerun, norms = self.editing(together, checked=accumulator.is_retrying)
                logits = self.rerun(rerun)
                idle = self.rerun(replace(rerun, changes=(), finish=None)) if paired else None
                accumulator.add(indices, logits, idle, norms)
            outcomes += accumulator.outcomes
            edits = follow_up(accumulator.outcomes, self.prompts) if follow_up else []
            follow_up = None
        return Outcome.stack(outcomes)

    def gradients(
        self, tokens: Sequence[Sequence[int]], layers: Sequence[int]
    ) -> Float[Tensor, "prompt layer target d_model"]:
        """Of the mean logit of each set of `tokens`, by the last token's residual after `layers`.

        Each set gets its own copy of that token, so that one backward pass serves many.
        """
        shape = len(self.prompts), len(layers), self.model.description["d_model"]
        found: list[Tensor] = []
        for start in range(0, len(tokens), step := self.copies(1)):
            targets = tokens[start : start + step]
            with torch.enable_grad():
                taps = [
                    _Tap(layers, offsets=torch.zeros(shape, requires_grad=True)) for _ in targets
                ]
                logits = self.rerun(self.editing(taps)[0], gradients=True)
                means = [logits[copy][:, ids].float().mean(-1) for copy, ids in enumerate(targets)]
                found += torch.autograd.grad(torch.stack(means).sum(), [t.offsets for t in taps])
        return torch.stack(found, dim=2)

    def loss_gradients(
        self, layer: int, shifts: Float[Tensor, "prompt d_model"]
    ) -> Float[Tensor, "prompt d_model"]:
        """Of the right label's cross-entropy, by what is added to the last token after `layer`."""
        labels = self.option_ids[range(len(self.prompts)), [p.answer for p in self.prompts]]
        with torch.enable_grad():
            tap = _Tap([layer], offsets=shifts[:, None].detach().requires_grad_())
            (logits,) = self.rerun(self.editing([tap])[0], gradients=True)
            loss = cross_entropy(logits.float(), labels.to(logits.device), reduction="sum")
            return torch.autograd.grad(loss, tap.offsets)[0][:, 0]

    def _calls(self, edits: Sequence[Steering]) -> Iterator[list[int]]:
        """Edits that start at the same layer and token share a call."""
        alike = defaultdict(list)
        for index, edit in enumerate(edits):
            if edit.layers:
                alike[min(edit.layers), edit.span].append(index)
        for (_, span), indices in alike.items():
            for start in range(0, len(indices), step := self.copies(span)):
                yield indices[start : start + step]

    def editing(
        self, edits: Sequence[Steering], after: int = sys.maxsize, checked: bool = True
    ) -> tuple[Rerun, list[list[Tensor]]]:
        """A *replay*: one copy an edit. As it runs, each edit's list gains its norm by layer.

        It starts from the edits' first layer, or from `after` if that is earlier.
        """
        span, first = edits[0].span, min(*edits[0].layers, after)
        readings = [self.reading(edit) for edit in edits]
        states = [reading.first_state() if reading else {} for reading in readings]
        norms: list[list[Tensor]] = [[] for _ in edits]

        def edit_layer(tail: Tail, layer: int) -> Tail:
            tails = list(tail.clone().unbind(1))
            for copy, (edit, before) in enumerate(zip(edits, tails, strict=True)):
                after = apply_edit(edit, layer, before, self.n_options, states[copy], checked)
                tails[copy] = after
                if layer in edit.layers:
                    change = (after - before)[:, -1].norm(dim=-1)
                    norms[copy].append(change / before[:, -1].norm(dim=-1))
            return torch.stack(tails, 1)

        layers = sorted({layer for edit in edits for layer in visited(edit)})
        while (layer := layers[0]) < first:
            seen = self._last_residuals(layers.pop(0), span)
            for edit, state in zip(edits, states, strict=True):
                apply_edit(edit, layer, seen, self.n_options, state)
        changes = [(hook_name("resid_post", n), partial(edit_layer, layer=n)) for n in layers]

        def finish(logits: CopyLogits) -> CopyLogits:
            pairs = zip(readings, logits, strict=True)
            return torch.stack([each.chosen(own) if each else own for each, own in pairs])

        return Rerun(len(edits), span, first, changes, finish if any(readings) else None), norms

    def rerun(
        self, rerun: Rerun, gradients: bool = False
    ) -> Float[Tensor, "copy prompt vocabulary"]:
        copies, span, after, changes = rerun.copies, rerun.span, rerun.after, rerun.changes
        suffix = torch.tensor([prompt.tokens[-span:] for prompt in self.prompts])
        suffix = suffix[:, None].expand(-1, copies, -1)
        tokens, inputs = self._lay_out_suffixes(suffix, overlap=span)
        width, idle = suffix.numel() // len(tokens), {name for name, _ in changes}

        def on_tail(activation: Tensor, hook: Any, name: str, change: Callable) -> Tensor:
            if activation.shape[:2] != tokens.shape:
                return activation
            idle.discard(name)
            changed = change(_tail(activation, suffix)).to(activation.dtype)
            changed = changed.reshape(len(tokens), width, *activation.shape[2:])
            return torch.cat([activation[:, :-width], changed], dim=1)

        hooks = [(name, partial(on_tail, name=name, change=change)) for name, change in changes]
        if self.resumes and after >= 0:
            skipped, start = (
                hook_name("resid_post", after),
                self._residual_at(after, tokens, suffix),
            )
            for name, hook in hooks:
                start = hook(start, None) if name == skipped else start
            hooks = [(name, hook) for name, hook in hooks if name != skipped]
            inputs["resume"] = after, start
        last = torch.arange(span - 1 - width, 0, span).expand(len(tokens), -1)
        inputs |= {"prompts": self.prompts, "hooks": hooks, "gradients": gradients}
        logits, _ = self.model.run(tokens, last, **inputs)
        if idle:  # or it would pass for a change without effect
            raise KappaLensError(
                f"On this model {min(idle)} does not hold one activation a token, so it cannot be "
                "changed; choose other components or layers."
            )
        logits = logits.reshape(len(self.prompts), copies, -1).transpose(0, 1)
        return rerun.finish(logits) if rerun.finish else logits

    def _residual_at(self, layer: int, tokens: Tensor, suffix: Suffix) -> Tensor:
        """The first pass's residuals after `layer`, laid out like `tokens`."""
        _, copies, span = suffix.shape
        return self._last_residuals(layer, span).repeat(1, copies, 1).reshape(*tokens.shape, -1)


@dataclass(frozen=True, kw_only=True)
class _Tap(Place):
    """Adds `offsets`, whose gradient is the residual's."""

    offsets: Float[Tensor, "prompt layer d_model"]

    def shift(self, layer: int, residual: Tensor, n_options: Tensor, state: State) -> Tensor:
        return self.offsets[:, self.layers.index(layer), None].to(residual)


def _tail(residual: Float[Tensor, "batch position d_model"], suffix: Suffix) -> Tail:
    return residual[:, -suffix.numel() // len(residual) :].reshape(*suffix.shape, -1).float()
