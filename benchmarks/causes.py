"""Print the figures of docs/causes.md.

python benchmarks/causes.py
"""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import cyclopts
import pandas as pd
import torch
from measuring import hardware, peak_gib, timed
from torch import Tensor

import kappa_lens as kl


@torch.no_grad()
def by_hand(
    model: Any, prompts: list[kl.Prompt], layer: int, head: int | None, others: Sequence[Any] = ()
) -> float:
    """The model's mean margin without that head, in hooked passes over batches of one length."""

    def silence(z: Tensor, hook: Any) -> Tensor:
        z[:, -1, head] = 0
        return z

    hooks, margins = [] if head is None else [(f"blocks.{layer}.attn.hook_z", silence)], []
    for length in {len(prompt.tokens) for prompt in prompts}:
        batch = [prompt for prompt in prompts if len(prompt.tokens) == length]
        tokens = torch.tensor([prompt.tokens for prompt in batch], device=model.W_E.device)
        with model.hooks(fwd_hooks=[*others, *hooks]):
            logits = model(tokens, attention_mask=torch.ones_like(tokens), logits_to_keep=1)[:, -1]
        for prompt, row in zip(batch, logits, strict=True):
            options = row[list(prompt.option_ids)]
            margins.append(options[prompt.answer] - options.mean())
    return torch.stack(margins).mean().item()


def ranking(exact: pd.DataFrame, rough: pd.DataFrame, column: str) -> str:
    acting = exact[column] != 0
    correlation = exact[column][acting].corr(rough[column][acting], method="spearman")
    ours, theirs = (set(frame[column].abs().nlargest(10).index) for frame in (exact, rough))
    return f"{column}: Spearman {correlation:.2f}, {len(ours & theirs)} of the ten largest"


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", heads_by_hand: int = 2) -> None:
    """Every head at the last token, on the demo's validation questions.

    Args:
        model: A Hugging Face name or folder.
        heads_by_hand: How many heads the loop of hooked passes is timed on.
    """
    warnings.simplefilter("ignore", kl.KappaLensWarning)
    loaded, questions = kl.load_model(model), kl.load_questions("demo")
    activations = kl.collect(loaded, questions, progress=False)
    probes = kl.fit_probes(activations, progress=False)
    prompts = list(activations.split("validation").prompts)
    ablate = partial(kl.ablate, loaded, probes, questions, split="validation", progress=False)
    print(f"{model}, {len(prompts)} prompts; {hardware()}; {peak_gib():.2f} GiB before the sweeps")

    exact = {how: timed(partial(ablate, how=how)) for how in ("zero", "mean")}
    print(f"Peak memory: {peak_gib():.2f} GiB")
    zeroed, before = exact["zero"][0], by_hand(loaded, prompts, 0, None)
    largest = zeroed.loc[zeroed["model"].abs().nlargest(heads_by_hand).index]
    pairs = list(zip(largest["layer"], largest["head"], strict=True))
    margins, loop = timed(lambda: [by_hand(loaded, prompts, *pair) for pair in pairs])
    loop *= len(zeroed) / len(pairs)
    error = (largest["model"] + before - margins).abs().max()
    print(f"A loop over {len(zeroed)} heads: {loop:.0f} s; effects agree to {error:.0e}")

    for how, (frame, seconds) in exact.items():
        rough, quick = timed(partial(ablate, how=how, approximate=True))
        print(f"{how}: {seconds:.0f} s ({loop / seconds:.0f}×); approximate {quick:.0f} s")
        print(*(ranking(frame, rough, c) for c in ("model", "knowledge")), rough.attrs, sep="; ")


if __name__ == "__main__":
    cyclopts.run(main)
