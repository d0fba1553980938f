"""Measure what an edit does to text that is no question at all."""

from collections.abc import Mapping
from functools import partial
from statistics import fmean

import torch

from kappa_lens.edits.base import Edit
from kappa_lens.engine import Engine
from kappa_lens.maths.options import divergence

_PASSAGES = (
    "The ferry left an hour late because of fog, and most of the passengers spent the crossing "
    "indoors, drinking tea and watching the grey water slide past the windows of the lower deck.",
    "To keep bread from going stale, let it cool completely, wrap it in a clean cloth and store "
    "it away from the oven. A loaf that has already hardened can still be turned into crumbs.",
    "Rivers carry sand and clay from the hills to the coast. Where the current slows, that load "
    "settles on the bed, and over many centuries the deposits build a wide and fertile plain.",
    "The council voted on Tuesday to extend the library's opening hours. The change will cost "
    "less than expected, since the building is already heated for the evening classes upstairs.",
)
_CODE = (
    "def tally(rows):\n    counts = {}\n    for a, b in rows:\n        counts[a] = counts.get(a, 0)"
    " + b\n    answer = (max(counts), len(counts))\n    return answer",
    "SELECT a.name, COUNT(b.id) AS total\nFROM authors a\nJOIN books b ON b.author = a.id\n"
    "WHERE b.year > 1990\nGROUP BY a.name\nORDER BY total DESC;",
)
_LISTS = (
    "Pack these for the walk:\n(A) a warm coat\n(B) two bottles of water\n(C) a paper map\n"
    "The coat (A) matters most, since the ridge is cold even in July.",
    "Agenda\na. Minutes of the last meeting\nb. Repairs to the roof\nc. The spring fair\n"
    "Members who cannot come may send their notes on item b by Friday.",
)
TEXTS = {"prose": _PASSAGES, "code": _CODE, "lists": _LISTS}


def text_divergences(
    engine: Engine, edits: Mapping[str, Edit], kind: str = "prose"
) -> dict[str, float]:
    """Measure KL(unedited ‖ edited) a token, with each edit on at all positions but the first."""
    model, prompter = engine.model, engine.prompter
    if model.user_points:  # a user's hooks may rely on seeing prompts
        return {}
    encoded = [prompter.encode_plain(passage)[: prompter.context] for passage in TEXTS[kind]]
    length = min(map(len, encoded))
    tokens = torch.tensor([passage[:length] for passage in encoded])
    edited_positions = torch.arange(1, length).expand(len(tokens), -1)
    mask = torch.ones_like(tokens, device=model.device)
    distinct = {id(edit): edit for edit in edits.values() if edit.layers}

    def measure() -> torch.Tensor:
        run = partial(model.run, tokens, edited_positions, attention_mask=mask)
        unedited, means = run()[0].cpu(), []
        for edit in distinct.values():
            usual = edit.origin.get("n_options", 2)
            edited = run(hooks=edit.hooks(model.raw, start=1, n_options=usual))[0].cpu()
            # A token at a time: in float64, the whole vocabulary takes much memory.
            means.append(fmean(map(divergence, unedited.flatten(0, 1), edited.flatten(0, 1))))
            del edited
        return torch.tensor(means, dtype=torch.float64)

    about = "text divergences", tokens, list(distinct.values())
    found = dict(zip(distinct, engine.cached(about, measure).tolist(), strict=True))
    return {name: found.get(id(edit), 0.0) for name, edit in edits.items()}
