"""Greedy generation in left-padded batches.

The loop is our own because `HookedTransformer.generate` ignores an attention mask.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Int
from jinja2 import TemplateError
from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.engine.batches.readouts import require_finite
from kappa_lens.engine.batches.unpacked import empty_past, left_padded, positions_in
from kappa_lens.engine.model import Model
from kappa_lens.utils.adapters import Hook

Tokens = Sequence[int]
HooksFrom = Callable[[int], Sequence[Hook]]


def plan_batches(
    prompts: Sequence[Tokens], limit: int, rows: Sequence[int], tokens: int
) -> Iterator[list[int]]:
    waiting = sorted(rows, key=lambda row: -len(prompts[row]))
    while waiting:
        count = max(1, tokens // (len(prompts[waiting[0]]) + limit))
        yield waiting[:count]
        waiting = waiting[count:]


def continue_greedily(
    model: Model,
    prompts: Sequence[Tokens],
    limit: int,
    hooks_from: HooksFrom | None,
    shown: Sequence[Prompt] = (),
) -> Int[Tensor, "prompt limit"]:
    """Each prompt's reply, with −1 from its end token on."""
    if model.is_stateful and len(set(map(len, prompts))) > 1:  # RWKV has no mask for padding
        alone = [([prompt], shown[n : n + 1]) for n, prompt in enumerate(prompts)]
        return torch.cat([continue_greedily(model, p, limit, hooks_from, s) for p, s in alone])
    tokens, mask = _padded(model, prompts)
    hooks = hooks_from(tokens.shape[1] - 1) if hooks_from else ()
    stops = torch.tensor(list(end_tokens(model)))
    past = None if model.is_stateful else empty_past(model, len(prompts))
    replies, last = torch.full((len(prompts), limit), -1), torch.full((len(prompts), 1), -1)
    writing = torch.ones(len(prompts), dtype=torch.bool)
    for step in range(limit):
        inputs = _inputs(model, mask, tokens.shape[1], past)
        logits, _ = model.run(tokens, last, prompts=shown, hooks=hooks, **inputs)
        best, chosen = (part.cpu() for part in logits.max(-1))
        require_finite(best[writing], model)
        writing &= ~torch.isin(chosen[:, 0], stops)
        if not writing.any():
            break
        replies[writing, step] = chosen[writing, 0]
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        past = model.returned_state if model.is_stateful else past
        # A model that hands back no state reads the whole sequence again.
        tokens = torch.cat([tokens, chosen], dim=1) if past is None else chosen
    return replies


def perplexity(model: Model, prompt: Tokens, reply: Tokens) -> float:
    """Of the reply given its prompt; NaN for an empty one."""
    if not reply:
        return torch.nan
    tokens, mask = _padded(model, [[*prompt, *reply[:-1]]])
    logits, _ = model.run(tokens, torch.arange(-len(reply), 0)[None], attention_mask=mask)
    loss = torch.nn.functional.cross_entropy(logits[0].float().cpu(), torch.tensor(reply))
    return loss.exp().item()


def _padded(model: Model, rows: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
    tokens, mask = left_padded(rows)
    return tokens, mask.to(model.device)


def _inputs(model: Model, mask: Tensor, new: int, past: Any) -> dict[str, Any]:
    if not model.is_bridge:
        return {"attention_mask": mask[:, -new:], "past_kv_cache": past}
    if model.is_stateful:
        state = {} if past is None else {model.cache_argument: past}
        return state | {"use_cache": bool(model.cache_argument)}
    return {
        "attention_mask": mask,
        "position_ids": positions_in(mask, new),
        "past_key_values": past,
        "use_cache": True,
    }


def end_tokens(model: Model) -> set[int]:
    wrapped = model.raw.original_model if model.is_bridge else None
    listed = getattr(getattr(wrapped, "generation_config", None), "eos_token_id", None)
    tokenizer = model.raw.tokenizer
    ends = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return {token for token in (*ends, *_end_of_turn(tokenizer)) if token is not None}


def _end_of_turn(tokenizer: Any) -> list[int]:
    """What the chat template puts after a reply. A `HookedTransformer` knows it no other way."""
    if not tokenizer.chat_template:
        return []
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "987"}]
    try:
        after = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("987")[2]
    except TemplateError:  # a reason to do without the template
        return []
    special = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    return [id_ for id_ in tokenizer.encode(after, add_special_tokens=False) if id_ in special][:1]
