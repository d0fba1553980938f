"""What a study's edits do outside its prompts: in other prompt formats, and on other text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from kappa_lens.data.prompts import questions_of, with_answer_at
from kappa_lens.data.questions import Question
from kappa_lens.edits.base import Edit
from kappa_lens.edits.option_lists.lists import ALPHABETS
from kappa_lens.engine import Engine
from kappa_lens.study.config import Plan
from kappa_lens.study.controls.harm import measure_harm
from kappa_lens.study.controls.side_effects import TEXTS, text_divergences
from kappa_lens.study.runner import Fold
from kappa_lens.study.scores import Scores

_FEWEST_ASKED = 30  # questions a format
_ASKED_SHARE = 1 / 12  # of the test's prompts, so that six formats cost half as much as it


@dataclass(frozen=True)
class Robustness:
    """All are empty where the controls were not run.

    Attributes:
        text_kl: Every edit's divergence on prose.
        texts: The divergence of both KAPPAs, and of LoReFT, on each kind of text.
        formats: Their accuracy and the model's in each other prompt format.
        harm: What `measure_harm` finds of them.
    """

    text_kl: Mapping[str, float] = field(default_factory=dict)
    texts: list[dict[str, Any]] = field(default_factory=list)
    formats: list[dict[str, Any]] = field(default_factory=list)
    harm: list[dict[str, Any]] = field(default_factory=list)

    def worst_kl(self, name: str) -> float | None:
        """Over the kinds of text."""
        found = [row["kl"] for row in self.texts if row["name"] == name]
        return max(found, default=self.text_kl.get(name))

    def formats_accuracy(self, name: str) -> float | None:
        found = [row["accuracy"] for row in self.formats if row["name"] == name]
        return fmean(found) if found else None


def measure_robustness(engine: Engine, plan: Plan, fold: Fold) -> Robustness:
    text_kl = text_divergences(engine, fold.edits)
    rivals = ["kappa-portable"] * plan.portable + ["loreft"] * ("loreft" in plan.extras)
    edits = {name: fold.edits[name] for name in (plan.edit, *rivals) if name in fold.edits}
    harm = []
    if not engine.model.user_points and any(edit.layers for edit in edits.values()):
        most = fold.probes.origin["most_options"]
        harm = measure_harm(engine, {"base": fold.edits["base"], **edits}, most, plan.seed)
    if len(edits) < 2:
        return Robustness(text_kl, harm=harm)
    texts = []
    for kind in TEXTS if text_kl else ():
        found = text_kl if kind == "prose" else text_divergences(engine, edits, kind)
        texts += [{"text": kind, "name": name, "kl": found[name]} for name in edits]
    train, test = (questions_of(fold.activations.split(s).prompts) for s in ("train", "test"))
    wanted = max(_FEWEST_ASKED, int(_ASKED_SHARE * len(fold.activations.rows("test"))))
    spaced = test[:: max(1, len(test) // wanted)][:wanted]
    # One order each, with the answer in every slot in turn.
    asked = [with_answer_at(question, slot) for slot, question in enumerate(spaced)]
    formats = []
    for name, changes in _other_formats(engine, train).items():
        asker = engine.with_format(orders=1, reasoning=0, **changes)
        # A user's hooks may rely on the study's prompts, as may the room in the context.
        if not engine.model.user_points and all(map(asker.prompter.can_show, asked)):
            rows = _score(asker, asked, {"base": fold.edits["base"], **edits}, plan.seed)
            formats += [{"format": name, "questions": len(asked)} | row for row in rows]
    return Robustness(text_kl, texts, formats, harm)


def _other_formats(engine: Engine, train: Sequence[Question]) -> dict[str, dict[str, Any]]:
    """Each is one change to the study's format."""
    fitted = engine.prompter.format
    most = max(len(question.options) for question in (*train, *fitted.examples))
    _, letters, numbers = ALPHABETS
    symbols = letters if fitted.symbols[0] == "1" or most > 9 else numbers[:9]
    examples = [with_answer_at(train[0], 1), with_answer_at(train[-1], 0)]
    formats: dict[str, dict[str, Any]] = {
        "system prompt": {"system": "You are sitting an exam. Work carefully and be brief."},
        "reworded": {"instruction": "Read the question below, and decide which option is best."},
        "other prefix": {"answer_prefix": "The correct option is ("},
        "other symbols": {"symbols": symbols},
        "no examples" if fitted.examples else "two examples": {
            "examples": [] if fitted.examples else examples
        },
    }
    if engine.prompter.uses_chat:
        formats["no chat template"] = {"chat": False}
    return {name: change for name, change in formats.items() if replace(fitted, **change) != fitted}


def _score(
    engine: Engine, questions: Sequence[Question], edits: Mapping[str, Edit], seed: int
) -> list[dict[str, Any]]:
    prompts = engine.prompts(questions)
    found = dict(
        zip(edits, engine.steer(prompts, list(edits.values()), "Other formats"), strict=True)
    )
    logits = {name: outcome.option_logits for name, outcome in found.items()}
    scores = Scores(engine.collect(prompts), logits, seed)
    return [
        {"name": name, "accuracy": scores.accuracy(name)}
        | scores.gain(name).columns()
        | {"next_token_accuracy": (scores.correct[name] * outcome.top_is_option).mean().item()}
        for name, outcome in found.items()
    ]
