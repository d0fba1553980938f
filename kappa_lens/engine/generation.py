"""Generate greedily, in left-padded batches.

The loop is our own because `HookedTransformer.generate` ignores an attention mask.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Int
from jinja2 import TemplateError
from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.hooks.calls import Generation
from kappa_lens.edits.hooks.watching import Watcher
from kappa_lens.engine.batches.readouts import require_finite
from kappa_lens.engine.batches.unpacked import empty_past, left_padded
from kappa_lens.engine.model import Model
from kappa_lens.utils.adapters import Hook, positions_in

Tokens = Sequence[int]
HooksFrom = Callable[[int], Sequence[Hook]]


def plan_batches(
    prompts: Sequence[Tokens], limit: int, rows: Sequence[int], tokens: int
) -> Iterator[list[int]]:
    """Divide the rows into batches that hold about `tokens` tokens with their replies."""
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
    """Generate each prompt's reply, and fill it up with −1 from its end token on."""
    if len(prompts) > 1 and not _can_share_a_batch(model, prompts):
        singly = [
            continue_greedily(model, [prompt], limit, hooks_from, shown[row : row + 1])
            for row, prompt in enumerate(prompts)
        ]
        return torch.cat(singly)

    tokens, mask = _padded(model, prompts)
    hooks = hooks_from(tokens.shape[1] - 1) if hooks_from else ()
    stops = torch.tensor(list(end_tokens(model)))
    past = None if model.is_stateful else empty_past(model, len(prompts))
    replies = torch.full((len(prompts), limit), -1)
    is_writing = torch.ones(len(prompts), dtype=torch.bool)
    # An edit's hooks then take this loop for one call to `generate`.
    with Watcher.of(model.raw).generating(Generation(length=tokens.shape[1])):
        for step in range(limit):
            inputs = _inputs(model, mask, tokens.shape[1], past)
            # The check walks every module, which is slow beside a single token.
            logits, _ = model.run(tokens, prompts=shown, hooks=hooks, checks_hooks=False, **inputs)
            best, chosen = (part.cpu() for part in logits.max(-1))
            require_finite(best[is_writing], model)
            is_writing &= ~torch.isin(chosen[:, 0], stops)
            if not is_writing.any():
                break
            replies[is_writing, step] = chosen[is_writing, 0]
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            if model.is_stateful:
                past = model.returned_state
            # A model that hands back no state reads the whole sequence again.
            tokens = torch.cat([tokens, chosen], dim=1) if past is None else chosen
    model.require_same_hooks()
    return replies


def perplexity(model: Model, prompt: Tokens, reply: Tokens) -> float:
    """Return the reply's perplexity given its prompt, or NaN for an empty reply."""
    if not reply:
        return torch.nan
    tokens, mask = _padded(model, [[*prompt, *reply[:-1]]])
    logits, _ = model.run(tokens, torch.arange(-len(reply), 0)[None], attention_mask=mask)
    loss = torch.nn.functional.cross_entropy(logits[0].float().cpu(), torch.tensor(reply))
    return loss.exp().item()


def _can_share_a_batch(model: Model, prompts: Sequence[Tokens]) -> bool:
    if not model.is_stateful:
        return True
    # Hugging Face's RWKV mixes up a batch's rows when it is given one token at a time.
    if model.cache_argument == "state":
        return False
    return len(set(map(len, prompts))) == 1  # a recurrence may have no mask for padding


def _padded(model: Model, rows: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
    tokens, mask = left_padded(rows)
    return tokens, mask.to(model.device)


def _inputs(model: Model, mask: Tensor, new: int, past: Any) -> dict[str, Any]:
    """Return the model's arguments for a pass of `new` tokens over `past`."""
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
    """Return the tokens that end a reply."""
    wrapped = model.raw.original_model if model.is_bridge else None
    listed = getattr(getattr(wrapped, "generation_config", None), "eos_token_id", None)
    tokenizer = model.raw.tokenizer
    ends = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return {token for token in (*ends, *_end_of_turn(tokenizer)) if token is not None}


def _end_of_turn(tokenizer: Any) -> list[int]:
    """Find the special token that the chat template puts after a reply, if there is one.

    A `HookedTransformer` has no generation config to list it.
    """
    if not tokenizer.chat_template:
        return []
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "987"}]
    try:
        after = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("987")[2]
    except TemplateError:  # a reason to do without the template
        return []
    special = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    return [id_ for id_ in tokenizer.encode(after, add_special_tokens=False) if id_ in special][:1]
