"""Compute what each attention head writes to the residual stream."""

from typing import Any

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from kappa_lens.engine.lens import norm_gain, unhooked
from kappa_lens.engine.model import Model
from kappa_lens.probing.activations import hook_name

_OTHER_MIXERS = ("linear_attn", "conv", "mixer", "mamba")
_NORMED_AFTER_BY_LN1 = ("Olmo2ForCausalLM", "Olmo3ForCausalLM")


def head_point(model: Model) -> str:
    """Name the last hook point where the heads are apart, so that a user's hooks there count."""
    return "attn.hook_result" if not model.is_bridge and model.raw.cfg.use_attn_result else "z"


def mixer_output(model: Model, layer: int) -> str:
    """Name the output of a layer's attention, or of what a hybrid model has in its place."""
    names = [f"blocks.{layer}.{mixer}.hook_out" for mixer in _OTHER_MIXERS]
    return next(filter(model.points.__contains__, names), hook_name("attn_out", layer))


@torch.no_grad()
def head_outputs(
    model: Model,
    layer: int,
    z: Float[Tensor, "prompt head d_head"],
    attention: Float[Tensor, "prompt d_model"],
) -> Float[Tensor, "head prompt d_model"]:
    """Split a layer's `attention` output among its heads, which share its bias equally.

    `z` is the activation at `head_point`.
    """
    block, cfg = model.raw.blocks[layer], model.raw.cfg
    device = next(block.attn.parameters()).device
    z, attention = z.to(device), attention.to(device)
    heads = _projected(model, block.attn, z) if head_point(model) == "z" else z.transpose(0, 1)
    uses_ln1 = not model.is_bridge and cfg.original_architecture in _NORMED_AFTER_BY_LN1
    norm = getattr(block, "ln1" if uses_ln1 else "ln1_post", None)
    if norm is not None:
        # Gemma and OLMo normalise their sum. With that scale held fixed, the norm is linear.
        gain, _ = norm_gain(unhooked(norm, model.raw), heads[0, 0].to(model.dtype))
        heads = heads * gain.to(z) * (heads.sum(0).square().mean(-1, True) + cfg.eps).rsqrt()
    heads = heads * getattr(cfg, "residual_multiplier", 1)  # Granite's
    return heads + (attention - heads.sum(0)) / len(heads)


def _projected(
    model: Model, attention: Any, z: Float[Tensor, "prompt head d_head"]
) -> Float[Tensor, "head prompt d_model"]:
    if not model.is_bridge:
        return einsum(z, attention.W_O.to(z), "p head d_head, head d_head d -> head p d")
    # Through the layer itself, because its weight may be quantised or carry an adapter.
    alone = einsum(z, torch.eye(z.shape[1]).to(z), "p head d, only head -> only p head d")
    inputs = alone.flatten(2).to(model.dtype)
    project = attention.o.original_component
    return project(inputs).float() - project(torch.zeros_like(inputs[:1, :1])).float()
