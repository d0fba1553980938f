"""One question, layer by layer."""

from typing import Any

import pandas as pd

from kappa_lens.collection import Collector
from kappa_lens.errors import KappaLensError
from kappa_lens.methods.edit import Edit, require_compatible
from kappa_lens.model_cache import ModelCache
from kappa_lens.models.model import Model
from kappa_lens.probes import Probes
from kappa_lens.prompts import fitted_format
from kappa_lens.questions.question import Question
from kappa_lens.reasoning import reasoned


def trace_question(
    model: Any, probes: Probes, question: Question, edit: Edit | None = None, *, rotation: int = 0
) -> pd.DataFrame:
    """Each option's probability under both probes and the logit lens, before and after `edit`."""
    count = len(question.options)
    if probes.hook_point not in ("resid_pre", "resid_mid", "resid_post"):
        raise KappaLensError(
            f"A trace needs probes on the residual stream, not {probes.hook_point}."
        )
    stages = {"before": Model(model)}
    if edit is not None:
        stages["after"] = Model(model, edit.hooks(n_options=count))
    require_compatible(probes.origin, stages["before"])
    prompter = stages["before"].prompter(fitted_format([probes]))
    asked, cache = [prompter.prompt(question, rotation)], ModelCache(stages["before"])
    (prompt,) = reasoned(stages["before"], prompter, asked, cache, progress=False)
    position = probes.origin.get("position", -1)
    records = []
    for stage, wrapped in stages.items():
        collector = Collector(
            wrapped, prompter, [prompt], probes.hook_point, position, fast=False, progress=False
        )
        row = collector.run([0], "Tracing")
        probes._require_match(row)
        assert row.lens_logits is not None
        for layer in range(row.n_layers):
            readings = (*probes._logits(row, layer), row.lens_logits[:, layer])
            for reader, logits in zip(("knowledge", "prediction", "lens"), readings, strict=True):
                for slot, probability in enumerate(logits[0].softmax(-1).tolist()):
                    option = prompter.format.symbols[slot], question.options[prompt.order[slot]]
                    records.append(
                        (stage, reader, layer, *option, slot == prompt.answer, probability)
                    )
    columns = ["stage", "reader", "layer", "option", "text", "is_answer", "probability"]
    return pd.DataFrame(records, columns=columns)
