"""Move probability among a question's labels, and nowhere else."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor


def choose_among_labels(
    logits: Float[Tensor, " vocabulary"],
    labels: Int[Tensor, "form option"],
    push: Float[Tensor, " option"],
    weight: float,
    cap: float = math.inf,
    margin: float = 0.0,
) -> Float[Tensor, "form option"]:
    """Return new logits for `labels` that share out their probability by `weight · logit + push`.

    Each form of label ("A", " A", "(A") keeps its own total. Where that would make a label the top
    token that was none, or the reverse, or pass the model's soft `cap`, the labels only swap their
    logits into the new order. So they do where the top token's lead would be under `margin` of its
    logit, which rounding might undo.
    """
    own = logits[labels].double()
    target = weight * own + push.to(own)
    shared_out = target.log_softmax(-1) + own.logsumexp(-1, keepdim=True)
    ranks = target.argsort(dim=-1, stable=True).argsort(-1)
    swapped = own.sort(-1).values.gather(-1, ranks)

    others = logits.index_fill(0, labels.flatten(), -math.inf).amax()[None].double()
    leader = torch.cat([others, own.amax(-1)]).argmax()
    top = torch.cat([others, shared_out.amax(-1)]).topk(2)
    is_clear = top.values[0] - top.values[1] > margin * top.values.abs().amax()
    keeps_form = (top.indices[0] == leader) & is_clear & (shared_out.abs() < cap).all()
    return shared_out.where(keeps_form, swapped).where(target.isfinite().all(), own)
