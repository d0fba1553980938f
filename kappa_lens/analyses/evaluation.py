"""Score frozen probes and edits under a user's hooks, or on other questions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from torch import Tensor

from kappa_lens.activations import Activations
from kappa_lens.collection import Collector
from kappa_lens.errors import KappaLensError
from kappa_lens.maths.intervals import accuracy_lead
from kappa_lens.maths.options import accuracy, agreement, divergence
from kappa_lens.methods.edit import Edit, require_compatible
from kappa_lens.model_cache import ModelCache
from kappa_lens.models.model import Hook, Model
from kappa_lens.probes import Probes, require_answers
from kappa_lens.prompts import PromptFormat, fitted_format
from kappa_lens.questions.question import Question
from kappa_lens.questions.splits import select_split
from kappa_lens.reasoning import reasoned
from kappa_lens.study.result import Study


def evaluate(
    model: Any,
    fitted: Study | Probes | Edit | Mapping[str, Probes | Edit],
    questions: Iterable[Question] | None = None,
    *,
    fwd_hooks: Sequence[Hook] = (),
    split: str | None = "test",
    prompt_format: PromptFormat | None = None,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """One row for the model, each knowledge probe (at its best layer) and each edit. No refitting.

    `accuracy` is measured under `fwd_hooks`, and `difference` is its paired difference from the
    run without them; `gain` is over the model under the same hooks. Both have 95% intervals.
    The questions are by default the study's own test split. Of those that you pass, any that were
    fitted or tuned on are left out, unless `split` is None.
    """
    parts = _named(fitted)
    origins = [part.origin for part in parts.values()] if questions is not None else []
    if questions is None:
        if not isinstance(fitted, Study):
            raise KappaLensError("Only a Study brings its own questions; pass questions too.")
        questions = [p.question for p in fitted.activations.prompts if p.rotation == 0]
    probes = {name: part for name, part in parts.items() if isinstance(part, Probes)}
    edits = {name: part for name, part in parts.items() if isinstance(part, Edit)}
    points = {(own.hook_point, own.origin.get("position", -1)) for own in probes.values()}
    if len(points) > 1 or any(position is None for _, position in points):
        raise KappaLensError(
            "evaluate needs probes that share one hook point and one fixed position; for others, "
            "use measure_gap on activations from collect(fwd_hooks=)."
        )
    hook_point, position = points.pop() if points else ("resid_post", -1)
    models = [Model(model, fwd_hooks), *([Model(model)] if fwd_hooks else [])]
    for part in parts.values():
        require_compatible(part.origin, models[0])
    prompter = models[0].prompter(prompt_format or fitted_format(parts.values()))
    prompts = prompter.prompts(chosen := select_split(questions, split, origins))

    def score(own: Model) -> tuple[Activations, dict[str, Tensor]]:
        cache = ModelCache(own)
        shown = reasoned(own, prompter, prompts, cache, progress)
        collector = Collector(
            own, prompter, shown, hook_point, position, cache=cache, progress=progress
        )
        require_answers(collector.table)
        rows, outcomes = collector.steer(range(len(prompts)), list(edits.values()), "Evaluating")
        read = {name: own_probes._read(rows) for name, own_probes in probes.items()}
        edited = {name: o.option_logits for name, o in zip(edits, outcomes, strict=True)}
        return rows, {"base": rows.option_logits} | read | edited

    runs = [score(own) for own in models]
    rows, logits = runs[0]
    unhooked = runs[-1][1]

    records = []
    for name, own in logits.items():
        record = {"name": name, "questions": len(chosen), "accuracy": accuracy(own, rows.answers)}
        record["unhooked_accuracy"] = accuracy(unhooked[name], rows.answers)
        for column, other in (("difference", unhooked[name]), ("gain", logits["base"])):
            record |= accuracy_lead(own, other, rows.answers, rows.clusters, seed).columns(column)
        if probes:
            knowledge = logits[next(iter(probes))]
            record |= {
                "agr": agreement(logits[name], knowledge),
                "kld": divergence(logits[name], knowledge),
            }
        records.append(record)
    return pd.DataFrame(records)


def _named(fitted: Any) -> dict[str, Probes | Edit]:
    if isinstance(fitted, Study):
        return {"knowledge_probe": fitted.probes, **fitted.edits}
    if isinstance(fitted, Probes):
        return {"knowledge_probe": fitted}
    if isinstance(fitted, Edit):
        return {type(fitted).__name__.lower(): fitted}
    usable = isinstance(fitted, Mapping) and "base" not in fitted
    if usable and all(isinstance(part, Probes | Edit) for part in fitted.values()):
        return dict(fitted)
    raise KappaLensError(
        "Pass a Study, Probes, an edit, or a dict of probes and edits with names other than 'base'."
    )
