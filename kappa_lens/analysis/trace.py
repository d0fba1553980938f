"""Trace one question through the layers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.origin import require_same_stream
from kappa_lens.data.prompts import Prompt, fitted_format
from kappa_lens.data.questions import Question
from kappa_lens.edits.base import Edit
from kappa_lens.engine import Engine
from kappa_lens.probing.from_study import probes_of
from kappa_lens.probing.probes import Probes, fitted_position, read_layer, require_match
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook, describe
from kappa_lens.utils.errors import KappaLensError, require_kind


def trace_question(
    model: Any,
    probes: Probes | Study,
    question: Question,
    *,
    edit: Edit | None = None,
    rotation: int = 0,
    options: bool = False,
    fwd_hooks: Sequence[Hook] = (),
) -> pd.DataFrame:
    """Return each option's probability under both probes and the logit lens, at each layer.

    With an `edit`, there are rows for before and after it.

    `options` adds the option probe. `fwd_hooks` apply to both stages, and run before the edit's.
    """
    probes = probes_of(probes)
    require_kind(question, Question, "questions[0]")
    if probes.hook_point not in ("resid_pre", "resid_mid", "resid_post"):
        raise KappaLensError(
            f"A trace needs probes on the residual stream, not {probes.hook_point}."
        )
    new_engine = partial(
        Engine,
        model,
        fitted_format([probes]),
        hook_point=probes.hook_point,
        layers=probes.layers,
        position=fitted_position(probes, "A trace"),
        options=options,
        fast=False,
        progress=False,
    )
    require_same_stream(probes.origin, describe(model))
    stages = {"before": new_engine(fwd_hooks=fwd_hooks)}
    if edit is not None:
        require_kind(edit, Edit, "study.kappa")
        hooks = edit.hooks(model, n_options=len(question.options))
        stages["after"] = new_engine(fwd_hooks=[*fwd_hooks, *hooks])
    prompter = stages["before"].prompter
    (prompt,) = stages["before"].reasoned([prompter.prompt(question, rotation)])
    frames = []
    for stage, engine in stages.items():
        row = engine.collect([prompt])
        require_match(probes, row)
        assert row.lens_logits is not None
        by_layer = [read_layer(probes, row, layer) for layer in row.layers]
        knowledge, prediction = map(torch.cat, zip(*by_layer, strict=True))
        logits = {"knowledge": knowledge, "prediction": prediction, "lens": row.lens_logits[0]}
        if options:
            by_option = [probes.read_options(row, layer) for layer in row.layers]
            logits["option"] = torch.cat(by_option)
        edited = edit.layers if edit and stage == "after" else ()
        symbols = prompter.format.symbols
        frames.append(trace_frame(prompt, symbols, stage, logits, row.layers, edited))
    return pd.concat(frames, ignore_index=True)


def trace_frame(
    prompt: Prompt,
    symbols: Sequence[str],
    stage: str,
    logits: Mapping[str, Float[Tensor, "layer option"]],
    layers: Sequence[int],
    edited: Sequence[int],
) -> pd.DataFrame:
    """Make one stage's rows from each reader's logits at `layers`."""
    by_layer = torch.stack(list(logits.values()), 1).softmax(-1).tolist()
    options = [prompt.question.options[index] for index in prompt.order]
    records = [
        (stage, reader, layer, symbols[slot], options[slot], slot == prompt.answer, probability)
        for layer, by_reader in zip(layers, by_layer, strict=True)
        for reader, probabilities in zip(logits, by_reader, strict=True)
        for slot, probability in enumerate(probabilities)
    ]
    columns = ["stage", "reader", "layer", "option", "text", "is_answer", "probability"]
    frame = pd.DataFrame(records, columns=columns)
    return frame.assign(is_edited=frame["layer"].isin(edited), question=prompt.question.text)
