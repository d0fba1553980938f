"""Take gradients with respect to the last token's residual, by replaying that token."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy

from kappa_lens.engine.batches.batch import Batch
from kappa_lens.engine.replay.intervention import adding


@torch.enable_grad()
def logit_gradients(
    batch: Batch, targets: Sequence[Sequence[int]], layers: Sequence[int]
) -> Float[Tensor, "prompt layer target d_model"]:
    """Return the gradient of each target's mean logit, after each of `layers`.

    A target is a set of tokens. Each gets its own copy of the last token, so that one backward
    pass serves many.
    """
    shape = len(batch.prompts), len(layers), batch.model.description["d_model"]
    step = batch.max_copies(1)
    gradients: list[Tensor] = []
    for start in range(0, len(targets), step):
        some_targets = targets[start : start + step]
        # The gradient of a zero that is added to the residual is the residual's own.
        zeros = [torch.zeros(shape, requires_grad=True) for _ in some_targets]
        copies = [list(map(adding, layers, offsets.unbind(1))) for offsets in zeros]
        logits = batch.replay(copies, gradients=True)
        means = [logits[copy][:, ids].float().mean(-1) for copy, ids in enumerate(some_targets)]
        gradients += torch.autograd.grad(torch.stack(means).sum(), zeros)
    return torch.stack(gradients, dim=2)


@torch.enable_grad()
def loss_gradients(
    batch: Batch, layer: int, shifts: Float[Tensor, "prompt d_model"]
) -> Float[Tensor, "prompt d_model"]:
    """Return the gradient of the right label's cross-entropy by the `shifts` after `layer`."""
    answers = [prompt.answer for prompt in batch.prompts]
    labels = batch.option_ids[range(len(answers)), answers]
    shifts = shifts.detach().requires_grad_()
    (logits,) = batch.replay([[adding(layer, shifts)]], gradients=True)
    loss = cross_entropy(logits.float(), labels.to(logits.device), reduction="sum")
    return torch.autograd.grad(loss, shifts)[0]
