"""Scores over options, where a row may have fewer options than there are slots."""

from collections.abc import Sequence

import scipy.linalg
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Logits = Float[Tensor, "prompt option"]


def slot_mask(n_options: Int[Tensor, "*row"], n_slots: int) -> Bool[Tensor, "*row option"]:
    return torch.arange(n_slots, device=n_options.device) < n_options[..., None]


def padded_ids(ids: Sequence[Sequence[int]], n_slots: int) -> Int[Tensor, "row option"]:
    """With −1 past each row's last option."""
    return torch.tensor([[*row, *[-1] * (n_slots - len(row))] for row in ids])


def padded_logits(rows: Sequence[Float[Tensor, " shown"]], n_slots: int) -> Logits:
    """With −inf past each row's last option."""
    parts = [torch.zeros(n_slots), *(row.float() for row in rows)]
    return pad_sequence(parts, batch_first=True, padding_value=-torch.inf)[1:]


def masked(
    logits: Float[Tensor, "*row option"], n_options: Int[Tensor, "*#row"]
) -> Float[Tensor, "*row option"]:
    return logits.masked_fill(~slot_mask(n_options, logits.shape[-1]), -torch.inf)


def centered(
    logits: Float[Tensor, "*row option"], n_options: Int[Tensor, "*#row"]
) -> Float[Tensor, "*row option"]:
    """Logits less their mean over the real options, and zero in the empty slots."""
    valid = slot_mask(n_options, logits.shape[-1])
    logits = logits.masked_fill(~valid, 0)
    return (logits - logits.sum(-1, keepdim=True) / n_options[..., None]) * valid


def margin_weights(
    slots: Int[Tensor, " row"], n_options: Int[Tensor, " row"], n_slots: int
) -> Float[Tensor, "row option"]:
    """Their sum with a row's logits is the *margin*: that slot's logit, less the options' mean."""
    return centered(torch.eye(n_slots)[slots], n_options)


def weighted(
    logits: Float[Tensor, "*row option"], weights: Float[Tensor, "*#row option"]
) -> Float[Tensor, "*row"]:
    """Slots without weight count for nothing, whatever they hold."""
    return (logits[..., : weights.shape[-1]].where(weights != 0, 0) * weights).sum(-1)


def contrasts(n_options: int) -> Float[Tensor, "option contrast"]:
    """An orthonormal basis of the k − 1 directions that a softmax over k options can see."""
    return torch.from_numpy(scipy.linalg.helmert(n_options).T.copy())


def has_choice(logits: Float[Tensor, "row option"]) -> Bool[Tensor, " row"]:
    """False after an overflow, where `argmax` would still name the first option."""
    return logits.amax(-1).isfinite()


def is_right(
    logits: Float[Tensor, "row option"], labels: Int[Tensor, " row"]
) -> Float[Tensor, " row"]:
    """1 or 0, and NaN where the label is −1, for unknown.

    If any row has no choice, all are NaN: the rest are no fair sample.
    """
    unscored = (labels < 0) | ~has_choice(logits).all()
    return (logits.argmax(-1) == labels).double().masked_fill(unscored, torch.nan)


def commonest_slot(
    answers: Int[Tensor, " row"], n_options: Int[Tensor, " row"], n_slots: int
) -> Float[Tensor, "row option"]:
    """Logits for the best guess that reads nothing: the slot most often right, by option count."""
    counts = torch.zeros(n_slots + 1, n_slots)
    known = answers >= 0
    counts.index_put_((n_options[known], answers[known]), torch.tensor(1.0), accumulate=True)
    return masked(counts[n_options], n_options)


def accuracy(logits: Float[Tensor, "row option"], labels: Int[Tensor, " row"]) -> float:
    """Over the rows whose label is known; NaN if there are none."""
    return is_right(logits, labels).nanmean().item()


def agreement(model: Float[Tensor, "row option"], knowledge: Float[Tensor, "row option"]) -> float:
    """AGR: how often the model picks the option that the knowledge probe picks."""
    return accuracy(model, knowledge.argmax(-1))


def divergence(
    logits: Float[Tensor, "*row option"], reference: Float[Tensor, "*row option"]
) -> float:
    """The mean of KL(softmax(logits) ‖ softmax(reference)) in nats; KLD has the model first."""
    return divergences(logits, reference).mean().item()


def divergences(
    logits: Float[Tensor, "*row option"], reference: Float[Tensor, "*row option"]
) -> Float[Tensor, "*row"]:
    log_p, log_q = logits.double().log_softmax(-1), reference.double().log_softmax(-1)
    return torch.where(log_p == -torch.inf, 0, log_p.exp() * (log_p - log_q)).sum(-1)
