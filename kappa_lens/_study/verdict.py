"""The finding in plain words. Every "yes" rests on an interval that lies above zero."""

from typing import Any

from kappa_lens._maths.options import agreement
from kappa_lens._study.elsewhere import Elsewhere
from kappa_lens._study.scores import TOO_MANY_SEEN, Guess, Scores

Answer = tuple[str, str]  # yes, partly, no, unclear or not checked; and the reason

_FLOORS = {
    "choices_only": "a probe that never sees the question",
    "bag_of_words": "a bag of the options' words",
    "longest_option": "picking the longest option",
}
_QUESTIONS = {
    "gap": "Is there a gap?",
    "needs_question": "Does it need the question?",
    "closed": "Does KAPPA close it?",
    "beats_baselines": "Does KAPPA beat the cheaper fixes?",
    "harm": "Does the edit harm anything else?",
}
_TITLES = {
    "knowledge_probe": "the probe",
    "kappa": "KAPPA",
    "kappa-label-free": "label-free KAPPA",
    "kappa-portable": "portable KAPPA",
}
_NEGLIGIBLE = 0.05  # "no" needs an interval that rules out this much
# The best of three floors passes chance by luck now and then, so it must do so by a margin.
_LEAK_MARGIN = 0.05
_CLOSED = 0.75
_HARMLESS_KL = 0.01  # nats a token


def verdict(
    scores: Scores,
    edit: str,
    is_edited: bool,
    rivals: list[str],
    layer: int | None,
    elsewhere: Elsewhere,
) -> dict[str, Any]:
    """`edit` names the method that is judged. `layer` is None where folds have chosen their own."""
    harm = {"harm": _harm(edit, elsewhere)}
    if not scores.has_answers:
        answers = dict.fromkeys(_QUESTIONS, ("not checked", "No answers."))
        return _verdict(_summary_without_answers(scores), answers | harm)
    answers = {
        "gap": _above_guessing(scores, "knowledge_probe", _gap(scores)),
        "needs_question": _above_guessing(scores, "knowledge_probe", _needs_question(scores)),
        "closed": _above_guessing(scores, edit, _closed(scores, edit, is_edited)),
        "beats_baselines": _above_guessing(scores, edit, _beats_baselines(scores, edit, rivals)),
    }
    summary = f"{_about_probe(scores, answers, layer)} {_about_edit(scores, edit, is_edited)}"
    if "kappa-portable" in scores.logits:
        summary += f" {_about_portable(scores)}"
    if scores.seen_share >= TOO_MANY_SEEN:
        leak = f"But {scores.n_seen} of the {scores.n_questions} test questions were fitted on, "
        leak += "themselves or through their group"
        summary += f" {leak}, so this may be memory; --folds makes splits without overlap."
        answers = {key: _doubted(answer, f"{leak}.") for key, answer in answers.items()}
    return _verdict(summary, answers | harm)


def _verdict(summary: str, answers: dict[str, Answer]) -> dict[str, Any]:
    return {
        "summary": summary,
        "answers": [
            {"key": key, "question": _QUESTIONS[key], "answer": answer, "reason": reason}
            for key, (answer, reason) in answers.items()
        ],
    }


def _doubted(answer: Answer, doubt: str) -> Answer:
    return ("unclear", f"{answer[1]} {doubt}") if answer[0] in ("yes", "partly") else answer


def _above_guessing(scores: Scores, name: str, answer: Answer) -> Answer:
    if guess := scores.unbeaten_guess(name):
        return _doubted(answer, f"But {_TITLES[name]} is {_no_better(scores, guess)}.")
    return answer


def _no_better(scores: Scores, guess: Guess) -> str:
    return f"not clearly better than {guess.value}, {scores.accuracy(guess):.1%}"


def _gap(scores: Scores) -> Answer:
    gain = scores.gain("knowledge_probe")
    probe, base = map(scores.accuracy, ("knowledge_probe", "base"))
    reason = f"The knowledge probe scores {probe:.1%} and the model {base:.1%}"
    return gain.is_positive(_NEGLIGIBLE), f"{reason} ({gain.in_points()})."


def _needs_question(scores: Scores) -> Answer:
    if "choices_only" not in scores.logits:
        return "not checked", "The controls were not run."
    floor = scores.best(list(_FLOORS))
    lead, leak = scores.gain("knowledge_probe", floor), scores.gain(floor, Guess.CHANCE)
    reason = (
        f"The best that the options alone give is {scores.accuracy(floor):.1%}, by "
        f"{_FLOORS[floor]}; chance is {scores.accuracy(Guess.CHANCE):.1%}. The knowledge probe "
        f"against that: {lead.in_points()}."
    )
    if leak.low > 0 and leak.value > _LEAK_MARGIN:
        if lead.low > 0:
            return "partly", f"The options alone give some answers away. {reason}"
        if scores.gain("knowledge_probe", "choices_only").low > 0:
            return "partly", (
                f"The options alone give some answers away. {reason} But without the question the "
                f"probe falls to {scores.accuracy('choices_only'):.1%}."
            )
        return "no", f"The answer can be told from the options alone. {reason}"
    return "yes" if lead.low > 0 else "unclear", reason


def _closed(scores: Scores, edit: str, is_edited: bool) -> Answer:
    if not is_edited or scores.overflows(edit):
        return "unclear" if is_edited else "no", _about_edit(scores, edit, is_edited)
    gain, gap = scores.gain(edit), scores.gain("knowledge_probe").value
    reason = f"With {_TITLES[edit]} the model scores {scores.accuracy(edit):.1%}"
    reason += f" ({gain.in_points()})"
    if gain.low <= 0 or gap <= 0:
        return gain.is_positive(_NEGLIGIBLE), f"{reason}."
    answer = "yes" if gain.value >= _CLOSED * gap else "partly"
    share = "all" if gain.value >= gap else f"{gain.value / gap:.0%}"
    return answer, f"{reason}, which is {share} of the distance to the probe."


def _beats_baselines(scores: Scores, edit: str, rivals: list[str]) -> Answer:
    if not rivals or scores.overflows(edit):
        return "not checked", "The edit has no score." if rivals else "No baseline was run."
    rival = scores.best(rivals)
    lead = scores.gain(edit, rival)
    answer = (
        lead.is_positive(_NEGLIGIBLE),
        f"The best of them is {rival}, at {scores.accuracy(rival):.1%}. KAPPA against that: "
        f"{lead.in_points()}.",
    )
    for other in ("base", *rivals):
        if (margin := scores.gain(edit, other)).low <= 0:
            name = "the unedited model" if other == "base" else other
            doubt = f"But its lead over {name} is within noise ({margin.in_points()})."
            return _doubted(answer, doubt)
    return answer


def _harm(edit: str, elsewhere: Elsewhere) -> Answer:
    """Of the portable edit where there is one, since that is the one to leave on."""
    if edit not in elsewhere.text_kl:
        return "not checked", "That needs the controls, on a model without hooks of your own."
    worst = dict(elsewhere.text_kl)
    for row in elsewhere.texts:
        worst[row["name"]] = max(worst[row["name"]], row["kl"])
    judged = "kappa-portable" if elsewhere.texts else edit
    texts = "prose, code and lists by at most" if elsewhere.texts else "prose by"
    reason = f"Left on, {_TITLES[judged]} changes {texts} {worst[judged]:.3f} nats a token"
    reason += "." if judged == edit else f", where {_TITLES[edit]} reaches {worst[edit]:.3f}."
    formats = [row for row in elsewhere.formats if row["name"] == judged]
    hurt = [row["format"] for row in formats if row["gain_high"] < 0]
    if hurt:
        reason += f" It lowers accuracy in these prompt formats: {', '.join(hurt)}."
    elif formats:
        reason += f" It clearly lowers accuracy in none of {len(formats)} other prompt formats."
    return "no" if worst[judged] <= _HARMLESS_KL and not hurt else "yes", reason


def _about_portable(scores: Scores) -> str:
    finding = f"A probe at each option gets {scores.accuracy('option_probe'):.0%}"
    if "choices_only_option" in scores.logits:
        finding += f" ({scores.accuracy('choices_only_option'):.0%} without the question)"
    is_edited = not scores.logits["kappa-portable"].equal(scores.logits["base"])
    return f"{finding}. {_about_edit(scores, 'kappa-portable', is_edited)}"


def _about_probe(scores: Scores, answers: dict[str, Answer], layer: int | None) -> str:
    base, probe = map(scores.accuracy, ("base", "knowledge_probe"))
    model = scores.rows.origin["model"].rstrip("/").rpartition("/")[2]
    finding = (
        f"{model} answers {base:.0%} of held-out prompts correctly, and a linear probe "
        f"{'' if layer is None else f'at layer {layer} '}gets {probe:.0%}"
    )
    if answers["gap"][0] != "yes":
        return f"{finding}, which shows no clear gap."
    if answers["needs_question"][0] == "no":
        return f"{finding}, but the options alone give as much."
    if answers["needs_question"][0] == "partly":
        return f"{finding}, though the options alone give some answers away."
    return f"{finding}."


def _about_edit(scores: Scores, edit: str, is_edited: bool) -> str:
    title = _TITLES[edit]
    if not is_edited:
        return f"No edit helped on validation, so {title} makes none."
    if scores.overflows(edit):
        return f"Under {title} the model overflowed, so it has no score."
    gain = scores.gain(edit)
    effect = "raises its accuracy to" if gain.low > 0 else "brings no clear gain, at"
    effect = "lowers its accuracy to" if gain.high < 0 else effect
    finding = f"{title[0].upper()}{title[1:]} {effect} {scores.accuracy(edit):.0%}"
    if gain.low > 0 and (guess := scores.unbeaten_guess(edit)):
        return f"{finding} ({gain.in_points()}), which is {_no_better(scores, guess)}."
    return f"{finding} ({gain.in_points()})."


def _summary_without_answers(scores: Scores) -> str:
    probe = scores.logits.get("label_free_probe", scores.logits["knowledge_probe"])
    before, after = (agreement(scores.logits[n], probe) for n in ("base", "kappa-label-free"))
    return (
        f"The model agrees with a label-free probe on {before:.0%} of held-out prompts, and with "
        f"its edit on {after:.0%}. Without answers, nobody can tell whether that probe is right."
    )
