"""Try a study's edits in other prompt formats, on other text, and on the harm checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from kappa_lens.data.prompts import Prompt, questions_of, with_answer_at
from kappa_lens.data.questions import Question
from kappa_lens.edits.base import Edit
from kappa_lens.edits.option_lists.lists import ALPHABETS
from kappa_lens.engine import Engine
from kappa_lens.study.config import StudyConfig
from kappa_lens.study.fold import Fold
from kappa_lens.study.harm.checks import measure_harm
from kappa_lens.study.harm.texts import TEXTS, text_divergences
from kappa_lens.study.methods import study_edit
from kappa_lens.study.scores import BASE, Scores

HARMLESS_KL = 0.01  # nats a token
_FEWEST_ASKED = 30  # questions a format
_ASKED_SHARE = 1 / 12  # of the test's prompts, so that six formats cost half as much as it
_N_FORMATS = 6
_HARM_TOKENS = 22_000  # in the four checks, with a usual tokenizer


@dataclass(frozen=True)
class Robustness:
    """What the edits do outside the study's prompts. It is empty where that was not checked.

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
        """Return an edit's largest divergence over the kinds of text."""
        found = [row["kl"] for row in self.texts if row["name"] == name]
        return max(found, default=self.text_kl.get(name))

    def formats_accuracy(self, name: str) -> float | None:
        found = [row["accuracy"] for row in self.formats if row["name"] == name]
        return fmean(found) if found else None


def measure_robustness(engine: Engine, config: StudyConfig, fold: Fold) -> Robustness:
    """Try the study's edit, and any others that are checked for harm, outside its prompts."""
    text_kl = text_divergences(engine, fold.edits)
    names = [study_edit(config).name]
    names += [method.name for method in fold.methods if method.is_checked_for_harm]
    edits = {name: fold.edits[name] for name in names}
    with_base = {BASE: fold.edits[BASE], **edits}
    if engine.model.user_points:  # a user's hooks may rely on the study's prompts
        return Robustness()

    harm = []
    if any(edit.layers for edit in edits.values()):
        harm = measure_harm(engine, with_base, fold.probes.origin["most_options"], config.seed)
    may_be_harmless = any(edits[name].layers and text_kl[name] <= HARMLESS_KL for name in edits)
    if len(edits) < 2 and not may_be_harmless:  # the rest could change no verdict
        return Robustness(text_kl, harm=harm)
    texts = []
    for kind in TEXTS:
        found = text_kl if kind == "prose" else text_divergences(engine, edits, kind)
        texts += [{"text": kind, "name": name, "kl": found[name]} for name in edits]
    return Robustness(text_kl, texts, _in_other_formats(engine, fold, with_base), harm)


def expected_tokens(test: Sequence[Prompt]) -> float:
    """Roughly count the tokens that `measure_robustness` runs in a study with these prompts."""
    n_asked = min(_n_asked(len(test)), len(questions_of(test)))
    return _HARM_TOKENS + _N_FORMATS * n_asked * fmean(len(prompt.tokens) for prompt in test)


def _n_asked(n_test_prompts: int) -> int:
    return max(_FEWEST_ASKED, int(_ASKED_SHARE * n_test_prompts))


def _in_other_formats(
    engine: Engine, fold: Fold, edits: Mapping[str, Edit]
) -> list[dict[str, Any]]:
    """Score the edits on some test questions, in each other format that fits the context."""
    train = questions_of(fold.activations.split("train").prompts)
    test = questions_of(fold.scores.rows.prompts)
    wanted = _n_asked(len(fold.scores.rows))
    spaced = test[:: max(1, len(test) // wanted)][:wanted]
    # One order each, with the answer in every slot in turn.
    asked = [with_answer_at(question, slot) for slot, question in enumerate(spaced)]
    formats = []
    for name, changes in _other_formats(engine, train).items():
        asker = engine.with_format(orders=1, reasoning=0, **changes)
        if all(map(asker.prompter.can_show, asked)):
            rows = _score(asker, asked, edits, fold.scores.seed)
            formats += [{"format": name, "questions": len(asked)} | row for row in rows]
    return formats


def _other_formats(engine: Engine, train: Sequence[Question]) -> dict[str, dict[str, Any]]:
    """List the other formats, each of which is one change to the study's."""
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
    }
    if fitted.examples:
        formats["no examples"] = {"examples": []}
    else:
        formats["two examples"] = {"examples": examples}
    if engine.prompter.uses_chat:
        formats["no chat template"] = {"chat": False}
    return {name: change for name, change in formats.items() if replace(fitted, **change) != fitted}


def _score(
    engine: Engine, questions: Sequence[Question], edits: Mapping[str, Edit], seed: int
) -> list[dict[str, Any]]:
    prompts = engine.prompts(questions)
    outcomes = engine.steer(prompts, list(edits.values()), "Other formats")
    found = dict(zip(edits, outcomes, strict=True))
    logits = {name: outcome.option_logits for name, outcome in found.items()}
    scores = Scores.of(engine.collect(prompts), logits, seed)
    return [
        {"name": name, "accuracy": scores.accuracy(name)}
        | scores.gain(name).columns()
        | {"next_token_accuracy": (scores.correct[name] * outcome.top_is_option).mean().item()}
        for name, outcome in found.items()
    ]
