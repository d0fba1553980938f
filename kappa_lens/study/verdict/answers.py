"""Answer the six questions of the verdict. Every "yes" rests on an interval above zero."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kappa_lens.probing.kinds import KnowledgeProbe, OptionProbe, Probe
from kappa_lens.study.catalogue import title_of
from kappa_lens.study.controls.asking import Cloze
from kappa_lens.study.controls.probes import ChoicesOnly
from kappa_lens.study.controls.run import CONTROL_INFOS
from kappa_lens.study.fold import Fold
from kappa_lens.study.harm.robustness import Robustness
from kappa_lens.study.methods import LABEL_FREE_KAPPA, PORTABLE_KAPPA
from kappa_lens.study.scores import BASE, CHANCE, Scores
from kappa_lens.study.verdict import headline
from kappa_lens.study.verdict.decomposition import GapDecomposition
from kappa_lens.study.verdict.harm import judge_harm
from kappa_lens.study.verdict.phrases import NEGLIGIBLE, Answer, no_better, subject

_QUESTIONS = {
    "gap": "Is there a gap?",
    "needs_question": "Does it need the question?",
    "closed": "Does KAPPA close it?",
    "beats_baselines": "Does KAPPA beat the cheaper fixes?",
    "harm": "Does the edit harm anything else?",
    "knew": "Did the model know?",
}
_BLIND = [info.name for info in CONTROL_INFOS if info.is_blind]
_CHEAPER_FIXES = [info.name for info in CONTROL_INFOS if info.is_blind or info.is_cheaper_fix]
_NO_CONTROLS = Answer("not checked", "The controls were not run.")
# The best of several blind controls passes chance by luck now and then, so it needs a margin.
_LEAK_MARGIN = 0.05
_CLOSED = 0.75  # of the gap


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

    probe: type[Probe]
    edit: str
    edited: Collection[str]
    rivals: Sequence[str] = ()
    layer: int | None = None

    @property
    def judged_edit(self) -> str:
        return PORTABLE_KAPPA.name if self.probe is OptionProbe else self.edit


def probe_to_judge(fold: Fold) -> type[Probe]:
    """Choose the knowledge probe, unless on validation only the option probe shows a gap."""
    if OptionProbe.name not in fold.tested or LABEL_FREE_KAPPA.name in fold.tested:
        return KnowledgeProbe
    rows = fold.activations.split("validation")
    logits: dict[str, Any] = {BASE: rows.option_logits}
    for kind in (KnowledgeProbe, OptionProbe):
        logits[kind.name] = fold.tested[kind.name].validation_logits
        if _gap(Scores.of(rows, logits, fold.scores.seed), kind).answer == "yes":
            return kind
    return KnowledgeProbe


def verdict(
    scores: Scores, case: Case, robustness: Robustness, parts: GapDecomposition | None = None
) -> dict[str, Any]:
    """Return the `verdict` of results.json: a summary, and each question with its answer."""
    if scores.has_answers:
        answers, summary = _answers(scores, case, parts), _summary(scores, case)
    else:
        answers = dict.fromkeys(_QUESTIONS, Answer("not checked", "No answers."))
        summary = headline.without_answers(scores)
    answers["harm"] = judge_harm(case.edit, robustness)
    return {
        "summary": summary,
        "probe": case.probe.name,
        "edit": case.judged_edit,
        "answers": [
            {"key": key, "question": question, **answers[key]._asdict()}
            for key, question in _QUESTIONS.items()
        ],
    }


def _answers(scores: Scores, case: Case, parts: GapDecomposition | None) -> dict[str, Answer]:
    """Answer each question in the light of those before it, so that none contradicts another."""
    edit, gap = case.judged_edit, _gap(scores, case.probe)
    needs_question = _needs_question(scores, case.probe)
    knew = parts.answer() if parts else _NO_CONTROLS
    if needs_question.answer == "no" and knew.answer == "yes":
        knew = Answer("partly", f"{knew.reason} But the options alone give as much.")
    later = {
        "needs_question": needs_question,
        "closed": _above_guessing(scores, edit, _closed(scores, case)),
        "beats_baselines": _above_guessing(scores, edit, _beats_baselines(scores, case)),
        "knew": knew,
    }
    if gap.answer != "yes":
        later = {key: each.doubted("But there is no clear gap.") for key, each in later.items()}
    if case.probe is OptionProbe:
        why = "On validation the knowledge probe showed none, so it is not judged."
        gap = Answer(gap.answer, f"{gap.reason} {why}")
    return {"gap": gap} | later


def _summary(scores: Scores, case: Case) -> str:
    gap = _gap(scores, KnowledgeProbe).answer
    needs_question = _needs_question(scores, KnowledgeProbe).answer
    sentences = [
        headline.describe_probe(scores, gap, needs_question, case.layer),
        headline.describe_edit(scores, case.edit, case.edit in case.edited),
    ]
    if PORTABLE_KAPPA.name in scores.results:
        sentences.append(headline.describe_portable(scores, PORTABLE_KAPPA.name in case.edited))
    if Cloze.name in scores.results:
        sentences.append(headline.describe_cloze(scores))
    return " ".join(sentences)


def _above_guessing(scores: Scores, name: str, answer: Answer) -> Answer:
    """Doubt an answer about a method that does not clearly beat guessing."""
    if guess := scores.unbeaten_guess(name):
        return answer.doubted(f"But {title_of(name)} is {no_better(scores, guess)}.")
    return answer


def _gap(scores: Scores, probe: type[Probe]) -> Answer:
    gain = scores.gain(probe.name)
    reason = (
        f"{subject(probe.name)} scores {scores.accuracy(probe.name):.1%} and the model "
        f"{scores.accuracy(BASE):.1%} ({gain.in_points()})."
    )
    return _above_guessing(scores, probe.name, Answer(gain.is_positive(NEGLIGIBLE), reason))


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
    elif scores.gain(probe.name, own_blind).low > 0:
        fall = f"But without the question the probe falls to {scores.accuracy(own_blind):.1%}."
        answer = Answer("partly", f"The options alone give some answers away. {reason} {fall}")
    else:
        answer = Answer("no", f"The answer can be told from the options alone. {reason}")
    return _above_guessing(scores, probe.name, answer)


def _closed(scores: Scores, case: Case) -> Answer:
    edit = case.judged_edit
    if edit not in case.edited:
        return Answer("no", headline.describe_edit(scores, edit, is_edited=False))
    if scores.overflows(edit):
        return Answer("unclear", headline.describe_edit(scores, edit, is_edited=True))
    gain, gap = scores.gain(edit), scores.gain(case.probe.name).value
    reason = (
        f"With {title_of(edit)} the model scores {scores.accuracy(edit):.1%} ({gain.in_points()})"
    )
    if gain.low <= 0 or gap <= 0:
        return Answer(gain.is_positive(NEGLIGIBLE), f"{reason}.")
    answer = "yes" if gain.value >= _CLOSED * gap else "partly"
    share = "all" if gain.value >= gap else f"{gain.value / gap:.0%}"
    return Answer(answer, f"{reason}, which is {share} of the distance to the probe.")


def _beats_baselines(scores: Scores, case: Case) -> Answer:
    edit = case.judged_edit
    if not case.rivals:
        return Answer("not checked", "No baseline was run.")
    if scores.overflows(edit):
        return Answer("not checked", "The edit has no score.")
    rivals = [*case.rivals, *scores.among(_CHEAPER_FIXES)]
    best = scores.best(rivals)
    lead = scores.gain(edit, best)
    answer = Answer(
        lead.is_positive(NEGLIGIBLE),
        f"The best of them is {title_of(best)}, at {scores.accuracy(best):.1%}. "
        f"{subject(edit)} against that: {lead.in_points()}.",
    )
    for other in (BASE, *rivals):
        margin = scores.gain(edit, other)
        if margin.low <= 0:
            return answer.doubted(
                f"But its lead over {title_of(other)} is within noise ({margin.in_points()})."
            )
    return answer
