"""Comparing studies, dividing the gap by a column, and passing a study for its parts."""

import random
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy.linalg import subspace_angles

import kappa_lens as kl
from kappa_lens.maths.intervals import paired_interval
from kappa_lens.probing.probes import read_layer

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
BARE = tiny.NO_EXTRAS | {"alphas": [3], "betas": [0], "baselines": []}
QUESTIONS = [
    replace(question, category=("odd", "even")[n % 2 == 0], extra={"level": (10, 9, None)[n % 3]})
    for n, question in enumerate(tiny.questions(48))
]


def teach_the_even_ones(residual, hook):
    for row, prompt in zip(residual, hook.ctx["prompts"], strict=True):
        if prompt.question.category == "even":
            row[-1, :4] = 0
            row[-1, prompt.answer] = 20


def fitted(model, questions=QUESTIONS, **settings):
    activations = kl.collect(model, questions, progress=False, **settings)
    return kl.fit_probes(activations, progress=False), activations


@pytest.fixture(scope="module")
def llama(model_folder):
    return kl.load_model(model_folder, device="cpu")


@pytest.fixture(scope="module")
def plain(llama):
    return fitted(llama)


@pytest.fixture(scope="module")
def taught(llama):
    return fitted(llama, fwd_hooks=[("blocks.2.hook_resid_post", teach_the_even_ones)])


@pytest.fixture(scope="module")
def folded(llama):
    return kl.run_study(llama, QUESTIONS, folds=3, **BARE)


def rows_of(frame, measure="knowledge_accuracy"):
    return frame[frame["measure"] == measure].set_index("layer")


def test_a_difference_is_that_of_the_two_gaps_with_a_paired_interval(plain, taught):
    frame = kl.compare({"plain": plain, "taught": taught})
    before, after = kl.measure_gap(*plain), kl.measure_gap(*taught)
    for measure in ("knowledge_accuracy", "prediction_accuracy", "agr", "kld", "model_accuracy"):
        expected = (after[measure] - before[measure]).tolist()
        assert rows_of(frame, measure)["difference"].tolist() == pytest.approx(expected, abs=1e-6)
    lead = after["knowledge_accuracy"] - after["model_accuracy"]
    assert rows_of(frame, "gap")["value"].tolist() == pytest.approx(lead.tolist())

    right = []
    for probes, activations in (plain, taught):
        test = activations.split("test")
        right.append((read_layer(probes, test, 2)[0].argmax(-1) == test.answers).double())
    expected = paired_interval((right[1] - right[0]).numpy(), test.clusters)
    found = rows_of(frame).loc[2, ["difference", "difference_low", "difference_high"]]
    assert found.tolist() == pytest.approx(list(expected))


def test_a_planted_change_shows_at_its_layer_and_in_its_category_alone(plain, taught):
    frame = kl.compare({"plain": plain, "taught": taught}, by="category")
    even, odd = (rows_of(frame[frame["category"] == name]) for name in ("even", "odd"))
    assert (even["difference_low"] > 0).tolist() == [False, False, True, True]
    assert not (odd["difference_low"] > 0).any()
    assert even["difference"][:2].tolist() == [0, 0]


def test_the_angle_between_two_studies_probes_is_scipys(plain, taught):
    found = rows_of(kl.compare({"plain": plain, "taught": taught}))
    count = int(plain[1].split("test").n_options.mode().values)
    for name in ("knowledge", "prediction"):
        weights = [getattr(probes, name).weight[2, :, :count] for probes, _ in (plain, taught)]
        centred = [(weight[:, 1:] - weight[:, :1]).double().numpy() for weight in weights]
        expected = np.degrees(subspace_angles(*centred)).mean()
        assert found[f"{name}_angle"][2] == pytest.approx(expected, abs=1e-3)
    assert found["knowledge_angle"][0] == pytest.approx(0, abs=0.1)


def test_questions_are_paired_by_content_whatever_their_order_and_ids(llama, plain):
    splits = {p.question.id: s for p, s in zip(plain[1].prompts, plain[1].splits, strict=True)}
    shuffled = [replace(q, id=None, split=splits[q.id]) for q in QUESTIONS]
    random.Random(0).shuffle(shuffled)
    again = plain[0], kl.collect(llama, shuffled, progress=False)
    frame = rows_of(kl.compare({"first": plain, "again": again}), "kld")
    assert frame["value"].min() > 0.01
    assert frame[["difference_low", "difference_high"]].abs().max().max() < 1e-4


def test_other_depths_meet_by_relative_depth_and_other_widths_have_no_angle(plain, tmp_path):
    folder = tiny.save(tmp_path, num_hidden_layers=7, hidden_size=16)
    frame = kl.compare({"shallow": plain, "deep": fitted(kl.load_model(folder, device="cpu"))})
    rows = rows_of(frame)
    assert rows["reference_layer"][[0, 2, 4, 6]].tolist() == [0, 1, 2, 3]
    reference = kl.measure_gap(*plain)["knowledge_accuracy"]
    assert rows["reference_value"].tolist() == pytest.approx(
        reference[rows["reference_layer"]].tolist()
    )
    assert frame["knowledge_angle"].isna().all()
    assert kl.figures.comparison(frame).data[0].x[-1] == 1


def test_studies_of_other_test_questions_or_answers_are_refused(llama, plain):
    probes, _ = plain
    rekeyed = [replace(q, answer=(q.answer + 1) % len(q.options)) for q in QUESTIONS]
    for other in (fitted(llama, seed=1), (probes, kl.collect(llama, rekeyed, progress=False))):
        with pytest.raises(kl.KappaLensError, match="'a' and 'b' were tested on different"):
            kl.compare({"a": plain, "b": other})


def test_bad_requests_name_the_fix(plain):
    probes, activations = plain
    own = kl.Activations.from_tensors(
        activations.residuals, activations.answers, activations.option_logits
    )
    calls = {
        "two or more studies": lambda: kl.compare([plain, plain]),
        "is a DataFrame.*overlay": lambda: kl.compare({"a": plain, "b": kl.measure_gap(*plain)}),
        "no column 'topic'; use one of 'category', 'level'": lambda: kl.measure_gap(
            *plain, by="topic"
        ),
        "by= needs the questions": lambda: kl.measure_gap(probes, own, by="category"),
        "pass activations too": lambda: kl.measure_gap(probes),
    }
    for message, call in calls.items():
        with pytest.raises(kl.KappaLensError, match=message):
            call()


@pytest.mark.parametrize(
    ("by", "values"), [("category", ["even", "odd"]), ("level", [9, 10, "(none)"])]
)
def test_the_gap_by_a_column_is_that_of_each_values_rows(taught, by, values):
    probes, activations = taught
    frame = kl.measure_gap(probes, activations, by=by, bands=True)
    assert frame[by].unique().tolist() == values
    for value in values:
        held = [p.question.extra.get(by, p.question.category) for p in activations.prompts]
        rows = activations.select([(each or "(none)") == value for each in held])
        found = frame[frame[by] == value].reset_index(drop=True)
        expected = kl.measure_gap(probes, rows, bands=True)
        pd.testing.assert_frame_equal(found[expected.columns], expected)
        assert found["questions"][0] == len({p.question.id for p in rows.split("test").prompts})


def test_a_column_that_became_the_category_keeps_its_own_name_too():
    rows = [{"question": "Which?", "options": ["x", "y"], "answer": "x", "subject": "art"}]
    (question,) = kl.load_questions(rows)
    assert (question.category, question.extra["subject"]) == ("art", "art")


def test_a_study_with_folds_is_measured_on_all_of_them_also_when_saved(folded, tmp_path):
    folded.save(tmp_path / "study.safetensors")
    loaded = kl.Study.load(tmp_path / "study.safetensors")
    gap = kl.measure_gap(loaded, bands=True)
    pd.testing.assert_frame_equal(gap, folded.layers[gap.columns])
    pd.testing.assert_series_equal(
        kl.measure_doubt(loaded)["doubt"].sort_values(ignore_index=True),
        folded.doubt["doubt"].sort_values(ignore_index=True),
    )
    by_category = kl.measure_gap(loaded, by="category")
    assert by_category["questions"].unique().tolist() == [24]
    frame = rows_of(kl.compare({"run": folded, "loaded": loaded}))
    assert frame["value"].tolist() == pytest.approx(gap["knowledge_accuracy"].tolist())
    with pytest.raises(kl.KappaLensError, match="only its first fold"):
        kl.measure_gap(replace(loaded, later_folds=()))


def test_every_analysis_takes_a_study_for_its_probes(model, study):
    probes, activations, question = study.probes, study.activations, tiny.questions()[0]
    for measure in (kl.measure_gap, kl.measure_geometry, kl.measure_doubt):
        pd.testing.assert_frame_equal(measure(study), measure(probes, activations))
    for trace in (kl.trace_question, kl.trace_tokens, kl.trace_reply):
        pd.testing.assert_frame_equal(trace(model, study, question), trace(model, probes, question))
    pd.testing.assert_frame_equal(
        kl.attribute_gap(model, study, progress=False),
        kl.attribute_gap(model, probes, tiny.questions(40), progress=False),
    )
    assert torch.equal(kl.fit_kappa(study).steps[0].write, kl.fit_kappa(probes).steps[0].write)


def test_every_figure_takes_a_study_for_its_frame(study):
    tables = {
        "layers": ["accuracy", "gap", "geometry"],
        "doubt": ["doubt"],
        "coordinates": ["coordinates"],
        "methods": ["methods"],
        "sweep": ["strength_sweep", "layer_sweep"],
    }
    for table, names in tables.items():
        for draw in (getattr(kl.figures, name) for name in names):
            assert draw(study).to_json() == draw(getattr(study, table)).to_json()
    drawn = kl.figures.overlay({"one": study, "two": [study, study]})
    expected = kl.figures.overlay({"one": study.layers, "two": [study.layers] * 2})
    assert drawn.to_json() == expected.to_json()
    with pytest.raises(kl.KappaLensError, match=r"no label_curve.*extras="):
        kl.figures.label_curve(study)


def test_studies_of_some_layers_are_compared_on_those_that_they_share(llama, plain, taught):
    hooks = [("blocks.2.hook_resid_post", teach_the_even_ones)]
    some = fitted(llama, layers=[1, 2]), fitted(llama, layers=[2, 3], fwd_hooks=hooks)
    found = kl.compare(dict(zip("ab", some, strict=True)))
    whole = kl.compare({"a": plain, "b": taught}).query("layer == 2").reset_index(drop=True)
    pd.testing.assert_frame_equal(found, whole, atol=1e-3)
    with pytest.raises(kl.KappaLensError, match="none lie at the same relative depth"):
        kl.compare({"a": some[0], "b": fitted(llama, layers=[3])})
