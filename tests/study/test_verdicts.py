"""The verdicts, on made-up scores."""

import re
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kappa_lens as kl
from kappa_lens.probing.kinds import KnowledgeProbe, OptionProbe
from kappa_lens.study.catalogue import title_of
from kappa_lens.study.diagnostics import check_side_effects
from kappa_lens.study.harm.robustness import Robustness
from kappa_lens.study.scores import Scores
from kappa_lens.study.verdict.answers import verdict
from kappa_lens.study.verdict.case import Case
from kappa_lens.study.verdict.decomposition import GapDecomposition

COUNT = 400
USUAL = {"base": 0.3, "knowledge_probe": 0.9, "kappa": 0.9, "cyclic": 0.3}
USUAL |= {"option_probe": 0.9, "kappa-portable": 0.9}
CONTROLS = ["choices_only", "untrained_model", "model_plus_shortcut", "shortcut", "cloze"]
CONTROLS += ["longest_option", "choices_only_option"]
BOTH = ("kappa", "kappa-portable")
# The paper's edit garbles text, and the portable one leaves it alone.
ON_TEXT = Robustness({"kappa": 13.6, "kappa-portable": 0.0})


@cache
def made_up_rows(count, texts):
    questions = [kl.Question(f"Q{n % texts}", list("wxyz"), n % 4, id=n) for n in range(count)]
    answers = torch.arange(count) % 4
    return replace(
        kl.Activations.from_tensors(torch.zeros(count, 1, 1), answers, torch.zeros(count, 4)),
        prompts=[kl.Prompt(question, 0, [0, 1, 2, 3], (), (), "") for question in questions],
        origin={"model": "made up"},
    )


def made_up_scores(accuracies, count=COUNT, texts=None):
    """Methods with those accuracies. Controls are at chance unless named."""
    texts = texts or count
    rows = made_up_rows(count, texts)
    shares = USUAL | dict.fromkeys([*CONTROLS, "other_format_blind"], 0.25) | accuracies
    shares["other_format"] = shares["cloze"]
    rank = torch.arange(count) % texts / texts  # so that repeated texts are right together
    logits = {
        name: torch.eye(4)[(rows.answers + (rank >= share)) % 4] for name, share in shares.items()
    }
    return Scores.of(rows, logits, 0)


def finding(scores, case, robustness=ON_TEXT):
    """The headline, each verdict by its key, and the gap's parts."""
    parts = GapDecomposition(scores, case.probe, "cloze")
    found = verdict(scores, case, robustness, parts)
    return found["summary"], {item["key"]: item for item in found["answers"]}, parts.record()


def judged(texts=COUNT, edited=("kappa",), **accuracies):
    case = Case(KnowledgeProbe, "kappa", edited, ["cyclic"])
    _, cards, parts = finding(made_up_scores(accuracies, texts=texts), case, Robustness())
    return {key: card["answer"] for key, card in cards.items()}, parts


@pytest.mark.parametrize(
    ("accuracies", "answer", "said_held_taught"),
    [
        ({"cloze": 0.8}, "yes", (0.5, 0.1, 0)),
        ({"cloze": 0.45}, "partly", (0.15, 0.45, 0)),
        ({"cloze": 0.45, "untrained_model": 0.6}, "partly", (0.15, 0.15, 0.3)),
        ({"label_free_probe": 0.8}, "yes", (0, 0.6, 0)),
        ({"untrained_model": 0.9}, "no", (0, 0, 0.6)),
        ({"model_plus_shortcut": 0.9}, "no", (0, 0, 0.6)),
        ({}, "unclear", (0, 0.6, 0)),  # beating every control is not yet evidence
        ({"cloze": 0.8, "other_format_blind": 0.8}, "unclear", (0, 0.6, 0)),
        ({"cloze": 0.8, "texts": 5}, "unclear", (0, 0.6, 0)),
    ],
)
def test_only_a_witness_without_labels_shows_that_the_model_knew(
    accuracies, answer, said_held_taught
):
    answers, account = judged(**accuracies)
    assert list(answers)[-2:] == ["harm", "knew"]
    assert answers["knew"] == answer
    parts = account["said"], account["activations_only"], account["taught"]
    assert parts == pytest.approx(said_held_taught)
    assert sum(parts) == pytest.approx(account["gap"])


@pytest.mark.parametrize("rival", ["choices_only", "model_plus_shortcut", "cloze"])
def test_kappa_does_not_beat_the_cheaper_fixes_where_a_control_does_as_well(rival):
    assert judged()[0]["beats_baselines"] == "yes"
    assert judged(**{rival: 0.895})[0]["beats_baselines"] != "yes"


def test_without_a_clear_gap_nothing_is_closed_or_known():
    answers, _ = judged(knowledge_probe=0.305, cloze=0.6)
    assert answers["gap"] != "yes"
    assert not {"yes", "partly"} & set(answers.values())


@pytest.mark.parametrize(
    ("key", "accuracies", "expected"),
    [
        ("gap", {}, "yes"),
        ("gap", {"knowledge_probe": 0.305}, "no"),
        ("gap", {"knowledge_probe": 0.2}, "no"),
        ("gap", {"base": 0.1, "knowledge_probe": 0.26}, "unclear"),  # which is only chance
        ("needs_question", {}, "yes"),
        ("needs_question", {"choices_only": 0.6}, "partly"),
        ("needs_question", {"choices_only": 0.9}, "no"),
        ("needs_question", {"longest_option": 0.9}, "partly"),  # a shortcut that it does not take
        ("closed", {}, "yes"),
        ("closed", {"kappa": 0.6}, "partly"),
        ("closed", {"kappa": 0.305}, "no"),
        ("closed", {"edited": ()}, "no"),
        ("beats_baselines", {}, "yes"),
        ("beats_baselines", {"cyclic": 0.95}, "no"),
        ("harm", {}, "not checked"),
    ],
)
def test_each_verdict_follows_its_rule(key, accuracies, expected):
    assert judged(**accuracies)[0][key] == expected


# Few values, so that ties and near misses are common.
SHARES = st.sampled_from([0.1, 0.25, 0.3, 0.35, 0.6, 0.9])
VARIED = [*USUAL, "choices_only", "untrained_model", "cloze"]
ONLY_THE_OPTION_PROBE = {"knowledge_probe": 0.3}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    accuracies=st.fixed_dictionaries({}, optional=dict.fromkeys(VARIED, SHARES)),
    probe=st.sampled_from([KnowledgeProbe, OptionProbe]),
    edited=st.sampled_from([BOTH, BOTH[:1], BOTH[1:], ()]),
)
@example(ONLY_THE_OPTION_PROBE, OptionProbe, BOTH[1:])
@example({"knowledge_probe": 0.35}, KnowledgeProbe, BOTH)  # a gain without a clear gap
@example({"untrained_model": 0.9}, KnowledgeProbe, BOTH)
@example({"choices_only": 0.9}, KnowledgeProbe, BOTH)
@example({"choices_only": 0.6}, KnowledgeProbe, BOTH)
@example({"base": 0.6, "kappa": 0.3}, KnowledgeProbe, BOTH)
def test_the_headline_never_contradicts_a_verdict(accuracies, probe, edited):
    scores, case = made_up_scores(accuracies, count=40), Case(probe, "kappa", edited, ["cyclic"])
    headline, cards, parts = finding(scores, case)
    answers = {key: card["answer"] for key, card in cards.items()}
    on_probe, on_edit = re.split(r"(?<=\.) ", headline)
    edit = cards["closed"]["edit"]

    assert cards["gap"]["probe"] == probe.name
    assert f"{probe.title} gets {scores.accuracy(probe.name):.1%}" in on_probe
    assert ("shows no gap" in on_probe) == (answers["gap"] == "no")
    assert ("shows no clear gap" in on_probe) == (answers["gap"] == "unclear")
    is_doubted = answers["needs_question"] in ("no", "partly") or answers["knew"] == "no"
    assert on_probe.endswith("%.") == (answers["gap"] == "yes" and not is_doubted)

    assert on_edit.lower().startswith(title_of(edit).lower())
    assert ("makes no edit" in on_edit) == (edit not in edited)
    is_closed = answers["closed"] in ("yes", "partly")
    is_plain_gain = "raises" in on_edit and on_edit.endswith(").")
    assert is_plain_gain == (is_closed and answers["beats_baselines"] == "yes")
    assert ("cheaper fixes" in on_edit) == (is_closed and answers["beats_baselines"] != "yes")
    assert not ("raises" in on_edit and answers["closed"] == "no")

    is_split = "Of the gap's" in cards["knew"]["reason"]
    assert is_split == (parts["said"] is not None) == (answers["gap"] == "yes")
    for card in cards.values():
        named = [name for name in (card["probe"], card["edit"]) if name]
        assert named
        assert all(title_of(name) in card["question"] for name in named)


@pytest.mark.parametrize("accuracy", [0.6, 0.55])
def test_a_probe_that_ties_or_loses_shows_no_gap_however_wide_its_interval(accuracy):
    scores = made_up_scores({"base": 0.6, "knowledge_probe": accuracy}, count=20)
    # The same accuracy from other questions, as a real tie has.
    elsewhere = scores.logits["knowledge_probe"].roll(8, 0)
    scores = Scores.of(scores.rows, scores.logits | {"knowledge_probe": elsewhere}, 0)
    assert scores.gain("knowledge_probe").high > 0.05
    headline, cards, _ = finding(scores, Case(KnowledgeProbe, "kappa", BOTH))
    assert (cards["gap"]["answer"], cards["knew"]["answer"]) == ("no", "not checked")
    assert "which shows no gap." in headline


@pytest.mark.parametrize(
    ("edit", "edited", "empty_in_first_fold", "about", "answer"),
    [
        ("kappa", BOTH, (), "kappa-portable", "no"),
        ("kappa", ["kappa"], (), "kappa", "yes"),
        ("kappa", BOTH, ["kappa-portable"], "kappa", "yes"),
        ("kappa", (), (), "kappa", "not checked"),
        ("kappa", ["kappa"], ["kappa"], "kappa", "not checked"),
        ("kappa-label-free", BOTH, (), "kappa-label-free", "not checked"),
    ],
)
def test_harm_is_judged_of_the_edit_to_use_and_never_of_an_empty_one(
    edit, edited, empty_in_first_fold, about, answer
):
    case = Case(KnowledgeProbe, edit, edited, n_folds=3, empty_in_first_fold=empty_in_first_fold)
    harm = finding(made_up_scores({edit: 0.9}, count=20), case)[1]["harm"]
    assert (harm["edit"], harm["answer"]) == (about, answer)
    assert ("first fold" in harm["reason"]) == (about in edited)


def test_the_warning_about_text_names_its_edit_beside_a_verdict_on_the_other():
    case = Case(KnowledgeProbe, "kappa", BOTH)
    (warning,) = check_side_effects(case, 13.6)
    assert "KAPPA (kappa.safetensors) distorts it badly" in warning
    assert "not about study.edit, which is portable KAPPA" in warning
    harm = finding(made_up_scores({}, count=20), case)[1]["harm"]
    assert "not about KAPPA, which reaches 13.600" in harm["reason"]


def test_an_edit_that_was_not_made_is_not_set_against_the_cheaper_fixes():
    scores = made_up_scores({"kappa": 0.3}, count=20)
    card = finding(scores, Case(KnowledgeProbe, "kappa", (), ["cyclic"]))[1]["beats_baselines"]
    assert card["answer"] == "no"
    assert "points" not in card["reason"]


@pytest.mark.parametrize(
    ("skipped", "doubted"),
    [
        ([], set()),
        (["untrained_model", "random_edit"], set()),
        (["cloze"], {"beats_baselines"}),
        (["choices_only"], {"needs_question", "beats_baselines", "knew"}),
    ],
)
def test_leaving_out_a_control_earns_no_yes(skipped, doubted):
    case = Case(KnowledgeProbe, "kappa", BOTH, ["cyclic"], skipped=skipped)
    _, answers, _ = finding(made_up_scores({"cloze": 0.7}), case)
    for key in ("gap", "needs_question", "closed", "beats_baselines", "knew"):
        assert answers[key]["answer"] == ("unclear" if key in doubted else "yes")
        assert ("you left out" in answers[key]["reason"]) == (key in doubted)


def test_without_its_witness_the_model_is_not_said_not_to_know():
    scores = made_up_scores({"untrained_model": 0.9})
    case = Case(KnowledgeProbe, "kappa", BOTH, ["cyclic"])
    assert finding(scores, case)[1]["knew"]["answer"] == "no"
    assert finding(scores, replace(case, skipped=["cloze"]))[1]["knew"]["answer"] == "unclear"


def test_a_shortcut_is_judged_without_the_probe_that_was_left_out():
    scores = made_up_scores({"longest_option": 0.9})
    kept = {name: result for name, result in scores.results.items() if "choices_only" not in name}
    case = Case(KnowledgeProbe, "kappa", BOTH, ["cyclic"], skipped=["choices_only"])
    answer = finding(replace(scores, results=kept), case)[1]["needs_question"]
    assert answer["answer"] == "unclear"
    assert "told from the options alone" in answer["reason"]
