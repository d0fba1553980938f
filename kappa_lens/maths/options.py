"""Compute with logits over options, where a row may have fewer options than there are slots."""

from collections.abc import Sequence

import scipy.linalg
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Logits = Float[Tensor, "prompt option"]


def slot_mask(n_options: Int[Tensor, "*row"], n_slots: int) -> Bool[Tensor, "*row option"]:
    """Mark the slots that hold an option."""
    return torch.arange(n_slots, device=n_options.device) < n_options[..., None]


def padded_ids(ids: Sequence[Sequence[int]], n_slots: int) -> Int[Tensor, "row option"]:
    """Stack rows of token ids, with −1 past each row's last option."""
    return torch.tensor([[*row, *[-1] * (n_slots - len(row))] for row in ids])


def padded_logits(rows: Sequence[Float[Tensor, " shown"]], n_slots: int) -> Logits:
    """Stack rows of logits, with −inf past each row's last option."""
    parts = [torch.zeros(n_slots), *(row.float() for row in rows)]
    return pad_sequence(parts, batch_first=True, padding_value=-torch.inf)[1:]


def masked(
    logits: Float[Tensor, "*row option"], n_options: Int[Tensor, "*#row"]
) -> Float[Tensor, "*row option"]:
    """Set the logits past each row's last option to −inf."""
    return logits.masked_fill(~slot_mask(n_options, logits.shape[-1]), -torch.inf)


def centered(
    logits: Float[Tensor, "*row option"], n_options: Int[Tensor, "*#row"]
) -> Float[Tensor, "*row option"]:
    """Subtract the mean over the real options, and set the empty slots to zero."""
    valid = slot_mask(n_options, logits.shape[-1])
    logits = logits.masked_fill(~valid, 0)
    return (logits - logits.sum(-1, keepdim=True) / n_options[..., None]) * valid


def centered_features(
    features: Float[Tensor, "row option d"], n_options: Int[Tensor, " row"]
) -> Float[Tensor, "row option d"]:
    """Do what `centered` does, where each option has a vector."""
    empty = ~slot_mask(n_options, features.shape[1])
    features = features.clone()
    features[empty] = 0
    features -= features.sum(1, keepdim=True) / n_options[:, None, None]
    features[empty] = 0
    return features


def margin_weights(
    slots: Int[Tensor, " row"], n_options: Int[Tensor, " row"], n_slots: int
) -> Float[Tensor, "row option"]:
    """Return the weights that turn logits into a *margin*: one slot's logit, less the mean."""
    return centered(torch.eye(n_slots)[slots], n_options)


def weighted(
    logits: Float[Tensor, "*row option"], weights: Float[Tensor, "*#row option"]
) -> Float[Tensor, "*row"]:
    """Return the weighted sum of each row. A slot without weight is ignored, even if infinite."""
    return (logits[..., : weights.shape[-1]].where(weights != 0, 0) * weights).sum(-1)


def contrasts(n_options: int) -> Float[Tensor, "option contrast"]:
    """Return an orthonormal basis of the k − 1 directions that a softmax over k options sees."""
    return torch.from_numpy(scipy.linalg.helmert(n_options).T.copy())


def has_choice(logits: Float[Tensor, "row option"]) -> Bool[Tensor, " row"]:
    """Mark the rows with a finite top logit. After an overflow, `argmax` would still name one."""
    return logits.amax(-1).isfinite()


def is_right(
    logits: Float[Tensor, "row option"], labels: Int[Tensor, " row"]
) -> Float[Tensor, " row"]:
    """Score each row 1 or 0, or NaN where its label is −1, for unknown.

    If any row has no choice, all are NaN: the rest are no fair sample.
    """
    unscored = (labels < 0) | ~has_choice(logits).all()
    return (logits.argmax(-1) == labels).double().masked_fill(unscored, torch.nan)


def commonest_slot(
    answers: Int[Tensor, " row"], n_options: Int[Tensor, " row"], n_slots: int
) -> Float[Tensor, "row option"]:
    """Return logits that guess the slot most often right among rows with as many options."""
    counts = torch.zeros(n_slots + 1, n_slots)
    known = answers >= 0
    counts.index_put_((n_options[known], answers[known]), torch.tensor(1.0), accumulate=True)
    return masked(counts[n_options], n_options)


def accuracy(logits: Float[Tensor, "row option"], labels: Int[Tensor, " row"]) -> float:
    """Return the accuracy over the rows whose label is known, or NaN if there are none."""
    return is_right(logits, labels).nanmean().item()


def agreement(model: Float[Tensor, "row option"], knowledge: Float[Tensor, "row option"]) -> float:
    """Return AGR: how often the model picks the option that the knowledge probe picks."""
    return accuracy(model, knowledge.argmax(-1))


def divergence(
    logits: Float[Tensor, "*row option"], reference: Float[Tensor, "*row option"]
) -> float:
    """Return the mean of `divergences`. For KLD, the model comes first."""
    return divergences(logits, reference).mean().item()


def divergences(
    logits: Float[Tensor, "*row option"], reference: Float[Tensor, "*row option"]
) -> Float[Tensor, "*row"]:
    """Return KL(softmax(logits) ‖ softmax(reference)) for each row, in nats."""
    log_p, log_q = logits.double().log_softmax(-1), reference.double().log_softmax(-1)
    return torch.where(log_p == -torch.inf, 0, log_p.exp() * (log_p - log_q)).sum(-1)
