"""The usual ways to do each part of a study, written to be as fast as they can be."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import kappa_lens as kl
from kappa_lens.maths.softmax import PENALTIES

_TOKENS_A_BATCH = 1024


@torch.no_grad()
def one_at_a_time(plain: Any, prompts: Sequence[kl.Prompt], edit: kl.Edit | None = None) -> Tensor:
    """Option logits, with fused attention, no cache and one position unembedded."""
    logits = []
    for prompt in prompts:
        tokens = torch.tensor([prompt.tokens], device=plain.device)
        with edit.applied(plain, n_options=len(prompt.option_ids)) if edit else nullcontext():
            output = plain(tokens, output_hidden_states=not edit, use_cache=False, logits_to_keep=1)
        logits.append(output.logits[0, -1, list(prompt.option_ids)])
    return torch.cat(logits).float().cpu()


@torch.no_grad()
def batched(model: Any, prompts: Sequence[kl.Prompt]) -> Tensor:
    """The same in length-sorted batches, by Hugging Face or by a Bridge's `run_with_cache`."""
    waiting, logits = sorted(range(len(prompts)), key=lambda i: -len(prompts[i].tokens)), {}
    device = next(model.parameters()).device
    while waiting:
        count = max(1, _TOKENS_A_BATCH // len(prompts[waiting[0]].tokens))
        rows, waiting = waiting[:count], waiting[count:]
        padded = pad_sequence([torch.tensor(prompts[r].tokens) for r in rows], True, -1, "left")
        tokens, mask = padded.clamp(min=0).to(device), (padded >= 0).long().to(device)
        inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}
        inputs |= {"use_cache": False, "logits_to_keep": 1}
        if hasattr(type(model), "run_with_cache"):
            names = [f"blocks.{n}.hook_resid_post" for n in range(model.cfg.n_layers)]
            inputs |= {"names_filter": names, "output_attentions": False}
            output, _ = model.run_with_cache(tokens, **inputs)
        else:
            output = model(tokens, output_hidden_states=True, **inputs).logits
        logits |= {r: output[i, -1, list(prompts[r].option_ids)] for i, r in enumerate(rows)}
    return torch.cat([logits[row] for row in range(len(prompts))]).float().cpu()


def probe_loss(train: kl.Activations, validation: kl.Activations, layer: int) -> float:
    """scikit-learn's best validation loss over the same penalties, with warm starts."""
    scaler = StandardScaler().fit(train.layer(layer).numpy())
    fitting, tuning = (scaler.transform(rows.layer(layer).numpy()) for rows in (train, validation))
    classifier, losses = LogisticRegression(max_iter=1000, warm_start=True), []
    for penalty in PENALTIES:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            classifier.set_params(C=1 / (len(train) * penalty)).fit(fitting, train.answers.numpy())
        losses.append(log_loss(validation.answers.numpy(), classifier.predict_proba(tuning)))
    return float(np.min(losses))


def steering_vector(
    plain: Any, tokenizer: Any, prompts: Sequence[kl.Prompt], layers: list[int]
) -> Any:
    """CAA's vectors from the steering-vectors package: the right symbol against each wrong one."""
    from steering_vectors import train_steering_vector

    pairs = [
        tuple(tokenizer.decode([*prompt.tokens, token]) for token in (right, wrong))
        for prompt in prompts
        for right in [prompt.option_ids[prompt.answer or 0]]
        for wrong in prompt.option_ids
        if wrong != right
    ]
    return train_steering_vector(plain, tokenizer, pairs, layers=layers)


def steered(plain: Any, prompts: Sequence[kl.Prompt], edit: Any) -> Tensor:
    """Option logits under one of our CAA edits, applied by that package."""
    from steering_vectors import SteeringVector

    vector = SteeringVector({edit.layer: edit.vector})
    with vector.apply(plain, multiplier=edit.multiplier, min_token_index=-edit.span):
        return one_at_a_time(plain, prompts)
