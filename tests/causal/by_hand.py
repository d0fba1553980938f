"""What a researcher would write without us: one hooked pass a prompt."""

import torch

NAMES = {"heads": "attn.hook_z", "attention": "hook_attn_out", "mlp": "hook_mlp_out"}


def activations(model, prompt, name, hooks=()):
    kept = []
    logits(model, prompt, [*hooks, (name, lambda value, hook: kept.append(value[0].clone()))])
    return kept[0]


def logits(model, prompt, hooks=()):
    tokens = torch.tensor([prompt.tokens])
    with torch.no_grad(), model.hooks(fwd_hooks=list(hooks)):
        return model(tokens, attention_mask=torch.ones_like(tokens))[0, -1, list(prompt.option_ids)]


def readers(model, probes, prompt, hooks=()):
    """The knowledge probe's logits and the model's."""
    layer, kept = probes.best_layer, []
    keep = f"blocks.{layer}.hook_resid_post", lambda value, hook: kept.append(value[0, -1].clone())
    said = logits(model, prompt, [*hooks, keep])
    return torch.stack([probes.knowledge[layer].logits(kept[0])[: len(said)], said])


def margins(model, probes, prompt, hooks=()):
    both = readers(model, probes, prompt, hooks)
    return both[:, prompt.answer] - both.mean(-1)


def setting(name, positions, values, head=None):
    def hook(activation, hook):
        activation = activation.clone()
        if head is None:
            activation[0, positions] = values
        else:
            activation[0, positions, head] = values[..., head, :]
        return activation

    return name, hook


def option_tokens(tokenizer, prompt):
    """By slot, from the tokenizer's character offsets."""
    encoded = tokenizer(prompt.text, add_special_tokens=False, return_offsets_mapping=True)
    runs = []
    for label, index in zip("ABCDE", prompt.order, strict=False):
        option = prompt.question.options[index]
        start = prompt.text.rindex(f"\n({label}) {option}") + len("\n(A)")
        end = start + 1 + len(option)
        offsets = enumerate(encoded["offset_mapping"])
        runs.append([at for at, (left, right) in offsets if left >= start and right <= end])
    return runs


def stretched(source, length):
    """`length` of those positions, evenly spread, ending with the last."""
    steps = [(len(source) - 1) * n / max(length - 1, 1) for n in range(length)]
    return [round(source[-1] - step) for step in reversed(steps)]
