"""Measure what patching an activation does to the model's logits and to a probe's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.base import Edit
from kappa_lens.engine.batches.batch import Batch
from kappa_lens.engine.batches.readouts import require_finite
from kappa_lens.engine.batches.unpacked import PlainBatch
from kappa_lens.engine.replay.edits import ReplayedEdit
from kappa_lens.engine.replay.intervention import Intervention, Tail, unchanged
from kappa_lens.engine.replay.options import OptionFinder
from kappa_lens.maths.mlp import MlpProbe
from kappa_lens.maths.options import weighted
from kappa_lens.maths.softmax import LinearProbe
from kappa_lens.probing.activations import hook_name
from kappa_lens.utils.devices import is_out_of_memory
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import one_line

MODEL, PROBE = 0, 1  # the two readers, along the last axis of scores and effects


@dataclass(frozen=True)
class Patcher:
    """Scores patches on a batch that has run, under `edit` if there is one.

    A reader's *score* is the sum of its option logits times `weights`. The probe reads the last
    token after `probe_layer`.
    """

    batch: Batch
    weights: Float[Tensor, "prompt option"]
    probe: LinearProbe | MlpProbe
    probe_layer: int
    edit: Edit | None = None

    @cached_property
    def unpatched(self) -> Float[Tensor, "prompt reader"]:
        """The scores without a patch. They come from a replay too, and so round alike."""
        return self._scores([[Intervention(self._probed_name, 1, unchanged)]])[:, 0]

    def effects(self, patches: Sequence[Intervention]) -> Float[Tensor, "prompt patch reader"]:
        """Measure the change in both scores under each patch alone.

        Neighbours in the list share a call, so order the patches by span and then by layer.
        """
        batch, by_call = self.batch, []
        for together in self._group_into_calls(patches):
            if not together[0].span:
                by_call.append(torch.zeros(len(batch.prompts), len(together), 2))
                continue
            before = self.unpatched[:, None]
            if batch.model.is_low_precision and not batch.rounds_alike:  # both sides take one path
                before = self._scores([[patch.disabled()] for patch in together])
            by_call.append(self._scores([[patch] for patch in together]) - before)
        effects = torch.cat(by_call, dim=1)
        is_after_probe = [patch.layer > self.probe_layer for patch in patches]
        effects[:, is_after_probe, PROBE] = 0  # anything else there is rounding
        return effects

    def estimates(self, patches: Sequence[Intervention]) -> Float[Tensor, "prompt patch reader"]:
        """Estimate `effects` from one replay, as each patch's change times the gradient there.

        The patches must have one span.
        """
        activations: dict[str, Tail] = {}
        zeros: dict[str, Tail] = {}  # added to the activations, and so with the same gradients

        def add_zeros(name: str, tail: Tail) -> Tail:
            activations[name] = tail.detach()
            zeros[name] = torch.zeros_like(tail, requires_grad=True)
            return tail + zeros[name]

        names = dict.fromkeys(patch.hook_name for patch in patches)
        taps = [Intervention(name, patches[0].span, partial(add_zeros, name)) for name in names]
        with torch.enable_grad():
            totals = self._scores([taps], gradients=True).sum((0, 1)).unbind()
        by_reader = [_gradients(total, zeros) for total in totals]

        estimates = []
        for patch in patches:
            before = activations[patch.hook_name]
            change = patch.function(before) - before
            slopes = torch.stack([gradients[patch.hook_name] for gradients in by_reader], dim=-1)
            estimates.append((change[..., None] * slopes).sum((1, 2)).cpu())
        return require_finite(torch.stack(estimates, dim=1), self.batch.model)

    def scores_of(self, donors: "Donors") -> Float[Tensor, "prompt reader"]:
        """Score each prompt's donor with the prompt's own weights."""
        residuals = donors.last_residuals(self.probe_layer)
        return self._weigh(donors.option_logits()[:, None], residuals[:, None])[:, 0]

    @property
    def _probed_name(self) -> str:
        return hook_name("resid_post", self.probe_layer)

    @cached_property
    def _finder(self) -> OptionFinder:
        return OptionFinder(self.batch)

    def _group_into_calls(self, patches: Sequence[Intervention]) -> Iterator[list[Intervention]]:
        edit_span = self.edit.span if self.edit else 1
        for span, group in groupby(patches, lambda patch: patch.span):
            alike = list(group)
            step = self.batch.max_copies(max(span, edit_span))
            for start in range(0, len(alike), step):
                yield alike[start : start + step]

    def _scores(
        self, copies: Sequence[Sequence[Intervention]], gradients: bool = False
    ) -> Float[Tensor, "prompt copy reader"]:
        """Replay each list of patches, followed by the edit and then the probe's reading."""
        batch = self.batch
        interventions = [list(patches) for patches in copies]
        edits = []
        if self.edit and self.edit.layers:
            # Each check waits for a GPU, and a faulty edit already shows in a lone copy.
            checked = len(copies) == 1
            edits = [ReplayedEdit(self.edit, batch, self._finder, checked) for _ in copies]
            for own, edit in zip(interventions, edits, strict=True):
                own += edit.interventions(patched_span=own[0].span)
        probed: list[list[Tail]] = [[] for _ in copies]
        for own, seen in zip(interventions, probed, strict=True):
            own.append(Intervention(self._probed_name, 1, seen.append, only_reads=True))

        logits = batch.replay(interventions, gradients)
        if edits:
            logits = torch.stack(list(map(ReplayedEdit.final_logits, edits, logits)))
        ids = batch.option_ids.clamp(min=0).to(logits.device)
        option_logits = logits.transpose(0, 1).take_along_dim(ids[:, None], dim=-1)
        residuals = torch.cat([seen[-1] for seen in probed], dim=1)
        return self._weigh(option_logits.float().cpu(), residuals)

    def _weigh(
        self,
        option_logits: Float[Tensor, "prompt copy option"],
        residuals: Float[Tensor, "prompt copy d_model"],
    ) -> Float[Tensor, "prompt copy reader"]:
        by_reader = option_logits, self.probe.logits(residuals.cpu())
        scores = [weighted(logits, self.weights[:, None]) for logits in by_reader]
        return require_finite(torch.stack(scores, dim=-1), self.batch.model)


class Donors:
    """Another prompt for each of a batch's, from which patches take their activations.

    Those that the batch lacks get a pass of their own, which caches `names`.
    """

    def __init__(self, batch: Batch, prompts: Sequence[Prompt], names: Sequence[str]) -> None:
        self.prompts = prompts
        self._places: list[tuple[Batch, int]] = []
        for prompt in prompts:
            if prompt in batch.prompts:
                self._places.append((batch, batch.prompts.index(prompt)))
            else:
                alone = PlainBatch(batch.model, [prompt], [0], batch.option_ids.shape[1])
                alone.run(names)
                self._places.append((alone, 0))

    def read(self, name: str, index: int, positions: Sequence[int]) -> Float[Tensor, "n d"]:
        """Read one donor's activations at those of its positions."""
        batch, place = self._places[index]
        return batch.read_row(name, place, positions)

    def last_residuals(self, layer: int) -> Float[Tensor, "prompt d_model"]:
        name = hook_name("resid_post", layer)
        lasts = [len(prompt.tokens) - 1 for prompt in self.prompts]
        return torch.cat([self.read(name, index, [last]) for index, last in enumerate(lasts)])

    def option_logits(self) -> Float[Tensor, "prompt option"]:
        return torch.stack([batch.outcome.option_logits[place] for batch, place in self._places])


def _gradients(total: Float[Tensor, ""], inputs: dict[str, Tail]) -> dict[str, Tail]:
    try:
        gradients = torch.autograd.grad(
            total, list(inputs.values()), retain_graph=True, materialize_grads=True
        )
    except RuntimeError as error:  # from a hook that works in place, say
        if is_out_of_memory(error):
            raise
        raise KappaLensError(
            f"The model gave no gradients ({one_line(error)}); leave out approximate=True."
        ) from error
    return dict(zip(inputs, gradients, strict=True))
