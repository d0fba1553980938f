"""A study's first results come before its controls, and single controls can be left out."""

import json
import re

import pytest
import tiny
from command import main, write_questions

import kappa_lens as kl
from kappa_lens.study import remaining, run

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
QUESTIONS = tiny.questions(16)
QUICK = {"alphas": [3], "betas": [0], "portable": False, "baselines": ["cyclic"], "progress": False}
FLAGS = ["--alphas", "3", "--betas", "0", "--no-portable", "--baselines", "cyclic"]


def answers(results):
    return {item["key"]: item["answer"] for item in results["verdict"]["answers"]}


@pytest.fixture
def command(model_folder, tmp_path):
    data = write_questions(tmp_path / "quiz.json", QUESTIONS)
    place = ["--model", str(model_folder), "--data", data, "--out", str(tmp_path / "out")]
    return lambda *flags: main(["run", *place, *FLAGS, *flags])


def written(folder):
    return json.loads((folder / "results.json").read_text())


def test_the_first_results_come_before_any_control_and_stay_true(model, runs):
    seen = []
    study = kl.run_study(
        model, QUESTIONS, first_results=lambda first: seen.append((first, list(runs))), **QUICK
    )
    ((first, run_so_far),) = seen
    assert {prompt.question.text for prompt in run_so_far} <= {q.text for q in QUESTIONS}
    assert len(runs) > len(run_so_far)
    assert (first.results["pending"], study.results["pending"]) == (True, False)
    assert first.predictions.equals(study.predictions)
    assert first.controls == {}
    for key in ("needs_question", "beats_baselines", "knew"):
        assert answers(first.results)[key] == "pending"
    for key in ("gap", "closed"):
        assert answers(first.results)[key] == answers(study.results)[key]
    assert "pending" not in answers(study.results).values()
    alone = kl.run_study(model, QUESTIONS, **QUICK)
    assert tiny.findings(alone.results) == tiny.findings(study.results)


def test_a_study_with_nothing_to_wait_for_has_no_first_results(model):
    seen = []
    kl.run_study(model, QUESTIONS, controls=False, first_results=seen.append, **QUICK)
    assert seen == []


def test_a_run_that_is_stopped_in_its_controls_leaves_a_report(command, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    out = tmp_path / "out"
    with monkeypatch.context() as patches:
        patches.setattr(run, "run_controls", stop)
        assert command() != 0
    assert written(out)["pending"]
    assert 'id="pending"' in (out / "report.html").read_text()
    kl.load_edit(out / "kappa.safetensors")

    # Its own finished results replace it, and a repeat's first results replace nothing.
    assert command() == 0
    with monkeypatch.context() as patches:
        patches.setattr(run, "run_controls", stop)
        assert command() != 0
    assert not written(out)["pending"]
    assert 'id="pending"' not in (out / "report.html").read_text()
    assert not (out / "earlier").exists()

    # Another study's first results move it aside, whole.
    assert command("--seed", "1") == 0
    (kept,) = (out / "earlier").iterdir()
    assert (written(kept)["seed"], written(kept)["pending"]) == (0, False)


def test_another_studys_first_results_are_kept(model, tmp_path):
    kl.run_study(model, QUESTIONS, first_results=lambda s: s.write_report(tmp_path), **QUICK)
    kl.run_study(model, QUESTIONS, seed=1, controls=False, **QUICK).write_report(tmp_path)
    (kept,) = (tmp_path / "earlier").iterdir()
    assert written(kept)["pending"]


def test_the_command_says_where_they_are_and_how_long_the_rest_takes(command, capsys):
    assert command() == 0
    said = capsys.readouterr().err
    assert re.search(r"first results are in .*report.html.*controls will take about", said, re.S)


def test_the_estimate_is_near_the_tokens_that_the_controls_run(model_folder, ran, monkeypatch):
    model, counts = kl.load_model(model_folder, device="cpu"), {}

    def count(runner, controls):
        counts["expected"] = remaining.remaining_tokens(runner, controls)
        counts["before"] = sum(shape.numel() for shape in ran)
        return ""

    monkeypatch.setattr(run, "describe_remaining", count)
    kl.run_study(model, tiny.questions(40), skip=["harm"], **QUICK | {"progress": True})
    found = sum(shape.numel() for shape in ran) - counts["before"]
    assert 0.5 < counts["expected"] / found < 2


def test_skipped_controls_do_not_run_and_the_others_are_as_they_were(model, runs):
    whole = kl.run_study(model, QUESTIONS, **QUICK)
    n_whole = len(runs)
    skipped = ["untrained_model", "cloze", "random_edit", "harm", "bands"]
    study = kl.run_study(model, QUESTIONS, skip=skipped, **QUICK)
    gone = {key for key in whole.controls if key.startswith(tuple(skipped))}
    assert len(gone) > 3
    assert study.controls == {key: whole.controls[key] for key in whole.controls.keys() - gone}
    assert study.results["harm"] == []
    assert "null_angle_low" in set(whole.layers) - set(study.layers)
    assert len(runs) - n_whole < 0.7 * n_whole


@pytest.mark.parametrize(
    ("skip", "message"),
    [
        (["clozes"], "Unknown control 'clozes'.*cloze"),
        (["choices_only", "bag_of_words", "longest_option"], "keep one"),
    ],
)
def test_a_wrong_skip_is_refused_before_any_pass(model, ran, skip, message):
    with pytest.raises(kl.KappaLensError, match=message):
        kl.run_study(model, QUESTIONS, skip=skip, **QUICK)
    assert not ran


def test_a_lone_edit_that_leaves_prose_alone_still_gets_every_check(model, monkeypatch):
    def checks(limit):
        monkeypatch.setattr("kappa_lens.study.harm.robustness.HARMLESS_KL", limit)
        monkeypatch.setattr("kappa_lens.study.selection.choose", lambda results, *_: results[-1])
        results = kl.run_study(model, QUESTIONS, skip=["bands", "cloze"], **QUICK).results
        return {row["text"] for row in results["texts"]}, bool(results["formats"])

    assert checks(limit=1e9) == ({"prose", "code", "lists"}, True)
    assert checks(limit=-1) == (set(), False)
