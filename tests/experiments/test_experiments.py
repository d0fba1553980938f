"""Every experiment on a tiny model, against the public functions that it stands for."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import tiny

import kappa_lens as kl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]
MIXED = kl.QuestionSet(tuple(tiny.questions(40)), "mixed")
BINARY = kl.QuestionSet(tuple(q for q in tiny.questions(80) if len(q.options) == 2), "binary")


@pytest.fixture(scope="module")
def subject(model):
    return kl.experiments.Subject(model, MIXED, progress=False)


@pytest.fixture(scope="module")
def table(subject):
    return kl.experiments.main(subject).set_index(["recipe", "method"])


def evaluated(model, edit, questions=MIXED, **settings):
    return kl.evaluate(model, edit, questions, progress=False, **settings)["accuracy"].iloc[-1]


def test_the_main_table_is_what_a_study_reports(model, study, table):
    paper = kl.run_study(model, MIXED, recipe="paper", baselines=[], **tiny.NO_EXTRAS)
    for recipe, whole in (("default", study), ("paper", paper)):
        expected = whole.methods.set_index("name")
        names = expected.index.intersection(table.loc[recipe].index)
        assert len(names) >= 5
        for column in ("accuracy", "agr", "gain_low"):
            found = table.loc[recipe].loc[names, column].tolist()
            assert found == pytest.approx(expected.loc[names, column].tolist())
    paper_rows = table.loc["paper"]
    assert paper_rows.loc[["kappa-1", "kappa-6"], "alpha"].tolist() == [30, 10]
    assert (
        paper_rows.loc["kappa-1-tuned", "first_layer"] == paper_rows.loc["kappa-1", "first_layer"]
    )
    lead = paper_rows.loc["kappa-6", "accuracy"] - paper_rows["accuracy"]
    assert paper_rows["lead6"].tolist() == pytest.approx(lead.tolist())


def test_experiments_share_one_collection(model, runs):
    subject = kl.experiments.Subject(model, BINARY, progress=False)
    for name in ("main", "gap", "geometry", "correlation", "strength", "layers", "data_efficiency"):
        assert kl.figures.experiment(name, getattr(kl.experiments, name)(subject)).data
    checks = 3 if hasattr(model, "original_model") else 4  # the runs that try a fast path
    assert 2 * len(BINARY) <= len(runs) <= 2 * len(BINARY) + checks


def test_gap_geometry_and_correlation_describe_the_knowledge_layer(subject, study):
    best = study.layers.loc[study.probes.best_layer]
    gap = kl.experiments.gap(subject).iloc[0]
    assert gap["gap"] == pytest.approx(best["knowledge_accuracy"] - best["model_accuracy"])
    geometry = kl.experiments.geometry(subject).query("recipe == 'default'")
    assert geometry["mean_angle"].tolist() == pytest.approx(
        study.layers["mean_angle"].tolist(), abs=1
    )
    point = kl.experiments.correlation(subject).query("recipe == 'default'").iloc[0]
    assert point["mean_angle"] == pytest.approx(best["mean_angle"], abs=1)
    assert point["disagreement"] == pytest.approx(1 - best["agr"])


def test_sweeps_score_the_edits_that_they_name(model, subject, study):
    strength = kl.experiments.strength(subject).query("recipe == 'default'")
    for row in strength.query("value == 2").itertuples():
        edit = replace(study.edits["kappa-6"], **{"alpha": 1, "beta": 0, row.parameter: 2})
        assert row.accuracy == pytest.approx(evaluated(model, edit))
    for _, curve in strength.groupby("parameter"):
        assert curve["agr_step"].tolist() == pytest.approx(curve["agr"].diff().fillna(0).tolist())
        assert curve["agr_rise"].tolist() == pytest.approx(curve["agr_step"].cumsum().tolist())
    layers = kl.experiments.layers(subject).query("recipe == 'default'")
    assert layers[["n_layers", "first_layer"]].values.tolist() == [[1, 1], [1, 2], [1, 3], [3, 1]]
    row = layers.iloc[1]
    edit = kl.fit_kappa(study.probes, layers=2, alpha=row["alpha"], beta=row["beta"])
    assert row["accuracy"] == pytest.approx(evaluated(model, edit))


def test_data_efficiency_trains_on_nested_shares(subject, table, monkeypatch):
    seen, split = [], kl.Activations.split

    def noting(rows, name):
        part = split(rows, name)
        if name == "train" and (ids := {p.question.id for p in part.prompts}) not in seen:
            seen.append(ids)
        return part

    monkeypatch.setattr(kl.Activations, "split", noting)
    frame = kl.experiments.data_efficiency(subject).query("recipe == 'paper'")
    assert frame["train_questions"].tolist() == [2, 5, 10, 15, 20]
    assert list(map(len, seen)) == [2, 5, 10, 15]
    assert all(small <= large for small, large in itertools.pairwise(seen))
    assert frame["accuracy"].iloc[-1] == table.loc[("paper", "kappa-6"), "accuracy"]


def test_transfer_works_both_ways_where_option_counts_differ(model, subject, study, table):
    binary = kl.experiments.Subject(model, BINARY, progress=False)
    frame = kl.experiments.transfer([subject, binary])
    assert kl.figures.experiment("transfer", frame).data
    cells = frame.query("recipe == 'default'").set_index(["fitted_on", "data"])["accuracy"]
    assert cells["mixed", "mixed"] == table.loc[("default", "kappa-6"), "accuracy"]
    small = kl.run_study(model, BINARY, baselines=[], **tiny.NO_EXTRAS)
    held_out = [p.question for p in small.activations.split("test").prompts if p.rotation == 0]
    expected = evaluated(model, study.edits["kappa-6"], held_out, split=None)
    assert cells["mixed", "binary"] == pytest.approx(expected)
    hooks, prompts = (
        small.edits["kappa-6"].hooks(n_options=2),
        study.activations.split("test").prompts,
    )
    picks = [
        tiny.last_logits(model, p.tokens, hooks)[list(p.option_ids)].argmax() == p.answer
        for p in prompts
    ]
    assert cells["binary", "mixed"] == pytest.approx(np.mean(picks))
    fitted = {p.question.id for p in study.activations.prompts if p.question.split != "test"}
    seen = frame.set_index(["fitted_on", "data"])["seen_share"].sort_index()["mixed", "binary"]
    assert seen.tolist() == [np.mean([q.id in fitted for q in held_out])] * 2 != [0, 0]


def test_formats_fit_in_one_and_test_in_another(model, subject, study):
    digits = kl.PromptFormat(symbols="1234")
    frame = kl.experiments.formats(subject, variants={"digits": digits}).query(
        "recipe == 'default'"
    )
    cells = frame.set_index(["fitted_on", "tested_on"])["accuracy"]
    assert len(cells) == 4
    expected = evaluated(model, study.edits["kappa-6"], prompt_format=digits)
    assert cells["original", "digits"] == pytest.approx(expected)


def test_generation_summarises_free_answers(model, subject, study):
    def by_length(question, text):
        return len(text) % 2

    row = kl.experiments.generation(subject, judge=by_length, max_new_tokens=4).iloc[-1]
    test = [p.question for p in study.activations.split("test").prompts if p.rotation == 0]
    texts = kl.generate(model, study.edits["kappa-6"], test, judge=by_length, max_new_tokens=4)
    assert (row["recipe"], row["judge"], row["questions"]) == ("default", "by_length", 12)
    assert row["gain"] == pytest.approx((texts["edited_score"] - texts["base_score"]).mean())
    one = kl.generate(model, study.edits["kappa-1"], test, judge=by_length, max_new_tokens=4)
    assert row["one_layer_score"] == pytest.approx(one["edited_score"].mean())
    assert row["one_layer_gain"] == pytest.approx(row["one_layer_score"] - row["base_score"])
    assert row["one_layer_perplexity"] == pytest.approx(one["edited_perplexity"].median())
    assert row["one_layer_perplexity"] != pytest.approx(row["edited_perplexity"])


@pytest.mark.exhaustive
def test_the_portable_table_is_what_a_study_reports(model, subject):
    found = kl.experiments.portable(subject).set_index("method")
    whole = kl.run_study(model, MIXED, baselines=[], progress=False)
    methods = whole.methods.set_index("name")
    names = ["base", "knowledge_probe", "kappa", "option_probe", "kappa-portable"]
    for column in ("accuracy", "gain_low"):
        assert found.loc[names, column].tolist() == pytest.approx(
            methods.loc[names, column].tolist()
        )
    assert found.loc["kappa", "text_kl"] == pytest.approx(methods.loc["kappa", "text_kl"])
    blind = found.loc[["choices_only", "choices_only_option"]]
    for name, accuracy in blind["accuracy"].items():
        assert accuracy == pytest.approx(whole.results["controls"][f"{name}_accuracy"])
    (shortcut,) = (found["accuracy"] - found["question_lead"]).round(9).unique()
    assert shortcut in blind["accuracy"].round(9).tolist()
    with pytest.raises(kl.KappaLensError, match="portable=True"):
        kl.experiments.portable(kl.experiments.Subject(model, MIXED, portable=False))
