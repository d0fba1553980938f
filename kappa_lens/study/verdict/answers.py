"""Answer the six questions of the verdict. Every "yes" rests on an interval above zero."""

from collections.abc import Sequence
from typing import Any

from kappa_lens.probing.kinds import KnowledgeProbe, OptionProbe, Probe
from kappa_lens.study.catalogue import title_of
from kappa_lens.study.controls.probes import ChoicesOnly
from kappa_lens.study.controls.run import CONTROL_INFOS
from kappa_lens.study.fold import Fold
from kappa_lens.study.harm.robustness import Robustness
from kappa_lens.study.methods import LABEL_FREE_KAPPA
from kappa_lens.study.scores import BASE, CHANCE, Scores
from kappa_lens.study.verdict.case import Case
from kappa_lens.study.verdict.decomposition import GapDecomposition
from kappa_lens.study.verdict.gap import judge_gap
from kappa_lens.study.verdict.harm import judge_harm
from kappa_lens.study.verdict.headline import headline, headline_without_answers
from kappa_lens.study.verdict.phrases import (
    NEGLIGIBLE,
    Answer,
    above_guessing,
    no_edit,
    overflowed,
    subject,
)

_QUESTIONS = {
    "gap": "Does {probe} show a gap?",
    "needs_question": "Does {probe} need the question?",
    "closed": "Does {edit} close {probe}'s gap?",
    "beats_baselines": "Does {edit} beat the cheaper fixes?",
    "harm": "Does {edit} harm anything else?",
    "knew": "Did the model know what {probe} reads?",
}
_BLIND = [info.name for info in CONTROL_INFOS if info.is_blind]
_CHEAPER_FIXES = [info.name for info in CONTROL_INFOS if info.is_blind or info.is_cheaper_fix]
_WITNESSES = [info.name for info in CONTROL_INFOS if info.is_witness]
_PENDING = Answer("pending", "The controls have not finished.")
_NO_CONTROLS = Answer("not checked", "The controls were not run.")
# The best of several blind controls passes chance by luck now and then, so it needs a margin.
_LEAK_MARGIN = 0.05
_CLOSED = 0.75  # of the gap


def probe_to_judge(fold: Fold) -> type[Probe]:
    """Choose the knowledge probe, unless on validation only the option probe shows a gap."""
    if OptionProbe.name not in fold.tested or LABEL_FREE_KAPPA.name in fold.tested:
        return KnowledgeProbe
    rows = fold.activations.split("validation")
    logits: dict[str, Any] = {BASE: rows.option_logits}
    for kind in (KnowledgeProbe, OptionProbe):
        logits[kind.name] = fold.tested[kind.name].validation_logits
        if judge_gap(Scores.of(rows, logits, fold.scores.seed), kind).answer == "yes":
            return kind
    return KnowledgeProbe


def verdict(
    scores: Scores, case: Case, robustness: Robustness, parts: GapDecomposition | None = None
) -> dict[str, Any]:
    """Return the `verdict` of results.json: a summary, and each question with its answer."""
    if scores.has_answers:
        answers = _answers(scores, case, parts)
        summary = headline(scores, case, answers)
    else:
        answers = dict.fromkeys(_QUESTIONS, Answer("not checked", "The test has no answers."))
        summary = headline_without_answers(scores, case)
    answers["harm"] = judge_harm(case, robustness)
    if case.is_pending and case.edit_to_use in case.saved:
        answers["harm"] = _PENDING
    return {
        "summary": summary,
        "probe": case.probe.name,
        "edit": case.judged_edit,
        "answers": [_record(key, answers[key], case) for key in _QUESTIONS],
    }


def _record(key: str, answer: Answer, case: Case) -> dict[str, Any]:
    """Return one verdict, with the probe and the edit that its question names."""
    question = _QUESTIONS[key]
    edit = case.edit_to_use if key == "harm" else case.judged_edit
    return {
        "key": key,
        "question": question.format(probe=case.probe.title, edit=title_of(edit)),
        "probe": case.probe.name if "{probe}" in question else None,
        "edit": edit if "{edit}" in question else None,
        **answer._asdict(),
    }


def _answers(scores: Scores, case: Case, parts: GapDecomposition | None) -> dict[str, Answer]:
    """Answer each question in the light of those before it, so that none contradicts another."""
    edit, gap = case.judged_edit, judge_gap(scores, case.probe)
    has_gap = gap.answer == "yes"
    needs_question = _unless_skipped(_needs_question(scores, case.probe), case, _BLIND)
    needs_question = _unless_skipped(needs_question, case, [ChoicesOnly.name], doubted=["no"])
    knew = parts.answer() if parts else _NO_CONTROLS
    knew = _unless_skipped(knew, case, _BLIND)
    if knew.answer == "no":  # which a witness could have overturned
        knew = _unless_skipped(knew, case, _WITNESSES, doubted=["no"])
    beats_baselines = above_guessing(scores, edit, _beats_baselines(scores, case))
    if needs_question.answer == "no" and knew.answer == "yes":
        knew = Answer("partly", f"{knew.reason} But the options alone give as much.")
    later = {
        "needs_question": needs_question,
        "closed": above_guessing(scores, edit, _closed(scores, case, has_gap)),
        "beats_baselines": _unless_skipped(beats_baselines, case, _CHEAPER_FIXES),
        "knew": knew,
    }
    if case.is_pending:
        later |= dict.fromkeys(["needs_question", "beats_baselines", "knew"], _PENDING)
    if not has_gap:
        doubt = "But there is no gap." if gap.answer == "no" else "But there is no clear gap."
        later = {key: each.doubted(doubt) for key, each in later.items()}
    if case.probe is OptionProbe:
        why = "On validation the knowledge probe showed no gap, so it is not judged."
        gap = Answer(gap.answer, f"{gap.reason} {why}")
    return {"gap": gap} | later


def _unless_skipped(
    answer: Answer, case: Case, controls: Sequence[str], doubted: Sequence[str] = ("yes", "partly")
) -> Answer:
    """Make an answer "unclear" if one of the controls that could have changed it was left out."""
    skipped = [name for name in controls if name in case.skipped]
    if not skipped or answer.answer not in doubted:
        return answer
    return Answer("unclear", f"{answer.reason} But you left out {', '.join(skipped)}.")


def _needs_question(scores: Scores, probe: type[Probe]) -> Answer:
    if not scores.among(_BLIND):
        return _NO_CONTROLS
    shortcut, own_blind = scores.best(scores.among(_BLIND)), ChoicesOnly.name_for(probe)
    lead, leak = scores.gain(probe.name, shortcut), scores.gain(shortcut, CHANCE)
    reason = (
        f"The best that the options alone give is {scores.accuracy(shortcut):.1%}, by "
        f"{title_of(shortcut)}; chance is {scores.accuracy(CHANCE):.1%}. "
        f"{subject(probe.name)} against that: {lead.in_points()}."
    )
    if not (leak.low > 0 and leak.value > _LEAK_MARGIN):
        answer = Answer("yes" if lead.low > 0 else "unclear", reason)
    elif lead.low > 0:
        answer = Answer("partly", f"The options alone give some answers away. {reason}")
    elif own_blind in scores.results and scores.gain(probe.name, own_blind).low > 0:
        fall = f"But without the question the probe falls to {scores.accuracy(own_blind):.1%}."
        answer = Answer("partly", f"The options alone give some answers away. {reason} {fall}")
    else:
        answer = Answer("no", f"The answer can be told from the options alone. {reason}")
    return above_guessing(scores, probe.name, answer)


def _closed(scores: Scores, case: Case, has_gap: bool) -> Answer:
    edit = case.judged_edit
    if edit not in case.edited:
        return Answer("no", no_edit(edit))
    if scores.overflows(edit):
        return Answer("unclear", overflowed(edit))
    gain, gap = scores.gain(edit), scores.gain(case.probe.name).value
    title = title_of(edit) if case.n_folds == 1 else f"{title_of(edit)}, tuned anew in each fold,"
    reason = f"With {title} the model scores {scores.accuracy(edit):.1%} ({gain.in_points()})"
    if gain.low <= 0 or not has_gap:
        return Answer(gain.is_positive(NEGLIGIBLE), f"{reason}.")
    answer = "yes" if gain.value >= _CLOSED * gap else "partly"
    share = "all" if gain.value >= gap else f"{gain.value / gap:.0%}"
    return Answer(answer, f"{reason}, which is {share} of the distance to {case.probe.title}.")


def _beats_baselines(scores: Scores, case: Case) -> Answer:
    edit = case.judged_edit
    if not case.rivals:
        return Answer("not checked", "No baseline was run.")
    if scores.overflows(edit):
        return Answer("not checked", overflowed(edit))
    rivals = [*case.rivals, *scores.among(_CHEAPER_FIXES)]
    best = scores.best(rivals)
    best_fix = f"The best cheaper fix is {title_of(best)}, at {scores.accuracy(best):.1%}."
    if edit not in case.edited:
        return Answer("no", f"{subject(edit)} makes no edit. {best_fix}")
    lead = scores.gain(edit, best)
    reason = f"{best_fix} {subject(edit)} against that: {lead.in_points()}."
    answer = Answer(lead.is_positive(NEGLIGIBLE), reason)
    for other in (BASE, *rivals):
        margin = scores.gain(edit, other)
        if margin.low <= 0:
            return answer.doubted(
                f"But its lead over {title_of(other)} is within noise ({margin.in_points()})."
            )
    return answer
