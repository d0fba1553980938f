"""One question, layer by layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd

from kappa_lens._edits import Edit
from kappa_lens._engine.engine import Engine
from kappa_lens._engine.model import Hook
from kappa_lens._errors import KappaLensError, require_kind
from kappa_lens._origin import require_same_stream
from kappa_lens._probes import Probes, fitted_position, read_layer, require_match
from kappa_lens._prompts import fitted_format
from kappa_lens._questions.question import Question


def trace_question(
    model: Any,
    probes: Probes,
    question: Question,
    *,
    edit: Edit | None = None,
    rotation: int = 0,
    fwd_hooks: Sequence[Hook] = (),
) -> pd.DataFrame:
    """Each option's probability under both probes and the logit lens, before and after `edit`.

    `fwd_hooks` apply to both, and run before the edit's.
    """
    require_kind(probes, Probes, "study.probes")
    require_kind(question, Question, "questions[0]")
    if probes.hook_point not in ("resid_pre", "resid_mid", "resid_post"):
        raise KappaLensError(
            f"A trace needs probes on the residual stream, not {probes.hook_point}."
        )
    site: dict[str, Any] = {
        "hook_point": probes.hook_point,
        "position": fitted_position(probes, "A trace"),
    }
    engine = partial(Engine, model, fitted_format([probes]), fast=False, progress=False, **site)
    stages = {"before": engine(fwd_hooks=fwd_hooks)}
    if edit is not None:
        require_kind(edit, Edit, "study.kappa")
        hooks = edit.hooks(n_options=len(question.options))
        stages["after"] = engine(fwd_hooks=[*fwd_hooks, *hooks])
    require_same_stream(probes.origin, stages["before"].model.description)
    prompter = stages["before"].prompter
    (prompt,) = stages["before"].reasoned([prompter.prompt(question, rotation)])
    records = []
    for stage in stages:
        row = stages[stage].collect([prompt])
        require_match(probes, row)
        assert row.lens_logits is not None
        for layer in range(row.n_layers):
            readings = (*read_layer(probes, row, layer), row.lens_logits[:, layer])
            for reader, logits in zip(("knowledge", "prediction", "lens"), readings, strict=True):
                for slot, probability in enumerate(logits[0].softmax(-1).tolist()):
                    option = prompter.format.symbols[slot], question.options[prompt.order[slot]]
                    records.append(
                        (stage, reader, layer, *option, slot == prompt.answer, probability)
                    )
    columns = ["stage", "reader", "layer", "option", "text", "is_answer", "probability"]
    return pd.DataFrame(records, columns=columns)
