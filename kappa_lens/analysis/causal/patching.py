"""Where is the answer picked and bound to its label? Patch tokens between two rotations."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from kappa_lens.analysis.causal.pairs import Pairs
from kappa_lens.analysis.causal.sweep import CausalSweep, Sources, aligned, donated, replacements
from kappa_lens.data.prompter import Roles, shared_length
from kappa_lens.data.prompts import Prompt, PromptFormat
from kappa_lens.data.questions import Question
from kappa_lens.engine import MODEL, PROBE, Donors, Patcher, Values
from kappa_lens.probing.activations import hook_name
from kappa_lens.probing.probes import Probes
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook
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
    """One row a layer and role: those tokens' `resid_post` is taken from the next rotation.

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
    pairs = Pairs.of(sweep)
    parts = {id(prompt): sweep.engine.prompter.roles(prompt) for prompt in pairs.prompts}
    # Until two prompts part, their activations are the same, unless a user's hook tells them apart.
    skips_shared = not sweep.engine.model.user_points

    def sources(role: str, prompt: Prompt, donor: Prompt) -> Sources:
        order = [donor.order.index(option) for option in prompt.order]
        ours = _runs(role, prompt, parts[id(prompt)], range(len(order)))
        found = aligned(ours, _runs(role, donor, parts[id(donor)], order))
        shared = shared_length(prompt.tokens, donor.tokens) if skips_shared else 0
        return {at: source for at, source in found.items() if at != source or at >= shared}

    def measure(patcher: Patcher, donors: Donors) -> Values:
        batch, patches = patcher.batch, []
        for role in roles:
            moves = list(map(partial(sources, role), batch.prompts, donors.prompts))
            for layer in sweep.layers:
                values = partial(donated, donors, hook_name("resid_post", layer), moves)
                patches += replacements(batch, "resid_post", layer, moves, values)
        return {"effects": patcher.effects(patches)}

    spans = [
        len(prompt.tokens) - (parts[id(prompt)].question.stop if skips_shared else 0)
        for prompt in pairs.prompts
    ]
    found = pairs.run(measure, spans, "Patching")
    keys = [{"layer": layer, "role": role} for role in roles for layer in sweep.layers]
    effects = {"knowledge": found["effects"][..., PROBE], "model": found["effects"][..., MODEL]}
    whole = found["whole"].mean(0).tolist()
    frame = pairs.sweep.table(pairs.prompts, keys, effects)
    is_unread = frame["layer"] > sweep.probes.best_layer  # a zero would look like lost knowledge
    frame.loc[is_unread, ["knowledge", "knowledge_low", "knowledge_high"]] = float("nan")
    return frame.assign(knowledge_whole=whole[PROBE], model_whole=whole[MODEL])


def _runs(role: str, prompt: Prompt, parts: Roles, slots_by_text: Iterable[int]) -> Sequence[range]:
    return {
        "question": [parts.question],
        "labels": parts.labels,
        "options": parts.options,
        "options_by_text": [parts.options[slot] for slot in slots_by_text],
        "ending": [parts.ending],
        "last": [range(parts.ending.stop, len(prompt.tokens))],
    }[role]
