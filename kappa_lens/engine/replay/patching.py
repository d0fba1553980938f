"""What changing an activation does to the model's logits and a probe's, many changes a call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.steering import State, Steering, apply_edit, visited
from kappa_lens.engine.batches.batch import Batch, Change, Rerun, Tail
from kappa_lens.engine.batches.readouts import require_finite
from kappa_lens.engine.batches.unpacked import PlainBatch
from kappa_lens.engine.replay.reading import Reading
from kappa_lens.maths.mlp import MlpProbe
from kappa_lens.maths.options import weighted
from kappa_lens.maths.softmax import LinearProbe
from kappa_lens.probing.activations import hook_name
from kappa_lens.utils.devices import is_out_of_memory
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import one_line

Tokens = Float[Tensor, "prompt span d"]
MODEL, PROBE = 0, 1  # the readers, along the last axis of scores and effects


@dataclass(frozen=True)
class Patch:
    """`shift` is given one activation at each prompt's last `span` tokens, and says what to add."""

    point: str
    layer: int
    span: int
    shift: Callable[[Tokens], Tokens]

    @property
    def name(self) -> str:
        return hook_name(self.point, self.layer)


@dataclass(frozen=True)
class Patcher:
    """A batch that has run, under `edit` if there is one.

    A reader's *score* is the sum of its option logits times `weights`. The probe reads the last
    token after `probe_layer`.
    """

    batch: Batch
    weights: Float[Tensor, "prompt option"]
    probe: LinearProbe | MlpProbe
    probe_layer: int
    edit: Steering | None = None

    @cached_property
    def unpatched(self) -> Float[Tensor, "prompt reader"]:
        return self._scores([], 1, 1, self.probe_layer)[:, 0]

    def effects(self, patches: Sequence[Patch]) -> Float[Tensor, "prompt patch reader"]:
        """The change in both scores under each patch alone. Give them by span and then by layer."""
        batch, found = self.batch, []
        for together in self._calls(patches):
            if not (span := together[0].span):
                found.append(torch.zeros(len(batch.prompts), len(together), 2))
                continue
            changes = [(name, partial(_patch, together, name)) for name in _names(together)]
            layout = len(together), span, _last_untouched(together)
            before = self.unpatched[:, None]
            if batch.model.is_low_precision and not batch.rounds_alike:  # both sides take one path
                before = self._scores([], *layout)
            found.append(self._scores(changes, *layout) - before)
        effects = torch.cat(found, dim=1)
        effects[:, [patch.layer > self.probe_layer for patch in patches], PROBE] = 0  # not rounding
        return effects

    def estimates(self, patches: Sequence[Patch]) -> Float[Tensor, "prompt patch reader"]:
        """`effects` to first order, from one rerun: each shift times its activation's gradient."""
        span, seen, taps = patches[0].span, {}, {}

        def tap(name: str, tail: Tail) -> Tail:
            seen[name], taps[name] = tail.detach(), torch.zeros_like(tail, requires_grad=True)
            return tail + taps[name]

        with torch.enable_grad():
            changes = [(name, partial(tap, name)) for name in _names(patches)]
            after = min(_last_untouched(patches), self.probe_layer)
            totals = self._scores(changes, 1, span, after, gradients=True).sum((0, 1)).unbind()
        gradient = partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
        try:
            by_reader = [
                dict(zip(taps, gradient(t, [*taps.values()]), strict=True)) for t in totals
            ]
        except RuntimeError as error:  # from a hook that works in place, say
            if is_out_of_memory(error):
                raise
            raise KappaLensError(
                f"The model gave no gradients ({one_line(error)}); leave out approximate=True."
            ) from error
        found = []
        for patch in patches:
            shift = patch.shift(seen[patch.name][:, 0, -span:])
            slopes = torch.stack([slopes[patch.name][:, 0, -span:] for slopes in by_reader], -1)
            found.append((shift[..., None] * slopes).sum((1, 2)).cpu())
        return require_finite(torch.stack(found, dim=1), self.batch.model)

    def scores_of(self, donors: "Donors") -> Float[Tensor, "prompt reader"]:
        """The scores that each prompt's donor has, by the prompt's own weights."""
        logits = torch.stack([batch.outcome.option_logits[row] for batch, row in donors.places])
        return self._weighed(logits[:, None], donors.last_residuals(self.probe_layer)[:, None])[
            :, 0
        ]

    def _calls(self, patches: Sequence[Patch]) -> Iterator[list[Patch]]:
        for span, group in groupby(patches, lambda patch: patch.span):
            alike = list(group)
            step = self.batch.copies(max(span, self.edit.span if self.edit else 1))
            yield from (alike[start : start + step] for start in range(0, len(alike), step))

    def _scores(
        self, changes: Sequence[Change], copies: int, span: int, after: int, gradients: bool = False
    ) -> Float[Tensor, "prompt copy reader"]:
        batch, probed = self.batch, hook_name("resid_post", self.probe_layer)
        changes, read = list(changes), [batch.read(probed, batch.lengths[:, None] - 1)]

        def record(tail: Tail) -> Tail:
            read.append(tail[:, :, -1])
            return tail

        readings: list[Reading] = []
        if self.edit and self.edit.layers:
            by_layer = list(self._editing(self.edit, readings))
            changes += [(hook_name("resid_post", layer), change) for layer, change in by_layer]
            span, after = max(span, self.edit.span), min(after, by_layer[0][0])
        if after <= self.probe_layer:
            changes.append((probed, record))
        logits = batch.rerun(Rerun(copies, span, after, changes), gradients).transpose(0, 1)
        if readings:
            logits = readings[-1].chosen(logits.flatten(0, 1)).unflatten(0, (-1, copies))
        ids = batch.option_ids.clamp(min=0).to(logits.device)
        options = logits.take_along_dim(ids[:, None], dim=-1).float().cpu()
        return self._weighed(options, read[-1].expand(-1, copies, -1))

    def _weighed(
        self,
        option_logits: Float[Tensor, "prompt copy option"],
        residuals: Float[Tensor, "prompt copy d_model"],
    ) -> Float[Tensor, "prompt copy reader"]:
        readers = option_logits, self.probe.logits(residuals.cpu())
        scores = torch.stack([weighted(logits, self.weights[:, None]) for logits in readers], -1)
        return require_finite(scores, self.batch.model)

    def _editing(
        self, edit: Steering, readings: list[Reading]
    ) -> Iterator[tuple[int, Callable[[Tail], Tail]]]:
        """The edit's steps for one call. It sees each copy as a prompt of its own.

        What it reads of the options joins `readings`.
        """
        state: State = {}

        def read_options(reading: Reading, tail: Tail) -> Tail:
            readings.append(reading.with_copies(self._option_residuals(reading, tail)))
            state.update(readings[-1].first_state())
            return tail

        def step(layer: int, tail: Tail) -> Tail:
            counts = self.batch.n_options.repeat_interleave(tail.shape[1])
            rows = rearrange(tail, "prompt copy span d -> (prompt copy) span d")
            edited = apply_edit(edit, layer, rows[:, -edit.span :].clone(), counts, state)
            return torch.cat([rows[:, : -edit.span], edited], dim=1).view(tail.shape)

        if self._reading:
            yield self._reading.edit.read_layer, partial(read_options, self._reading)
        yield from ((layer, partial(step, layer)) for layer in visited(edit))

    @cached_property
    def _reading(self) -> Reading | None:
        return self.batch.reading(self.edit) if self.edit else None

    def _option_residuals(
        self, reading: Reading, tail: Tail
    ) -> Float[Tensor, "prompt copy option 2 d"]:
        """From `tail` where it reaches back to them, since a patch may have changed them."""
        in_tail = reading.positions.flatten(1) - self.batch.lengths[:, None] + tail.shape[2]
        in_tail = in_tail[:, None, :, None].to(tail.device)
        rerun = tail.take_along_dim(in_tail.clamp(min=0), dim=2)
        read = rerun.where(in_tail >= 0, reading.residuals.flatten(1, 2)[:, None])
        return read.unflatten(2, (-1, 2))


class Donors:
    """Another prompt for each of a batch's. Those that the batch lacks get a pass of their own."""

    def __init__(self, batch: Batch, prompts: Sequence[Prompt], names: Sequence[str]) -> None:
        self.prompts, self.places = prompts, list[tuple[Batch, int]]()
        rows = {id(prompt): row for row, prompt in enumerate(batch.prompts)}
        for prompt in prompts:
            if id(prompt) in rows:
                self.places.append((batch, rows[id(prompt)]))
            else:
                alone = PlainBatch(batch.model, [prompt], batch.option_ids.shape[1])
                alone.run(names)
                self.places.append((alone, 0))

    def read(self, name: str, index: int, positions: Sequence[int]) -> Float[Tensor, "n d"]:
        batch, row = self.places[index]
        return batch.read_row(name, row, positions)

    def last_residuals(self, layer: int) -> Float[Tensor, "prompt d_model"]:
        name, lasts = hook_name("resid_post", layer), [len(p.tokens) - 1 for p in self.prompts]
        return torch.cat([self.read(name, index, [last]) for index, last in enumerate(lasts)])


def _patch(patches: Sequence[Patch], name: str, tail: Tail) -> Tail:
    """Each copy has one of `patches`."""
    tail = tail.clone()
    for copy, patch in enumerate(patches):
        if patch.name == name:
            tail[:, copy, -patch.span :] += patch.shift(tail[:, copy, -patch.span :])
    return tail


def _names(patches: Sequence[Patch]) -> list[str]:
    return list(dict.fromkeys(patch.name for patch in patches))


def _last_untouched(patches: Sequence[Patch]) -> int:
    """The last layer whose own work none of them changes."""
    return min(patch.layer - (patch.point != "resid_post") for patch in patches)
