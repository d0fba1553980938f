"""The finding in plain words. Every "yes" rests on an interval that lies above zero."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from kappa_lens.probing.probes import read_knowledge
from kappa_lens.study.controls.robustness import Robustness
from kappa_lens.study.runner import Fold
from kappa_lens.study.scores import BLIND, SUFFIXES, Control, Guess, Scores
from kappa_lens.study.verdict import headline
from kappa_lens.study.verdict.decomposition import GapDecomposition
from kappa_lens.study.verdict.phrases import (
    CONTROL_TITLES,
    TITLES,
    Answer,
    doubted,
    no_better,
    opening,
)

_QUESTIONS = {
    "gap": "Is there a gap?",
    "needs_question": "Does it need the question?",
    "closed": "Does KAPPA close it?",
    "beats_baselines": "Does KAPPA beat the cheaper fixes?",
    "harm": "Does the edit harm anything else?",
    "knew": "Did the model know?",
}
_CHEAPER = (*BLIND, "model_plus_shortcut", "cloze", "true_false", "few_shot")
_NO_CONTROLS = "not checked", "The controls were not run."
_NEGLIGIBLE = 0.05  # "no" needs an interval that rules out this much
# The best of several floors passes chance by luck now and then, so it must do so by a margin.
_LEAK_MARGIN = 0.05
_CLOSED = 0.75
_HARMLESS_KL = 0.01  # nats a token


@dataclass(frozen=True)
class Case:
    """What is judged.

    Attributes:
        probe: The probe whose gap the verdicts are about.
        edit: The study's own edit. With the option probe, the portable one is judged in its place.
        edited: The methods that make an edit in some fold.
        rivals: The baselines and the user's methods that have a score.
        layer: The knowledge probe's, or None where folds have chosen their own.
    """

    probe: str
    edit: str
    edited: Collection[str]
    rivals: Sequence[str] = ()
    layer: int | None = None

    @property
    def judged_edit(self) -> str:
        return "kappa-portable" if self.probe == "option_probe" else self.edit


def probe_to_judge(fold: Fold, seed: int) -> str:
    """The knowledge probe, unless on validation only the option probe shows a gap."""
    if fold.probes.option is None or "kappa-label-free" in fold.tested:
        return "knowledge_probe"
    rows = fold.activations.split("validation")
    logits = {"base": rows.option_logits, "knowledge_probe": read_knowledge(fold.probes, rows)}
    scores = Scores(rows, logits | {"option_probe": fold.probes.read_options(rows)}, seed)
    with_gap = (p for p in ("knowledge_probe", "option_probe") if _gap(scores, p)[0] == "yes")
    return next(with_gap, "knowledge_probe")


def verdict(
    scores: Scores, case: Case, robustness: Robustness, account: GapDecomposition | None = None
) -> dict[str, Any]:
    if scores.has_answers:
        answers, summary = _answers(scores, case, account), _summary(scores, case)
    else:
        answers = dict.fromkeys(_QUESTIONS, ("not checked", "No answers."))
        summary = headline.without_answers(scores)
    answers["harm"] = _harm(case.edit, robustness)
    return {
        "summary": summary,
        "probe": case.probe,
        "edit": case.judged_edit,
        "answers": [
            {"key": key, "question": question, "answer": answers[key][0], "reason": answers[key][1]}
            for key, question in _QUESTIONS.items()
        ],
    }


def _answers(scores: Scores, case: Case, account: GapDecomposition | None) -> dict[str, Answer]:
    """Each rests on those before it, so that they cannot contradict each other."""
    edit, gap = case.judged_edit, _gap(scores, case.probe)
    later = {
        "needs_question": _needs_question(scores, case.probe),
        "closed": _above_guessing(scores, edit, _closed(scores, case)),
        "beats_baselines": _above_guessing(scores, edit, _beats_baselines(scores, case)),
        "knew": account.answer() if account else _NO_CONTROLS,
    }
    if later["needs_question"][0] == "no" and later["knew"][0] == "yes":
        later["knew"] = "partly", f"{later['knew'][1]} But the options alone give as much."
    if gap[0] != "yes":
        later = {key: doubted(a, "But there is no clear gap.") for key, a in later.items()}
    if case.probe == "option_probe":
        why = "On validation the knowledge probe showed none, so it is not judged."
        gap = gap[0], f"{gap[1]} {why}"
    return {"gap": gap} | later


def _summary(scores: Scores, case: Case) -> str:
    gap, needs_question = (ask(scores, "knowledge_probe")[0] for ask in (_gap, _needs_question))
    sentences = [
        headline.about_probe(scores, gap, needs_question, case.layer),
        headline.about_edit(scores, case.edit, case.edit in case.edited),
    ]
    if "option_probe" in scores.logits and "kappa-portable" in scores.logits:
        sentences.append(headline.about_portable(scores, "kappa-portable" in case.edited))
    if scores.controls(["cloze"]):
        sentences.append(headline.about_cloze(scores))
    return " ".join(sentences)


def _above_guessing(scores: Scores, name: str, answer: Answer) -> Answer:
    if guess := scores.unbeaten_guess(name):
        return doubted(answer, f"But {TITLES[name]} is {no_better(scores, guess)}.")
    return answer


def _gap(scores: Scores, probe: str) -> Answer:
    gain = scores.gain(probe)
    reason = (
        f"{opening(TITLES[probe])} scores {scores.accuracy(probe):.1%} and the model "
        f"{scores.accuracy('base'):.1%} ({gain.in_points()})."
    )
    return _above_guessing(scores, probe, (gain.is_positive(_NEGLIGIBLE), reason))


def _needs_question(scores: Scores, probe: str) -> Answer:
    if not (floors := scores.controls(BLIND)):
        return _NO_CONTROLS
    floor, own_floor = scores.best(floors), Control(f"choices_only{SUFFIXES[probe]}")
    lead, leak = scores.gain(probe, floor), scores.gain(floor, Guess.CHANCE)
    reason = (
        f"The best that the options alone give is {scores.accuracy(floor):.1%}, by "
        f"{CONTROL_TITLES[floor.name]}; chance is {scores.accuracy(Guess.CHANCE):.1%}. "
        f"{opening(TITLES[probe])} against that: {lead.in_points()}."
    )
    if not (leak.low > 0 and leak.value > _LEAK_MARGIN):
        answer = "yes" if lead.low > 0 else "unclear", reason
    elif lead.low > 0:
        answer = "partly", f"The options alone give some answers away. {reason}"
    elif scores.gain(probe, own_floor).low > 0:
        fall = f"But without the question the probe falls to {scores.accuracy(own_floor):.1%}."
        answer = "partly", f"The options alone give some answers away. {reason} {fall}"
    else:
        answer = "no", f"The answer can be told from the options alone. {reason}"
    return _above_guessing(scores, probe, answer)


def _closed(scores: Scores, case: Case) -> Answer:
    edit = case.judged_edit
    if not (is_edited := edit in case.edited) or scores.overflows(edit):
        return "unclear" if is_edited else "no", headline.about_edit(scores, edit, is_edited)
    gain, gap = scores.gain(edit), scores.gain(case.probe).value
    reason = f"With {TITLES[edit]} the model scores {scores.accuracy(edit):.1%}"
    reason += f" ({gain.in_points()})"
    if gain.low <= 0 or gap <= 0:
        return gain.is_positive(_NEGLIGIBLE), f"{reason}."
    answer = "yes" if gain.value >= _CLOSED * gap else "partly"
    share = "all" if gain.value >= gap else f"{gain.value / gap:.0%}"
    return answer, f"{reason}, which is {share} of the distance to the probe."


def _beats_baselines(scores: Scores, case: Case) -> Answer:
    edit = case.judged_edit
    if not case.rivals or scores.overflows(edit):
        return "not checked", "The edit has no score." if case.rivals else "No baseline was run."
    rivals: list[Hashable] = [*case.rivals, *scores.controls(_CHEAPER)]
    rival = scores.best(rivals)
    lead = scores.gain(edit, rival)
    answer = (
        lead.is_positive(_NEGLIGIBLE),
        f"The best of them is {_title(rival)}, at {scores.accuracy(rival):.1%}. "
        f"{opening(TITLES[edit])} against that: {lead.in_points()}.",
    )
    for other in ("base", *rivals):
        if (margin := scores.gain(edit, other)).low <= 0:
            doubt = f"But its lead over {_title(other)} is within noise ({margin.in_points()})."
            return doubted(answer, doubt)
    return answer


def _title(rival: Hashable) -> str:
    if isinstance(rival, Control):
        return CONTROL_TITLES[rival.name]
    return TITLES["base"] if rival == "base" else str(rival)


def _harm(edit: str, robustness: Robustness) -> Answer:
    """Of the portable edit where there is one, since that is the one to leave on."""
    if edit not in robustness.text_kl:
        return "not checked", "That needs the controls, on a model without hooks of your own."
    worst = {name: robustness.worst_kl(name) or 0.0 for name in robustness.text_kl}
    judged = "kappa-portable" if robustness.texts and "kappa-portable" in worst else edit
    texts = "prose, code and lists by at most" if robustness.texts else "prose by"
    reason = f"Left on, {TITLES[judged]} changes {texts} {worst[judged]:.3f} nats a token"
    reason += "." if judged == edit else f", where {TITLES[edit]} reaches {worst[edit]:.3f}."
    formats = [row for row in robustness.formats if row["name"] == judged]
    hurt = [row["format"] for row in formats if row["gain_high"] < 0]
    if hurt:
        reason += f" It lowers accuracy in these prompt formats: {', '.join(hurt)}."
    elif formats:
        reason += f" It clearly lowers accuracy in none of {len(formats)} other prompt formats."
    answer, found = _harm_to_answers(judged, robustness)
    reason = f"{found} {reason}".lstrip()
    if judged != edit and (failed := _failed_checks(edit, robustness)):
        reason += f" {opening(TITLES[edit])} does worse on {failed}."
    return "yes" if worst[judged] > _HARMLESS_KL or hurt else answer, reason


def _harm_to_answers(edit: str, robustness: Robustness) -> Answer:
    """For "no", each check must rule out a loss of `_NEGLIGIBLE`, or find no changed answer."""
    rows, title = [row for row in robustness.harm if row["name"] == edit], opening(TITLES[edit])
    if failed := _failed_checks(edit, robustness):
        return "yes", f"{title} does worse than the unedited model on {failed}."
    if unsure := [row for row in rows if row["changed"] and row["gain_low"] < -_NEGLIGIBLE]:
        return "unclear", f"{title} may do worse than the unedited model on {_listed(unsure)}."
    checks = ", ".join(row["check"] for row in rows)
    return "no", f"{title} does no worse than the unedited model on: {checks}." if rows else ""


def _failed_checks(edit: str, robustness: Robustness) -> str:
    return _listed([row for row in robustness.harm if row["name"] == edit and row["gain_high"] < 0])


def _listed(rows: Sequence[dict[str, Any]]) -> str:
    return ", ".join(f"{r['check']} ({r['base_score']:.0%} to {r['score']:.0%})" for r in rows)
