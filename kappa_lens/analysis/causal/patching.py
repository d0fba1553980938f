"""Patch tokens between two rotations, to see where the answer is bound to its label."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from kappa_lens.analysis.causal.pairs import RotationPairs
from kappa_lens.analysis.causal.sweep import CausalSweep, Sources, aligned, donated, replacements
from kappa_lens.data.prompter import Roles, shared_length
from kappa_lens.data.prompts import Prompt, PromptFormat
from kappa_lens.data.questions import Question
from kappa_lens.engine import MODEL, PROBE, Donors, Patcher
from kappa_lens.probing.probes import Probes
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.disk.shards import Values
from kappa_lens.utils.errors import require_choice

ROLES = ("question", "labels", "options", "options_by_text", "ending", "last")


def patch_rotations(
    model: Any,
    probes: Probes | Study,
    questions: Iterable[Question] | None = None,
    *,
    roles: Sequence[str] = ROLES,
    layers: Sequence[int] | None = None,
    split: str | None = "test",
    prompt_format: PromptFormat | None = None,
    fwd_hooks: Sequence[Hook] = (),
    progress: bool = True,
) -> pd.DataFrame:
    """Take each role's `resid_post` from the next rotation, one layer and role a row.

    `model` and `knowledge` are how far the model's and the best knowledge probe's logits move
    towards that rotation's answer, with 95% intervals. `model_whole` and `knowledge_whole` are how
    far they move when the whole prompt is rotated. The other arguments are as in `ablate`.

    "options" gives each slot the option that the donor shows there, and so moves the content.
    "options_by_text" gives each option its own tokens from the donor's slot, and so moves only what
    they have taken in about their label and place. "ending" lies between the options and "last".
    """
    roles = list(dict.fromkeys([roles] if isinstance(roles, str) else roles))
    for role in roles or [""]:
        require_choice("A role", role, ROLES)
    sweep = CausalSweep.of(
        model,
        probes,
        questions,
        point="resid_post",
        layers=layers,
        split=split,
        prompt_format=prompt_format,
        fwd_hooks=fwd_hooks,
        progress=progress,
    )
    pairs = RotationPairs.of(sweep)
    prompts = pairs.prompts
    parts = list(map(sweep.engine.prompter.roles, prompts))
    # Until two prompts part, their activations are the same, unless a user's hook tells them apart.
    skips_shared = not sweep.engine.model.user_points

    def sources_of(role: str, row: int) -> Sources:
        donor_row = pairs.donor_row(row)
        prompt, donor = prompts[row], prompts[donor_row]
        donor_slots = [donor.order.index(option) for option in prompt.order]
        targets = _token_runs(role, prompt, parts[row], range(len(donor_slots)))
        found = aligned(targets, _token_runs(role, donor, parts[donor_row], donor_slots))
        shared = shared_length(prompt.tokens, donor.tokens) if skips_shared else 0
        return {at: source for at, source in found.items() if at != source or at >= shared}

    def measure(patcher: Patcher, donors: Donors) -> Values:
        batch, patches = patcher.batch, []
        for role in roles:
            sources = [sources_of(role, row) for row in batch.rows]
            for name in sweep.names:
                patches += replacements(batch, name, sources, donated(donors, name, sources))
        return {"effects": patcher.effects(patches)}

    spans = [
        len(prompt.tokens) - (own.question.stop if skips_shared else 0)
        for prompt, own in zip(prompts, parts, strict=True)
    ]
    found = pairs.run(measure, spans, "Patching")
    keys = [{"layer": layer, "role": role} for role in roles for layer in sweep.layers]
    effects = {"knowledge": found["effects"][..., PROBE], "model": found["effects"][..., MODEL]}
    whole = found["whole"].mean(0).tolist()
    frame = pairs.sweep.table(prompts, keys, effects)
    is_unread = frame["layer"] > sweep.probes.best_layer  # a zero would look like lost knowledge
    frame.loc[is_unread, ["knowledge", "knowledge_low", "knowledge_high"]] = float("nan")
    return frame.assign(knowledge_whole=whole[PROBE], model_whole=whole[MODEL])


def _token_runs(
    role: str, prompt: Prompt, parts: Roles, slots_by_text: Iterable[int]
) -> Sequence[range]:
    """Return the runs of the prompt's tokens that have this role."""
    return {
        "question": [parts.question],
        "labels": parts.labels,
        "options": parts.options,
        "options_by_text": [parts.options[slot] for slot in slots_by_text],
        "ending": [parts.ending],
        "last": [range(parts.ending.stop, len(prompt.tokens))],
    }[role]
